"""AP50 with a bootstrap confidence interval, and score thresholds, from held-out detections."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fsdet.evaluation.matching import Matches, match_detections
from fsdet.evaluation.thresholds import choose_thresholds
from fsdet.evaluation.voc import PrecisionRecallCurve
from fsdet.structures.detections import Detections
from fsdet.structures.samples import Sample

BOOTSTRAP_SAMPLE_COUNT = 1000


def evaluate_held_out(
    samples: Sequence[Sample],
    detections: Sequence[Detections],
    classes: Sequence[str],
    default_threshold: float,
    min_threshold: float = 0,
    is_partly_labeled: Sequence[bool] = (),
) -> dict[str, Any]:
    """Return the AP50 of `detections` on `samples` with its 95% interval, overall and by class.

    Each of `classes` also gets a score threshold of at least `min_threshold`, with the precision
    and recall at it. It is `default_threshold` if no detection is a true positive. In an image that
    `is_partly_labeled`, a detection away from the boxes may be right, so thresholds disregard it.
    """
    matches = match_detections(samples, detections, classes)
    ap_table = _bootstrap_ap(matches, len(samples))
    partial_images = np.flatnonzero(is_partly_labeled)
    is_unverifiable = np.isin(matches.detections.image_indices, partial_images)
    is_unverifiable &= ~matches.is_true_positive
    thresholds = choose_thresholds(matches, ~is_unverifiable, default_threshold)
    thresholds = np.maximum(thresholds, min_threshold)
    is_kept = matches.scores >= thresholds[matches.detections.class_indices]
    summaries = {}
    for class_index, name in enumerate(classes):
        object_count = int(matches.object_counts[class_index])
        is_class = matches.detections.class_indices == class_index
        kept_flags = matches.is_true_positive[is_class & is_kept]
        has_precision = object_count and len(kept_flags)
        summaries[name] = _summarize_ap(ap_table[:, [class_index]], object_count) | {
            "threshold": float(thresholds[class_index]),
            "precision": 100 * float(kept_flags.mean()) if has_precision else None,
            "recall": 100 * int(kept_flags.sum()) / object_count if object_count else None,
        }
    is_negative = np.array([not sample.match_classes(classes).any() for sample in samples], bool)
    is_negative[partial_images] = False
    detected_images = np.unique(matches.detections.image_indices[is_kept])
    return _summarize_ap(ap_table, int(matches.object_counts.sum())) | {
        "classes": summaries,
        "negative_images": int(is_negative.sum()),
        "negative_images_with_detections": int(is_negative[detected_images].sum()),
    }


def compute_weighted_ap(matches: Matches, image_weights: np.ndarray) -> list[float]:
    """Return each class's VOC07 AP50 with image i repeated `image_weights[i]` times.

    The AP is NaN for a class with no object.
    """
    objects = matches.objects[~matches.is_difficult]
    object_counts = np.bincount(
        objects.class_indices, image_weights[objects.image_indices], len(matches.object_counts)
    )
    boundaries = matches.class_offsets[1:-1]
    weights_by_class = np.split(image_weights[matches.detections.image_indices], boundaries)
    flags_by_class = np.split(matches.is_true_positive, boundaries)
    average_precisions = []
    for object_count, weights, is_true_positive in zip(
        object_counts, weights_by_class, flags_by_class, strict=False
    ):
        if not object_count:
            average_precisions.append(np.nan)
            continue
        true_positives = (weights * is_true_positive).cumsum()
        positives = weights.cumsum().clip(min=1)
        curve = PrecisionRecallCurve(true_positives / positives, true_positives / object_count)
        average_precisions.append(curve.compute_voc07_ap())
    return average_precisions


def _bootstrap_ap(matches: Matches, image_count: int) -> np.ndarray:
    """Return the AP50 [1 + BOOTSTRAP_SAMPLE_COUNT, classes]. Row 0 is not resampled."""
    generator = np.random.default_rng(0)
    probabilities = np.ones(image_count) / max(image_count, 1)
    rows = [compute_weighted_ap(matches, np.ones(image_count))]
    for _ in range(BOOTSTRAP_SAMPLE_COUNT if image_count else 0):
        image_weights = generator.multinomial(image_count, probabilities)
        rows.append(compute_weighted_ap(matches, image_weights))
    return np.array(rows)


def _summarize_ap(ap_table: np.ndarray, object_count: int) -> dict[str, Any]:
    """Return the mean over the classes of a `_bootstrap_ap` table, and its percentile interval."""
    means = np.ma.masked_invalid(ap_table).mean(axis=1)
    if means[0] is np.ma.masked:
        return {"AP50": None, "interval": None}
    low, high = np.percentile(means[1:].compressed(), (2.5, 97.5)).tolist()
    # The bootstrap interval collapses if all objects are detected, or none. So it is widened to the
    # Clopper-Pearson bounds for `object_count` successes and for as many failures.
    max_low = 100 * 0.025 ** (1 / object_count)
    return {"AP50": float(means[0]), "interval": [min(low, max_low), max(high, 100 - max_low)]}
