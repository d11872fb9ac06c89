"""PASCAL VOC's XML: one file for each image."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from fsdet.data.formats.annotations import MAX_IMAGE_LABEL_BYTES, Annotation, Entry, Shape
from fsdet.data.formats.geometry import convert_center_box, enclose_points, enclose_rotated_box
from fsdet.data.formats.values import parse_flag, parse_number, parse_pixels, parse_size
from fsdet.data.formats.xml_files import parse_xml
from fsdet.data.names import normalize_class_name
from fsdet.utils.errors import UserError

CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")


def build_voc_entry(path: Path) -> Entry:
    """Return the entry of the XML file at `path`, whose stem names the image."""
    return Entry(path, f"{path.stem}.jpg", partial(read_voc_xml, path))


def read_voc_xml(path: Path) -> Annotation:
    """Parse the XML file at `path`. Raises UserError if it is not in VOC's form."""
    root = parse_xml(path, MAX_IMAGE_LABEL_BYTES)
    if root.tag != "annotation":
        raise UserError(f"It starts with <{root.tag}>, not VOC's <annotation>. Export it as VOC.")
    if any(node.find("object") is not None for node in root):
        raise UserError("It has nested <object> tags. Put each directly under <annotation>.")
    objects = enumerate(root.findall("object"), 1)
    shapes = [_parse_object(node, position) for position, node in objects]
    size = parse_size(*_get_texts(root.find("size"), ("width", "height")))
    return Annotation(shapes, size, first_pixel=1)


def _parse_object(node: Element, position: int) -> Shape:
    # Direct children only: a person's <part> has a name and a box too.
    label = normalize_class_name(node.findtext("name", ""))
    if not label:
        raise UserError(f"Object {position} has no <name>. Give it a class.")
    difficult = parse_flag(node.findtext("difficult"), f"<difficult> of object {position}")
    return Shape(label, _parse_corners(node, f"object {position} ({label})"), difficult)


def _parse_corners(node: Element, owner: str) -> Sequence[float]:
    def parse_children(parent: Element | None, tags: Sequence[str]) -> list[float]:
        return parse_pixels(_get_texts(parent, tags), [f"<{tag}>" for tag in tags], owner)

    box = node.find("bndbox")
    if box is None and (polygon := node.find("polygon")) is not None:
        # As <x1>, <y1>, <x2>, ..., or as <pt> with <x> and <y>.
        xs, ys = ([child for child in polygon.iter() if child.tag[0] == axis] for axis in "xy")
        children = [child for pair in zip(xs, ys, strict=False) for child in pair]
        texts, names = [child.text for child in children], [f"<{c.tag}>" for c in children]
        return enclose_points(parse_pixels(texts, names, owner), owner)
    if box is None and (rotated := node.find("robndbox")) is not None:
        *center_box, angle = parse_children(rotated, ("cx", "cy", "w", "h", "angle"))
        return enclose_rotated_box(convert_center_box(*center_box), math.degrees(angle % math.pi))
    corners: Sequence[float] = parse_children(box, CORNER_TAGS)
    for attribute in node.iter("attribute"):  # CVAT's
        if attribute.findtext("name") == "rotation":
            degrees = parse_number(attribute.findtext("value", ""), f"The rotation of {owner}")
            corners = enclose_rotated_box(corners, degrees)
    return corners


def _get_texts(parent: Element | None, tags: Sequence[str]) -> list[str]:
    """Tag by tag, since ElementTree follows a path in Python, and a single tag in C."""
    return ["" if parent is None else parent.findtext(tag, "") for tag in tags]
