"""The results of `fit`, as a table and as findings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.table import Table

from fsdet.report.tables import build_table, format_percentage

LOW_AP50_THRESHOLD = 30.0


def _format_interval(interval: Sequence[float] | None) -> str:
    return " to ".join(map(format_percentage, interval)) if interval else "n/a"


def build_fit_table(summary: Mapping[str, Any]) -> Table:
    """Return a terminal table with one row per class of `summary`, the content of fit.json."""
    rows = [
        (
            name,
            metrics["boxes"],
            format_percentage(metrics["AP50"]),
            _format_interval(metrics["interval"]),
            f"{metrics['threshold']:.2f}",
        )
        for name, metrics in summary["classes"].items()
    ]
    return build_table(["Class", "Boxes", "AP50", "95% interval", "Threshold"], rows)


def list_fit_findings(summary: Mapping[str, Any]) -> list[str]:
    """Describe the estimate in `summary`, the content of fit.json, and its limitations."""
    scores = {name: metrics["AP50"] for name, metrics in summary["classes"].items()}
    findings = []
    if summary["AP50"] is not None:
        findings.append(
            f"Cross-validated AP50 is {summary['AP50']:.1f}, with a 95% interval of "
            f"{_format_interval(summary['interval'])}. Each image was scored by a model that was "
            "not trained on it. The final model is trained on all of them, and tends to score "
            "higher on similar images."
        )
    unscored_classes = [name for name, score in scores.items() if score is None]
    if summary.get("quick"):
        findings.append(
            "A quick fit has no estimate, and its thresholds are not tuned. Omit --quick for both, "
            "and for a more accurate model."
        )
    elif unscored_classes:
        findings.append(
            f"There is no estimate for {', '.join(unscored_classes)}, and the threshold is not "
            "tuned. An estimate requires boxes in at least two different images"
            f"{' that the initial model has not seen' if summary.get('retrained_classes') else ''}."
        )
    if summary["AP50"] is not None:
        findings += _list_estimate_limits(summary)
    low_ap_classes = [
        name for name, score in scores.items() if score is not None and score < LOW_AP50_THRESHOLD
    ]
    if low_ap_classes and not summary.get("partial_labels"):
        findings.append(
            f"AP50 is under {LOW_AP50_THRESHOLD:.0f} for {', '.join(low_ap_classes)}. Check that "
            "each such object in the images has a box, or label more images."
        )
    pretrained_classes = summary.get("pretrained_classes")
    if pretrained_classes:
        findings.append(
            f"The initial head was trained on VOC's boxes of {', '.join(pretrained_classes)}, so "
            "this is not a few-shot result for them. Expect a lower AP50 on other classes."
        )
    if summary.get("model_labelled_images"):
        findings.append(
            f"The model labelled {summary['model_labelled_images']} more images and trained on "
            "them. The estimate and the thresholds are from before that."
        )
    if summary["tile"]:
        findings.append(f"Inference also runs on tiles of {summary['tile']} pixels.")
    return findings


def _list_estimate_limits(summary: Mapping[str, Any]) -> Iterator[str]:
    negative_count = summary.get("negative_images")  # version 0.1.0 did not count them
    if negative_count:
        yield (
            f"The model fired on {summary['negative_images_with_detections']} of the "
            f"{negative_count} held-out images without your classes."
        )
    elif negative_count == 0:
        yield (
            "The estimate has seen no negative image, one without your classes, so it says nothing "
            "of false alarms on those. Add some with --negatives DIR."
        )
    if summary.get("partial_labels"):
        yield (
            "The labels are partial. A correct detection of an object without a box counts as "
            "false, so AP50 and precision are too low."
        )
    if summary.get("may_have_seen_images"):
        yield (
            "The initial model does not list its training images. If some of these are among "
            "them, the estimate and the thresholds are too high."
        )
