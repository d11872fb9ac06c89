"""A sweep: each base stage once, then the runs in groups, then the tables and the report."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path

from fsdet.config.schema import Config
from fsdet.engine.device import choose_device
from fsdet.engine.executors.jobs import Executor, Failures
from fsdet.engine.launch import launch
from fsdet.engine.micro_batches import split_into_batches
from fsdet.engine.runtime import Runtime, open_run_runtime
from fsdet.experiments.base_model import get_base_directory, obtain_base_model
from fsdet.experiments.finetuning import RunGroup, check_auxiliary_weights
from fsdet.experiments.grid import GridPoint, expand_grid, plan_runs
from fsdet.experiments.reporting import describe_planned_run, report_sweep
from fsdet.experiments.results import describe_protocol
from fsdet.experiments.run_spec import RunSpec
from fsdet.experiments.splits import Splits
from fsdet.utils.errors import UserError
from fsdet.utils.formats import add_header, read_document
from fsdet.utils.io import compute_json_digest, compute_short_digest, write_json
from fsdet.utils.layout import RESULTS, SWEEP, SWEEPS
from fsdet.utils.logging import results_logger

MAX_GROUP_SIZE = 64  # bounds the detections held in memory until a test pass ends


@dataclass(frozen=True)
class BaseJob:
    """A job that trains the base stage of `config` on `splits`."""

    title: str
    config: Config
    splits: Splits

    def __call__(self, device: str, gpus: int) -> Failures:
        """Train on up to `gpus` consecutive devices, starting at `device`."""
        config = replace(self.config, device=device)
        world_size = min(gpus, config.batch_size)
        launch(partial(_train_base, config, self.splits), world_size, device)
        return {}


def _train_base(config: Config, splits: Splits) -> None:
    with open_run_runtime(config) as runtime:
        obtain_base_model(config, splits, runtime, resume=False)


@dataclass(frozen=True)
class RunsJob:
    """A job that executes `runs`, which share a finished base model, as one `RunGroup`."""

    title: str
    runs: Sequence[RunSpec]

    def __call__(self, device: str, gpus: int) -> Failures:
        """Execute the runs on `device`, ignoring `gpus`. Return the errors by run title."""
        config, splits = self.runs[0].config, self.runs[0].splits
        failures = Failures()
        with open_run_runtime(replace(config, device=device)) as runtime:
            base = obtain_base_model(config, splits, runtime, resume=False)
            RunGroup(base, runtime, failures).execute(self.runs)
        return failures


def run_sweep(file: str, overrides: Sequence[str], executor: Executor) -> None:
    """Execute the unfinished runs of the config `file` with `key=a,b,c` `overrides` on `executor`.

    Write the tables and the report of the finished runs, then raise UserError if any run failed.
    """
    start_time = time.monotonic()
    configs = expand_grid(file, overrides)
    first_config = next(iter(configs.values()))
    device = first_config.device  # equal in all configs, as is the output directory
    executor.check(device)
    points = plan_runs(configs)
    runs = [point.run for point in points if point.run]
    required_runs = [spec for run in runs for spec in run.list_required_runs()]
    pending_runs = [run for run in required_runs if not run.directory.is_finished]
    _check_weights(pending_runs)
    _check_stored_metrics(runs)
    directory = _write_sweep_file(points, first_config.output / SWEEPS, Path(file).stem)
    finished_count = sum(run.directory.is_finished for run in runs)
    results_logger.info(f"{len(points)} runs, of which {finished_count} are already complete.")

    failures = {point.overrides: point.failure for point in points if point.failure}
    failures |= _execute_runs(pending_runs, executor, device, directory)

    finished_count = sum(run.directory.is_finished for run in runs)
    if finished_count:
        report_sweep(directory)
    elapsed = timedelta(seconds=round(time.monotonic() - start_time))
    results_logger.info(
        f"{finished_count} of {len(points)} runs are complete. This took {elapsed}."
    )
    if failures:
        raise UserError(_describe_failures(failures))


def _execute_runs(
    runs: Sequence[RunSpec], executor: Executor, device: str, sweep_directory: Path
) -> Failures:
    """Train the unfinished base stages of `runs`, then execute each run that has a base model."""
    base_directories = {run: get_base_directory(run.config, run.splits) for run in runs}
    base_jobs = {
        directory.path: BaseJob(f"base/{directory.path.name}", run.config, run.splits)
        for run, directory in base_directories.items()
        if directory and not directory.is_finished
    }
    base_failures = executor.run(
        list(base_jobs.values()), device, sweep_directory, allow_multi_gpu=True
    )
    ready_runs = [
        run for run, directory in base_directories.items() if not directory or directory.is_finished
    ]
    run_failures = executor.run(
        _group_into_jobs(ready_runs), device, sweep_directory, allow_multi_gpu=False
    )
    return base_failures | run_failures


def _check_weights(runs: Sequence[RunSpec]) -> None:
    runs_by_weights = {
        (run.calibration_weights, run.config.finetune.segmenter_weights): run for run in runs
    }
    for run in runs_by_weights.values():
        check_auxiliary_weights(run, Runtime(choose_device("cpu")))


def _check_stored_metrics(runs: Sequence[RunSpec]) -> None:
    """Raise UserError if a finished one of `runs` was scored with a different metric."""
    for run in runs:
        if not run.directory.is_finished:
            continue
        stored_metric = read_document("results", run.directory.path / RESULTS)["protocol"]["metric"]
        if stored_metric != run.config.metric:
            raise UserError(
                f"{run.directory.path} was scored with metric={stored_metric}, but the config has "
                f"{run.config.metric}. Use the same metric, or choose another output_dir."
            )


def _write_sweep_file(points: Sequence[GridPoint], parent: Path, name: str) -> Path:
    """Write the planned runs, from which a table counts the missing ones. Return the directory."""
    planned_runs = []
    for point in points:
        protocol = describe_protocol(point.config, point.splits)
        planned_runs.append(describe_planned_run(protocol, point.run.title if point.run else None))
    digest = compute_short_digest(sorted(map(compute_json_digest, planned_runs)))
    directory = parent / f"{name}-{digest}"
    write_json(directory / SWEEP, add_header("sweep", {"cells": planned_runs}), indent=None)
    return directory


def _group_into_jobs(runs: Sequence[RunSpec]) -> list[RunsJob]:
    """Group the head-only `runs` by base model and data. Every other run is a separate job."""
    groups: dict[object, list[RunSpec]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.config.seed):
        config = run.config
        runtime_settings = (config.pictures_per_pass, config.kernels)
        base_digest = compute_json_digest(run.base_settings)
        group_key = (base_digest, run.splits, config.metric, config.max_dets, runtime_settings)
        groups[group_key if config.finetune.is_head_only else run].append(run)
    jobs = []
    for group in groups.values():
        for job_runs in split_into_batches(group, MAX_GROUP_SIZE):
            suffix = f" and {len(job_runs) - 1} more" if len(job_runs) > 1 else ""
            jobs.append(RunsJob(job_runs[0].title + suffix, job_runs))
    return jobs


def _describe_failures(failures: Failures) -> str:
    titles_by_cause = defaultdict(list)
    for title, cause in failures.items():
        titles_by_cause[cause].append(title)
    lines = ["Some runs failed. Repeat the command to execute only the unfinished runs."]
    lines += [f"  {', '.join(titles)}: {cause}" for cause, titles in titles_by_cause.items()]
    return "\n".join(lines)
