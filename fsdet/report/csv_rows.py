"""The rows of table.csv: one unrounded value each."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from fsdet.evaluation.estimates import Estimate
from fsdet.report.cells import build_shot_columns
from fsdet.report.descriptions import list_data_notes
from fsdet.report.measures import list_stored_measures
from fsdet.report.paired import Comparison, list_comparisons
from fsdet.report.quoted import QuotedResult, list_quoted_results
from fsdet.report.runs import CHECKPOINTS, make_score_getter
from fsdet.report.study import Study, System
from fsdet.report.tasks import Task, list_task_sets

COLUMNS = (
    *("system", "figures", "fold", "shots", "measure", "checkpoint", "class"),
    *("mean", "interval", "n", "seeds", "folds", "metric"),
    *("dataset", "reference", "eval_split", "max_dets", "seen_classes", "data_note"),
)

Row = dict[str, Any]


def generate_csv_rows(study: Study) -> Iterator[Row]:
    """Yield the measured and the quoted values of `study`, then its paired differences."""
    for tasks, systems in study.group_by_task_set().items():
        for system in systems:
            yield from _generate_measured_rows(system, tasks)
        for quoted in list_quoted_results(systems, tasks):
            yield from _generate_quoted_rows(quoted, tasks, study.shots)
    for comparison in list_comparisons(study.systems):
        for tasks in list_task_sets(comparison.system.tasks):
            yield from _generate_paired_rows(comparison, tasks)


def _generate_measured_rows(system: System, tasks: Sequence[Task]) -> Iterator[Row]:
    measures = list_stored_measures(system.primary_metric, system.has_base_classes)
    entries: list[tuple[str, str | None]] = [(measure, None) for measure in measures]
    run = system.representative_runs.get(tasks[0]) if len(tasks) == 1 else None
    if run:
        entries += [(run.primary_metric, class_name) for class_name in run.class_roles]
    row = _build_system_row([system], "measured", tasks)
    shot_columns = build_shot_columns(system.shots).values()
    for shots, checkpoint, (measure, class_name) in product(shot_columns, CHECKPOINTS, entries):
        get_score = make_score_getter(checkpoint, measure, class_name)
        estimate = system.estimate_mean(tasks, shots, get_score)
        yield row | _describe_estimate(estimate, shots, measure, checkpoint) | {"class": class_name}


def _generate_quoted_rows(
    quoted: QuotedResult, tasks: Sequence[Task], shots: Sequence[int]
) -> Iterator[Row]:
    folds = tasks[0].benchmark or "standard"
    for measure, column_shots in product(quoted.scores, build_shot_columns(shots).values()):
        mean = quoted.compute_mean(measure, column_shots)
        if mean is not None:
            row = _build_row(quoted.name + quoted.markers.get(measure, ""), "quoted", tasks)
            yield row | {
                "shots": _join(column_shots),
                "measure": measure,
                "mean": mean,
                "folds": folds,
            }


def _generate_paired_rows(comparison: Comparison, tasks: Sequence[Task]) -> Iterator[Row]:
    system, reference = comparison.system, comparison.reference
    row = _build_system_row([system, reference], "paired", tasks) | {"reference": reference.name}
    shot_columns = build_shot_columns(system.shots).values()
    for shots, checkpoint, measure in product(shot_columns, CHECKPOINTS, comparison.measures):
        get_difference = comparison.make_difference_getter(checkpoint, measure)
        estimate = system.estimate_mean(tasks, shots, get_difference)
        if estimate.trial_count:
            yield row | _describe_estimate(estimate, shots, measure, checkpoint)


def _build_row(name: str, figures: str, tasks: Sequence[Task]) -> Row:
    return dict.fromkeys(COLUMNS) | {
        "system": name,
        "figures": figures,
        "fold": _join([task.fold for task in tasks if task.fold]),
        "dataset": _join([task.dataset for task in tasks if task.dataset]),
    }


def _build_system_row(systems: Sequence[System], figures: str, tasks: Sequence[Task]) -> Row:
    """Return the row of the first of `systems`, with the caveats of all of them."""
    settings = systems[0].settings
    seen_classes = {name for system in systems for name in system.list_seen_classes(tasks)}
    return _build_row(systems[0].name, figures, tasks) | {
        **{key: settings[key] for key in ("folds", "metric", "eval_split")},
        "max_dets": settings["max_dets"] if settings["metric"] == "coco" else None,
        "seen_classes": _join(sorted(seen_classes)),
        "data_note": "; ".join(list_data_notes(systems)),
    }


def _describe_estimate(
    estimate: Estimate, shots: Sequence[int], measure: str, checkpoint: str
) -> Row:
    return {
        "shots": _join(shots),
        "measure": measure,
        "checkpoint": checkpoint,
        "mean": estimate.mean,
        "interval": estimate.interval,
        "n": len(estimate.values),
        "seeds": f"{len(estimate.values)} of {estimate.trial_count}",
    }


def _join(values: Sequence[object]) -> str:
    # The separator is "+", because a spreadsheet parses "1-3" as a date and "1,2,3" as a number.
    return "+".join(map(str, values))
