"""Detection files: fsdet's JSON, COCO's results JSON, and VOC's `comp4` text files."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fsdet.data.folds import VOC_CLASSES
from fsdet.data.formats.coco_json import normalize_id
from fsdet.data.formats.dataset import Dataset
from fsdet.data.names import get_image_stem, normalize_class_name, split_path
from fsdet.data.video_io import is_video
from fsdet.data.voc import COMP_FILE
from fsdet.structures.detections import Detections
from fsdet.structures.samples import list_class_names
from fsdet.utils.errors import UserError
from fsdet.utils.io import read_json, read_lines, write_json

ImageKey = str | int  # a name, or COCO's numeric image_id
ParsedDetection = tuple[ImageKey, str, Sequence[float]]  # image, label, [score, x1, y1, x2, y2]


def write_detections(
    path: Path,
    named_detections: Sequence[tuple[str, Detections]],
    videos: Mapping[str, Sequence[Detections]] | None = None,
) -> None:
    """Write `named_detections`, pairs of an image name and its detections, to `path` as JSON.

    `videos` has the detections of each frame, by the name of the video.
    """
    entries: list[dict[str, Any]] = []
    for name, detections in named_detections:
        entries += _build_entries({"image": name}, detections)
    for name, frames in (videos or {}).items():
        for frame_index, detections in enumerate(frames):
            entries += _build_entries({"image": name, "frame": frame_index}, detections)
    write_json(path, entries, indent=None)


def _build_entries(source: Mapping[str, Any], detections: Detections) -> Iterator[dict[str, Any]]:
    for box, score, label, _, mask in detections:
        entry = {**source, "label": label, "score": score, "box": box.tolist()}
        yield entry if mask is None else entry | {"segmentation": mask.to_json()}


def read_detections(path: Path, dataset: Dataset) -> list[Detections]:
    """Return the detections at `path` for each sample of `dataset`, in float64 to keep them exact.

    `path` is a JSON file, a `comp4` text file, or a directory of text files.
    """
    image_index = _ImageIndex(dataset, path)
    if path.is_dir() or path.suffix == ".txt":
        entries = _read_text_detections(path)
    else:
        entries = _read_json_detections(path, _get_categories(dataset))
    entries_by_sample: list[list[ParsedDetection]] = [[] for _ in dataset.samples]
    for entry in entries:
        entries_by_sample[image_index.find_sample_index(entry[0])].append(entry)
    return [_stack_detections(sample_entries) for sample_entries in entries_by_sample]


def _stack_detections(entries: Sequence[ParsedDetection]) -> Detections:
    labels = [label for _, label, _ in entries]
    table = np.array([values for _, _, values in entries], dtype=np.float64).reshape(-1, 5)
    return Detections(table[:, 1:], table[:, 0], labels)


def _get_categories(dataset: Dataset) -> dict[str, str]:
    """Map each COCO `category_id` to a class name. Empty if `dataset` leaves that ambiguous."""
    entries = [entry for entry, _ in dataset.origins]
    categories_by_file = {entry.file: entry.categories for entry in entries}
    tables = [table for table in categories_by_file.values() if table]
    if tables:
        return tables[0] if all(table == tables[0] for table in tables) else {}
    if any(entry.shares_file or entry.file.suffix.lower() != ".xml" for entry in entries):
        return {}
    # A subset of VOC may lack a class, which must not shift the IDs of the others.
    labelled = list_class_names(dataset.samples)
    classes = VOC_CLASSES if set(labelled) <= set(VOC_CLASSES) else labelled
    return {str(category_id): name for category_id, name in enumerate(classes, 1)}


class _ImageIndex:
    """Maps the image keys of the detection file at `path` to sample indices of `dataset`."""

    def __init__(self, dataset: Dataset, path: Path) -> None:
        self.path = path
        sample_indices = {sample: index for index, sample in enumerate(dataset.samples)}
        stems = [get_image_stem(sample.name) for sample in sample_indices]
        stem_keys = [(stem, index) for index, stem in enumerate(stems)]
        id_keys = {
            (entry.image_id, sample_indices[sample])
            for entry, sample in dataset.origins
            if entry.image_id
        }
        keys: list[tuple[ImageKey, int]] = [*stem_keys]
        # With no IDs in the labels, 000012.jpg is 12, and 2008_000012.jpg is 2008000012.
        for key, index in id_keys or stem_keys:
            if re.fullmatch(r"\d+(_\d+)?", key):
                keys.append((int(key), index))
            elif id_keys and key != stems[index]:
                keys.append((key, index))
        self.key_counts = Counter(key for key, _ in keys)
        self.indices_by_key = dict(keys)
        self.paths_by_name: dict[str, dict[int, list[str]]] = defaultdict(dict)
        for sample, index in sample_indices.items():
            if self.key_counts[stems[index]] > 1:
                parts = split_path(str(sample.path))
                self.paths_by_name[parts[-1]][index] = parts
        self.cache: dict[ImageKey, int] = {}

    def find_sample_index(self, image: ImageKey) -> int:
        """Return the index of the sample that `image` names. Raises UserError unless unique."""
        if image not in self.cache:
            self.cache[image] = self._resolve_key(image)
        return self.cache[image]

    def _resolve_key(self, image: ImageKey) -> int:
        key = get_image_stem(image) if isinstance(image, str) else image
        match_count = self.key_counts[key]
        if match_count == 1:
            return self.indices_by_key[key]
        path_matches = self._match_path(str(image)) if match_count else []
        if len(path_matches) == 1:
            return path_matches[0]
        raise UserError(
            f"{self.path} has detections on {image}, and the labels have {match_count} images of "
            "that name. Choose the split that was predicted, with --split."
        )

    def _match_path(self, name: str) -> list[int]:
        """Return the indices of the images whose path ends in the relative path `name`."""
        parts = split_path(name)
        candidates = self.paths_by_name[parts[-1]]
        return [index for index, path in candidates.items() if path[-len(parts) :] == parts]


def _validate_values(raw_values: Sequence[Any]) -> list[float]:
    values = [float(value) for value in raw_values]
    score, x1, y1, x2, y2 = values
    if not math.isfinite(score + x1 + y1 + x2 + y2) or x2 < x1 or y2 < y1:
        raise ValueError("the score and box must be finite, and the box's corners in order")
    return values


def _read_text_detections(path: Path) -> Iterator[ParsedDetection]:
    labels_by_file = {}
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        match = COMP_FILE.fullmatch(file.name)
        if match:
            labels_by_file[file] = match[1]
    if not labels_by_file:
        raise UserError(f"{path} contains no comp4_det_test_CLASS.txt. Pass those or a JSON file.")
    if len(set(labels_by_file.values())) < len(labels_by_file):
        raise UserError(f"{path} contains two files for one class. Keep those of one run.")
    for file, label in labels_by_file.items():
        label = normalize_class_name(label)
        for line in read_lines(file):
            try:
                image, *fields = line.rsplit(maxsplit=5)
                score, x1, y1, x2, y2 = (float(field.replace(",", ".")) for field in fields)
                yield image, label, _validate_values((score, x1 - 1, y1 - 1, x2, y2))
            except ValueError as error:
                raise UserError(
                    f"{file} has the invalid line {line!r} ({error}). "
                    "Expected: image score xmin ymin xmax ymax."
                ) from error


def _read_json_detections(path: Path, categories: Mapping[str, str]) -> Iterator[ParsedDetection]:
    entries = read_json(path)
    if not isinstance(entries, list):
        raise UserError(f"{path} must contain a list of detections, as `fsdet predict` writes it.")
    for position, entry in enumerate(entries, 1):
        try:
            if "bbox" in entry:
                yield _parse_coco_entry(entry, categories)
            elif not ("frame" in entry and is_video(entry["image"])):  # a video has no labels
                yield _parse_fsdet_entry(entry)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else error
            raise UserError(
                f"Detection {position} of {path} cannot be read: {reason}. Expected image, label, "
                "score and box [x1, y1, x2, y2], or COCO's image_id, category_id, score and bbox."
            ) from error


def _parse_fsdet_entry(entry: Mapping[str, Any]) -> ParsedDetection:
    label = entry["label"]
    if not isinstance(label, str) or not label.strip():
        raise ValueError(f"its label is {label!r}, not a class name")
    return (
        str(entry["image"]),
        normalize_class_name(label),
        _validate_values([entry["score"], *entry["box"]]),
    )


def _parse_coco_entry(entry: Mapping[str, Any], categories: Mapping[str, str]) -> ParsedDetection:
    category = entry["category_id"]
    image_id = normalize_id(entry["image_id"])
    label = categories.get(normalize_id(category))
    if label is None and not isinstance(category, str):
        known = ", ".join(f"{key} {name}" for key, name in list(categories.items())[:30])
        raise ValueError(
            f"the labels have no category_id {category} (they have {known or 'no category IDs'}; "
            "a class name is also accepted)"
        )
    x, y, width, height = map(float, entry["bbox"])
    label = label or normalize_class_name(category)
    values = _validate_values((entry["score"], x, y, x + width, y + height))
    is_integer = re.fullmatch(r"0|[1-9]\d{0,29}", image_id)
    return int(image_id) if is_integer else image_id, label, values
