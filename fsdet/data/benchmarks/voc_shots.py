"""The `vocsplit` shot lists of Kang et al. (2019; seed 0) and Wang et al. (2020; seeds 1-29)."""

import random
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from fsdet.data.folds import VOC_CLASSES
from fsdet.data.names import get_image_stem
from fsdet.data.shots import Shot, shuffle_shots
from fsdet.structures.samples import Sample
from fsdet.utils.errors import UserError
from fsdet.utils.io import read_lines

SHOT_COUNTS = (1, 2, 3, 5, 10)
SEEDS = range(30)
TRAINVAL_IMAGE_COUNT = 5011 + 11540  # VOC2007 and VOC2012


def get_shot_list_path(directory: Path, class_name: str, count: int, seed: int) -> Path:
    """Return the path in `directory` of the list with `count` shots of `class_name` for `seed`."""
    seed_directory = directory / f"seed{seed}" if seed else directory
    return seed_directory / f"box_{count}shot_{class_name}_train.txt"


def regenerate_shot_lists(
    trainval: Sequence[Sample], seed: int
) -> dict[tuple[str, int], list[str]]:
    """Return the image stems of the published lists of `seed`, by class name and shot count.

    `trainval` must be VOC2007 followed by VOC2012, each in the order of its split list.
    """
    generator = random.Random(seed)
    lists = {}
    for name in VOC_CLASSES:
        class_samples = [sample for sample in trainval if name in sample.labels]
        stems: list[str] = []
        for previous_count, count in pairwise((0, *SHOT_COUNTS)):
            missing_count = count - previous_count
            for sample in generator.sample(class_samples, missing_count):
                if missing_count > 0:
                    stems.append(sample.path.stem)
                    missing_count -= sample.labels.count(name)
            lists[name, count] = list(stems)
    return lists


def load_published_shots(
    trainval: Sequence[Sample], classes: Sequence[str], count: int, seed: int, directory: Path
) -> list[Shot]:
    """Return `count` boxes of `trainval` per class, from the lists in `directory` or regenerated.

    Difficult and repeated boxes count, as in the reference implementations. Those subsample
    surplus boxes without a seed; here `seed` determines the subsample.
    """
    samples_by_stem = {sample.path.stem: sample for sample in trainval}
    shots = []
    for name, stems in _load_shot_lists(trainval, classes, count, seed, directory).items():
        list_path = get_shot_list_path(directory, name, count, seed)
        missing = [stem for stem in stems if stem not in samples_by_stem]
        if missing:
            raise UserError(
                f"{list_path} names {', '.join(missing)}, not in the training set. The published "
                "lists need VOC2007 and VOC2012 trainval: add them, or set shot_source=drawn."
            )
        candidates = [
            Shot(samples_by_stem[stem], index)
            for stem in stems
            for index, label in enumerate(samples_by_stem[stem].labels)
            if label == name
        ]
        if len(candidates) < count:
            raise UserError(
                f"The images of {list_path} contain {len(candidates)} of {count} {name} boxes."
            )
        shots += shuffle_shots(candidates, seed)[:count]
    return shots


def _load_shot_lists(
    trainval: Sequence[Sample], classes: Sequence[str], count: int, seed: int, directory: Path
) -> dict[str, list[str]]:
    paths = {name: get_shot_list_path(directory, name, count, seed) for name in classes}
    missing = [path for path in paths.values() if not path.is_file()]
    if not missing:
        return {name: list(map(get_image_stem, read_lines(paths[name]))) for name in classes}
    if count not in SHOT_COUNTS or seed not in SEEDS or not set(classes) <= set(VOC_CLASSES):
        reason = "Lists were published for VOC's classes, 1, 2, 3, 5 or 10 shots, and seeds 0 to 29"
    elif seed == 0:
        reason = (
            "Seed 0 cannot be regenerated: run `fsdet download vocsplit`, or set data.shot_lists"
        )
    elif len(trainval) != TRAINVAL_IMAGE_COUNT:
        reason = "Regenerating it requires all of VOC2007 and VOC2012 trainval: download them"
    else:
        lists = regenerate_shot_lists(trainval, seed)
        return {name: lists[name, count] for name in classes}
    raise UserError(f"{missing[0]} does not exist. {reason}. Or set shot_source=drawn.")
