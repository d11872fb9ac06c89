"""What a detector's thresholded detections get right and wrong, matched by VOC's rule.

An object is missed if it has no true positive. So a class's misses and its recall always agree.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fsdet.evaluation.matching import IOU_THRESHOLD, find_best_overlaps, match_detections
from fsdet.structures.detections import Detections
from fsdet.structures.samples import Sample


class OperatingPoint:
    """The errors of the thresholded `detections[i]` on `samples[i]`.

    `classes` must hold every label of both.
    """

    def __init__(
        self, samples: Sequence[Sample], detections: Sequence[Detections], classes: Sequence[str]
    ) -> None:
        self.classes, self.image_count = classes, len(samples)
        self.matches = match_detections(samples, detections, classes)
        self.is_missed = self.matches.find_missed_objects()

    def summarize(self) -> dict[str, Any]:
        """Return the counts and rates, overall and per class, and the confusion matrix."""
        matrix = self.compute_confusion_matrix()
        counts = np.stack([matrix.diagonal(), matrix.sum(axis=0), matrix.sum(axis=1)], axis=1)[:-1]
        per_class = zip(self.classes, counts.tolist(), strict=True)
        return self._compute_rates(*counts.sum(axis=0).tolist()) | {
            "per_class": {name: self._compute_rates(*values) for name, values in per_class},
            "confusion_matrix": matrix.tolist(),
        }

    def _compute_rates(
        self, true_count: int, detection_count: int, object_count: int
    ) -> dict[str, Any]:
        false_count = detection_count - true_count
        return {
            "precision": 100 * true_count / detection_count if detection_count else None,
            "recall": 100 * true_count / object_count if object_count else None,
            "false_alarms": false_count,
            "false_alarms_per_image": false_count / max(self.image_count, 1),
            "misses": object_count - true_count,
        }

    def compute_confusion_matrix(self) -> np.ndarray:
        """Return counts [true class, predicted class], where the last index of both is "none".

        Each object and each detection counts once. A false alarm on a missed object of another
        class is paired with that object.
        """
        objects, detections = self.matches.objects, self.matches.detections
        none_index = len(self.classes)
        true_classes = np.where(self.matches.is_true_positive, detections.class_indices, none_index)
        missed = objects[self.is_missed]
        is_unpaired = np.ones(len(missed.boxes), bool)
        missed_indices, ious = find_best_overlaps(
            detections.boxes, missed.boxes, detections.image_indices, missed.image_indices
        )
        candidates = np.flatnonzero(~self.matches.is_true_positive & (ious > IOU_THRESHOLD))
        for index in candidates[np.argsort(-self.matches.scores[candidates], kind="stable")]:
            missed_index = missed_indices[index]
            true_class = missed.class_indices[missed_index]
            if is_unpaired[missed_index] and true_class != detections.class_indices[index]:
                true_classes[index], is_unpaired[missed_index] = true_class, False
        matrix = np.zeros((none_index + 1, none_index + 1), np.int64)
        np.add.at(matrix, (true_classes, detections.class_indices), 1)
        np.add.at(matrix, (missed.class_indices[is_unpaired], none_index), 1)
        return matrix

    def rank_images(self) -> list[int]:
        """Return the indices of the images with an error, the worst first.

        A miss counts 1, and a false alarm 1 plus its score.
        """
        matches, is_false = self.matches, ~self.matches.is_true_positive
        severities = np.zeros(self.image_count)
        np.add.at(severities, matches.objects.image_indices[self.is_missed], 1)
        np.add.at(
            severities, matches.detections.image_indices[is_false], 1 + matches.scores[is_false]
        )
        order: list[int] = np.argsort(-severities, kind="stable").tolist()
        return order[: np.count_nonzero(severities)]
