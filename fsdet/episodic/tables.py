"""Console output for the result of `fsdet episodes`."""

from collections.abc import Mapping
from typing import Any

from rich.table import Table

from fsdet.episodic.statistics import MetricValue
from fsdet.report.tables import build_table


def build_episode_table(result: Mapping[str, Any]) -> Table:
    """Return the metrics in the `result` of `evaluate`, with one row per fold and per class."""
    metric_names = [name for name in ("accuracy", "mIoU", "FB-IoU") if name in result]

    def build_row(title: str, summary: Mapping[str, Any]) -> list[object]:
        row: list[object] = [title]
        for name in metric_names:
            if name in summary:
                interval = summary.get(f"{name} interval", summary["interval"])
                row.append(MetricValue(summary[name], interval))
        return row

    fold_sections = []
    for fold, fold_summary in result["per_fold"].items():
        rows = [build_row(f"Fold {fold}", fold_summary)]
        for name, class_summary in fold_summary["per_class"].items():
            rows.append(build_row(f"  {name}", class_summary))
        fold_sections.append(rows)
    mean_section = [build_row("Mean", result)] if len(fold_sections) > 1 else []
    return build_table(["", *metric_names], *fold_sections, mean_section)


def describe_result(result: Mapping[str, Any]) -> str:
    """Return a caption that states the protocol in the `result` of `evaluate`."""
    protocol = result["protocol"]
    return (
        f"{protocol['method']} on {protocol['backbone']}: {result['episodes']} episodes per fold, "
        f"{protocol['ways']}-way {protocol['shots']}-shot, seed {protocol['seed']}, from "
        f"{protocol['pictures']} {protocol['split']} images of {protocol['data']}. ± is the 95% "
        "confidence interval over episodes."
    )
