"""Choosing each class's score threshold from held-out detections."""

from typing import NamedTuple

import numpy as np

from fsdet.evaluation.matching import Matches
from fsdet.structures.samples import BoolArray, FloatArray

# A class's threshold is a weighted mean of its F1-optimal threshold, weighted by its object count,
# and the F1-optimal threshold of all classes, which has this weight.
GLOBAL_THRESHOLD_WEIGHT = 5
# Of the median score of the true positives. F1 prefers less only if the held-out images offer
# nothing to be wrong about, whereas other images will.
MIN_THRESHOLD_FRACTION = 0.5


class Gap(NamedTuple):
    """The scores between which a threshold has the best F1."""

    low: float
    high: float
    is_separating: bool  # whether it has all true positives above it, and no false one

    def interpolate(self, fraction: float) -> float:
        """Return the score at `fraction` of the way up."""
        return self.low + fraction * (self.high - self.low)


def find_best_f1_gap(
    scores: FloatArray, is_true_positive: BoolArray, object_count: int
) -> Gap | None:
    """Return the gap in `scores` [N] that maximizes F1 on `object_count` objects.

    Returns None if `is_true_positive` [N] is all false.
    """
    if not is_true_positive.any():
        return None
    min_threshold = MIN_THRESHOLD_FRACTION * float(np.median(scores[is_true_positive]))
    order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > min_threshold)]
    true_counts = is_true_positive[order].cumsum()
    last_kept = int((true_counts / (np.arange(1, len(order) + 1) + object_count)).argmax())
    high, low = np.append(scores[order], min_threshold)[last_kept : last_kept + 2].tolist()
    return Gap(low, high, bool(last_kept + 1 == true_counts[last_kept] == true_counts[-1]))


def choose_thresholds(matches: Matches, usable_mask: BoolArray, default: float) -> FloatArray:
    """Return a threshold [classes] from the detections of `matches` that `usable_mask` selects.

    It is `default` if no detection is a true positive.
    """

    def find_gap(mask: BoolArray, object_count: int) -> Gap | None:
        return find_best_f1_gap(matches.scores[mask], matches.is_true_positive[mask], object_count)

    global_gap = find_gap(usable_mask, int(matches.object_counts.sum()))
    global_threshold = global_gap.interpolate(0.5) if global_gap else default
    thresholds = np.full(len(matches.object_counts), global_threshold)
    for class_index, object_count in enumerate(matches.object_counts.tolist()):
        gap = find_gap(
            usable_mask & (matches.detections.class_indices == class_index), object_count
        )
        if gap is None:
            continue
        weights = object_count, GLOBAL_THRESHOLD_WEIGHT
        threshold = np.average([gap.interpolate(0.5), global_threshold], weights=weights)
        if gap.is_separating:
            threshold = np.clip(threshold, gap.interpolate(0.25), gap.interpolate(0.75))
        thresholds[class_index] = threshold
    return thresholds.round(3)
