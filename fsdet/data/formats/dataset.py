"""Reading a data set: the samples and problems of a split, or of all labels."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fsdet.data.formats.annotations import DatasetReader, Entry
from fsdet.data.formats.conversion import ConvertedSample, build_sample
from fsdet.data.formats.discovery import LabelDirectory
from fsdet.data.formats.orientation import LABEL_ORIENTATIONS
from fsdet.data.formats.split_names import normalize_split
from fsdet.data.formats.splits import SplitIndex
from fsdet.data.image_formats import describe_archive, describe_unsupported
from fsdet.data.names import get_image_stem, normalize_name, split_path
from fsdet.data.voc import find_year_directories
from fsdet.structures.samples import Problem, Sample
from fsdet.utils.errors import UserError
from fsdet.utils.memory import pause_garbage_collector
from fsdet.utils.progress import track

BOX_TOLERANCE = 1.5  # pixels: formats count from 0 or 1, and round


@dataclass
class Dataset:
    samples: list[Sample] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    origins: list[tuple[Entry, Sample]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # for the log, about how the split was chosen

    def __add__(self, other: "Dataset") -> "Dataset":
        return Dataset(
            self.samples + other.samples,
            list(dict.fromkeys(self.problems + other.problems)),
            self.origins + other.origins,
            self.notes + other.notes,
        )

    @property
    def has_errors(self) -> bool:
        return any(problem.severity == "error" for problem in self.problems)


class LabelSource:
    """The labels at `path`: a directory, one that holds VOC's years, or one label file.

    `label_orientation` says which pixels of images with an EXIF orientation were labelled:
    "upright", "stored", or "auto" to decide from the files. A `reader` replaces the built-in
    formats.
    """

    @pause_garbage_collector()
    def __init__(
        self, path: Path, label_orientation: str = "auto", reader: DatasetReader | None = None
    ) -> None:
        if not path.exists():
            raise UserError(f"{path} does not exist. Give the directory of the images and labels.")
        if label_orientation not in LABEL_ORIENTATIONS:
            raise UserError(
                f"label_orientation must be one of {', '.join(LABEL_ORIENTATIONS)}, "
                f"got {label_orientation!r}."
            )
        self.path = path
        self._readers = [
            _DirectoryReader(LabelDirectory(directory, reader), label_orientation)
            for directory in find_year_directories(path) or [path]
        ]

    @property
    def is_empty(self) -> bool:
        return not any(r.directory.entries or r.directory.problems for r in self._readers)

    @property
    def splits(self) -> list[str]:
        return sorted({name for reader in self._readers for name in reader.splits.names})

    def find_split(self, name: str) -> str | None:
        """Return the data's spelling of the split `name`, or None if it has no such split."""
        matches = [
            split for split in self.splits if normalize_split(split) == normalize_split(name)
        ]
        return name if name in matches else min(matches, default=None)

    @pause_garbage_collector()
    def read(self, split: str | None = None, *, require_images: bool = True) -> Dataset:
        """Read `split` in the order of its list, or with None every label.

        Without `require_images`, a label that declares its image's size needs no image file.
        """
        archives = [path for reader in self._readers for path in reader.directory.archives]
        if self.is_empty and archives:
            raise UserError(describe_archive(archives[0]))
        dataset = Dataset([], [p for reader in self._readers for p in reader.directory.problems])
        name = None if split is None else self.find_split(split)
        if split is not None and name is None and not dataset.problems:
            known = ", ".join(self.splits) or "none"
            raise UserError(f"{self.path} has no split {split}. Its splits: {known}.")
        for reader in self._readers:
            if split is None or name in reader.splits.names:
                dataset += reader.read(name, require_images)
        if dataset.has_errors:
            return dataset
        if not dataset.samples:
            scope = f"The {split} split of {self.path}" if split else str(self.path)
            raise UserError(
                f"{scope} holds no labels. Export them as VOC XML, COCO JSON, YOLO text, CVAT XML, "
                "LabelMe or Label Studio JSON, or CSV."
            )
        dataset.problems += _check_negatives(dataset.samples, self.path, split)
        return dataset


def read_dataset(path: Path, split: str | None = None, *, require_images: bool = True) -> Dataset:
    """Return `LabelSource.read` of the labels at `path`."""
    return LabelSource(path).read(split, require_images=require_images)


@pause_garbage_collector()
def read_label_file(
    path: Path, image_directories: Sequence[Path], label_orientation: str = "auto"
) -> Dataset:
    """Read the label file at `path` alone. It may list any of the images in `image_directories`."""
    if not path.is_file():
        raise UserError(f"{path} does not exist. Add it.")
    directory = LabelDirectory(path, image_directories=image_directories)
    if not directory.images:
        location = " and ".join(map(str, image_directories)) or "No image directory exists, so it"
        raise UserError(f"{location} holds none of the images of {path}. Add them.")
    if directory.problems:
        return Dataset([], directory.problems)
    if not directory.entries:
        raise UserError(f"{path} lists no image. Replace it with a COCO JSON file.")
    return _DirectoryReader(directory, label_orientation).read_entries(directory.entries, True)


