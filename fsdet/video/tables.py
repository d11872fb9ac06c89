"""Terminal output of scores and distances."""

from collections.abc import Mapping
from typing import Any

from rich.table import Table

from fsdet.episodic.statistics import MetricValue
from fsdet.report.tables import build_table
from fsdet.video.methods import METHODS


def format_accuracy(scores: Mapping[str, Any]) -> str:
    """Return the accuracy in `scores` with its confidence interval."""
    return str(MetricValue(scores["accuracy"], scores["interval"]))


def format_distance(result: Mapping[str, Any]) -> str:
    """Return the distance in `result` with its confidence interval."""
    return f"{result['distance']:.3f} ± {result['interval']:.3f}"


def build_class_table(scores: Mapping[str, Any]) -> Table:
    """Return the per-class and overall accuracy in the `scores` of `evaluate`."""
    rows = [(name, format_accuracy(entry)) for name, entry in scores["per_class"].items()]
    return build_table(["Class", "Accuracy"], rows, [("All", format_accuracy(scores))])


def describe_scores(scores: Mapping[str, Any]) -> str:
    """Return a summary of the model and the protocol in the `scores` of `evaluate`."""
    protocol = scores["protocol"]
    training = f"trained on {protocol['training']['base']}" if protocol["training"] else "untrained"
    summary = (
        f"{METHODS[protocol['method']].title}, {training}: {scores['episodes']} episodes, "
        f"{protocol['ways']}-way {protocol['shots']}-shot, seed {protocol['seed']}, "
        f"from {protocol['clips']} clips of {protocol['data']}. "
        "± is the 95% interval over episodes."
    )
    unlabelled_count = protocol["clips_seen_unlabelled"]
    if unlabelled_count:
        summary += f" Training used {unlabelled_count} of the clips without labels."
    return summary


def build_ranking_table(distances: Mapping[str, Any]) -> Table:
    """Return the ranking of base sets in the `distances` that `distance` returns."""
    rows = [(result["base"], format_distance(result)) for result in distances["ranking"]]
    return build_table(["Base", f"Distance to {distances['novel']}"], rows)
