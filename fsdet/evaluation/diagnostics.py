"""Error analysis of a detector: precision-recall curves, proposal recall and error types.

The error types follow Hoiem et al. (2012) and TIDE (Bolya et al., 2020). As in the former, a class
with N objects is analyzed on its N top-scoring detections, so no score threshold is needed.
A model with thresholds is analyzed at those instead.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from fsdet.evaluation.matching import IOU_THRESHOLD, Matches, find_best_overlaps, match_detections
from fsdet.evaluation.voc import compute_curves
from fsdet.structures.detections import Detections
from fsdet.structures.samples import BoolArray, FloatArray, Sample, compute_box_areas

DETECTION_KINDS = ("true", "wrong_class", "poor_box", "background")
TRUE_POSITIVE, CLASSIFICATION_ERROR, LOCALIZATION_ERROR, BACKGROUND_ERROR = range(4)
BACKGROUND_IOU_THRESHOLD = 0.1
CURVE_POINT_COUNT = 26


@dataclass(frozen=True)
class Example:
    """A detection, a ground-truth object, or a detection with the object assigned to it."""

    sample: Sample
    label: str
    kind: str  # one of DETECTION_KINDS, or "miss", "unproposed" or "shot"
    box: list[float] | None = None
    score: float | None = None
    object_label: str | None = None
    object_box: list[float] | None = None


class Diagnosis:
    """The error analysis of `detections[i]` against `samples[i]`, for `classes`.

    `proposal_ious[i]` has the best proposal IoU of each object of `samples[i]`. With a score in
    `thresholds` for each class, a miss is an object without a true positive, as in its recall.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        detections: Sequence[Detections],
        proposal_ious: Sequence[FloatArray],
        classes: Sequence[str],
        thresholds: Mapping[str, float] | None = None,
    ) -> None:
        self.samples, self.classes = samples, classes
        self.object_labels = [label for sample in samples for label in sample.labels]
        self.matches = match_detections(samples, detections, classes)
        self.is_proposed = np.concatenate([np.zeros(0), *proposal_ious]) > IOU_THRESHOLD
        self.is_thresholded = thresholds is not None
        if thresholds is None:
            self.top_indices = _select_top_detections(self.matches)
        else:
            min_scores = np.array([thresholds[name] for name in classes])
            is_kept = self.matches.scores >= min_scores[self.matches.detections.class_indices]
            self.top_indices = np.flatnonzero(is_kept)
        self.kinds, self.assigned_objects = _classify_detections(self.matches, self.top_indices)
        is_covering = (
            self.kinds == TRUE_POSITIVE if self.is_thresholded else self.assigned_objects >= 0
        )
        self.is_missed: BoolArray = ~self.matches.is_difficult
        self.is_missed[self.assigned_objects[is_covering]] = False

    def summarize_classes(self) -> dict[str, dict[str, Any]]:
        """Return the counts of each class with objects, and its recall and precision in percent."""
        matches = self.matches
        top_classes = matches.detections.class_indices[self.top_indices]
        summaries = {}
        for class_index, curve in enumerate(compute_curves(matches)):
            if curve is None:
                continue
            object_mask = (matches.objects.class_indices == class_index) & ~matches.is_difficult
            detection_mask = top_classes == class_index
            kinds = self.kinds[detection_mask]
            confused_objects = self.assigned_objects[detection_mask][kinds == CLASSIFICATION_ERROR]
            max_recall = float(curve.recall.max(initial=0))
            recalls = np.linspace(0, max_recall, CURVE_POINT_COUNT)
            precisions = 100 * curve.interpolate_precision(recalls)
            summaries[self.classes[class_index]] = {
                "objects": int(object_mask.sum()),
                "proposed": int(self.is_proposed[object_mask].sum()),
                "highest_recall": 100 * max_recall,
                "precisions": precisions.round().astype(int).tolist(),
                **{name: int((kinds == kind).sum()) for kind, name in enumerate(DETECTION_KINDS)},
                "miss": int(self.is_missed[object_mask].sum()),
                "fires_on": dict(Counter(self.object_labels[index] for index in confused_objects)),
            }
        return summaries

    def select_examples(self, classes: Sequence[str], count: int) -> dict[str, list[Example]]:
        """Return the top-scoring true and false positives, and the largest missed objects.

        Each list has at most `count` examples, selected round-robin from `classes`.
        """
        class_indices = [self.classes.index(name) for name in classes]
        top_classes = self.matches.detections.class_indices[self.top_indices]
        objects = self.matches.objects

        def select_round_robin(candidates: np.ndarray, classes_by_index: np.ndarray) -> list[int]:
            candidate_classes = classes_by_index[candidates]
            by_class = [candidates[candidate_classes == index][:count] for index in class_indices]
            interleaved = chain.from_iterable(zip_longest(*by_class))
            return [index for index in interleaved if index is not None][:count]

        is_true_positive = self.kinds == TRUE_POSITIVE
        true_positives = select_round_robin(np.flatnonzero(is_true_positive), top_classes)
        false_positives = select_round_robin(np.flatnonzero(~is_true_positive), top_classes)
        area_order = np.argsort(-compute_box_areas(objects.boxes), kind="stable")
        misses = select_round_robin(area_order[self.is_missed[area_order]], objects.class_indices)
        return {
            "best": [self._build_detection_example(position) for position in true_positives],
            "worst": [self._build_detection_example(position) for position in false_positives],
            "missed": [self._build_miss_example(object_index) for object_index in misses],
        }

    def _build_detection_example(self, position: int) -> Example:
        """Return the example of the detection `top_indices[position]`."""
        detections = self.matches.detections
        detection_index = self.top_indices[position]
        object_index = self.assigned_objects[position]
        has_object = object_index >= 0
        return Example(
            sample=self.samples[detections.image_indices[detection_index]],
            label=self.classes[detections.class_indices[detection_index]],
            kind=DETECTION_KINDS[self.kinds[position]],
            box=detections.boxes[detection_index].round(1).tolist(),
            score=round(float(self.matches.scores[detection_index]), 3),
            object_label=self.object_labels[object_index] if has_object else None,
            object_box=self.matches.objects.boxes[object_index].tolist() if has_object else None,
        )

    def _build_miss_example(self, object_index: int) -> Example:
        objects = self.matches.objects
        label = self.object_labels[object_index]
        return Example(
            sample=self.samples[objects.image_indices[object_index]],
            label=label,
            kind="miss" if self.is_proposed[object_index] else "unproposed",
            object_label=label,
            object_box=objects.boxes[object_index].tolist(),
        )


