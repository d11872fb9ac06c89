"""The result tables of a study, independent of the output format."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

from fsdet.report.cells import (
    build_score_header,
    build_shot_columns,
    format_estimate_row,
    format_score_row,
)
from fsdet.report.descriptions import (
    SEEN_MARKER,
    describe_system,
    format_system_label,
    list_caveats,
    list_data_notes,
    qualify_title,
)
from fsdet.report.measures import format_measure_title, list_table_measures
from fsdet.report.paired import list_comparisons
from fsdet.report.quoted import QuotedResult, list_quoted_results
from fsdet.report.runs import Run, make_score_getter
from fsdet.report.study import Study, System
from fsdet.report.tasks import format_task_title

LEGEND = "Mean ± half the width of its 95% interval (Student's t), over n seeds unless stated."
COCO_LEGEND = (
    "nAP is over the novel classes{base}. APs, APm and APl are by object size, and AR is the "
    "average recall at maxDets, over all classes."
)
PAIRED_LEGEND = (
    "The system minus the reference, on the same data and novel shots. Mean ± half the width of "
    "its 95% interval (Student's t), over the differences of n seeds unless stated."
)
MANY_SETS_NOTE = "table.csv has each set."


@dataclass(frozen=True)
class ResultTable:
    """A table of unescaped text, with a `title` above it and a `note` below it."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_column_count: int = 1  # the number of leading text columns; the other columns are numeric
    note: str = ""


def build_mean_tables(study: Study) -> list[ResultTable]:
    """Return the tables of means and paired differences of `study`, with the headline first.

    `study` is one part from `Study.split_by_scoring`.
    """
    if study.systems[0].primary_metric == "AP":
        tables = [_build_measure_table(study, "nAP"), _build_coco_table(study)]
    else:
        tables = [_build_measure_table(study, "nAP50")]
        base_study = Study([system for system in study.systems if system.has_base_classes])
        if base_study.systems:
            tables += [_build_measure_table(base_study, measure) for measure in ("bAP50", "AP50")]
    return tables + _build_paired_tables(study)


def _build_measure_table(study: Study, measure: str) -> ResultTable:
    """Return `measure` with one column per K, and the published results that have it."""
    rows, quoted_results = [], []
    columns = build_shot_columns(study.shots).values()
    for tasks, systems in study.group_by_task_set().items():
        task_title = format_task_title(tasks)
        for system in systems:
            for checkpoint in system.checkpoints:
                get_score = make_score_getter(checkpoint, measure)
                scores = format_score_row(system, tasks, study.shots, get_score)
                rows.append([task_title, format_system_label(system, tasks), checkpoint, *scores])
        for quoted in list_quoted_results(systems, tasks):
            if any(quoted.compute_mean(measure, shots) for shots in columns):
                scores = [quoted.format_mean(measure, shots) for shots in columns]
                rows.append([task_title, quoted.name, "quoted", "", *scores])
                quoted_results.append(quoted)
    header = [_get_task_header(study), "System", "Source", *build_score_header(study.shots)]
    notes = [LEGEND, *map(describe_system, study.systems), *list_caveats(study.systems)]
    notes += _list_quoted_notes(study, quoted_results)
    title = qualify_title(format_measure_title(measure), study.systems[0])
    return ResultTable(title, header, rows, text_column_count=3, note=_join_notes(notes))


def _build_coco_table(study: Study) -> ResultTable:
    """Return COCO's measures with one row per K, and the published results with more than nAP."""
    has_base_classes = any(system.has_base_classes for system in study.systems)
    measures = list_table_measures("AP", has_base_classes)
    rows, quoted_results = [], []
    for tasks, systems in study.group_by_task_set(is_summary=True).items():
        task_title, candidates = format_task_title(tasks), list_quoted_results(systems, tasks)
        for shot_count in study.shots:
            for system in systems:
                label = format_system_label(system, tasks)
                for checkpoint in system.checkpoints if shot_count in system.shots else ():
                    getters = [make_score_getter(checkpoint, measure) for measure in measures]
                    estimates = [system.estimate_mean(tasks, [shot_count], get) for get in getters]
                    scores = format_estimate_row(estimates)
                    rows.append([task_title, label, checkpoint, str(shot_count), *scores])
            for quoted in candidates:
                if any(quoted.compute_mean(measure, [shot_count]) for measure in measures[1:]):
                    scores = [quoted.format_mean(measure, [shot_count]) for measure in measures]
                    rows.append([task_title, quoted.name, "quoted", str(shot_count), "", *scores])
                    quoted_results.append(quoted)
    header = [_get_task_header(study), "System", "Source", "K", "n", *measures]
    base_legend = ", bAP over the base classes and AP over both" if has_base_classes else ""
    notes = [COCO_LEGEND.format(base=base_legend), *_list_summary_notes(study)]
    notes += _list_quoted_notes(study, quoted_results)
    title = qualify_title("COCO metrics", study.systems[0])
    return ResultTable(title, header, rows, text_column_count=3, note=_join_notes(notes))


