"""The enclosing boxes of other shapes."""

import math
from collections.abc import Sequence

from fsdet.utils.errors import UserError


def enclose_points(coordinates: Sequence[float], description: str) -> list[float]:
    """Return the box around `coordinates` x1, y1, x2, y2, ..., which `description` names."""
    if not coordinates or len(coordinates) % 2:
        raise UserError(
            f"{description} has {len(coordinates)} coordinates. Give an x and a y for each point."
        )
    xs, ys = coordinates[::2], coordinates[1::2]
    return [min(xs), min(ys), max(xs), max(ys)]


def convert_center_box(x: float, y: float, width: float, height: float) -> list[float]:
    """Return the corners of the box of `width` and `height` that is centered on `x`, `y`."""
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def enclose_rotated_box(
    corners: Sequence[float], degrees: float, *, ellipse: bool = False
) -> Sequence[float]:
    """Return the box around `corners`, or the `ellipse` in them, rotated about their center."""
    if not degrees % 180:
        return corners
    left, top, right, bottom = corners
    width, height = right - left, bottom - top
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    if ellipse:
        new_width = math.hypot(width * cosine, height * sine)
        new_height = math.hypot(width * sine, height * cosine)
    else:
        new_width = abs(width * cosine) + abs(height * sine)
        new_height = abs(width * sine) + abs(height * cosine)
    return convert_center_box((left + right) / 2, (top + bottom) / 2, new_width, new_height)
