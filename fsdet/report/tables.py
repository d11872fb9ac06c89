"""Tables for the terminal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from fsdet.data.folds import Fold
from fsdet.report.cells import build_shot_columns, format_estimate
from fsdet.report.descriptions import format_system_label, qualify_title
from fsdet.report.measures import format_measure_title, list_table_measures
from fsdet.report.runs import CHECKPOINTS, make_score_getter
from fsdet.report.study import Study
from fsdet.report.tasks import format_task_title


def format_percentage(value: float | None) -> str:
    """Return `value`, which is in percent, with one decimal, or "n/a" for None."""
    return "n/a" if value is None else f"{value:.1f}"


def build_table(
    header: Sequence[str], *sections: Iterable[Sequence[object]], text_column_count: int = 1
) -> Table:
    """Return a table with the columns `header`, and a rule between the `sections` of rows.

    The first `text_column_count` columns are left-aligned, and the others right-aligned.
    """
    result = Table(box=box.HORIZONTALS, show_edge=False)
    for index, title in enumerate(header):
        result.add_column(
            Text(title), justify="left" if index < text_column_count else "right", overflow="fold"
        )
    for rows in sections:
        for row in rows:
            result.add_row(*(Text(str(value)) for value in row))
        result.add_section()
    return result


def build_class_index_table(fold: Fold) -> Table:
    """Return the name, role and class index of each class of `fold`."""
    rows = [(name, _get_role(name, fold), index) for index, name in enumerate(fold.classes)]
    return build_table(["Class", "Role", "Index"], rows, text_column_count=2)


def build_results_table(scores_by_model: Mapping[str, Mapping[str, Any]], fold: Fold) -> Table:
    """Return the score of each class of `fold`, then the means, by model of `scores_by_model`.

    A class's score is its AP under the COCO metric, and otherwise its AP50.
    """
    columns = scores_by_model.values()
    metric = "AP" if any("AP" in scores for scores in columns) else "AP50"
    class_rows = []
    for name in fold.classes:
        row = [name, _get_role(name, fold)]
        for scores in columns:
            per_class = scores["per_class"]
            row.append(format_percentage(per_class[name][metric]) if name in per_class else "")
        class_rows.append(row)
    mean_rows = [
        [format_measure_title(key), "", *(format_percentage(scores.get(key)) for scores in columns)]
        for key in list_table_measures(metric, bool(fold.base))
    ]
    header = ["Class (AP)" if metric == "AP" else "Class", "Role", *scores_by_model]
    return build_table(header, class_rows, mean_rows, text_column_count=2)


def build_summary_table(study: Study) -> Table:
    """Return the headline of `study` with one row per K, so that it fits a terminal's width.

    `study` is one part from `Study.split_by_scoring`.
    """
    measure = f"n{study.systems[0].primary_metric}"
    score_getters = [make_score_getter(checkpoint, measure) for checkpoint in CHECKPOINTS]
    sections = []
    for tasks, systems in study.group_by_task_set(is_summary=True).items():
        for system in systems:
            section_title = f"{format_task_title(tasks)}, {format_system_label(system, tasks)}"
            rows: list[list[str]] = []
            for shots_title, shots in build_shot_columns(system.shots).items():
                estimates = [system.estimate_mean(tasks, shots, getter) for getter in score_getters]
                scores = [format_estimate(estimate, row_seed_count=0) for estimate in estimates]
                rows.append(["" if rows else section_title, shots_title, *scores])
            sections.append(rows)
    title = qualify_title(format_measure_title(measure), study.systems[0])
    return build_table([title, "", *CHECKPOINTS], *sections, text_column_count=2)


def _get_role(class_name: str, fold: Fold) -> str:
    return "novel" if class_name in fold.novel else "base"
