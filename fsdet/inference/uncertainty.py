"""How much an image's predicted labels are worth reviewing."""

from collections.abc import Mapping

import numpy as np

from fsdet.structures.detections import Detections

SHARPNESS = 6  # a score at 0.8 of its threshold is a missed object with a probability of 0.2


def compute_uncertainty(candidates: Detections, thresholds: Mapping[str, float]) -> float:
    """Estimate how many of `candidates` fall on the wrong side of their class's `thresholds`.

    A candidate counts 0.5 at its threshold, and less the further its score is from that.
    """
    class_thresholds = np.array([thresholds[label] for label in candidates.labels])
    lower = np.minimum(candidates.scores, class_thresholds)
    upper = np.maximum(candidates.scores, class_thresholds).clip(min=1e-6)
    odds = (lower / upper) ** SHARPNESS
    return float((odds / (1 + odds)).sum())
