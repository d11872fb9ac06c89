import numpy as np
from hypothesis import given
from PIL import Image

from fsdet.visualization.boxes import draw_detections
from helpers import draw_box_lists, make_detections


def draw_boxes(boxes, label="cat", size=(200, 100)):
    detections = make_detections(*((label, 0.9, box) for box in boxes))
    return np.asarray(draw_detections(Image.new("RGB", size, "white"), detections))


def test_box_is_scaled_with_upscaled_image():
    lower_half = draw_boxes([[50, 50, 150, 90]])[200:]
    rows, columns = (lower_half != 255).any(axis=2).nonzero()
    assert (columns.min(), columns.max(), 200 + rows.max()) == (200, 600, 360)


def test_accented_characters_have_distinct_glyphs():
    """A font without these glyphs renders the same placeholder for both."""
    assert not np.array_equal(*(draw_boxes([[50, 50, 150, 90]], name) for name in ("café", "cafè")))


def test_caption_scales_with_its_box():
    heights = [
        (draw_boxes([[100, 100, 100 + side, 100 + side]], size=(2000, 1000))[:100] != 255)
        .any(axis=(1, 2))
        .sum()
        for side in (20, 120, 600)
    ]
    assert 0 < heights[0] < heights[1] < heights[2]


@given(draw_box_lists(1, 20, extent=60))
def test_captions_hide_no_small_object(boxes):
    """Text is the only black in a drawing."""
    drawing = draw_boxes(boxes, size=(400, 400))
    assert (drawing.max(axis=2) < 128).any()
    for left, top, right, bottom in boxes:
        assert drawing[top:bottom, left:right].max(axis=2).min() > 128
