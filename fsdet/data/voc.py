"""The directory layout of PASCAL VOC, and its split lists."""

import re
from collections import defaultdict
from pathlib import Path

from fsdet.data.image_formats import IMAGE_SUFFIXES
from fsdet.data.names import get_image_stem
from fsdet.utils.io import read_lines

YEAR_DIRECTORIES = ("VOC2007", "VOC2012")
COMP_FILE = re.compile(r"comp\d_(?:[0-9a-f-]{36}_)?det_[a-z]+_(.+)\.txt")  # one class's detections
FLAGGED_LINE = re.compile(r"(.*\S)\s+(-1|0|1)")  # an image, and whether it holds the list's class


def find_year_directories(root: Path) -> list[Path]:
    """Return `VOC2007` and `VOC2012` under `root`, with or without the archives' `VOCdevkit`."""
    for parent in (root, root / "VOCdevkit"):
        directories = [parent / name for name in YEAR_DIRECTORIES if (parent / name).is_dir()]
        if directories:
            return directories
    return []


class SplitLists:
    """The lists in `ImageSets/Main` of `directory`, by split.

    Lists per class, such as cat_train.txt, count only for a split that has no list of its own.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        paths = {path.stem: path for path in sorted(directory.glob("ImageSets/Main/*.txt"))}
        self.files: dict[str, list[Path]] = defaultdict(list)
        self._per_class_splits = set()
        for name, path in paths.items():
            class_name, _, split = name.rpartition("_")
            if class_name and split in paths:
                continue
            if class_name and _has_flags(read_lines(path), per_class=True):
                self._per_class_splits.add(split)
                self.files[split].append(path)
            else:
                self.files[name].append(path)

    def read_stems(self, split: str) -> dict[str, Path]:
        """Return the image stems of `split` in their listed order, each with its list file."""
        stems: dict[str, Path] = {}
        for path in self.files.get(split, []):
            lines = read_lines(path)
            if _has_flags(lines, per_class=split in self._per_class_splits):
                lines = [line.rsplit(maxsplit=1)[0] for line in lines]
            stems |= dict.fromkeys(map(get_image_stem, lines), path)
        if split in self._per_class_splits and split in ("val", "test"):
            # VoTT splits each class by itself, so an image with two classes can be on both sides.
            training_stems = self.read_stems("train")
            stems = {stem: path for stem, path in stems.items() if stem not in training_stems}
        return stems


def find_split_lists(root: Path) -> list[SplitLists]:
    """Return the lists of `root`, or else those one or two directories down, as in a repository."""
    for pattern in ("ImageSets/Main", "[!.]*/ImageSets/Main", "[!.]*/[!.]*/ImageSets/Main"):
        candidates = [SplitLists(path.parent.parent) for path in sorted(root.glob(pattern))]
        split_lists = [lists for lists in candidates if lists.files]
        if split_lists:
            return split_lists
    return []


def _has_flags(lines: list[str], per_class: bool) -> bool:
    """Return whether all `lines` end in a flag. In a plain list, `photo 1` may be a stem."""
    if not all(FLAGGED_LINE.fullmatch(line) for line in lines):
        return False
    rows = (line.rsplit(maxsplit=1) for line in lines)
    return per_class or any(
        flag == "-1" or Path(name).suffix.lower() in IMAGE_SUFFIXES for name, flag in rows
    )
