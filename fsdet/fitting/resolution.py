"""Choosing the input size and the tile size from the sizes of the labelled boxes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fsdet.data.transforms import Augmentation
from fsdet.inference.tiling import MAX_UNTILED_RATIO
from fsdet.structures.samples import Sample, compute_box_areas

# The median box side of the smallest class, in pixels of the model's input.
MIN_TARGET_SIDE, MAX_TARGET_SIDE = 30, 64  # the input is resized to bring it within these
TILED_SIDE = 28
ALWAYS_TILED_BELOW, NEVER_TILED_FROM = 12, 18  # before any resizing
FIXED_INPUT_TILED_BELOW = 14  # for a model whose input size cannot change
MIN_INPUT_SCALE, MAX_INPUT_SCALE = 0.75, 1.44


class Resolution(NamedTuple):
    input_scale: float  # of the model's input size
    tile: int | None


def list_resolutions(
    samples: Sequence[Sample], test_transform: Augmentation, tile: int | None, is_resizable: bool
) -> list[Resolution]:
    """Return the resolution for `samples`, or two if their sizes leave it open, the cheaper first.

    `test_transform` is the model's, whose input size may change if it `is_resizable`. `tile` is
    the user's tile size, or 0 for none, or None to choose one.
    """
    if tile:
        return [Resolution(1, tile)]
    original_sides, resized_sides = _compute_median_sides(samples, test_transform)
    min_side = resized_sides.min()
    scale = np.clip(min_side, MIN_TARGET_SIDE, MAX_TARGET_SIDE) / min_side if is_resizable else 1
    whole = Resolution(float(np.clip(scale, MIN_INPUT_SCALE, MAX_INPUT_SCALE)), None)
    is_small = resized_sides < (NEVER_TILED_FROM if is_resizable else FIXED_INPUT_TILED_BELOW)
    if tile == 0 or not is_small.any():
        return [whole]
    # A tile smaller than the model's input would be upsampled, which adds no detail.
    tile_scale = max(float(original_sides[is_small].min()) / TILED_SIDE, 1)
    tile = round(test_transform.short_sides[0] * tile_scale)
    if max(max(sample.width, sample.height) for sample in samples) <= MAX_UNTILED_RATIO * tile:
        return [whole]
    is_open = is_resizable and min_side >= ALWAYS_TILED_BELOW
    return [whole, Resolution(1, tile)] if is_open else [Resolution(1, tile)]


def _compute_median_sides(
    samples: Sequence[Sample], test_transform: Augmentation
) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's median box side [K] in `samples`, before and after `test_transform`."""
    sides = defaultdict(list)
    for sample in samples:
        transform = test_transform.sample_transform(sample.width, sample.height, seed=0)
        area_ratio = np.prod(transform.size) / (sample.width * sample.height)
        for name, area in zip(sample.labels, compute_box_areas(sample.boxes), strict=True):
            sides[name].append((area**0.5, (area * area_ratio) ** 0.5))
    original_sides, resized_sides = np.transpose(
        [np.median(pairs, axis=0) for pairs in sides.values()]
    )
    return original_sides, resized_sides
