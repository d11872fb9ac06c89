"""The entry point of the three detection metrics."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from fsdet.evaluation.coco import DEFAULT_MAX_DETS, compute_coco_metrics
from fsdet.evaluation.matching import match_detections
from fsdet.evaluation.voc import PrecisionRecallCurve, compute_curves
from fsdet.structures.detections import Detections
from fsdet.structures.samples import Sample

METRICS = ("voc07", "voc12", "coco")


@dataclass(frozen=True)
class Scores:
    """Each class's metrics in percent. They are None for a class with no ground-truth box."""

    per_class: dict[str, dict[str, float | None]]

    def compute_mean(self, classes: Iterable[str] | None = None, key: str = "AP50") -> float | None:
        """Return the mean of the metric `key` over `classes` (default: all), skipping None."""
        names = self.per_class if classes is None else classes
        values = (self.per_class[name][key] for name in names)
        defined_values = [value for value in values if value is not None]
        return fmean(defined_values) if defined_values else None

    @property
    def metric_names(self) -> list[str]:
        """The names of each class's values: AP50, or the seven of `compute_coco_metrics`."""
        return list(next(iter(self.per_class.values()), ["AP50"]))


def evaluate_detections(
    samples: Sequence[Sample],
    detections: Sequence[Detections],
    classes: Sequence[str],
    metric: str = "voc07",
    max_dets: int = DEFAULT_MAX_DETS,
) -> Scores:
    """Return `metric`, one of METRICS, of `detections[i]` against `samples[i]`.

    Boxes of classes outside `classes` are ignored. `max_dets` is COCO's limit on the detections
    of a class in an image; the VOC metrics have none.
    """
    if metric == "coco":
        return Scores(compute_coco_metrics(samples, detections, classes, max_dets))
    compute_ap = {
        "voc07": PrecisionRecallCurve.compute_voc07_ap,
        "voc12": PrecisionRecallCurve.compute_voc12_ap,
    }[metric]
    curves = compute_curves(match_detections(samples, detections, classes))
    per_class = {
        name: {"AP50": None if curve is None else compute_ap(curve)}
        for name, curve in zip(classes, curves, strict=True)
    }
    return Scores(per_class)
