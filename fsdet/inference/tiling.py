"""Tiled inference: overlapping windows on a large image keep small objects at full resolution."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import torch

from fsdet.ops.nms import compute_nms_mask
from fsdet.structures.detections import Detections
from fsdet.structures.samples import to_box_array
from fsdet.utils.errors import UserError

Window = tuple[int, int, int, int]  # x1, y1, x2, y2

OVERLAP = 0.25  # as a fraction of the tile size; an object up to that size fits into some tile
SCALE_FACTOR = 3  # between tile sizes; a larger tile detects the objects that exceed the overlap
MAX_UNTILED_RATIO = 1.5  # an image up to this multiple of the tile size is not tiled
BORDER_FRACTION = 0.01  # a box that ends this close to a tile's edge counts as truncated
MIN_EXTENT_FRACTION = 0.75 * OVERLAP  # of the next smaller tile size; a smaller box is dropped
MIN_TILE_SIZE = 32
MAX_TILE_COUNT = 20_000


def compute_windows(width: int, height: int, tile: int | None) -> list[Window]:
    """Return tiles of size `tile`, then of each larger size, and last the whole image.

    `width` and `height` are the image's. With `tile` None, the whole image is the only window.
    """
    if tile is not None and tile < MIN_TILE_SIZE:
        raise UserError(f"A tile of {tile} pixels is too small. Choose {MIN_TILE_SIZE} or more.")
    windows: list[Window] = []
    while tile and max(width, height) > MAX_UNTILED_RATIO * tile:
        x_spans = _compute_spans(width, tile)
        y_spans = _compute_spans(height, tile)
        if len(x_spans) * len(y_spans) > MAX_TILE_COUNT:
            raise UserError(
                f"{width} × {height} pixels make over {MAX_TILE_COUNT} tiles of {tile}. "
                "Choose a larger tile."
            )
        windows += [(x1, y1, x2, y2) for (y1, y2), (x1, x2) in product(y_spans, x_spans)]
        tile *= SCALE_FACTOR
    return [*windows, (0, 0, width, height)]


def _compute_spans(length: int, tile: int) -> list[tuple[int, int]]:
    max_start = max(length - tile, 0)
    max_stride = tile * (1 - OVERLAP)
    starts = np.linspace(0, max_start, 1 + math.ceil(max_start / max_stride)).round()
    return [(int(start), min(int(start) + tile, length)) for start in starts]


def merge_detections(
    windows: Sequence[Window], window_detections: Sequence[Detections], nms_threshold: float
) -> Detections:
    """Return the detections of an image, by descending score, after class-wise NMS.

    `windows` comes from `compute_windows`. `window_detections` are in each window's coordinates.
    """
    if len(windows) == 1:
        return window_detections[0]
    image_window = windows[-1]
    sides = [max(x2 - x1, y2 - y1) for x1, y1, x2, y2 in windows]
    next_smaller = {side: smaller for smaller, side in pairwise([0, *sorted(set(sides))])}
    filtered = []
    for window, side, detections in zip(windows, sides, window_detections, strict=True):
        boxes = to_box_array(detections.boxes + np.tile(window[:2], 2))
        is_at_edge = abs(boxes - window) < BORDER_FRACTION * side
        is_truncated = (is_at_edge & np.not_equal(window, image_window)).any(axis=1)
        # Smaller tiles detect the objects that fit into their overlap at a higher resolution.
        min_extent = next_smaller[side] * MIN_EXTENT_FRACTION
        extents = (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
        keep_mask = ~is_truncated & (extents >= min_extent)
        filtered.append(replace(detections, boxes=boxes)[keep_mask])
    merged = Detections.concatenate(filtered)
    class_indices = np.unique(merged.labels, return_inverse=True)[1]
    nms_mask = compute_nms_mask(
        torch.tensor(merged.boxes),
        torch.tensor(merged.scores),
        torch.tensor(class_indices),
        nms_threshold,
    )
    return merged[nms_mask.numpy()]
