from dataclasses import replace

import pytest
import torch
from hypothesis import given
from torch.testing import assert_close

from fsdet.detectors.dinov2.grid import GridShape, compute_centerness
from fsdet.detectors.dinov2.head import Patches
from fsdet.detectors.dinov2.losses import LabeledPatches, PatchBatch, compute_patch_losses
from fsdet.detectors.dinov2.pixels import PIXEL_CHANNELS
from fsdet.detectors.dinov2.projection import FeatureProjection
from fsdet.structures.batch import IGNORED, PADDING
from helpers import REFINED, build_tiny_dinov2, draw_box_lists

GRID_SIZE = 8


@pytest.fixture(params=[{}, REFINED], ids=["one_stage", "refined"])
def head(request):
    return build_tiny_dinov2("ab", **request.param).head


def compute_losses(head, *groups, compute_ignore_mask=None):
    return compute_patch_losses(head, PatchBatch([], list(groups)), compute_ignore_mask)


def build_batch(boxes, labels, shape=(GRID_SIZE, GRID_SIZE)):
    count = len(boxes)
    maps = torch.randn(
        count, *shape, PIXEL_CHANNELS + 128, generator=torch.Generator().manual_seed(0)
    )
    boxes, labels = torch.tensor(boxes, dtype=torch.float32), torch.tensor(labels)
    return LabeledPatches([0] * count, maps, boxes, labels, torch.arange(count))


@given(draw_box_lists(min_size=1, max_size=1, extent=40))
def test_centerness_is_positive_only_on_overlapped_patches(boxes):
    box = torch.tensor(boxes[0]) / 10
    expected = torch.zeros(7, 9, dtype=torch.bool)
    (left, top), (right, bottom) = box[:2].floor().int(), box[2:].ceil().int()
    expected[top:bottom, left:right] = True
    assert torch.equal(compute_centerness(box, GridShape(7, 9)).view(7, 9) > 0, expected)


def test_image_losses_are_independent_of_batch_and_padding(head):
    batch = build_batch(
        [[[1, 1, 5, 6], [0] * 4], [[0, 2, 3, 4], [4, 4, 8, 8]]], [[0, PADDING], [1, 0]]
    )
    single = LabeledPatches(
        [0], batch.maps[:1], batch.boxes[:1, :1], batch.labels[:1, :1], batch.seeds[:1]
    )
    batched_losses = {term: values[:1] for term, values in compute_losses(head, batch).items()}
    assert_close(compute_losses(head, single), batched_losses, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_gradients_are_finite_for_empty_images_and_tiny_boxes(head, dtype):
    batch = build_batch([[[0] * 4], [[3, 3, 3.01, 3.01]]], [[PADDING], [1]])
    losses = compute_losses(head, replace(batch, maps=batch.maps.to(dtype)))
    sum(losses.values()).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())


def test_ignored_and_masked_patches_have_zero_loss(head):
    empty, ignored = (
        build_batch([[[0] * 4]], [[PADDING]]),
        build_batch([[[0, 0, 8, 8]]], [[IGNORED]]),
    )
    assert sum(compute_losses(head, empty).values()) > 0
    assert sum(compute_losses(head, ignored).values()) == 0
    masked_losses = compute_losses(
        head, empty, compute_ignore_mask=lambda _, features: features[..., 0] < 2
    )
    assert sum(masked_losses.values()) == 0


def test_projection_axes_match_pca():
    generator = torch.Generator().manual_seed(0)
    patches = torch.randn(2000, 64, generator=generator) @ torch.randn(64, 64, generator=generator)
    projection = FeatureProjection(1, 64)
    projection.fit_pca(patches + 5)
    _, values, axes = torch.linalg.svd(patches - patches.mean(dim=0), full_matrices=False)
    assert_close(projection.variances[0], values**2 / 2000, rtol=1e-3, atol=1e-3)
    assert_close((projection.axes[0] * axes).sum(dim=1).abs(), torch.ones(64), atol=1e-3, rtol=0)


def test_boxes_scale_with_image_size():
    model, maps = build_tiny_dinov2("ab"), build_batch([[[0] * 4]], [[PADDING]]).maps
    config = replace(model.architecture, score_threshold=0)

    def detect_at_size(width, height):
        patches = Patches([maps], torch.tensor([[width, height]]))
        (detections,), _ = model.head.postprocess_detections(patches, config)
        return detections

    square, wide = detect_at_size(100, 100), detect_at_size(300, 50)
    assert len(square)
    assert wide.boxes == pytest.approx(square.boxes * [3, 0.5, 3, 0.5], abs=1e-3)


def test_groups_of_different_shapes_give_the_losses_of_each():
    head = build_tiny_dinov2("ab", **REFINED).head
    groups = [build_batch([[[1, 1, 5, 6]]], [[0]], shape) for shape in ((6, 10), (10, 6))]
    first, second = (compute_losses(head, group) for group in groups)
    expected = {term: torch.cat([first[term], second[term]]) for term in first}
    assert_close(compute_losses(head, *groups), expected)
