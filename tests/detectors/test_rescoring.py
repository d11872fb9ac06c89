"""The closed-form box classifier and the rejection of unknown objects, on synthetic embeddings."""

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from scipy.stats import multivariate_normal

from fsdet.detectors.dinov2.box_classifier import SHRINKAGE, BoxClassifier, BoxEmbeddings
from fsdet.detectors.dinov2.rejection import REJECTED_FACTOR, Rejection, compute_general_negatives

CHANNELS = 48


def sample_boxes(directions, labels, seed=0):
    """Each box lies near the sum of the axes in its entry of `directions`."""
    features = 0.05 * torch.randn(
        len(labels), CHANNELS, generator=torch.Generator().manual_seed(seed)
    )
    for row, axes in zip(features, directions, strict=True):
        row[list(axes)] += 1
    return BoxEmbeddings(features, torch.tensor(labels), torch.ones(len(labels)))


@given(strategies.integers(0, 999))
def test_classifier_ranks_like_gaussians_with_shared_covariance(seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.tensor([0, 1, 3]).repeat(6)  # class 2 has no box, and 3 is the background
    features = torch.randn(len(labels) + 20, 5, generator=generator) * torch.arange(1, 6) + 9
    boxes, queries = features.split([len(labels), 20])
    classifier = BoxClassifier(3, 5)
    classifier.fit_boxes(BoxEmbeddings(boxes, labels, torch.ones(len(labels))))
    groups = [boxes[labels == label].double().numpy() for label in (0, 1, 3)]
    covariance = np.mean([np.cov(group.T, bias=True) for group in groups], axis=0)
    covariance += SHRINKAGE * covariance.diagonal().mean() * np.eye(5)
    first, second, _ = (
        multivariate_normal(g.mean(axis=0), covariance).logpdf(queries) for g in groups
    )
    scores = classifier(queries, torch.tensor([0.2, 0.3, 0.4]))
    log_odds, expected = (scores[:, 0] / scores[:, 1]).log().numpy(), first - second
    temperature = np.abs(expected).sum() / np.abs(log_odds).sum()
    assert temperature > 0.999 and temperature * log_odds == pytest.approx(expected, abs=1e-3)
    assert not scores[:, 2].any() and scores.sum(dim=1).max() <= 0.5


def fit_rejection(name, axes, image_count):
    """The general classes share axis 0 with the user's, as animals share their legs."""
    directions = [(0, 1), (0, 2), (3,), (4,)] * 30
    general = compute_general_negatives(
        sample_boxes(directions, [0, 1, 2, 3] * 30), ["cow", "dog", "car"]
    )
    rejection = Rejection(1, CHANNELS, len(general.centers))
    rejection.fit_boxes(
        [sample_boxes([axes], [0], seed) for seed in range(image_count)], [name], general
    )
    return rejection, {
        general.classes[label] for label in general.labels[~rejection.negatives.any(dim=1)]
    }


def test_other_objects_are_rejected_whether_shipped_or_not():
    rejection, dropped_classes = fit_rejection("rhino", (0, 5), image_count=5)
    factors = rejection(sample_boxes([(0, 5), (0, 6), (0, 1), (3,)], [0] * 4, 9).features)[:, 0]
    assert factors[0] > 0.8 and not dropped_classes
    assert factors[1:].tolist() == pytest.approx([REJECTED_FACTOR] * 3, abs=0.01)


@pytest.mark.parametrize("image_count", [1, 5])
@pytest.mark.parametrize(("name", "axes"), [("puppy", (0, 2)), ("Dogs", (0, 5))])
def test_negatives_that_match_by_look_or_name_are_left_out(name, axes, image_count):
    rejection, dropped_classes = fit_rejection(name, axes, image_count)
    assert dropped_classes == {"dog"}
    assert rejection(sample_boxes([axes], [0], 9).features).item() > 0.8


def test_confidence_grows_with_boxes_and_exemplars_come_back():
    boxes = sample_boxes([(0,)] * 44, [0] + [1] * 3 + [2] * 40)
    classifier = BoxClassifier(4, CHANNELS)
    classifier.store_exemplars(boxes)
    assert classifier.confidences.tolist() == [0, 0.5, 1, 0]
    assert [len(classifier.get_exemplars(index).labels) for index in range(4)] == [1, 3, 32, 0]
    torch.testing.assert_close(
        classifier.get_exemplars(1).features, boxes.features[1:4], atol=1e-3, rtol=0
    )
