"""YOLO's text: one file for each image, with a line for each object."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

from fsdet.data.formats.annotations import Annotation, Entry, Shape
from fsdet.data.formats.geometry import convert_center_box, enclose_points
from fsdet.data.formats.yolo_lines import (
    BOX_VALUE_COUNT,
    has_visibility_flags,
    read_rows,
    resembles_keypoints,
)
from fsdet.data.formats.yolo_project import YoloProject
from fsdet.utils.errors import UserError

MAX_FRACTION = 1.5  # a box may overhang its image, but not by more
MAX_INSPECTED_LINES = 1000


class YoloReader:
    """Parses the label files `paths` of `project`."""

    def __init__(self, project: YoloProject, paths: Sequence[Path]) -> None:
        self.project, self.paths = project, paths

    def list_entries(self) -> list[Entry]:
        """Return an entry for each label file, whose stem names the image."""
        return [Entry(path, f"{path.stem}.jpg", partial(self._read, path)) for path in self.paths]

    def _read(self, path: Path) -> Annotation:
        classes = self.project.get_class_list(path.parent)
        shapes, warnings = [], []
        for line_number, class_index, values in read_rows(path):
            label = classes.get_name(class_index)
            if not label:
                raise UserError(
                    f"Line {line_number} has class {class_index:g}, which "
                    f"{classes.file or 'no list'} does not name. Classes count from 0. Correct "
                    "the line or the list."
                )
            if len(values) < BOX_VALUE_COUNT:
                raise UserError(f"Line {line_number} is too short. Write: class x y width height.")
            if len(values) == BOX_VALUE_COUNT + 1:
                warnings = ["Its lines have a sixth number, such as a score, which was not used."]
                values = values[:BOX_VALUE_COUNT]
            if len(values) > BOX_VALUE_COUNT and (classes.task or self._inferred_task) == "pose":
                values = values[:BOX_VALUE_COUNT]
            if len(values) > BOX_VALUE_COUNT and not classes.task and not self._inferred_task:
                raise UserError(
                    f"Line {line_number} is ambiguous: it may be a box with keypoints, or a "
                    "polygon. In data.yaml, give kpt_shape for keypoints, or `task: segment` for "
                    "polygons."
                )
            shapes.append(Shape(label, _compute_corners(values, line_number)))
        return Annotation(
            shapes, is_normalized=True, warnings=warnings, shared_problems=classes.problems
        )

    @cached_property
    def _inferred_task(self) -> str | None:
        """What the long lines hold: "pose", "segment", or None if they may be either.

        One line proves little, so the data set decides: all its keypoint lines have one length.
        """
        rows: list[list[float]] = []
        for path in self.paths:
            with suppress(UserError):  # reading its entry reports it
                rows += [row for _, _, row in read_rows(path) if len(row) > BOX_VALUE_COUNT + 1]
            if len(rows) > MAX_INSPECTED_LINES:
                break
        keypoint_rows = [row for row in rows if resembles_keypoints(row)]
        if 2 * len(keypoint_rows) < len(rows):
            return "segment"
        if all(map(has_visibility_flags, rows)):
            return "pose"
        return None if len({len(row) for row in rows}) == 1 else "segment"


def _compute_corners(values: Sequence[float], line_number: int) -> list[float]:
    largest = max(values, key=abs)
    if abs(largest) > MAX_FRACTION:
        raise UserError(
            f"Line {line_number} has the value {largest:g}. Write fractions of the image's size, "
            "and for keypoints give data.yaml its kpt_shape."
        )
    if len(values) == BOX_VALUE_COUNT:
        return convert_center_box(*values)
    return enclose_points(values, f"Line {line_number}")  # a polygon, or a rotated box's corners