def _select_top_detections(matches: Matches) -> np.ndarray:
    """Return the indices of the N top-scoring detections of each class that has N objects."""
    class_indices = matches.detections.class_indices
    ranks = np.arange(len(class_indices)) - matches.class_offsets[class_indices]
    return np.flatnonzero(ranks < matches.object_counts[class_indices])


def _classify_detections(matches: Matches, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the kind of each detection at `indices`, and the index of its object or -1."""
    detections, objects = matches.detections[indices], matches.objects
    same_class_objects = matches.best_objects[indices]
    same_class_ious = matches.best_ious[indices]
    any_class_objects, any_class_ious = find_best_overlaps(
        detections.boxes, objects.boxes, detections.image_indices, objects.image_indices
    )
    rules = (  # a later rule overrides an earlier one
        (any_class_ious >= BACKGROUND_IOU_THRESHOLD, LOCALIZATION_ERROR, any_class_objects),
        (same_class_ious >= BACKGROUND_IOU_THRESHOLD, LOCALIZATION_ERROR, same_class_objects),
        (any_class_ious > IOU_THRESHOLD, CLASSIFICATION_ERROR, any_class_objects),
        (same_class_ious > IOU_THRESHOLD, LOCALIZATION_ERROR, same_class_objects),  # a duplicate
        (matches.is_true_positive[indices], TRUE_POSITIVE, same_class_objects),
    )
    kinds = np.full(len(indices), BACKGROUND_ERROR)
    assigned_objects = np.full(len(indices), -1)
    for mask, kind, object_indices in rules:
        kinds[mask] = kind
        assigned_objects[mask] = object_indices[mask]
    return kinds, assigned_objects
