"""The JSON of LabelMe and X-AnyLabeling: one file for each image."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fsdet.data.formats.annotations import Annotation, Entry, Shape
from fsdet.data.formats.geometry import convert_center_box, enclose_points
from fsdet.data.formats.values import parse_flag, parse_number, parse_size
from fsdet.data.names import normalize_class_name
from fsdet.utils.errors import UserError

FORMAT_NAME = "LabelMe"


def matches_document(document: Any) -> bool:
    """Return whether the parsed JSON `document` is in this format."""
    return isinstance(document, dict) and {"shapes", "imagePath"} <= document.keys()


def build_entries(path: Path, document: Mapping[str, Any]) -> list[Entry]:
    """Return the one entry of `document`, the content of the file at `path`."""
    # Parsed now, so that no entry keeps the copy of the image that the file may embed.
    annotation = _parse_document(document)
    # The stem pairs it: after renaming both files, imagePath is stale.
    suffix = Path(document["imagePath"] or "").suffix or ".jpg"
    return [Entry(path, f"{path.stem}{suffix}", lambda: annotation)]


def _parse_document(document: Mapping[str, Any]) -> Annotation:
    shapes: dict[object, Shape] = {}
    point_count = 0
    for position, item in enumerate(document["shapes"], 1):
        label = normalize_class_name(str(item.get("label") or ""))
        if not label:
            raise UserError(f"Object {position} has no label. Give it a class.")
        shape_type = item.get("shape_type") or "polygon"
        if shape_type == "point":  # a keypoint of another shape
            point_count += 1
            continue
        owner = f"object {position} ({label})"
        corners = _parse_corners(item["points"], shape_type, owner)
        # A group of outlines is one object in several pieces, as in LabelMe's COCO export.
        group = item.get("group_id") if shape_type in ("polygon", "mask") else None
        key = position if group is None else (group, label)
        if key in shapes:
            corners = enclose_points([*corners, *shapes[key].corners], owner)
        difficult = item.get("difficult") or (item.get("flags") or {}).get("difficult")
        shapes[key] = Shape(label, corners, parse_flag(difficult, f"difficult of {owner}"))
    warnings = [f"Its {point_count} single points have no box and were not used."]
    size = parse_size(document.get("imageWidth"), document.get("imageHeight"))
    return Annotation(list(shapes.values()), size, warnings=warnings if point_count else [])


def _parse_corners(points: Sequence[Sequence[Any]], shape_type: str, owner: str) -> list[float]:
    coordinates = [
        parse_number(value, f"A point of {owner}") for point in points for value in point
    ]
    if shape_type == "circle" and len(coordinates) == 4:  # the center, and a point on the edge
        diameter = 2 * math.dist(coordinates[:2], coordinates[2:])
        return convert_center_box(coordinates[0], coordinates[1], diameter, diameter)
    return enclose_points(coordinates, owner)
