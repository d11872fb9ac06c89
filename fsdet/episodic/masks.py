"""Class masks: 0 is the background, 1 to 20 are VOC's classes, and 255 is ignored."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fsdet.data.folds import VOC_CLASSES
from fsdet.data.image_io import read_image
from fsdet.utils.errors import UserError

Mask = NDArray[np.uint8]  # [H, W]

IGNORE_INDEX = 255
MASK_VALUES = [*range(len(VOC_CLASSES) + 1), IGNORE_INDEX]
# PASCAL-5i keeps a class that covers enough points of a grid (Shaban et al., arXiv 1709.03410).
GRID_STRIDE = 32
MIN_GRID_POINTS = 3


def compute_voc_color(value: int) -> tuple[int, ...]:
    """Return the RGB color of the mask `value` in VOC's palette.

    The bits of `value` go to red, green and blue in turn, from each channel's highest bit down.
    """
    color = [0, 0, 0]
    for bit in range(3):
        for channel in range(3):
            color[channel] |= (value >> (3 * bit + channel) & 1) << (7 - bit)
    return tuple(color)


# Masks are decoded by color, since editors and PNG optimizers change palette indices.
_COLOR_TO_VALUE = {
    color: value for value in MASK_VALUES for color in (compute_voc_color(value), (value,) * 3)
}


def read_mask(path: Path) -> Mask:
    """Read the mask at `path`: a PNG in VOC's colors or in grayscale, or an SBD `.mat` file."""
    if path.suffix == ".mat":
        return _read_sbd_mask(path)
    image = read_image(path)
    histogram = image.getcolors(len(_COLOR_TO_VALUE))
    if histogram is None or any(color not in _COLOR_TO_VALUE for _, color in histogram):
        raise _build_invalid_mask_error(path, "colors")
    present_colors = {color for _, color in histogram}
    packed_pixels = np.asarray(image.convert("RGBA")).view("<u4")[..., 0]
    mask = np.zeros(packed_pixels.shape, np.uint8)
    for color, value in _COLOR_TO_VALUE.items():
        if value and color in present_colors:
            mask[packed_pixels == int.from_bytes([*color, 255], "little")] = value
    return mask


def _read_sbd_mask(path: Path) -> Mask:
    from scipy.io import loadmat  # slow to import

    try:
        values = loadmat(path, simplify_cells=True)["GTcls"]["Segmentation"]
    except Exception as error:  # a corrupt file can raise any exception
        raise UserError(f"{path} is not an SBD class mask ({error}). Extract SBD again.") from error
    if np.ndim(values) != 2 or not np.isin(values, MASK_VALUES).all():
        raise _build_invalid_mask_error(path, "values")
    return np.ascontiguousarray(values, np.uint8)


def _build_invalid_mask_error(path: Path, content_name: str) -> UserError:
    return UserError(
        f"{path} has {content_name} that match no VOC class, which interpolation or JPEG "
        "compression can cause. Use the original file."
    )


def get_mask_value(class_name: str) -> int:
    """Return the mask value, from 1 to 20, of the VOC class `class_name`."""
    return VOC_CLASSES.index(class_name) + 1


def list_mask_classes(mask: Mask, *, small_objects: bool) -> list[str]:
    """Return the classes in `mask`. Unless `small_objects`, each must cover MIN_GRID_POINTS."""
    points = mask if small_objects else mask[::GRID_STRIDE, ::GRID_STRIDE]
    counts = np.bincount(points.ravel(), minlength=IGNORE_INDEX + 1)
    min_count = 1 if small_objects else MIN_GRID_POINTS
    return [name for name in VOC_CLASSES if counts[get_mask_value(name)] >= min_count]


def remap_mask(mask: Mask, classes: list[str]) -> Mask:
    """Return `mask` with i + 1 for `classes[i]` and 0 for other classes. IGNORE_INDEX is kept."""
    lookup_table = np.zeros(IGNORE_INDEX + 1, np.uint8)
    lookup_table[IGNORE_INDEX] = IGNORE_INDEX
    for value, name in enumerate(classes, 1):
        lookup_table[get_mask_value(name)] = value
    return lookup_table[mask]
