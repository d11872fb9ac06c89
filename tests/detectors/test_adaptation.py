import pytest
import torch
from torch.nn import functional

from fsdet.data.sampler import SampleRequest
from fsdet.detectors.dinov2.adaptation import find_unlabeled_objects
from fsdet.detectors.dinov2.discriminant import fit_discriminant
from fsdet.detectors.dinov2.loader import PatchLoader
from helpers import build_tiny_dinov2, make_sample


@pytest.fixture
def head():
    return build_tiny_dinov2(["fish", "unseen"]).head


def read_features(sample):
    """An 8 × 8 grid with a large common component, and objects at its two ends of the diagonal."""
    generator = torch.Generator().manual_seed(int(sample.content))
    maps = torch.randn(8, 8, 128, generator=generator) + 3
    maps[:2, :2, -8:] += 6
    maps[6:, 6:, -8:] += 6
    return maps


def test_unboxed_object_is_ignored_and_classified(head):
    samples = [make_sample(str(seed), ["fish"], [[0, 0, 50, 50]]) for seed in range(6)]
    discriminant = fit_discriminant(head, read_features, samples)
    discriminant.initialize_classifier(head)
    (batch,) = (
        PatchLoader(read_features, samples, head.classes).load_batch([SampleRequest(0)]).groups
    )
    features = head.embed_patches(batch.maps)
    expected = torch.zeros(8, 8, dtype=torch.bool)
    expected[6:, 6:] = True
    ignore_mask = find_unlabeled_objects(discriminant, 0.3, batch, features)
    assert torch.equal(ignore_mask.view(8, 8), expected)
    expected[:2, :2] = True
    predicted = head.classify_patches(features).argmax(dim=2).view(8, 8)
    assert torch.equal(predicted, torch.where(expected, 0, head.background))


def test_boxes_that_fill_their_images_give_a_finite_classifier(head):
    samples = [make_sample("0", ["fish"], [[0, 0, 200, 200]])]
    discriminant = fit_discriminant(head, read_features, samples)
    features = functional.normalize(torch.ones(1, 64))
    assert discriminant.compute_similarities(features).isfinite().all()
    assert discriminant.directions.norm(dim=1).tolist() == pytest.approx([1, 0])
