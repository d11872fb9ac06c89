"""Writing tables and HTML reports from stored results, without a data set or a model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jinja2 import UndefinedError

from fsdet.config.defaults import get_defaults, remove_defaults
from fsdet.config.parsing import flatten
from fsdet.report.csv_rows import generate_csv_rows
from fsdet.report.descriptions import list_caveats
from fsdet.report.findings import list_study_findings
from fsdet.report.formats import write_tables
from fsdet.report.grouping import TEST_PROTOCOL_KEYS, build_study
from fsdet.report.page import render_fit_page, render_page
from fsdet.report.result_tables import build_all_tables
from fsdet.report.runs import Run
from fsdet.report.study import Study
from fsdet.report.tables import build_summary_table
from fsdet.utils import layout
from fsdet.utils.errors import UserError
from fsdet.utils.formats import read_document
from fsdet.utils.io import write_text
from fsdet.utils.layout import FIT, THUMBNAILS
from fsdet.utils.logging import log_table, results_logger

TABLE_AXES = ("fold", "shots", "seed")
# The protocol keys that must be equal, as must the config, for results to be averaged.
COMPARED_PROTOCOL_KEYS = [
    *("model", "recipe", "data_sha256", "finetuned_classes", "other_objects"),
    *TEST_PROTOCOL_KEYS,
]
# The config keys that are not compared: table axes, paths, hardware settings, and those that
# COMPARED_PROTOCOL_KEYS covers.
IGNORED_CONFIG_KEYS = {
    *TABLE_AXES,
    *("output_dir", "cache_dir", "data.root", "data.shot_lists", "shot_file"),
    *("device", "pictures_per_pass", "workers", "cache_gigabytes", "kernels", "compile"),
    *("half_shot_check", "data.years", "model.name"),
}


def describe_planned_run(protocol: Mapping[str, Any], directory_name: str | None) -> dict[str, Any]:
    """Return the entry in `sweep.json` of the run with `protocol` and `directory_name`.

    It holds the run's values of `TABLE_AXES`, and the settings that all runs in its table row
    share, including any `dataset`. `directory_name` is None for a run whose shots could not be
    sampled or loaded.
    """
    # A recipe has one table row, even if some of its values depend on the fold.
    fold_dependent = protocol.get("fold_dependent", {})
    changed_values = remove_defaults(flatten(protocol["config"]) | fold_dependent)
    settings = _remove_ignored_keys(changed_values)
    if fold_dependent:
        settings["fold_dependent"] = sorted({key.split(".")[1] for key in fold_dependent})
    if "base.weights" in settings:  # the file differs between folds
        settings["base.weights"] = "given"
    settings |= {key: protocol[key] for key in COMPARED_PROTOCOL_KEYS}
    axis_values = {key: protocol[key] for key in TABLE_AXES}
    return {"folder": directory_name, **axis_values, "settings": settings}


def report_run(directory: Path) -> None:
    """Write the HTML report of the finished run in `directory`."""
    with translate_result_errors(directory):
        _write_page(build_study([_read_run(directory)]), directory)


def report_sweep(directory: Path) -> None:
    """Write the tables and the HTML report of the sweep whose `sweep.json` is in `directory`."""
    with translate_result_errors(directory):
        study = build_study(_read_sweep(directory))
        if not study.systems:
            raise UserError(
                f"{directory.resolve().parents[1]} contains no finished run of this sweep. Run the "
                "sweep, or move its directory back into the output_dir of its runs."
            )
        _write_tables_and_page(study, directory)


def write_fit_page(directory: Path) -> None:
    """Render the `fit.json` in `directory` as the HTML report in the same directory."""
    with translate_result_errors(directory):
        page = render_fit_page(read_document("fit", directory / FIT), directory / THUMBNAILS)
    write_text(directory / layout.REPORT, page)


def report_fit(directory: Path) -> None:
    """Write the HTML report of the `fsdet fit` output in `directory`, and log its path."""
    write_fit_page(directory)
    results_logger.info(f"Report: {directory / layout.REPORT}")


def report_directory(directory: Path) -> None:
    """Write the report of the fit, run or sweep in `directory`.

    For any other `directory`, write the reports of all runs and sweeps under it, and an overview.
    """
    if (directory / FIT).is_file():
        report_fit(directory)
    elif (directory / layout.RESULTS).is_file():
        report_run(directory)
    elif (directory / layout.SWEEP).is_file():
        report_sweep(directory)
    else:
        with translate_result_errors(directory):
            _report_recursively(directory)


def _report_recursively(directory: Path) -> None:
    runs_by_sweep = {}
    sweep_runs = []
    for path in sorted(directory.rglob(layout.SWEEP)):
        runs = _read_sweep(path.parent)
        if any(run.results for run in runs):
            runs_by_sweep[path.parent] = runs
            sweep_runs += runs
    swept_directories = {run.directory for run in sweep_runs}
    run_directories = [path.parent.resolve() for path in sorted(directory.rglob(layout.RESULTS))]
    single_runs = [_read_run(path) for path in run_directories if path not in swept_directories]
    if not runs_by_sweep and not single_runs:
        raise UserError(
            f"{directory} contains no finished run. Pass the directory of a run or of a sweep."
        )
    for sweep_directory, runs in runs_by_sweep.items():
        _write_tables_and_page(build_study(runs), sweep_directory)
    for run in single_runs:
        _write_page(build_study([run]), run.directory)
    if len(runs_by_sweep) + len(single_runs) > 1:
        _write_tables_and_page(build_study(sweep_runs + single_runs), directory / layout.OVERVIEW)


@contextmanager
def translate_result_errors(directory: Path) -> Iterator[None]:
    """Convert the errors that a malformed result file causes into a UserError about `directory`."""
    try:
        yield
    except (KeyError, TypeError, UndefinedError) as error:
        raise UserError(
            f"A result file in or beside {directory} is malformed ({error!r}). "
            "Restore or remove it."
        ) from error


def _remove_ignored_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in IGNORED_CONFIG_KEYS}


def _read_sweep(directory: Path) -> list[Run]:
    """Return all planned runs of the sweep in `directory`, finished or not."""
    planned_runs = read_document("sweep", directory / layout.SWEEP)["cells"]
    output_directory = directory.resolve().parents[1]
    # A run without shots has no directory, so it gets a path that does not exist.
    return [
        _read_run(output_directory / (planned_run["folder"] or "-"), planned_run)
        for planned_run in planned_runs
    ]


def _read_run(directory: Path, planned_run: Mapping[str, Any] | None = None) -> Run:
    """Return the run in `directory`. `planned_run` is its entry in `sweep.json`, if it has one."""
    directory = directory.resolve()
    results = _read_optional_document("results", directory / layout.RESULTS)
    with translate_result_errors(directory):
        # Different configs can describe the same run, so the sweep's entry determines the row.
        planned_run = planned_run or describe_planned_run(results["protocol"], directory.name)
        protocol_settings = (
            {key: results["protocol"][key] for key in COMPARED_PROTOCOL_KEYS} if results else {}
        )
    settings = _remove_ignored_keys(get_defaults()) | planned_run["settings"] | protocol_settings
    return Run(
        directory,
        settings,
        **{key: planned_run[key] for key in TABLE_AXES},
        results=results,
        diagnostics=_read_optional_document("diagnostics", directory / layout.DIAGNOSTICS),
        half_shot_check=_read_half_shot_check(directory, results["protocol"]) if results else {},
        thumbnail_directories=[
            directory / THUMBNAILS,
            directory.parent / layout.SHARED / THUMBNAILS,
        ],
    )


def _read_optional_document(kind: str, path: Path) -> dict[str, Any]:
    return read_document(kind, path) if path.is_file() else {}


def _read_half_shot_check(directory: Path, protocol: Mapping[str, Any]) -> dict[str, Any]:
    """Return the check that used pseudo-labels exactly if the run with `protocol` did."""
    threshold = protocol["config"]["finetune"].get("mine_below", 0)
    for path in sorted(directory.glob(f"{layout.HALF_SHOTS}-*/{layout.HALF_SHOT_CHECK}")):
        check = read_document("half_shot_check", path)
        # Version 0.1.0 did not store this key, and derived it from the check's shot count.
        uses_pseudo_labels = check.get("uses_pseudo_labels", check["shots"] < threshold)
        if uses_pseudo_labels == protocol["model_labelled_base_pictures"]:
            return check
    return {}


def _write_page(study: Study, directory: Path) -> None:
    write_text(directory / layout.REPORT, render_page(study))
    for finding in [*list_caveats(study.systems), *list_study_findings(study)]:
        results_logger.info(finding)
    results_logger.info(f"Report: {directory / layout.REPORT}")


def _write_tables_and_page(study: Study, directory: Path) -> None:
    write_tables(directory, build_all_tables(study), generate_csv_rows(study))
    for part in study.split_by_scoring():
        log_table(build_summary_table(part))
    _write_page(study, directory)
    results_logger.info(f"Tables: {directory / 'table'}.md, .csv and .tex")
