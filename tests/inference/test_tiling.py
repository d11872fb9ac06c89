import numpy as np
import pytest
from hypothesis import given, strategies

from fsdet.inference.tiling import compute_windows, merge_detections
from fsdet.utils.errors import UserError
from helpers import make_detections

SIDES = strategies.integers(1, 3000)
FRACTIONS = strategies.floats(0, 1)


def detect_in_window(window, box):
    """Return a perfect detector's output for `window`: the part of `box` inside it."""
    clipped = np.clip(box, window[:2] * 2, window[2:] * 2) - window[:2] * 2
    is_visible = (clipped[2:] > clipped[:2]).all()
    return make_detections(("a", 0.9, clipped)) if is_visible else make_detections()


@given(SIDES, SIDES, strategies.integers(100, 1000))
def test_tiles_cover_image_within_its_bounds(width, height, tile):
    *tiles, image_window = compute_windows(width, height, tile)
    assert image_window == (0, 0, width, height)
    assert bool(tiles) == (max(width, height) > 1.5 * tile)
    covered = np.zeros((height, width), bool)
    for left, top, right, bottom in tiles:
        assert 0 <= left < right <= width and 0 <= top < bottom <= height
        covered[top:bottom, left:right] |= max(right - left, bottom - top) <= tile
    assert covered.all() or not tiles


@given(FRACTIONS, FRACTIONS, strategies.integers(4, 1400), strategies.integers(4, 900))
def test_merge_returns_each_object_once_untruncated(x, y, width, height):
    left, top = int(x * (2000 - width)), int(y * (1000 - height))
    box = [left, top, left + width, top + height]
    windows = compute_windows(2000, 1000, 200)
    merged = merge_detections(windows, [detect_in_window(window, box) for window in windows], 0.5)
    assert merged.boxes.tolist() == [box]


def test_merge_of_empty_detections_is_empty():
    windows = compute_windows(500, 500, 100)
    assert merge_detections(windows, [make_detections()] * len(windows), 0.5).boxes.shape == (0, 4)


@pytest.mark.parametrize(("tile", "message"), [(0, "too small"), (32, "larger tile")])
def test_invalid_tile_size_is_rejected(tile, message):
    with pytest.raises(UserError, match=message):
        compute_windows(10_000, 10_000, tile)
