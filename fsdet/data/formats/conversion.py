"""From an `Annotation` in any format's units to a `Sample`, with faulty boxes repaired."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsdet.data.formats.annotations import Annotation, Shape
from fsdet.data.formats.orientation import choose_orientation, rotate_to_upright
from fsdet.data.image_io import ImageHeader, read_header
from fsdet.structures.samples import FloatArray, Sample, to_box_array
from fsdet.utils.errors import UserError

MIN_SIDE = 0.01  # pixels; float32 would round a thinner box to none
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")  # invisible, or a command to a terminal


class ConvertedSample(NamedTuple):
    sample: Sample
    warnings: list[str]
    is_orientation_assumed: bool


def build_sample(
    annotation: Annotation, image_path: Path, *, exists: bool, label_orientation: str = "auto"
) -> ConvertedSample:
    """Convert `annotation`. Unless the image at `image_path` `exists`, the declared size counts.

    `label_orientation` is one of LABEL_ORIENTATIONS.
    """
    header = _read_matching_header(annotation, image_path if exists else None)
    orientation = choose_orientation(annotation, header, label_orientation)
    width, height = header.stored_size if orientation.is_stored else (header.width, header.height)
    warnings = [*annotation.warnings, *header.list_warnings(image_path)]
    if orientation.warning:
        warnings.append(orientation.warning)

    # By what makes two shapes one object.
    objects: dict[tuple[object, ...], tuple[int, Shape]] = {}
    for position, shape in enumerate(_scale_to_pixels(annotation, width, height), 1):
        if CONTROL_CHARACTER.search(shape.label):
            raise UserError(
                f"The class {shape.label!r} has a control character in its name. Remove it."
            )
        box, faults = _repair_box(shape.corners, annotation.first_pixel, width, height)
        if box and orientation.is_stored:
            box = rotate_to_upright(box, header)
        key = (shape.label, shape.crowd, *box)
        if key in objects:
            faults = [f"repeats object {objects[key][0]} and counts once"]
        elif box:
            objects[key] = position, shape._replace(corners=box)
        warnings += [f"Object {position} ({shape.label}) {fault}." for fault in faults]

    shapes = [shape for _, shape in objects.values()]
    crowd = [shape.crowd for shape in shapes]
    sample = Sample(
        image_path,
        header.width,
        header.height,
        boxes=to_box_array([shape.corners for shape in shapes]),
        labels=tuple(shape.label for shape in shapes),
        difficult=np.array([shape.difficult or shape.crowd for shape in shapes], bool),
        crowd=np.array(crowd) if any(crowd) else None,
        areas=_collect_areas(shapes),
    )
    return ConvertedSample(sample, warnings, orientation.is_assumed)


def _collect_areas(shapes: Sequence[Shape]) -> FloatArray | None:
    """Return the stated areas [N], with the box's for a shape that has none. None if none has."""
    if not any(shape.area for shape in shapes):
        return None
    box_areas = ((x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in (shape.corners for shape in shapes))
    return np.array([shape.area or area for shape, area in zip(shapes, box_areas, strict=True)])


def _read_matching_header(annotation: Annotation, image_path: Path | None) -> ImageHeader:
    declared = round(annotation.size[0]), round(annotation.size[1])
    if image_path is None:
        if min(declared) <= 0:
            raise UserError("It has no image and declares no size. Add the image.")
        return ImageHeader(*declared)
    header = read_header(image_path)
    if min(declared) > 0 and declared not in ((header.width, header.height), header.stored_size):
        raise UserError(
            f"It declares {declared[0]}x{declared[1]}, but {image_path.name} is "
            f"{header.width}x{header.height}. If the image was resized or rotated, do the same to "
            "its boxes; then correct the declared size."
        )
    return header


def _scale_to_pixels(annotation: Annotation, width: int, height: int) -> list[Shape]:
    shapes = annotation.shapes
    if annotation.is_normalized:
        scales = width, height, width, height
        return [
            shape._replace(corners=np.multiply(shape.corners, scales).tolist()) for shape in shapes
        ]
    edges = [edge for shape in shapes for edge in shape.corners]
    if max(edges, default=0) <= 1 and any(edge % 1 for edge in edges):
        raise UserError("Its boxes are fractions of the image. Write them in pixels.")
    return shapes


def _repair_box(
    corners: Sequence[float], first_pixel: int, width: int, height: int
) -> tuple[list[float], list[str]]:
    """Return the box, empty if it is dropped, and its faults. NumPy is slow on so few floats."""
    (left, right), (top, bottom) = sorted(corners[::2]), sorted(corners[1::2])
    box = [max(left - first_pixel, 0), max(top - first_pixel, 0)]
    box += [min(right, width), min(bottom, height)]
    if left == right or top == bottom or not min(box[2] - box[0], box[3] - box[1]) >= MIN_SIDE:
        return [], ["has no area inside the image and was dropped"]
    faults = []
    if [left, top, right, bottom] != list(corners):
        faults.append("has swapped corners and was reordered")
    if min(left, top) < -0.5 or right > width + 1 or bottom > height + 1:
        faults.append("reaches outside the image and was clipped")
    return box, faults
