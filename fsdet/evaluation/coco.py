"""COCO's average precision and recall: pycocotools' `COCOeval`, vectorized over images.

In the shapes, A is the number of area ranges and T the number of IoU thresholds.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fsdet.evaluation.matching import BoxTable, build_box_table, compute_paired_ious
from fsdet.evaluation.voc import PrecisionRecallCurve
from fsdet.structures.detections import Detections
from fsdet.structures.samples import BoolArray, FloatArray, Sample, compute_box_areas

DEFAULT_MAX_DETS = 100  # per class and image
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
# All, small, medium and large objects. Each range includes both of its ends.
AREA_RANGES = np.array([(0, 1e10), (0, 32**2), (32**2, 96**2), (96**2, 1e10)])


@dataclass(frozen=True)
class _Objects:
    """The M ground-truth objects of all images."""

    table: BoxTable
    is_crowd: BoolArray  # [M]
    is_ignored: BoolArray  # [M, A] difficult, a crowd, or outside the area range


def compute_coco_metrics(
    samples: Sequence[Sample],
    detections: Sequence[Detections],
    classes: Sequence[str],
    max_dets: int,
) -> dict[str, dict[str, float | None]]:
    """Return the AP, AP50, AP75, APs, APm, APl and AR of each of `classes`, in percent.

    `detections[i]` belongs to `samples[i]`, and its `max_dets` top-scoring boxes of each class
    count. As in VOC, difficult objects are ignored. A value is None if no object is in its range.
    """
    objects = _collect_objects(samples, classes)
    predictions = build_box_table(detections, classes)
    scores = np.concatenate([np.zeros(0), *(instances.scores for instances in detections)])

    groups = predictions.compute_groups(len(classes))
    order = np.lexsort((-scores, groups))
    ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    kept_indices = order[ranks < max_dets]
    predictions, scores = predictions[kept_indices], scores[kept_indices]
    is_matched, is_ignored = _match_greedily(objects, predictions, len(classes))

    metrics_by_class = {}
    for class_index, name in enumerate(classes):
        indices = np.flatnonzero(predictions.class_indices == class_index)
        indices = indices[np.argsort(-scores[indices], kind="stable")]  # ties stay in image order
        object_counts = (~objects.is_ignored[objects.table.class_indices == class_index]).sum(0)
        metrics = _summarize_class(is_matched[indices], is_ignored[indices], object_counts)
        metrics_by_class[name] = metrics
    return metrics_by_class


def _collect_objects(samples: Sequence[Sample], classes: Sequence[str]) -> _Objects:
    table = build_box_table(samples, classes)
    areas = compute_box_areas(table.boxes)
    is_crowd: BoolArray = np.zeros(len(areas), bool)
    is_difficult = is_crowd.copy()
    start = 0
    for sample in samples:
        window = slice(start, start + len(sample.labels))
        start = window.stop
        is_difficult[window] = sample.difficult
        if sample.crowd is not None:
            is_crowd[window] = sample.crowd
        if sample.areas is not None:
            areas[window] = sample.areas
    is_ignored = _is_outside_ranges(areas) | (is_difficult | is_crowd)[:, None]
    return _Objects(table, is_crowd, is_ignored)


def _is_outside_ranges(areas: FloatArray) -> BoolArray:
    """Return whether each of `areas` [N] is outside each of AREA_RANGES, [N, A]."""
    return (areas[:, None] < AREA_RANGES[:, 0]) | (areas[:, None] > AREA_RANGES[:, 1])


def _match_greedily(
    objects: _Objects, predictions: BoxTable, class_count: int
) -> tuple[BoolArray, BoolArray]:
    """Return whether each prediction matches an object, and whether it is ignored, both [N, A, T].

    `predictions` are sorted by group, which is an (image, class) pair, and then by descending
    score. Each iteration matches the prediction of one rank in every group.
    """
    shape = (len(AREA_RANGES), len(IOU_THRESHOLDS))
    is_taken = np.zeros((len(objects.is_crowd), *shape), bool)
    is_matched = np.zeros((len(predictions.boxes), *shape), bool)
    is_outside = _is_outside_ranges(compute_box_areas(predictions.boxes))
    is_ignored = np.repeat(is_outside[:, :, None], len(IOU_THRESHOLDS), axis=2)  # unless matched

    groups = predictions.compute_groups(class_count)
    object_groups = objects.table.compute_groups(class_count)
    group_starts = np.searchsorted(groups, object_groups, "left")
    group_sizes = np.searchsorted(groups, object_groups, "right") - group_starts
    for rank in range(group_sizes.max(initial=0)):
        # P candidate pairs, sorted by prediction, then IoU, then object.
        object_indices = np.flatnonzero(group_sizes > rank)
        prediction_indices = group_starts[object_indices] + rank
        ious = compute_paired_ious(
            predictions.boxes[prediction_indices],
            objects.table.boxes[object_indices],
            objects.is_crowd[object_indices],
        )
        pairs = np.flatnonzero(ious >= IOU_THRESHOLDS[0])
        pairs = pairs[np.lexsort((ious[pairs], prediction_indices[pairs]))]
        object_indices, prediction_indices = object_indices[pairs], prediction_indices[pairs]
        is_eligible = (ious[pairs, None, None] >= IOU_THRESHOLDS) & ~is_taken[object_indices]

        # A prediction takes its last eligible pair, and an ignored object only if it has no other.
        pair_count = len(pairs)
        is_preferred = ~objects.is_ignored[object_indices]
        priorities = np.arange(pair_count)[:, None] + pair_count * is_preferred  # [P, A]
        _, first_pairs = np.unique(prediction_indices, return_index=True)
        best = np.maximum.reduceat(np.where(is_eligible, priorities[:, :, None], -1), first_pairs)
        _, area_indices, threshold_indices = np.nonzero(best >= 0)
        best_pairs = best[best >= 0] % pair_count

        matched_objects = object_indices[best_pairs]
        matches = (prediction_indices[best_pairs], area_indices, threshold_indices)
        is_matched[matches] = True
        is_ignored[matches] = objects.is_ignored[matched_objects, area_indices]
        is_single = ~objects.is_crowd[matched_objects]  # a crowd matches any number of predictions
        is_taken[matched_objects, area_indices, threshold_indices] = is_single
    return is_matched, is_ignored


def _summarize_class(
    is_matched: BoolArray, is_ignored: BoolArray, object_counts: np.ndarray
) -> dict[str, float | None]:
    """Return the metrics of a class that has `object_counts` [A] objects.

    `is_matched` and `is_ignored` [N, A, T] describe its detections, by descending score.
    """
    precisions = np.full(is_matched.shape[1:], np.nan)
    recalls = precisions.copy()
    for area_index, threshold_index in np.ndindex(precisions.shape):
        object_count = object_counts[area_index]
        if not object_count:
            continue
        is_counted = ~is_ignored[:, area_index, threshold_index]
        # The interpolated precision depends only on the curve's points at true positives.
        positives = np.flatnonzero(is_matched[:, area_index, threshold_index][is_counted]) + 1
        true_positives = np.arange(1, len(positives) + 1)
        curve = PrecisionRecallCurve(true_positives / positives, true_positives / object_count)
        precision = curve.interpolate_precision(RECALL_THRESHOLDS).mean()
        precisions[area_index, threshold_index] = precision
        recalls[area_index, threshold_index] = len(positives) / object_count
    overall, small, medium, large = precisions
    fractions = {
        "AP": overall.mean(),
        "AP50": overall[0],
        "AP75": overall[5],
        "APs": small.mean(),
        "APm": medium.mean(),
        "APl": large.mean(),
        "AR": recalls[0].mean(),
    }
    return {
        key: None if np.isnan(value) else 100 * float(value) for key, value in fractions.items()
    }
