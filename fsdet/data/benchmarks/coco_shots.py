"""The `cocosplit` shot files of Kang et al. (2019; seed 0) and Wang et al. (2020; seeds 1-9)."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from fsdet.data.benchmarks.coco import FEW_SHOT_TRAINING_FILE
from fsdet.data.folds import COCO_CLASSES
from fsdet.data.formats.coco_json import drop_unused_mask
from fsdet.data.formats.json_files import explain_malformed
from fsdet.data.shots import Shot, ShotEntry, match_shots
from fsdet.structures.samples import Sample, to_box_array
from fsdet.utils.errors import UserError
from fsdet.utils.io import get_file_version, read_json
from fsdet.utils.memory import pause_garbage_collector

SHOT_COUNTS = (1, 2, 3, 5, 10, 30)
REGENERATED_SEEDS = range(1, 10)
MAX_ATTEMPTS = 10_000  # the published procedure never ends on a class that cannot reach K

# Class name → image name → boxes as x, y, width, height. Each level is in the file's order.
BoxIndex = Mapping[str, Mapping[str, list[list[float]]]]


def get_shot_file_path(directory: Path, class_name: str, count: int, seed: int) -> Path:
    """Return the path in `directory` of the file with `count` shots of `class_name` for `seed`."""
    name = f"full_box_{count}shot_{class_name}_trainval.json"
    # DeFRCN has a directory for seed 0 too, and TFA does not.
    is_at_top = seed == 0 and not (directory / "seed0" / name).is_file()
    return directory / name if is_at_top else directory / f"seed{seed}" / name


def load_coco_shots(
    trainval: Sequence[Sample], classes: Sequence[str], count: int, seed: int, directory: Path
) -> list[Shot]:
    """Return `count` boxes of `trainval` per class, from files in `directory` or regenerated."""
    paths = {name: get_shot_file_path(directory, name, count, seed) for name in classes}
    missing = [path for path in paths.values() if not path.is_file()]
    training_path = directory / "datasplit" / FEW_SHOT_TRAINING_FILE
    selection: BoxIndex
    if not missing:
        selection = {name: read_box_index(path).get(name, {}) for name, path in paths.items()}
    elif count not in SHOT_COUNTS or seed not in REGENERATED_SEEDS or not training_path.is_file():
        raise UserError(
            f"{missing[0]} does not exist. Only seeds 1 to 9 at 1, 2, 3, 5, 10 or 30 shots can be "
            f"regenerated, from {training_path}. Add the published cocosplit files, or set "
            "shot_source=drawn."
        )
    else:
        index = _read_cached_index(training_path, get_file_version(training_path))
        selection = regenerate_shots(index, count, seed)
    entries = [
        ShotEntry(image, name, to_box_array([x, y, x + width, y + height])[0])
        for name in classes
        for image, boxes in selection.get(name, {}).items()
        for x, y, width, height in boxes
    ]
    source = f"{directory}, at {count} shots and seed {seed},"
    return match_shots(source, entries, trainval, classes, count)


def regenerate_shots(index: BoxIndex, count: int, seed: int) -> BoxIndex:
    """Return the part of `index` that TFA's procedure selects for `count` shots and `seed`.

    One generator serves all classes and all of SHOT_COUNTS, so none of them can be skipped.
    """
    generator = random.Random(seed)
    selection = {}
    for name in (name for name in COCO_CLASSES if name in index):
        boxes_by_image = index[name]
        selected: dict[str, list[list[float]]] = {}
        for target_count in SHOT_COUNTS:
            if not _extend_selection(selected, boxes_by_image, target_count, generator):
                if target_count > count:
                    break
                raise UserError(
                    f"No set of images has exactly {target_count} boxes of {name}, as TFA's "
                    "procedure requires. Use the whole of COCO, or set shot_source=drawn."
                )
            if target_count == count:
                selection[name] = dict(selected)
    return selection


def _extend_selection(
    selected: dict[str, list[list[float]]],
    boxes_by_image: Mapping[str, list[list[float]]],
    target_count: int,
    generator: random.Random,
) -> bool:
    """Add whole images to `selected` until it has `target_count` boxes. Return whether it has."""
    images = list(boxes_by_image)
    box_count = sum(map(len, selected.values()))
    for _ in range(MAX_ATTEMPTS if len(images) >= target_count else 0):
        for image in generator.sample(images, target_count):
            boxes = boxes_by_image[image]
            if image not in selected and box_count + len(boxes) <= target_count:
                selected[image] = boxes
                box_count += len(boxes)
        if box_count == target_count:
            return True
    return False


@pause_garbage_collector()
def read_box_index(path: Path) -> BoxIndex:
    """Return the boxes of the COCO file at `path`, except for crowds.

    They are not repaired as a `Sample`'s are, since a dropped box would change TFA's draws.
    """
    document = read_json(path, drop_unused_mask)
    index: dict[str, dict[str, list[list[float]]]] = defaultdict(dict)
    with explain_malformed(path):
        image_names = {image["id"]: image["file_name"] for image in document["images"]}
        class_names = {category["id"]: category["name"] for category in document["categories"]}
        for annotation in document["annotations"]:
            if not annotation.get("iscrowd"):
                x, y, width, height = map(float, annotation["bbox"])
                boxes_by_image = index[class_names[annotation["category_id"]]]
                boxes = boxes_by_image.setdefault(image_names[annotation["image_id"]], [])
                boxes.append([x, y, width, height])
    return dict(index)


@lru_cache(maxsize=1)  # each seed and K of a sweep needs it
def _read_cached_index(path: Path, version: tuple[int, ...]) -> BoxIndex:
    return read_box_index(path)
