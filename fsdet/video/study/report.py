"""A study's result tables and HTML report."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fsdet.experiments.reporting import translate_result_errors
from fsdet.report.formats import write_tables
from fsdet.report.page import render_template
from fsdet.report.result_tables import ResultTable
from fsdet.report.tables import build_table
from fsdet.utils.io import write_text
from fsdet.utils.layout import REPORT
from fsdet.utils.logging import log_table, results_logger
from fsdet.video.methods import METHODS
from fsdet.video.study import charts
from fsdet.video.study.results import StudyResults, StudyRun
from fsdet.video.tables import format_accuracy, format_distance

CSV_SCORE_KEYS = ("accuracy", "interval", "episodes")
CSV_PROTOCOL_KEYS = (
    "ways",
    "queries",
    "seed",
    "clips",
    "clips_seen_unlabelled",
    "hardware",
    "precision",
)


def _format_run(run: StudyRun) -> str:
    if not run.scores:
        return "missing"
    marker = " †" if run.scores["protocol"]["clips_seen_unlabelled"] else ""
    return format_accuracy(run.scores) + marker


def _generate_notes(protocol: Mapping[str, Any]) -> Iterator[str]:
    yield (
        f"Measured on {protocol['episodes']:,} {protocol['ways']}-way episodes of seed "
        f"{protocol['seed']}, the same for every method. Queries per class: {protocol['queries']}. "
        "± is the 95% interval over episodes, for one training run."
    )
    yield f"Hardware: {protocol['hardware']}, {protocol['precision']}."
    if not protocol["sources_apart"]:
        yield "A support clip and a query may share their source video."
    if protocol["clips_seen_unlabelled"]:
        yield "† Training used the test clips without their labels."


def build_accuracy_table(results: StudyResults, shots: int) -> ResultTable:
    """Return the accuracies at `shots`: a row per novel and base set, and a column per method."""
    rows = []
    for novel in results.novels:
        for base in results.bases:
            runs = [results.runs_by_key[base, novel, method, shots] for method in results.methods]
            rows.append([novel, base, *map(_format_run, runs)])
    notes = [note for run in results.finished for note in _generate_notes(run.scores["protocol"])]
    header = ["Novel set", "Base set", *(METHODS[name].title for name in results.methods)]
    return ResultTable(f"Accuracy, {shots}-shot", header, rows, 2, " ".join(dict.fromkeys(notes)))


def build_distance_table(results: StudyResults) -> ResultTable:
    """Return the domain distance from each union of base sets to each novel set in `results`."""
    rows = []
    for base in results.unions:
        entries = [results.get_distance(base, novel) for novel in results.novels]
        rows.append([base, *map(format_distance, entries)])
    note = (
        "Between the mean ResNet features of 256 clips per domain, over 100 trials, ± 95% interval."
    )
    return ResultTable("Domain distance", ["Base set", *results.novels], rows, 1, note)


def build_dataset_table(results: StudyResults) -> ResultTable:
    """Return the class count and clip count of each non-empty split in `results`."""
    rows = [
        [name, split, str(len(clip_counts)), str(sum(clip_counts.values()))]
        for name, splits in results.sets.items()
        for split, clip_counts in splits.items()
        if clip_counts
    ]
    return ResultTable("Data", ["Set", "Split", "Classes", "Clips"], rows, 2)


def build_removed_class_table(results: StudyResults) -> ResultTable:
    """Return the base classes that each novel set in `results` excludes from training."""
    rows = [(run.base, run.novel, ", ".join(run.removed)) for run in results.runs if run.removed]
    title = "Shared classes, excluded from training"
    return ResultTable(title, ["Base set", "Novel set", "Classes"], list(dict.fromkeys(rows)), 3)


def _describe_stage(name: str, stage: Mapping[str, Any]) -> str:
    description = f"{name}: {stage['selected']} of {stage['steps']}"
    if "accuracy" in stage:
        description += f" (validation {stage['initial_accuracy']:.1f} to {stage['accuracy']:.1f})"
    return description


def build_training_table(results: StudyResults) -> ResultTable:
    """Return the selected steps and the non-default settings of each model in `results`."""
    rows = set()
    for run in results.finished:
        protocol = run.scores["protocol"]
        method_class = METHODS[run.method]
        defaults = vars(method_class.defaults)
        overrides = [
            f"{key}={value}"
            for key, value in protocol["settings"].items()
            if value != defaults.get(key)
        ]
        stages = protocol["training"]["stages"] if protocol["training"] else {}
        steps = [_describe_stage(name, stage) for name, stage in stages.items()]
        rows.add((method_class.title, run.base, ", ".join(steps), ", ".join(overrides)))
    header = ["Method", "Base set", "Selected step", "Non-default settings"]
    return ResultTable("Training", header, sorted(rows), 4)


def generate_csv_rows(results: StudyResults) -> Iterator[dict[str, Any]]:
    """Yield the row of table.csv for each run in `results`, whether finished or not."""
    for run in results.runs:
        protocol = run.scores.get("protocol", {})
        yield {
            "base": run.base,
            "novel": run.novel,
            "method": run.method,
            "shots": run.shots,
            **{key: run.scores.get(key) for key in CSV_SCORE_KEYS},
            "distance": results.get_distance(run.base, run.novel).get("distance"),
            **{key: protocol.get(key) for key in CSV_PROTOCOL_KEYS},
        }


def report_study(directory: Path) -> None:
    """Write the tables and the HTML report of the study in `directory`, and log its accuracies."""
    with translate_result_errors(directory):
        results = StudyResults(directory)
        accuracy_tables = [build_accuracy_table(results, shots) for shots in results.shots]
        optional_tables = [
            build_distance_table(results),
            build_dataset_table(results),
            build_removed_class_table(results),
        ]
        other_tables = [result_table for result_table in optional_tables if result_table.rows]
        other_tables.append(build_training_table(results))
        html = render_template(
            "video.html",
            outcome=results,
            figures=charts,
            accuracies=accuracy_tables,
            others=other_tables,
            methods=METHODS,
        )
        write_tables(directory, accuracy_tables + other_tables, generate_csv_rows(results))
    write_text(directory / REPORT, html)
    for result_table in accuracy_tables:
        results_logger.info(result_table.title)
        log_table(
            build_table(
                result_table.header,
                result_table.rows,
                text_column_count=result_table.text_column_count,
            )
        )
    results_logger.info(
        f"Report: {directory / REPORT}\nTables: {directory / 'table'}.md, .csv and .tex"
    )
