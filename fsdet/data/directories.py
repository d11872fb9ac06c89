"""Listing the files in users' directories, without hidden files and fsdet's outputs."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from fsdet.data.image_formats import IMAGE_SUFFIXES
from fsdet.data.names import normalize_name
from fsdet.utils.layout import (
    DETECTIONS,
    DRAWINGS,
    FIT,
    LABEL_STUDIO_CONFIG,
    LABELED_IMAGES,
    MANIFEST,
    MODEL_FILE,
    PREDICTED_LABELS,
    REVIEW_LIST,
    THUMBNAILS,
)

MASK_DIRECTORIES = {"SegmentationClass", "SegmentationObject", "SegmentationClassAug"}
PREDICTION_OUTPUTS = {
    DRAWINGS,
    LABELED_IMAGES,
    REVIEW_LIST,
    LABEL_STUDIO_CONFIG,
    *PREDICTED_LABELS.values(),
}

FilesByStem = dict[str, list[Path]]


def list_data_files(directory: Path) -> list[Path]:
    """Return the files at any depth under `directory`, in the order of `walk_directory`."""
    return [parent / name for parent, names in walk_directory(directory) for name in names]


def index_by_stem(paths: Iterable[Path]) -> FilesByStem:
    """Group `paths` by their normalized stem."""
    by_stem = defaultdict(list)
    for path in paths:
        by_stem[normalize_name(path.stem)].append(path)
    return dict(by_stem)


def walk_directory(root: Path, include_predicted: bool = True) -> Iterator[tuple[Path, list[str]]]:
    """Yield each directory under `root` with its sorted file names.

    With `include_predicted`, the data set that `predict` wrote into `root` counts, as far as the
    user has put no other there.
    """
    visited = set()
    for parent, directories, names in os.walk(root, followlinks=True):
        visited.add(os.path.realpath(parent))
        skipped = set(MASK_DIRECTORIES)
        if FIT in names and MODEL_FILE in names:
            skipped |= {THUMBNAILS, FIT}
        if DETECTIONS in names and (DRAWINGS in directories or MANIFEST in names):
            is_requested = include_predicted and Path(parent) == root
            skipped |= _list_skipped_predictions(root) if is_requested else PREDICTION_OUTPUTS
        directories[:] = [
            name
            for name in _select_visible(directories, skipped)
            if os.path.realpath(Path(parent, name)) not in visited
        ]
        yield Path(parent), _select_visible(names, skipped)


def _list_skipped_predictions(directory: Path) -> set[str]:
    """Return the outputs of `predict` that are no part of the data set in `directory`."""
    stems = defaultdict(set)
    for _, names in walk_directory(directory, include_predicted=False):
        for name in set(names) - {DETECTIONS}:
            stem, suffix = os.path.splitext(name)
            stems[suffix.lower()].add(stem)
    has_yolo_labels = any(stems[".txt"] & stems[suffix] for suffix in IMAGE_SUFFIXES)
    has_labels = has_yolo_labels or any(stems[suffix] for suffix in (".xml", ".json", ".csv"))
    if not has_labels:
        return PREDICTION_OUTPUTS - {
            PREDICTED_LABELS["coco"],
            PREDICTED_LABELS["yolo"],
            LABELED_IMAGES,
        }
    if not any(stems[suffix] for suffix in IMAGE_SUFFIXES):  # a labelling tool's export
        return PREDICTION_OUTPUTS - {LABELED_IMAGES}
    return PREDICTION_OUTPUTS


def _select_visible(names: Iterable[str], skipped: set[str]) -> list[str]:
    """Archives made on macOS hold a `._` twin of every file."""
    return sorted(
        name
        for name in names
        if not name.startswith(".") and name != "__MACOSX" and name not in skipped
    )
