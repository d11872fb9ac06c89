"""Label Studio's JSON and JSON-MIN exports: a list of tasks, with coordinates in percent."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fsdet.data.formats.annotations import Annotation, Entry, Shape
from fsdet.data.formats.geometry import convert_center_box, enclose_points, enclose_rotated_box
from fsdet.data.formats.values import parse_number, parse_size
from fsdet.data.names import normalize_class_name
from fsdet.utils.errors import UserError

FORMAT_NAME = "Label Studio"
LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "brushlabels", "labels")
LOCAL_FILES_PREFIX = "?d="

# A result's value together with its image's size, as JSON-MIN stores it.
Region = dict[str, Any]


def matches_document(document: Any) -> bool:
    """Return whether the parsed JSON `document` is in this format."""
    if not isinstance(document, list):
        return False
    return any(
        isinstance(task, dict) and ({"data", "annotations"} <= task.keys() or _is_minimal(task))
        for task in document
    )


def build_entries(path: Path, document: Sequence[Mapping[str, Any]]) -> list[Entry]:
    """Return an entry for each annotated task of `document`, the content of the file at `path`."""
    entries = []
    for task in document:
        submissions = [
            submission
            for submission in task.get("annotations", [])
            if not submission.get("was_cancelled")
        ]
        warnings = []
        if submissions:
            chosen = max(reversed(submissions), key=lambda item: bool(item.get("ground_truth")))
            regions = _collect_regions(chosen["result"])
            if len(submissions) > 1:
                warnings.append(
                    f"It has {len(submissions)} annotations. The ground truth, or else the last "
                    "one, was used."
                )
        elif _is_minimal(task):
            regions = _collect_minimal_regions(task)
        else:
            continue  # skipped, or not labelled yet
        name = _get_image_name(task.get("data", task))
        try:
            annotation = _parse_regions(regions, warnings)
        except UserError as error:
            raise UserError(f"{name}: {error}") from error
        entries.append(_build_entry(path, name, annotation))
    return entries


def _build_entry(path: Path, name: str, annotation: Annotation) -> Entry:
    return Entry(path, name, lambda: annotation, shares_file=True)


def _is_minimal(task: Mapping[str, Any]) -> bool:
    if "data" in task:
        return False
    return {"annotation_id", "annotator"} <= task.keys() or bool(_collect_minimal_regions(task))


def _collect_minimal_regions(task: Mapping[str, Any]) -> list[Region]:
    """Each key that holds regions is the name of a control in the labelling interface."""
    return [
        item
        for value in task.values()
        if isinstance(value, list)
        for item in value
        if isinstance(item, dict) and "original_width" in item
    ]


def _collect_regions(results: Sequence[Mapping[str, Any]]) -> list[Region]:
    """A shape and its label may be two results with one id."""
    regions: dict[object, Region] = {}
    for index, result in enumerate(results):
        size = {key: result[key] for key in ("original_width", "original_height") if key in result}
        regions.setdefault(result.get("id", index), {}).update(result.get("value", {}) | size)
    return list(regions.values())


def _get_image_name(data: Mapping[str, Any]) -> str:
    """The labelling interface names the field, which by default is `image`."""
    texts = [value for value in data.values() if isinstance(value, str)]
    url = str(data.get("image") or next((text for text in texts if "/" in text), texts[0]))
    return url.rpartition(LOCAL_FILES_PREFIX)[2].partition("?")[0]


def _parse_regions(regions: Sequence[Region], warnings: list[str]) -> Annotation:
    sizes = [parse_size(r.get("original_width"), r.get("original_height")) for r in regions]
    size = max(sizes, default=(0, 0))
    shapes = []
    for position, region in enumerate(regions, 1):
        if "rle" in region:
            raise UserError(f"Object {position} is a brush mask. Draw it as a box or a polygon.")
        if not region.keys() & {"points", "height", "radiusX"}:
            warnings.append(f"Result {position} has no box and was not used.")
            continue
        labels = {normalize_class_name(name) for key in LABEL_KEYS for name in region.get(key, [])}
        if len(labels) != 1:
            raise UserError(f"Object {position} has {len(labels)} labels. Give it one class.")
        label = labels.pop()
        shapes.append(Shape(label, _parse_corners(region, size, f"object {position} ({label})")))
    return Annotation(shapes, size, is_normalized=True, warnings=warnings)


def _parse_corners(region: Region, size: tuple[float, float], owner: str) -> list[float]:
    """Return the enclosing box as fractions of the image."""
    if "points" in region:
        values = [value for point in region["points"] for value in point]
        return enclose_points([parse_number(v, f"A point of {owner}") / 100 for v in values], owner)

    degrees = parse_number(region.get("rotation") or 0, f"rotation of {owner}")
    if degrees and min(size) <= 0:
        raise UserError(f"{owner} is rotated, but has no original_width. Export it again.")
    # A rotation keeps lengths in pixels, not in percent.
    scales = (size if degrees else (1, 1)) * 2
    is_ellipse = "radiusX" in region
    keys = ("x", "y", "radiusX", "radiusY") if is_ellipse else ("x", "y", "width", "height")
    x, y, width, height = (
        parse_number(region[key], f"{key} of {owner}") / 100 * scale
        for key, scale in zip(keys, scales, strict=True)
    )
    if is_ellipse:
        width, height = 2 * width, 2 * height
    else:  # a rectangle rotates clockwise about its top left corner
        cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        x += (width * cosine - height * sine) / 2
        y += (width * sine + height * cosine) / 2
    box = enclose_rotated_box(convert_center_box(x, y, width, height), degrees, ellipse=is_ellipse)
    return [edge / scale for edge, scale in zip(box, scales, strict=True)]
