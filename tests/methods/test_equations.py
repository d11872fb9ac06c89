"""DCFS and FSCE against their equations, written out for one RoI at a time."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from fsdet.config.loader import load_config
from fsdet.detectors.faster_rcnn.roi_loss import LossContext, build_roi_losses
from fsdet.modeling.serialization import read_stored
from fsdet.structures.batch import IGNORED, PADDING
from helpers import build_train_arguments, read_last_weights, read_results

CLASSES, BACKGROUND = "abc", 3


def build_loss(*overrides, step_count=9000):
    config = load_config("split1_5shot", overrides)
    context = LossContext(8, CLASSES, config.shots, step_count)
    (loss,) = build_roi_losses(config.finetune.losses, context, seed=0).values()
    return loss


def create_rois(seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.tensor([[0, 0, 3, 3, 3, IGNORED], [0, 2, 2, 3, 3, 3]])
    ious = torch.tensor([[1, 0.6, 0.4, 0.1, 0, 1], [0.9, 1, 0.75, 0.3, 0, 0]])
    rois = SimpleNamespace(
        features=torch.randn(2, 6, 8, generator=generator),
        labels=labels,
        ious=ious,
        image_labels=torch.tensor([[0, PADDING], [2, 0]]),
    )
    return rois, 3 * torch.randn(2, 6, 4, generator=generator)


@pytest.mark.parametrize("seed", range(3))
def test_dcfs_zeroes_the_logits_of_unlabeled_classes_for_the_background(seed):
    rois, logits = create_rois(seed)
    expected = []
    for image, mask in enumerate([[1, 0, 0, 1], [1, 0, 1, 1]]):
        terms = [
            -(row * torch.tensor(mask) if label == BACKGROUND else row).log_softmax(0)[label]
            for row, label in zip(logits[image], rois.labels[image], strict=True)
            if label != IGNORED
        ]
        expected.append(sum(terms) / len(terms))
    losses = build_loss("recipe=dcfs")(rois, logits, 0)
    torch.testing.assert_close(losses, {"region_class": torch.stack(expected)})


@pytest.mark.parametrize(("step", "weight"), [(0, 0.5), (3999, 0.5), (4000, 0.25), (7000, 0.125)])
def test_fsce_is_the_supervised_contrastive_loss_of_well_placed_rois(step, weight):
    (rois, logits), loss = create_rois(step), build_loss("recipe=fsce")
    is_valid = rois.labels != IGNORED
    labels, ious = rois.labels[is_valid].tolist(), rois.ious[is_valid].tolist()
    embeddings = functional.normalize(loss.projection(rois.features[is_valid])).detach()
    similarities = (embeddings @ embeddings.T / 0.2).tolist()
    terms = []
    for i, label in enumerate(labels):
        others = [j for j in range(len(labels)) if j != i]
        log_sum = math.log(sum(math.exp(similarities[i][k]) for k in others))
        positives = [similarities[i][j] - log_sum for j in others if labels[j] == label]
        if ious[i] >= 0.7:
            terms.append(-sum(positives) / labels.count(label))
    actual = loss(rois, logits, step)["contrastive"].item()
    assert actual == pytest.approx(weight * sum(terms) / len(terms), rel=1e-5)


@pytest.mark.parametrize(
    ("fold", "shots", "weight", "iou_threshold"),
    [(1, 1, 0, 0.5), (1, 3, 0.2, 0.6), (1, 10, 0.5, 0.8), (2, 2, 0.1, 0.5), (3, 3, 0.3, 0.6)],
)
def test_fsce_has_the_published_values_of_each_fold(fold, shots, weight, iou_threshold):
    loss = build_loss("recipe=fsce", f"fold={fold}", f"shots={shots}")
    assert (loss.weight, loss.iou_threshold) == (weight, iou_threshold)


def test_fsce_trains_all_but_the_backbone(fsdet, finished, scenes, tmp_path):
    (base,) = finished.glob("base/*/model.safetensors")
    overrides = ["recipe=fsce", "shots=3", "finetune.rois_per_image=16", f"base.weights={base}"]
    fsdet(*build_train_arguments(scenes, tmp_path, *overrides))
    before, after = read_stored(base, "model").groups["weights"], read_last_weights(tmp_path)
    changed = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"proposals", "regions", "head"}
    assert (
        "auxiliary" in read_stored(read_results(tmp_path)[1] / "model.safetensors", "model").groups
    )
