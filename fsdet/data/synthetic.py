"""Synthetic scenes in VOC's layout: 20 classes, which are 5 shapes in 4 colors."""

from itertools import product
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

import numpy as np
from PIL import Image, ImageDraw

from fsdet.data.formats.voc_xml import CORNER_TAGS
from fsdet.utils.io import write_atomically
from fsdet.utils.progress import track

COLORS = {
    "red": (215, 50, 45),
    "green": (45, 175, 70),
    "blue": (50, 95, 225),
    "yellow": (235, 205, 45),
}
# Each shape's radius at evenly spaced angles, starting at the top.
SHAPES = {
    "disc": [1.0] * 32,
    "triangle": [1.0] * 3,
    "star": [1.0, 0.42] * 5,
    "square": [0.5**0.5, 1.0] * 4,
    "ring": [1.0] * 32,
}
SCENE_CLASSES = {f"{color}_{shape}": (color, shape) for color, shape in product(COLORS, SHAPES)}
WIDTH, HEIGHT = 160, 128


def write_scenes(directory: Path, trainval: int, test: int, seed: int = 0) -> None:
    """Write `trainval` training and `test` test images, generated from `seed`, to `directory`.

    The split lists are written last, so that they mark a complete data set.
    """
    for name in ("JPEGImages", "Annotations"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    stems = [f"{index:06d}" for index in range(trainval + test)]
    for index, stem in enumerate(track(stems, "Generating scenes", len(stems))):
        image, objects = _generate_scene(index, np.random.default_rng([seed, index]))
        image.save(directory / "JPEGImages" / f"{stem}.jpg", quality=92)
        annotation = _build_annotation(stem, objects)
        annotation.write(directory / "Annotations" / f"{stem}.xml", encoding="utf-8")
    for split, split_stems in (("trainval", stems[:trainval]), ("test", stems[trainval:])):
        with write_atomically(directory / "ImageSets" / "Main" / f"{split}.txt") as temporary:
            temporary.write_text("".join(f"{stem}\n" for stem in split_stems))


def _generate_scene(
    scene_index: int, generator: np.random.Generator
) -> tuple[Image.Image, list[tuple[str, list[int]]]]:
    noise = generator.normal(generator.uniform(70, 170), 14, (4, 5, 3)).clip(0, 255)
    background = Image.fromarray(noise.astype(np.uint8))
    image = background.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
    names = list(SCENE_CLASSES)
    objects: list[tuple[str, list[int]]] = []
    # The first object cycles through the classes, so that even a small data set has them all.
    for class_index in (scene_index % len(names), *generator.integers(len(names), size=4)):
        size = (generator.uniform(30, 62) * generator.uniform(0.88, 1.12, 2)).astype(int)
        corner = generator.integers(0, (WIDTH, HEIGHT) - size)
        box = np.concatenate([corner, corner + size])
        if any((box[:2] < other[2:]).all() and (box[2:] > other[:2]).all() for _, other in objects):
            continue  # it overlaps an earlier object
        color, shape = SCENE_CLASSES[names[class_index]]
        fill = generator.normal(COLORS[color], 12).clip(0, 255).astype(int).tolist()
        image.paste(tuple(fill), box.tolist(), _render_mask(shape).resize(size.tolist()))
        objects.append((names[class_index], box.tolist()))
    return image, objects


def _render_mask(shape: str, side: int = 96) -> Image.Image:
    angles = np.linspace(0, 2 * np.pi, len(SHAPES[shape]), endpoint=False)
    points = np.stack([np.sin(angles), -np.cos(angles)], axis=1) * np.c_[SHAPES[shape]]
    points = (points - points.min(axis=0)) / np.ptp(points, axis=0) * side
    mask = Image.new("L", (side, side))
    canvas = ImageDraw.Draw(mask)
    canvas.polygon(points.ravel().tolist(), fill=255)
    if shape == "ring":
        canvas.circle((side / 2, side / 2), side * 0.3, fill=0)
    return mask


def _build_annotation(stem: str, objects: list[tuple[str, list[int]]]) -> ElementTree:
    root = Element("annotation")
    _add_children(root, filename=f"{stem}.jpg")
    _add_children(SubElement(root, "size"), width=WIDTH, height=HEIGHT, depth=3)
    for name, (x1, y1, x2, y2) in objects:
        node = SubElement(root, "object")
        _add_children(node, name=name, pose="Unspecified", truncated=0, difficult=0)
        corners = dict(zip(CORNER_TAGS, (x1 + 1, y1 + 1, x2, y2), strict=True))
        _add_children(SubElement(node, "bndbox"), **corners)
    return ElementTree(root)


def _add_children(parent: Element, **values: object) -> None:
    for tag, value in values.items():
        SubElement(parent, tag).text = str(value)
