"""Grids that keep the aspect ratio, in batches of mixed shapes and through the cache's layout."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, strategies
from torch.testing import assert_close

from fsdet.data.collation import Example, collate
from fsdet.data.transforms import compute_size_at_perimeter
from fsdet.detectors.dinov2.refinement import RefinementHead
from helpers import REFINED, build_tiny_dinov2, create_noise_image, make_sample

SIZES = [(90, 60), (90, 60), (60, 90), (500, 20)]


@given(strategies.integers(1, 5000), strategies.integers(1, 5000), strategies.integers(2, 48))
def test_grid_fits_the_square_and_keeps_moderate_aspect_ratios(width, height, half_side):
    side = 2 * half_side
    columns, rows = compute_size_at_perimeter(width, height, side, 2)
    assert columns % 2 == rows % 2 == 0 and min(columns, rows) >= 2
    assert columns + rows == 2 * side and columns * rows <= side**2
    if max(width, height) <= 3 * min(width, height):
        assert abs(columns - 2 * side * width / (width + height)) <= 1


def build_batch(model, sizes):
    examples = []
    for size in sizes:
        transform = model.test_transform.sample_transform(*size, seed=0)
        image = transform.apply_image(create_noise_image(1, size))
        examples.append(Example(image, make_sample("a", []), size))
    return collate(examples, ())


@pytest.mark.parametrize("extents", [False, True])
def test_mixed_batch_and_cache_layout_match_single_images(extents):
    model = build_tiny_dinov2("ab", **REFINED | {"extents": extents})
    config, batch = replace(model.architecture, score_threshold=0), build_batch(model, SIZES)
    cached = model.encode_images(batch.images)
    assert cached[0].nbytes == model.feature_bytes
    patches = model.wrap_features(cached.float(), batch.original_sizes)
    assert [group.shape[:3] for group in patches.groups] == [(2, 6, 10), (1, 10, 6), (1, 4, 12)]
    from_cache, _ = model.head.postprocess_detections(patches, config)
    for size, first, second in zip(SIZES, from_cache, model.detect(batch, 0), strict=True):
        (expected,) = model.detect(build_batch(model, [size]), 0)
        assert len(expected) and (expected.boxes[:, 2:] <= size).all()
        for detections in (first, second):
            assert detections.scores[:3] == pytest.approx(expected.scores[:3], abs=1e-3)
            assert detections.boxes[0] == pytest.approx(expected.boxes[0], abs=0.1)


def test_second_stage_without_evidence_keeps_its_boxes():
    stage = RefinementHead(8, 1, pixels=False)
    torch.nn.init.zeros_(stage.edges.weight)
    features = torch.randn(1, 6, 10, 8, generator=torch.Generator().manual_seed(0))
    boxes = torch.tensor([[[1.0, 1, 3, 5], [0, 0, 10, 6], [4, 2, 4.5, 3]]])
    refined, _ = stage(features, [features], features, boxes, torch.tensor([[0, 1, 2]]))
    assert_close(refined, boxes, atol=0.1, rtol=0)
