"""The lines of YOLO's text files: their fields, and whether a long one holds keypoints."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from fsdet.data.formats.annotations import MAX_IMAGE_LABEL_BYTES
from fsdet.data.formats.geometry import convert_center_box
from fsdet.data.formats.values import parse_number
from fsdet.utils.io import check_file_size, read_text

BOX_VALUE_COUNT = 4
SEPARATOR = re.compile(r",?[\s;|][\s;|,]*")  # a comma between digits is not one
KEYPOINT_MARGIN = 1.2  # times the box's size, since a keypoint may lie just outside


def looks_like_labels(path: Path) -> bool:
    """Return whether the text file at `path` starts with a class and four numbers."""
    with path.open("rb") as file:
        return bool(re.match(rb"\W*\S+([ \t,;|]+[-+.\de]+){4}", file.read(256)))


def read_rows(path: Path) -> Iterator[tuple[int, float, list[float]]]:
    """Yield the line number, class index and further values of each line of the file at `path`."""
    check_file_size(path, MAX_IMAGE_LABEL_BYTES)
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        fields = [field for field in SEPARATOR.split(line) if field]
        if len(fields) == 1:
            fields = [field for field in fields[0].split(",") if field]
        if fields:
            description = f"A value in line {line_number}"
            class_index, *values = (parse_number(field, description) for field in fields)
            yield line_number, class_index, values


def has_visibility_flags(values: Sequence[float]) -> bool:
    """Return whether `values` after a box are triples of x, y and a visibility of 0, 1 or 2."""
    keypoints = values[BOX_VALUE_COUNT:]
    return len(keypoints) % 3 == 0 and set(keypoints[2::3]) <= {0, 1, 2}


def resembles_keypoints(values: Sequence[float]) -> bool:
    """Return whether `values` fit a box with keypoints at least as well as a polygon."""
    x, y, width, height = values[:BOX_VALUE_COUNT]
    has_flags = has_visibility_flags(values)
    if has_flags and 2 in values[BOX_VALUE_COUNT + 2 :: 3]:
        return True  # no coordinate is 2
    corners = convert_center_box(x, y, width, height)
    if min(corners) < -0.05 or max(corners) > 1.05:
        return False

    stride = 3 if has_flags or len(values) % 2 else 2
    keypoints = zip(values[4::stride], values[5::stride], strict=False)
    left, top, right, bottom = convert_center_box(
        x, y, KEYPOINT_MARGIN * width, KEYPOINT_MARGIN * height
    )
    is_inside = all(
        (left <= point_x <= right and top <= point_y <= bottom) or max(point_x, point_y) <= 0
        for point_x, point_y in keypoints  # an unlabelled one is at 0, 0
    )
    return is_inside and (stride == 3 or not _is_convex_polygon(values))


def _is_convex_polygon(values: Sequence[float]) -> bool:
    """Rotated boxes are, and keypoints after a center and a size rarely are. A triangle is no
    evidence."""
    points = [complex(x, y) for x, y in zip(values[::2], values[1::2], strict=True)]
    edges = [points[index] - points[index - 1] for index in range(len(points))]
    turns = [(edges[index - 1].conjugate() * edges[index]).imag for index in range(len(edges))]
    return len(points) > 3 and (min(turns) > 0 or max(turns) < 0)
