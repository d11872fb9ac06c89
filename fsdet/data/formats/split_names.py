"""The names that tools give to splits."""

import re
from collections.abc import Iterable

STANDARD_SPLITS = ("train", "val", "test", "trainval")
SYNONYMS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
# Such as train2017, instances_val and obj_train_data.
DECORATED_NAME = re.compile(
    r"(?:instances_|obj_|_?annotations_|labels_)?([a-z]+)\d*(?:_data|_annotations|_labels)?"
)


def normalize_split(name: str) -> str:
    """Return the one of STANDARD_SPLITS that `name` spells, or else `name` itself."""
    match = DECORATED_NAME.fullmatch(name.lower())
    core = SYNONYMS.get(match[1], match[1]) if match else None
    return core if core and core in STANDARD_SPLITS else name


def find_split_name(names: Iterable[str]) -> str | None:
    """Return the standard split that the first matching one of `names` spells, if any."""
    return next((split for split in map(normalize_split, names) if split in STANDARD_SPLITS), None)
