"""The examples of PASCAL-5i: one for each class of each image that has a mask."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from fsdet.data.folds import FOLD_TABLES, VOC_CLASSES
from fsdet.data.image_io import read_header
from fsdet.data.names import get_image_stem
from fsdet.data.voc import find_year_directories
from fsdet.episodic.masks import list_mask_classes, read_mask
from fsdet.episodic.sampling import EpisodeSampler
from fsdet.utils.errors import UserError
from fsdet.utils.io import PathLike, read_lines
from fsdet.utils.progress import track

logger = logging.getLogger(__name__)

FOLDS = FOLD_TABLES["alphabetical"]
VOC_LIST_NAMES = {"train": "train", "test": "val"}
PUBLISHED_LIST_NAMES = {"train": "trn", "test": "val"}
SBD_DIRECTORIES = ("benchmark_RELEASE/dataset/cls", "SBD/dataset/cls", "SBD/cls", "cls")


@dataclass(frozen=True)
class Example:
    """One class, `label`, of one image."""

    label: str
    image_path: Path
    mask_path: Path


def get_split_classes(fold: int, split: str) -> tuple[str, ...]:
    """Return the base classes of `fold` if `split` is "train", or its novel classes if "test"."""
    if fold not in range(len(FOLDS)):
        raise UserError(f"fold must be in [0, {len(FOLDS) - 1}], got {fold}.")
    if split not in VOC_LIST_NAMES:
        raise UserError(f"split must be {' or '.join(VOC_LIST_NAMES)}, got {split!r}.")
    return tuple(name for name in VOC_CLASSES if (name in FOLDS[fold]) == (split == "test"))


def build_sampler(
    examples: list[Example], ways: int, shots: int, queries: int, episodes: int, seed: int
) -> EpisodeSampler:
    """Return an `EpisodeSampler` over `examples`, with each image as one group."""
    labels = [example.label for example in examples]
    image_names = [example.image_path.name for example in examples]
    return EpisodeSampler(
        labels, image_names, ways=ways, shots=shots, queries=queries, episodes=episodes, seed=seed
    )


class PascalDirectory:
    """The images and masks of VOC2012 if `root` contains it, and otherwise of VOC2007.

    `lists` is the directory of the published fold lists, which replace VOC's. Without it, classes
    are derived from the masks, and `small_objects` is passed to `list_mask_classes`.
    """

    def __init__(
        self, root: PathLike, lists: PathLike | None = None, small_objects: bool = True
    ) -> None:
        root = Path(root).expanduser()
        self.path = (find_year_directories(root) or [root])[-1]
        self.small_objects = small_objects
        self.list_directory = Path(lists).expanduser() if lists else None
        self.image_paths = _index_files_by_stem(self.path / "JPEGImages", ".jpg")
        self.sbd_mask_paths: dict[str, Path] = {}
        for parent in (self.path, self.path.resolve().parent, root):
            for name in SBD_DIRECTORIES:
                self.sbd_mask_paths |= _index_files_by_stem(parent / name, ".mat")
        self.sbd_mask_paths |= _index_files_by_stem(self.path / "SegmentationClassAug", ".png")
        # VOC's masks take precedence, since SBD's have no ignored boundary.
        voc_mask_paths = _index_files_by_stem(self.path / "SegmentationClass", ".png")
        self.mask_paths = self.sbd_mask_paths | voc_mask_paths
        if not self.image_paths or not self.mask_paths:
            raise UserError(
                f"{self.path} lacks JPEGImages or SegmentationClass. Use the output directory of "
                "`fsdet download voc`."
            )
        self._examples_by_split: dict[str, list[Example]] = {}

    def load_examples(self, fold: int, split: str) -> list[Example]:
        """Return the examples in `split` of the classes of `get_split_classes(fold, split)`."""
        classes = get_split_classes(fold, split)
        if split not in self._examples_by_split:
            self._examples_by_split[split] = self._read_split(split)
        split_examples = self._examples_by_split[split]
        examples = [example for example in split_examples if example.label in classes]
        missing_classes = sorted(set(classes) - {example.label for example in examples})
        if missing_classes:
            raise UserError(
                f"No {split} image in {self.path} contains {', '.join(missing_classes)}. Use the "
                "complete VOC data set."
            )
        return examples

    def _read_split(self, split: str) -> list[Example]:
        if self.list_directory:
            examples = self._read_published_examples(self.list_directory, split)
        else:
            examples = self._derive_examples(split)
        return sorted(set(examples), key=lambda example: (example.image_path.name, example.label))

    def _derive_examples(self, split: str) -> list[Example]:
        list_path = self._get_list_path(VOC_LIST_NAMES[split])
        stems = self._read_list_stems(VOC_LIST_NAMES[split])
        if split == "train":
            validation_stems = self._read_list_stems("val")
            common_stems = stems & validation_stems
            if common_stems:
                raise UserError(
                    f"{list_path} and val.txt both list {min(common_stems)}. Remove it from one."
                )
            # SBD also covers most of VOC2012's validation images, and none of VOC2007.
            stems |= (self.sbd_mask_paths.keys() & self.image_paths.keys()) - validation_stems
        examples = []
        for stem in track(sorted(stems), "Reading masks", len(stems)):
            if not self._has_image_and_mask(stem):
                raise UserError(
                    f"{list_path} lists {stem}, which lacks its image or its mask. Add the file, "
                    "or remove the line."
                )
            for label in self._read_mask_classes(stem, self.small_objects):
                examples.append(Example(label, self.image_paths[stem], self.mask_paths[stem]))
        return examples

    def _read_published_examples(self, directory: Path, split: str) -> list[Example]:
        labels_by_split = {
            split_name: read_published_lists(directory / list_name)
            for split_name, list_name in PUBLISHED_LIST_NAMES.items()
        }
        common_names = labels_by_split["train"].keys() & labels_by_split["test"].keys()
        if common_names:
            raise UserError(
                f"{directory} lists {min(common_names)} in both trn and val. Remove it from one."
            )
        labels_by_image = labels_by_split[split]
        examples = []
        missing_count = 0
        for name, labels in track(labels_by_image.items(), "Reading masks", len(labels_by_image)):
            stem = name if name in self.image_paths else name.removeprefix("2007_")
            if not self._has_image_and_mask(stem):
                missing_count += 1
                continue
            image_path, mask_path = self.image_paths[stem], self.mask_paths[stem]
            missing_labels = labels - set(self._read_mask_classes(stem, small_objects=True))
            if missing_labels:
                raise UserError(
                    f"{directory} lists {name} for {min(missing_labels)}, which {mask_path} does "
                    "not contain. Use the original lists and masks."
                )
            examples += [Example(label, image_path, mask_path) for label in labels]
        if missing_count:
            logger.info(
                f"{self.path} lacks the image or the mask of {missing_count} of the "
                f"{len(labels_by_image)} {split} images in {directory}, so the metrics are not "
                "those of the published set. That requires VOC2012, and SBD for training."
            )
        return examples

    def _has_image_and_mask(self, stem: str) -> bool:
        return stem in self.image_paths and stem in self.mask_paths

    def _read_mask_classes(self, stem: str, small_objects: bool) -> list[str]:
        mask = read_mask(self.mask_paths[stem])
        width, height, *_ = read_header(self.image_paths[stem])
        if mask.shape != (height, width):
            raise UserError(
                f"{self.mask_paths[stem]} is {mask.shape[1]}x{mask.shape[0]}, but its image is "
                f"{width}x{height}. Apply the same resizing and rotation to both."
            )
        return list_mask_classes(mask, small_objects=small_objects)

    def _get_list_path(self, list_name: str) -> Path:
        return self.path / "ImageSets" / "Segmentation" / f"{list_name}.txt"

    def _read_list_stems(self, list_name: str) -> set[str]:
        return {get_image_stem(line) for line in _read_list_file(self._get_list_path(list_name))}


def read_published_lists(directory: Path) -> dict[str, set[str]]:
    """Return each image's classes, from fold0.txt to fold3.txt in `directory`.

    A line has an image name and a mask value, as in `2007_000033__01`.
    """
    labels_by_image: dict[str, set[str]] = {}
    for fold in range(len(FOLDS)):
        path = directory / f"fold{fold}.txt"
        for line in _read_list_file(path):
            match = re.fullmatch(r"(\S+)__(\d\d?)", line)
            if not match or not 1 <= int(match[2]) <= len(VOC_CLASSES):
                raise UserError(
                    f"{path} has the invalid line {line[:80]!r}. The format is 2007_000033__01."
                )
            image_name, mask_value = match[1], int(match[2])
            labels_by_image.setdefault(image_name, set()).add(VOC_CLASSES[mask_value - 1])
    return labels_by_image


def _read_list_file(path: Path) -> list[str]:
    if not path.is_file():
        raise UserError(f"The list {path} does not exist. Use the published directory layout.")
    return read_lines(path)


def _index_files_by_stem(directory: Path, suffix: str) -> dict[str, Path]:
    return {path.stem: path for path in directory.glob("[!.]*") if path.suffix.lower() == suffix}
