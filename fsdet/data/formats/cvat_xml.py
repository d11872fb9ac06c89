"""CVAT for images 1.1: one XML file for all images."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from fsdet.data.formats.annotations import Annotation, Entry, Shape
from fsdet.data.formats.geometry import convert_center_box, enclose_points, enclose_rotated_box
from fsdet.data.formats.values import parse_flag, parse_number, parse_pixels, parse_size
from fsdet.data.formats.xml_files import parse_xml
from fsdet.data.names import normalize_class_name
from fsdet.utils.errors import UserError
from fsdet.utils.io import MAX_FILE_BYTES

ROOT_TAG = "annotations"
CORNER_KEYS = ("xtl", "ytl", "xbr", "ybr")
CUBOID_KEYS = [
    f"{axis}{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br") for axis in "xy"
]


def read_cvat_entries(path: Path) -> list[Entry]:
    """Return an entry for each <image> of the XML file at `path`."""
    root = parse_xml(path, MAX_FILE_BYTES)
    if root.find("track") is not None:
        raise UserError("It holds video tracks. Export it as CVAT for images.")
    entries = []
    for image in root.findall("image"):
        subset, name = image.get("subset"), image.get("name", "")
        name = f"{subset}/{name}" if subset else name  # as a project's export stores it
        read = partial(_parse_image, image)
        entries.append(Entry(path, name, read, shares_file=True, split=subset))
    if not entries:
        raise UserError("Its <annotations> hold no <image>. Export it as CVAT for images.")
    return entries


def _parse_image(image: Element) -> Annotation:
    shapes: dict[object, Shape] = {}
    warnings = []
    for position, node in enumerate(image, 1):
        label = normalize_class_name(node.get("label", ""))
        if not label:
            raise UserError(f"Object {position} has no label. Give it a class.")
        owner = f"object {position} ({label})"
        if node.tag == "tag":
            warnings.append(f"The tag {label} has no box and was not used. Draw one if it should.")
            continue
        attributes = {child.get("name"): child.text for child in node.findall("attribute")}
        difficult = parse_flag(attributes.get("difficult"), f"difficult of {owner}")
        crowd = parse_flag(attributes.get("is_crowd"), f"is_crowd of {owner}")
        corners = _parse_corners(node, owner)
        # A group of outlines is one object in several pieces, as in CVAT's COCO export.
        group = node.get("group_id", "0") if node.tag in ("polygon", "mask") else "0"
        key = position if group == "0" else (group, label)
        if key in shapes:
            corners = enclose_points([*corners, *shapes[key].corners], owner)
        shapes[key] = Shape(label, corners, difficult, crowd)
    size = parse_size(image.get("width"), image.get("height"))
    return Annotation(list(shapes.values()), size, warnings=warnings)


def _parse_corners(node: Element, owner: str) -> Sequence[float]:
    def parse_attributes(*keys: str) -> list[float]:
        return parse_pixels([node.get(key) for key in keys], keys, owner)

    rotation = parse_number(node.get("rotation", 0), f"rotation of {owner}")
    if node.tag == "box":
        return enclose_rotated_box(parse_attributes(*CORNER_KEYS), rotation)
    if node.tag == "ellipse":
        x, y, x_radius, y_radius = parse_attributes("cx", "cy", "rx", "ry")
        corners = convert_center_box(x, y, 2 * x_radius, 2 * y_radius)
        return enclose_rotated_box(corners, rotation, ellipse=True)
    if node.tag == "mask":
        left, top, width, height = parse_attributes("left", "top", "width", "height")
        return [left, top, left + width, top + height]
    if node.tag == "cuboid":
        return enclose_points(parse_attributes(*CUBOID_KEYS), owner)
    if node.tag not in ("polygon", "polyline", "points", "skeleton"):
        raise UserError(f"The shape <{node.tag}> of {owner} is unknown. Draw it as a box.")
    coordinates = []
    for part in node.iter():
        if part.get("points") and part.get("outside") != "1":
            for point in part.attrib["points"].split(";"):
                coordinates += _parse_point(point, owner)
    return enclose_points(coordinates, owner)


def _parse_point(text: str, owner: str) -> list[float]:
    fields = text.split(",")
    if len(fields) == 4 and "." not in text:  # with decimal commas
        fields = [".".join(fields[:2]), ".".join(fields[2:])]
    if len(fields) != 2:
        raise UserError(f"A point of {owner} is {text!r}. Write x,y with decimal points.")
    return [parse_number(field, f"A point of {owner}") for field in fields]
