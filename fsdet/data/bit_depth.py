"""Reducing 16-bit, signed and floating-point pixels to 8 bits, from each image's values alone."""

import math

import numpy as np

MIN_CONTRAST = 0.25  # of the full range; with less, the image's own range is stretched
OUTLIER_PERCENT = 0.1  # at each end, such as a sensor's dead and hot pixels
MAX_MEASURED_VALUES = 2**20
NO_DATA_BELOW, NO_DATA_ABOVE = -9998, 1e30  # as GIS rasters mark pixels without a measurement


def scale_to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Map `pixels` [H, W] or [H, W, 3] of any numeric dtype to uint8 of the same shape."""
    values = pixels.astype(np.float32)
    is_valid = (values > NO_DATA_BELOW) & (values < NO_DATA_ABOVE)  # false for NaN
    if not is_valid.any():
        is_valid = np.isfinite(values)
    if not is_valid.any():
        return np.zeros(values.shape, np.uint8)
    black, white = _choose_levels(values[is_valid])
    scaled = (np.where(is_valid, values, black) - black) * (255 / (white - black))
    result: np.ndarray = scaled.round().clip(0, 255).astype(np.uint8)
    return result


def _choose_levels(values: np.ndarray) -> tuple[float, float]:
    """Return the values that become black and white, given all valid `values` [N]."""
    minimum, maximum = float(values.min()), float(values.max())
    full_scale = 2 ** max(math.ceil(max(maximum, 0)).bit_length(), 1) - 1
    if minimum == maximum:
        return 0, full_scale

    # Borders and saturated areas are often exactly 0 or full scale, and hide a narrow band.
    measured = values[:: len(values) // MAX_MEASURED_VALUES + 1]
    measured = measured[(measured != 0) & (measured != full_scale)]
    if not len(measured) or measured.min() == measured.max():
        return minimum, maximum
    low, high = np.percentile(measured, [OUTLIER_PERCENT, 100 - OUTLIER_PERCENT]).tolist()
    if low == high:  # a tiny object on a flat background
        low, high = float(measured.min()), float(measured.max())
    if minimum >= 0 and high - low >= MIN_CONTRAST * full_scale:
        return 0, full_scale  # the bits in use, which keeps the exposure of an ordinary photo
    # The margin keeps some detail in objects that are small enough to count as outliers.
    margin = (high - low) / 2
    return max(minimum, low - margin), min(maximum, high + margin)
