"""COCO's JSON: one file for all images."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fsdet.data.formats.annotations import Annotation, Entry, Shape
from fsdet.data.formats.geometry import enclose_points, enclose_rotated_box
from fsdet.data.formats.values import parse_flag, parse_number, parse_pixels, parse_size
from fsdet.data.names import normalize_class_name, normalize_name
from fsdet.utils.errors import UserError

FORMAT_NAME = "COCO"


def matches_document(document: Any) -> bool:
    """Return whether the parsed JSON `document` is in this format."""
    return isinstance(document, dict) and {"images", "annotations"} <= document.keys()


def drop_unused_mask(item: dict[str, Any]) -> dict[str, Any]:
    """An `object_hook` that removes the mask of an annotation with a box, to save memory."""
    if "image_id" in item and item.get("bbox"):
        item.pop("segmentation", None)
    return item


def normalize_id(value: Any) -> str:
    """Return one spelling of an id that tools write as 7, 7.0 or "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def build_entries(path: Path, document: Mapping[str, Any]) -> list[Entry]:
    """Return an entry for each image of `document`, the content of the file at `path`."""
    images = _index_by_id(document["images"], "images")
    class_names = {
        category_id: normalize_class_name(str(category["name"] or ""))
        for category_id, category in _index_by_id(document["categories"], "categories").items()
    }
    objects: dict[str, list[dict[str, Any]]] = {image_id: [] for image_id in images}
    for annotation in document["annotations"]:
        image_id = normalize_id(annotation["image_id"])
        if image_id not in objects:
            raise UserError(
                f"An annotation has image_id {image_id}, which no image has. Add the image."
            )
        objects[image_id].append(annotation)
    return [
        Entry(
            path,
            normalize_name(image["file_name"]),
            partial(_parse_image, image, objects[image_id], class_names),
            shares_file=True,
            image_id=image_id,
            categories=class_names,
        )
        for image_id, image in images.items()
    ]


def _index_by_id(items: Sequence[Mapping[str, Any]], section: str) -> dict[str, Mapping[str, Any]]:
    by_id: dict[str, Mapping[str, Any]] = {}
    for item in items:
        if by_id.setdefault(normalize_id(item["id"]), item) != item:
            raise UserError(f"Two of its {section} have the id {item['id']}. Make the ids unique.")
    return by_id


def _parse_image(
    image: Mapping[str, Any], objects: Sequence[dict[str, Any]], class_names: Mapping[str, str]
) -> Annotation:
    shapes = [
        _parse_object(annotation, position, class_names)
        for position, annotation in enumerate(objects, 1)
    ]
    return Annotation(shapes, parse_size(image.get("width"), image.get("height")))


def _parse_object(
    annotation: dict[str, Any], position: int, class_names: Mapping[str, str]
) -> Shape:
    category_id = normalize_id(annotation.get("category_id"))
    label = class_names.get(category_id)
    if not label:
        raise UserError(
            f"Object {position} has category_id {category_id}, which has no name. Add one."
        )
    owner = f"object {position} ({label})"
    attributes = annotation.get("attributes")
    attributes = attributes if isinstance(attributes, dict) else {}
    crowd = parse_flag(annotation.get("iscrowd"), f"iscrowd of {owner}")
    if "occluded" in attributes:  # CVAT marks every brushed mask as a crowd
        crowd = parse_flag(attributes.get("is_crowd"), f"is_crowd of {owner}")
    fields = annotation | attributes
    difficult = any(
        parse_flag(fields.get(key), f"{key} of {owner}") for key in ("ignore", "difficult")
    )
    rotation = parse_number(attributes.get("rotation") or 0, f"rotation of {owner}")
    corners = enclose_rotated_box(_parse_corners(annotation, owner), rotation)
    area = annotation.get("area")
    has_area = isinstance(area, int | float) and 0 < area < math.inf  # some tools write 0
    return Shape(label, corners, difficult, crowd, area if has_area else None)


def _parse_corners(annotation: Mapping[str, Any], owner: str) -> list[float]:
    box, polygons = annotation.get("bbox"), annotation.get("segmentation")
    if not box and isinstance(polygons, list) and polygons:
        coordinates = []
        for polygon in polygons:
            coordinates += polygon if isinstance(polygon, list) else [polygon]
        return enclose_points([parse_number(v, f"A point of {owner}") for v in coordinates], owner)
    if not isinstance(box, list) or len(box) != 4:
        raise UserError(f"bbox of {owner} is {box!r}. Write [x, y, width, height].")
    x, y, width, height = parse_pixels(box, ["bbox"] * 4, owner)
    if annotation.get("bbox_mode", 1) not in (1, "XYWH_ABS"):
        raise UserError(f"{owner} has detectron2's bbox_mode. Write [x, y, width, height] without.")
    return [x, y, x + width, y + height]
