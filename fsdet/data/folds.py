"""Base and novel class splits. Three different fold tables are known as Pascal-5i."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fsdet.utils.errors import UserError

VOC_CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle",
    "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person",
    "pottedplant", "sheep", "sofa", "train", "tvmonitor",
)  # fmt: skip
# In the order of their category ids.
COCO_CLASSES = (
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat",
    "traffic light", "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat", "dog",
    "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", "backpack", "umbrella",
    "handbag", "tie", "suitcase", "frisbee", "skis", "snowboard", "sports ball", "kite",
    "baseball bat", "baseball glove", "skateboard", "surfboard", "tennis racket", "bottle",
    "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple", "sandwich", "orange",
    "broccoli", "carrot", "hot dog", "pizza", "donut", "cake", "chair", "couch", "potted plant",
    "bed", "dining table", "toilet", "tv", "laptop", "mouse", "remote", "keyboard", "cell phone",
    "microwave", "oven", "toaster", "sink", "refrigerator", "book", "clock", "vase", "scissors",
    "teddy bear", "hair drier", "toothbrush",
)  # fmt: skip
# VOC's classes, under COCO's names.
COCO_NOVEL_CLASSES = (
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "boat", "bird", "cat",
    "dog", "horse", "sheep", "cow", "bottle", "chair", "couch", "potted plant", "dining table",
    "tv",
)  # fmt: skip
CLASS_SYNONYMS = {
    "airplane": "aeroplane",
    "motorcycle": "motorbike",
    "couch": "sofa",
    "tv": "tvmonitor",
    "people": "person",
}

_FOLD_1 = ("bird", "bus", "cow", "motorbike", "sofa")
_FOLD_4 = ("cat", "chair", "cow", "dog", "pottedplant")
FOLD_TABLES: dict[str, tuple[tuple[str, ...], ...]] = {
    # Folds 1 to 3 are the splits of the detection papers.
    "standard": (
        _FOLD_1,
        ("aeroplane", "bottle", "cow", "horse", "sofa"),
        ("boat", "cat", "motorbike", "sheep", "sofa"),
        _FOLD_4,
    ),
    # Some tutorials present this variant as the papers' table.
    "tvmonitor": (
        _FOLD_1,
        ("aeroplane", "bottle", "cow", "horse", "tvmonitor"),
        ("boat", "cat", "motorbike", "sofa", "tvmonitor"),
        _FOLD_4,
    ),
    # PASCAL-5i of few-shot segmentation.
    "alphabetical": tuple(VOC_CLASSES[start : start + 5] for start in range(0, 20, 5)),
    # MS-COCO's one split, of 60 base and 20 novel classes.
    "coco": (COCO_NOVEL_CLASSES,),
}


@dataclass(frozen=True)
class Fold:
    """A partition of the classes into `base` and `novel`."""

    base: tuple[str, ...]
    novel: tuple[str, ...]

    @property
    def classes(self) -> tuple[str, ...]:
        """All classes, in the class index order of the reference checkpoints."""
        return self.base + self.novel


def get_novel_classes(table: str, fold: int) -> tuple[str, ...]:
    """Return the novel classes of the 1-based `fold` in the fold table named `table`."""
    if table not in FOLD_TABLES:
        raise UserError(f"There is no fold table {table!r}. Choose {', '.join(FOLD_TABLES)}.")
    if not 1 <= fold <= len(FOLD_TABLES[table]):
        raise UserError(f"There is no fold {fold}. Choose 1 to {len(FOLD_TABLES[table])}.")
    return FOLD_TABLES[table][fold - 1]


def split_classes(classes: Collection[str], novel: Sequence[str]) -> Fold:
    """Return the fold with the `novel` classes, and all other `classes` as base classes."""
    missing = [name for name in novel if name not in classes]
    if missing:
        raise UserError(
            f"The training images contain 0 boxes of the novel classes {', '.join(missing)}. "
            f"Choose the novel classes among: {', '.join(sorted(classes))}."
        )
    base = tuple(sorted(set(classes) - set(novel)))
    if not base or not novel:
        raise UserError(
            "A run needs a base class and a novel class. Change the novel classes, or use a "
            "target-only config such as cdfsod."
        )
    return Fold(base, tuple(sorted(set(novel))))


def select_seen_classes(classes: Sequence[str], seen_classes: Collection[str]) -> list[str]:
    """Return those of `classes` that are among `seen_classes`, judging by their names."""

    def get_key(name: str) -> str:
        key = re.sub(r"[\s_-]", "", name.casefold())
        return CLASS_SYNONYMS.get(key, key).removesuffix("s")

    seen_keys = set(map(get_key, seen_classes))
    return [name for name in classes if get_key(name) in seen_keys]
