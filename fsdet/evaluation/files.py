"""Evaluation of a detections file against a data set's labels."""

import logging
from collections.abc import Collection
from pathlib import Path

from fsdet.data.checks import raise_errors
from fsdet.data.detection_files import read_detections
from fsdet.data.formats.dataset import Dataset, LabelSource
from fsdet.evaluation.metrics import Scores, evaluate_detections
from fsdet.structures.samples import list_class_names
from fsdet.utils.errors import UserError
from fsdet.utils.memory import pause_garbage_collector

logger = logging.getLogger(__name__)


@pause_garbage_collector()
def read_test_set(
    labels: LabelSource, split: str | None, metric: str, require_images: bool
) -> Dataset:
    """Return `split` of `labels`: by default the test split if there is one, or else all labels.

    `metric` is only logged. With `require_images`, a label without its image is an error.
    """
    split = split or labels.find_split("test")
    dataset = labels.read(split, require_images=require_images)
    raise_errors(dataset.problems)
    split_suffix = f" of {split}" if split else ""
    logger.info(f"Scoring {len(dataset.samples)} images{split_suffix} with {metric}.")
    return dataset


def join_classes(dataset: Dataset, detected_classes: Collection[str], source: Path) -> list[str]:
    """Return the classes of `dataset` and the `detected_classes` of the file `source`, sorted."""
    labeled_classes = list_class_names(dataset.samples)
    spellings = {name.casefold(): name for name in labeled_classes}
    unlabeled_classes = sorted(set(detected_classes) - set(labeled_classes))
    for name in unlabeled_classes:
        if name.casefold() in spellings:
            raise UserError(
                f"{source} has the class {name}, but the labels have "
                f"{spellings[name.casefold()]}. Class names are case-sensitive."
            )
    if unlabeled_classes:
        logger.info(
            f"The detected classes {unlabeled_classes} have no ground-truth box, so they score n/a."
        )
    return sorted({*labeled_classes, *detected_classes})


@pause_garbage_collector()
def evaluate_detection_file(dataset: Dataset, path: Path, metric: str, max_dets: int) -> Scores:
    """Return `metric` of the detections at `path` against `dataset`.

    `max_dets` is the COCO metric's limit on the detections of a class in an image.
    """
    detections = read_detections(path, dataset)
    detected_classes = {label for instances in detections for label in instances.labels}
    classes = join_classes(dataset, detected_classes, path)
    return evaluate_detections(dataset.samples, detections, classes, metric, max_dets)
