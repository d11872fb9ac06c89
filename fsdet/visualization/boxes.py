"""Drawing boxes with captions that scale with them, and that never hide a small object."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fsdet.data.transforms import compute_scaled_size
from fsdet.structures.detections import Detections
from fsdet.structures.samples import FloatArray

MIN_SHORT_SIDE = 400  # smaller images are upscaled, so that the captions fit
MAX_LONG_SIDE = 4000
MASK_OPACITY = 115  # of 255
MIN_FONT_SIZE = 10
LINE_HEIGHT = 1.25  # in font sizes
SMALL_BOX_SIDE = 6  # in the image's largest font size; no caption may overlap a smaller box
MAX_CAPTION_WIDTH = 1.5  # relative to its box, in an image with more than FEW_BOXES
FEW_BOXES = 12
GOLDEN_ANGLE = 137.5  # between the hues of consecutive classes, which keeps any two apart


@dataclass(frozen=True)
class Annotation:
    """A `box` [4] to draw in `color`. Its caption is its `label` and any `suffix`."""

    box: FloatArray
    label: str
    suffix: str
    color: str


def get_class_color(class_index: int) -> str:
    """Return the color of the class at `class_index`, as Pillow names it."""
    return f"hsl({(50 + GOLDEN_ANGLE * class_index) % 360:.0f}, 90%, 65%)"


def draw_detections(image: Image.Image, detections: Detections) -> Image.Image:
    """Return a resized copy of `image` with `detections`: boxes, labels, scores and any masks."""
    classes = detections.classes or sorted(set(detections.labels))
    annotations = []
    if detections.masks:
        image = image.copy()
    for box, score, label, _, mask in detections[np.argsort(-detections.scores, kind="stable")]:
        color = get_class_color(classes.index(label))
        annotations.append(Annotation(box, label, f"{score:.2f}", color))
        if mask is not None:
            image.paste(color, mask=Image.fromarray(mask.to_array() * np.uint8(MASK_OPACITY)))
    return draw_annotations(image, annotations)


def draw_annotations(image: Image.Image, annotations: Sequence[Annotation]) -> Image.Image:
    """Return a resized copy of `image` with `annotations`, of which earlier ones have priority.

    A caption that finds no free space loses its label, which a legend then shows.
    """
    short_side = max(min(image.size), MIN_SHORT_SIDE)
    size = compute_scaled_size(*image.size, short_side, MAX_LONG_SIDE)
    canvas = _Canvas(image.resize(size))
    boxes = [(annotation.box * size[0] / image.width).tolist() for annotation in annotations]
    for annotation, box in zip(annotations[::-1], boxes[::-1], strict=True):
        canvas.draw_box(box, annotation.color)
    legend = {}
    for annotation, box in zip(annotations, boxes, strict=True):
        max_width = MAX_CAPTION_WIDTH * (box[2] - box[0]) if len(boxes) > FEW_BOXES else math.inf
        caption = f"{annotation.label} {annotation.suffix}"
        if not canvas.draw_caption(caption, box, annotation.color, max_width):
            legend[annotation.label] = annotation.color
            if annotation.suffix:
                canvas.draw_caption(annotation.suffix, box, annotation.color, max_width)
    for label, color in sorted(legend.items()):
        canvas.draw_legend_entry(label, color)
    return canvas.image


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    """Load DejaVu Sans, because Pillow's default font lacks glyphs such as é."""
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)


def _format_caption(text: str) -> str:
    return f" {' '.join(text.split())} "


class _Canvas:
    """An `image`, and the pixels of it that no further caption may cover."""

    def __init__(self, image: Image.Image) -> None:
        self.image, self.draw = image, ImageDraw.Draw(image)
        self.max_font_size = max(14, max(image.size) // 50)
        self.min_font_size = max(MIN_FONT_SIZE, self.max_font_size // 3)
        self.is_occupied = np.zeros((image.height, image.width), bool)

    def draw_box(self, box: Sequence[float], color: str) -> None:
        left, top, right, bottom = box
        side = math.sqrt((right - left) * (bottom - top))
        line_width = int(np.clip(side // 20, 1, max(2, max(self.image.size) // 300)))
        self.draw.rectangle(box, outline=color, width=line_width)
        if side < SMALL_BOX_SIDE * self.max_font_size:
            rows = slice(max(int(top), 0), int(bottom) + 1)
            self.is_occupied[rows, max(int(left), 0) : int(right) + 1] = True

    def draw_caption(self, text: str, box: Sequence[float], color: str, max_width: float) -> bool:
        """Draw `text` at about the width of `box`. Returns False if it fits nowhere."""
        left, top, right, bottom = map(int, box)
        text = _format_caption(text)
        full_width = _load_font(self.max_font_size).getlength(text)
        fitting_size = self.max_font_size * min((right - left) / full_width, 1)
        font_size = max(int(fitting_size), self.min_font_size)
        width, height = self._measure_text(text, font_size)
        corners = [(left, top - height), (left, top), (left, bottom + 1), (right + 1, top)]
        return width <= max_width and self._draw_text(text, font_size, color, corners)

    def draw_legend_entry(self, text: str, color: str) -> None:
        """Draw `text` at the first free position along the left or right edge, if there is one."""
        text, font_size = _format_caption(text), (self.min_font_size + self.max_font_size) // 2
        _, height = self._measure_text(text, font_size)
        rows = range(0, self.image.height, height)
        corners = [(left, top) for left in (0, self.image.width) for top in rows]
        self._draw_text(text, font_size, color, corners)

    def _measure_text(self, text: str, font_size: int) -> tuple[int, int]:
        return math.ceil(_load_font(font_size).getlength(text)), math.ceil(LINE_HEIGHT * font_size)

    def _draw_text(
        self, text: str, font_size: int, color: str, corners: Sequence[tuple[int, int]]
    ) -> bool:
        """Draw `text` at the first free one of its top left `corners`, moved into the image."""
        width, height = self._measure_text(text, font_size)
        for left, top in corners:
            left = max(min(left, self.image.width - width), 0)
            top = max(min(top, self.image.height - height), 0)
            region = self.is_occupied[top : top + height, left : left + width]
            if not region.any():
                region[:] = True
                self.draw.rectangle((left, top, left + width - 1, top + height - 1), fill=color)
                self.draw.text((left, top), text, fill="black", font=_load_font(font_size))
                return True
        return False
