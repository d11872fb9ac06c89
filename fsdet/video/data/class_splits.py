"""The train, val and test classes of a data set, and the class overlap between data sets."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

import yaml

from fsdet.data.names import normalize_name
from fsdet.utils.errors import UserError
from fsdet.utils.io import read_json, read_text

SPLITS = ("train", "val", "test")
# Maps UCF101 class names to their HMDB51 equivalents. Ambiguous pairs, such as HandstandWalking and
# handstand, are omitted.
CLASS_SYNONYMS = {
    "Basketball": "shoot_ball",
    "Archery": "shoot_bow",
    "Biking": "ride_bike",
    "CliffDiving": "dive",
    "Diving": "dive",
    "GolfSwing": "golf",
    "HorseRiding": "ride_horse",
    "PullUps": "pullup",
    "PushUps": "pushup",
    "RockClimbingIndoor": "climb",
    "SoccerPenalty": "kick_ball",
    "WalkingWithDog": "walk",
}

ClassSplits = Mapping[str, Sequence[str]]


def normalize_class_name(name: str) -> str:
    """Return `name` without the case, spaces and punctuation that a directory name may alter."""
    return re.sub(r"[\s_,.'\[\]-]", "", normalize_name(name).casefold())


@cache
def load_builtin_splits() -> dict[str, ClassSplits]:
    """Return the class splits of class_splits.yaml, by data set name."""
    text = Path(__file__).with_suffix(".yaml").read_text("utf-8")
    return dict(yaml.load(text, yaml.BaseLoader))


def identify_dataset(classes: Collection[str]) -> str | None:
    """Return "hmdb51" or "ucf101" if over half of its classes and of `classes` are in common."""
    for name in ("hmdb51", "ucf101"):
        splits = load_builtin_splits()[name]
        builtin_classes = {label for split in SPLITS for label in splits[split]}
        common_count = len(builtin_classes.intersection(classes))
        if 2 * common_count > max(len(builtin_classes), len(classes)):
            return name
    return None


def read_class_splits(name_or_path: str) -> ClassSplits:
    """Return the classes of each split. `name_or_path` is a built-in name, or YAML or JSON."""
    builtin_splits = load_builtin_splits()
    if name_or_path in builtin_splits:
        return builtin_splits[name_or_path]
    path = Path(name_or_path).expanduser()
    if not path.is_file():
        raise UserError(
            f"class_splits must be a file or one of {', '.join(builtin_splits)}, "
            f"got {name_or_path}."
        )
    try:
        is_json = path.suffix.lower() == ".json"
        document = read_json(path) if is_json else yaml.load(read_text(path), yaml.BaseLoader)
        has_known_keys = document.keys() <= set(SPLITS)
        if not has_known_keys or not all(type(value) is list for value in document.values()):
            raise TypeError
        splits = {split: list(map(normalize_name, document.get(split, []))) for split in SPLITS}
    except (yaml.YAMLError, AttributeError, TypeError, RecursionError) as error:
        raise UserError(f"{path} must map train, val and test to lists of classes.") from error
    split_by_class: dict[str, str] = {}
    for split in SPLITS:
        for name in splits[split]:
            first_split = split_by_class.setdefault(normalize_class_name(name), split)
            if first_split != split:
                raise UserError(f"{path} lists {name} in {first_split} and in {split}. Remove one.")
    return splits


def find_shared_classes(base_classes: Iterable[str], novel_classes: Iterable[str]) -> list[str]:
    """Return the `base_classes` that match one of `novel_classes` by name or by synonym."""
    synonyms = {
        normalize_class_name(name): normalize_class_name(synonym)
        for name, synonym in CLASS_SYNONYMS.items()
    }

    def get_canonical_name(name: str) -> str:
        normalized = normalize_class_name(name)
        return synonyms.get(normalized, normalized)

    novel_names = {get_canonical_name(name) for name in novel_classes}
    return sorted({name for name in base_classes if get_canonical_name(name) in novel_names})