def _build_paired_tables(study: Study) -> list[ResultTable]:
    """Return a table for each measure in which two systems of `study` have a paired difference."""
    rows_by_measure = defaultdict(list)
    for comparison in list_comparisons(study.systems):
        system, reference = comparison.system, comparison.reference
        task_sets = Study([system]).group_by_task_set(is_summary=True)
        checkpoints = max(system.checkpoints, reference.checkpoints, key=len)
        for measure, tasks, checkpoint in product(comparison.measures, task_sets, checkpoints):
            get_difference = comparison.make_difference_getter(checkpoint, measure)
            scores = format_score_row(system, tasks, study.shots, get_difference, is_signed=True)
            labels = [format_system_label(entry, tasks) for entry in (system, reference)]
            if scores[0]:  # the seed count
                row = [format_task_title(tasks), *labels, checkpoint, *scores]
                rows_by_measure[measure].append(row)
    header = [_get_task_header(study), "System", "Reference", "Source"]
    header += build_score_header(study.shots)
    note = _join_notes([PAIRED_LEGEND, *_list_summary_notes(study)])
    tables = []
    for measure, rows in rows_by_measure.items():
        title = f"Paired differences: {format_measure_title(measure)}"
        tables.append(ResultTable(qualify_title(title, study.systems[0]), header, rows, 4, note))
    return tables


def build_class_table(system: System, run: Run, checkpoint: str) -> ResultTable:
    """Return the primary metric of `system` at `checkpoint` by class and K, on `run.task`."""
    tasks, metric = [run.task], run.primary_metric
    rows = []
    for class_name, role in run.class_roles.items():
        get_score = make_score_getter(checkpoint, metric, class_name)
        label = f"{role} {SEEN_MARKER}" if class_name in run.seen_classes else role
        rows.append([class_name, label, *format_score_row(system, tasks, system.shots, get_score)])
    title = f"{metric} by class: {format_task_title(tasks)}, {system.name}, {checkpoint} checkpoint"
    header = ["Class", "Role", *build_score_header(system.shots)]
    note = _join_notes(list_caveats([system], tasks))
    return ResultTable(qualify_title(title, system), header, rows, text_column_count=2, note=note)


def build_all_tables(study: Study) -> list[ResultTable]:
    """Return the mean tables of `study`, then its class tables, except those of many sets."""
    mean_tables = [table for part in study.split_by_scoring() for table in build_mean_tables(part)]
    class_tables = [
        build_class_table(system, run, checkpoint)
        for system in study.systems
        if not system.has_many_sets
        for run in system.representative_runs.values()
        for checkpoint in system.checkpoints
    ]
    return mean_tables + class_tables


def _get_task_header(study: Study) -> str:
    return "Data" if any(system.tasks[0].benchmark for system in study.systems) else "Folds"


def _list_summary_notes(study: Study) -> list[str]:
    has_many_sets = any(system.has_many_sets for system in study.systems)
    return [*list_caveats(study.systems), *([MANY_SETS_NOTE] if has_many_sets else [])]


def _list_quoted_notes(study: Study, quoted_results: Sequence[QuotedResult]) -> list[str]:
    if not quoted_results:
        return []
    notes = [note for quoted in quoted_results for note in quoted.notes]
    return notes + [f"The measured rows' data: {note}." for note in list_data_notes(study.systems)]


def _join_notes(notes: Iterable[str]) -> str:
    return " ".join(dict.fromkeys(notes))
