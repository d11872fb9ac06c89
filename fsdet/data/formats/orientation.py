"""Whether the boxes of an image with an EXIF orientation refer to its upright or stored pixels."""

from collections.abc import Sequence
from typing import NamedTuple

from fsdet.data.formats.annotations import Annotation
from fsdet.data.image_io import TRANSPOSING_ORIENTATIONS, ImageHeader

LABEL_ORIENTATIONS = ("auto", "upright", "stored")


class OrientationChoice(NamedTuple):
    is_stored: bool
    is_assumed: bool = False  # the files give no evidence
    warning: str | None = None


def choose_orientation(
    annotation: Annotation, header: ImageHeader, label_orientation: str
) -> OrientationChoice:
    """Decide by `label_orientation`, or for "auto" by the declared size and the boxes' extent."""
    if header.orientation == 1 or not annotation.shapes:
        return OrientationChoice(is_stored=False)
    if label_orientation != "auto":
        return OrientationChoice(is_stored=label_orientation == "stored")

    upright_size, stored_size = (header.width, header.height), header.stored_size
    declared_size = round(annotation.size[0]), round(annotation.size[1])
    if upright_size != stored_size:
        if declared_size == upright_size:
            return OrientationChoice(is_stored=False)
        fits_upright = _fits_inside(annotation, upright_size)
        fits_stored = _fits_inside(annotation, stored_size)
        if fits_upright and not fits_stored:
            warning = (
                "It declares the size before the image's EXIF rotation, but its boxes fit only "
                "the upright image. They were read as upright."
            )
            return OrientationChoice(False, warning=warning if min(declared_size) > 0 else None)
        if declared_size == stored_size or (fits_stored and not fits_upright):
            warning = (
                f"It describes the stored {stored_size[0]}x{stored_size[1]} pixels of an image "
                "with an EXIF rotation. Its boxes were rotated with the image."
            )
            return OrientationChoice(is_stored=True, warning=warning)
    return OrientationChoice(is_stored=False, is_assumed=True)


def rotate_to_upright(box: Sequence[float], header: ImageHeader) -> list[float]:
    """Map `box` (x1, y1, x2, y2) from the stored pixels of the image with `header` to upright."""
    left, top, right, bottom = box
    if header.orientation in TRANSPOSING_ORIENTATIONS:
        left, top, right, bottom = top, left, bottom, right
    if header.orientation in (2, 3, 6, 7):
        left, right = header.width - right, header.width - left
    if header.orientation in (3, 4, 7, 8):
        top, bottom = header.height - bottom, header.height - top
    return [left, top, right, bottom]


def _fits_inside(annotation: Annotation, size: tuple[int, int]) -> bool:
    return annotation.is_normalized or all(
        max(shape.corners[::2]) <= size[0] + 1 and max(shape.corners[1::2]) <= size[1] + 1
        for shape in annotation.shapes
    )
