"""PASCAL VOC's average precision (Everingham et al., 2010)."""

from dataclasses import dataclass

import numpy as np

from fsdet.evaluation.matching import Matches
from fsdet.structures.samples import FloatArray

# These keep the floating-point error of the reference implementations, so a recall of exactly 0.3
# is below the fourth threshold.
VOC07_RECALL_THRESHOLDS = np.arange(0, 1.1, 0.1)


@dataclass(frozen=True)
class PrecisionRecallCurve:
    """One class's precision and recall after each of its N detections, by descending score."""

    precision: FloatArray  # [N]
    recall: FloatArray  # [N]

    def compute_envelope(self) -> FloatArray:
        """Return the maximum precision at each recall or above, [N]."""
        return np.maximum.accumulate(self.precision[::-1])[::-1]

    def interpolate_precision(self, recalls: FloatArray) -> FloatArray:
        """Return the envelope at each of `recalls`, or 0 above the maximum recall."""
        padded_envelope: FloatArray = np.append(self.compute_envelope(), 0)
        return padded_envelope[np.searchsorted(self.recall, recalls)]

    def compute_voc07_ap(self) -> float:
        """Return the 11-point interpolated average precision, in percent."""
        return 100 * float(self.interpolate_precision(VOC07_RECALL_THRESHOLDS).mean())

    def compute_voc12_ap(self) -> float:
        """Return the area under the envelope, in percent."""
        return 100 * float(np.diff(self.recall, prepend=0) @ self.compute_envelope())


def compute_curves(matches: Matches) -> list[PrecisionRecallCurve | None]:
    """Return the curve of each class of `matches`, or None if it has no non-difficult object."""
    flags_by_class = np.split(matches.is_true_positive, matches.class_offsets[1:])
    curves: list[PrecisionRecallCurve | None] = []
    for is_true_positive, object_count in zip(flags_by_class, matches.object_counts, strict=False):
        if not object_count:
            curves.append(None)
            continue
        true_positives = is_true_positive.cumsum()
        precision = true_positives / np.arange(1, len(true_positives) + 1)
        curves.append(PrecisionRecallCurve(precision, true_positives / object_count))
    return curves