class _DirectoryReader:
    def __init__(self, directory: LabelDirectory, label_orientation: str) -> None:
        self.directory, self.label_orientation = directory, label_orientation
        self.splits = SplitIndex(directory)
        # Splits overlap, and `check` reads all labels before each split.
        self._converted: dict[Entry, tuple[ConvertedSample, list[Problem]]] = {}

    def read(self, split: str | None, require_images: bool) -> Dataset:
        directory = self.directory
        entries, problems = (
            (directory.entries, []) if split is None else self.splits.select_entries(split)
        )
        dataset = self.read_entries(entries, require_images, problems + self.splits.problems)
        if split is None and not directory.problems:
            dataset.problems += self._list_unlabeled_images()
        return dataset

    def read_entries(
        self, entries: Sequence[Entry], require_images: bool, problems: Sequence[Problem] = ()
    ) -> Dataset:
        """Return the samples of `entries`, and their problems after the earlier `problems`."""
        directory, dataset = self.directory, Dataset([], list(problems))
        paired_images, assumed_upright = set(), []
        first_by_image: dict[Path, tuple[Entry, Sample]] = {}
        for entry in track(entries, "Reading labels", len(entries)):
            file, prefix = str(entry.file), f"{entry.name}: " if entry.shares_file else ""
            try:
                image = directory.find_image(entry)
                is_labeled_already = image in paired_images
                paired_images.add(image)
                if is_labeled_already and entry in directory.implicit_negatives:
                    continue
                if image is None or entry not in self._converted:
                    self._converted[entry] = self._convert_entry(entry, image, require_images)
                converted, shared_problems = self._converted[entry]
                sample = converted.sample
                first_entry, first_sample = first_by_image.setdefault(sample.path, (entry, sample))
                if first_entry is not entry and not _have_same_boxes(sample, first_sample):
                    raise UserError(
                        f"{first_entry.file} labels {sample.path} otherwise. Keep one of the two, "
                        "or give the one file or directory that counts."
                    )
            except UserError as error:
                dataset.problems.append(Problem(file, "error", f"{prefix}{error}"))
                continue
            dataset.origins.append((entry, first_sample))
            dataset.problems += shared_problems
            if first_entry is entry:
                dataset.samples.append(sample)
                dataset.problems += [
                    Problem(file, "warning", prefix + w) for w in converted.warnings
                ]
                if converted.is_orientation_assumed:
                    assumed_upright.append(sample.path)

        if assumed_upright:
            dataset.problems.insert(0, _describe_assumed_orientation(assumed_upright))
        return dataset

    def _convert_entry(
        self, entry: Entry, image: Path | None, require_image: bool
    ) -> tuple[ConvertedSample, list[Problem]]:
        annotation = entry.read()  # first, since a damaged file may be of any format
        if image is None and require_image:
            stem = get_image_stem(entry.name)
            for key in (stem, os.path.splitext(stem)[0]):
                if key in self.directory.unsupported_images:
                    raise UserError(describe_unsupported(self.directory.unsupported_images[key][0]))
            raise UserError(f"There is no image named {stem}. Add it, or remove the label.")
        path = image or entry.file.parent.joinpath(*split_path(entry.name))
        converted = build_sample(
            annotation, path, exists=image is not None, label_orientation=self.label_orientation
        )
        if image and len(self.directory.images[normalize_name(image.stem)]) > 1:
            root = self.directory.root
            root = root if image.is_relative_to(root) else root.absolute().parent
            relative_path = Path(os.path.relpath(image, root)).as_posix()
            sample = replace(converted.sample, relative_path=relative_path)
            converted = converted._replace(sample=sample)
        return converted, list(annotation.shared_problems)

    def _list_unlabeled_images(self) -> list[Problem]:
        paired_images = set(map(self.directory.find_image_or_none, self.directory.entries))
        images = sorted(path for paths in self.directory.images.values() for path in paths)
        advice = "It has no label and is left out. To use it as a negative, add an empty label."
        problems = [Problem(str(p), "warning", advice) for p in images if p not in paired_images]
        for stem, paths in self.directory.unsupported_images.items():
            if stem not in self.directory.images:  # a camera's raw file may lie beside its JPEG
                problems += [Problem(str(p), "warning", describe_unsupported(p)) for p in paths]
        return problems


def _describe_assumed_orientation(images: list[Path]) -> Problem:
    message = (
        f"Images with an EXIF rotation, this one included, whose labels do not tell whether the "
        f"upright or the stored pixels were labelled: {len(images)}. Their boxes were read as "
        "upright. Inspect them with `fsdet check --draw`, and give --label-orientation stored or "
        "upright (in a config, data.label_orientation)."
    )
    return Problem(str(images[0]), "warning", message)


def _check_negatives(samples: list[Sample], path: Path, split: str | None) -> list[Problem]:
    """An export that drops its shapes, such as polygons in a box format, leaves empty labels."""
    negative_count = sum(not sample.labels for sample in samples)
    if split is None and negative_count == len(samples):
        message = f"Its labels hold no box in any of the {len(samples)} images. Export them again."
        return [Problem(str(path), "error", message)]
    if 2 * negative_count <= len(samples):
        return []
    message = (
        f"{negative_count} of {len(samples)} images{f' of {split}' if split else ''} have empty "
        "labels, and are negatives. If they hold objects, export the labels again."
    )
    return [Problem(str(path), "warning", message)]


def _have_same_boxes(first: Sample, second: Sample) -> bool:
    def is_subset(part: Sample, whole: Sample) -> bool:
        for label, box in zip(part.labels, part.boxes, strict=True):
            distances = np.abs(whole.boxes[whole.match_classes([label])] - box).max(axis=1)
            if not (distances <= BOX_TOLERANCE).any():
                return False
        return True

    if len(first.labels) != len(second.labels):
        return False
    return is_subset(first, second) and is_subset(second, first)
