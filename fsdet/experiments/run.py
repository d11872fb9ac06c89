"""One run: check the data, get a base model and shots, fine-tune, select, test and report."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fsdet.config.schema import Config
from fsdet.engine.calibration import calibrate_detections
from fsdet.engine.evaluator import detect_with_models
from fsdet.engine.runtime import Runtime, open_run_runtime
from fsdet.experiments.base_model import build_base_solver, obtain_base_model
from fsdet.experiments.finetuning import RunGroup, check_auxiliary_weights
from fsdet.experiments.model_loading import load_configured_model, raise_detection_limit
from fsdet.experiments.reporting import report_run
from fsdet.experiments.results import summarize_scores
from fsdet.experiments.run_spec import RunSpec
from fsdet.experiments.shots import obtain_shots
from fsdet.experiments.splits import Splits, load_splits
from fsdet.report.tables import build_class_index_table, build_results_table
from fsdet.utils.errors import UserError
from fsdet.utils.formats import read_document
from fsdet.utils.layout import RESULTS
from fsdet.utils.logging import log_table, results_logger

logger = logging.getLogger(__name__)


def run_experiment(config: Config, *, resume: bool = False, eval_only: bool = False) -> None:
    """Execute the unfinished stages of the run that `config` describes, and log its scores.

    With `resume`, raise UserError if an unfinished stage has different settings. With `eval_only`,
    only test `config.weights`, or else the models of the finished run.
    """
    if config.weights and not eval_only:
        raise UserError(
            "weights= names a model for --eval-only. To train from one, set base.weights."
        )
    with open_run_runtime(config) as runtime:
        _execute_run(config, runtime, resume, eval_only)


def _execute_run(config: Config, runtime: Runtime, resume: bool, eval_only: bool) -> None:
    if config.half_shot_check and config.shots < 2:
        logger.info(f"Skipping the half-shot check: shots={config.shots} cannot be halved.")
    if config.batch_size < runtime.world_size and not eval_only:
        raise UserError(
            f"batch_size must be at least the number of ranks, {runtime.world_size}, "
            f"got {config.batch_size}. Increase it, so that each rank has an image."
        )
    splits = runtime.run_on_main(lambda: load_splits(config, write_cache=not eval_only))
    if config.weights:
        evaluate_models({"Model": Path(config.weights).expanduser()}, config, splits, runtime)
        return
    shots = runtime.run_on_main(lambda: obtain_shots(config, splits))
    run = RunSpec(config, splits, shots)
    _log_run_setup(run, runtime)
    directory = run.directory
    required_runs = [run] if eval_only else run.list_required_runs()
    if runtime.run_on_main(lambda: all(spec.directory.is_finished for spec in required_runs)):
        results_logger.info("Already complete.")
    elif eval_only:
        raise UserError(
            f"{directory.parent} contains no finished run with these settings. Train it first, or "
            "name a model with weights=FILE."
        )
    else:
        _train_runs(required_runs, runtime, resume)

    _log_run_results(run, runtime, eval_only)
    if not eval_only:
        runtime.run_on_main(lambda: report_run(directory.path))


def _train_runs(runs: list[RunSpec], runtime: Runtime, resume: bool) -> None:
    """Execute `runs`, which are a run and optionally its half-shot check."""
    run = runs[0]
    if resume:
        runtime.run_on_main(run.directory.check_resumable)
    check_auxiliary_weights(run, runtime)
    base = obtain_base_model(run.config, run.splits, runtime, resume=resume)
    RunGroup(base, runtime).execute(runs)


def evaluate_models(
    paths: dict[str, Path], config: Config, splits: Splits, runtime: Runtime
) -> None:
    """Evaluate models on `splits.test` by `config.metric`, and log their scores. Write no file.

    `paths` maps a column title to a model file. The models must share their classes and their
    calibration, as the selected and the last model of a run do.
    """
    models = []
    for path in paths.values():
        model, _ = load_configured_model(path, config, splits.fold)
        model.architecture = raise_detection_limit(model.architecture, config.max_dets)
        models.append(runtime.prepare(model))
    classes, calibration = models[0].classes, models[0].calibration
    unknown_classes = sorted(set(classes) - set(splits.fold.classes))
    if unknown_classes:
        raise UserError(
            f"The data set lacks the model's classes {', '.join(unknown_classes)}. "
            "Set data.root to the data set that the model was trained on."
        )
    logger.info("Testing with the image sizes and thresholds that are stored in the model.")
    test_results = detect_with_models(models, splits.test, runtime)
    model_detections = [result.detections for result in test_results]
    if calibration:
        model_detections = calibrate_detections(calibration, model_detections, splits.test, runtime)
    columns = {
        title: summarize_scores(
            splits.test, detections, classes, splits.fold, config.metric, config.max_dets
        )
        for title, detections in zip(paths, model_detections, strict=True)
    }
    _log_scores(columns, config, splits)


def _log_run_setup(run: RunSpec, runtime: Runtime) -> None:
    config, splits = run.config, run.splits
    log_table(build_class_index_table(splits.fold))
    training_count = len(run.support_samples if config.is_target_only else splits.training)
    test_count = len(run.test) if config.eval_split == "test" else 0
    results_logger.info(
        f"{' + '.join(splits.sources)}: {training_count} training, {len(run.validation)} "
        f"validation and {test_count} test images. "
        f"{len(run.shots)} shots, seed {config.seed}."
    )
    solvers = [build_base_solver(config), run.solver] if config.has_base_stage else [run.solver]
    for solver in solvers:
        seeds = ", ".join(f"{name} {seed}" for name, seed in asdict(solver.seeds).items())
        results_logger.info(f"{solver.title} seeds: {seeds}.")
    results_logger.info(
        f"Device {runtime.device.type}, {runtime.precision}, ranks {runtime.world_size}, "
        f"global batch {config.batch_size}, micro-batch {runtime.micro_batch_size}, "
        f"{runtime.kernels} kernels."
    )


def _log_run_results(run: RunSpec, runtime: Runtime, eval_only: bool) -> None:
    """Log the stored scores of `run`, or recompute them with `eval_only` or a different metric."""
    config, directory = run.config, run.directory.path
    splits = replace(run.splits, test=run.test)
    results = read_document("results", directory / RESULTS)
    columns = {
        f"{key.capitalize()}, step {results[key]['step']}": results[key]
        for key in ("selected", "last")
    }
    if eval_only or results["protocol"]["metric"] != config.metric:
        paths = {title: directory / column["model"] for title, column in columns.items()}
        evaluate_models(paths, config, splits, runtime)
    else:
        base_column = {"Base model": results["base_model"]} if results["base_model"] else {}
        _log_scores(base_column | columns, config, splits)
    results_logger.info(f"Results and models: {directory}")


def _log_scores(columns: dict[str, Any], config: Config, splits: Splits) -> None:
    log_table(build_results_table(columns, splits.fold))
    fold_name = "custom classes" if config.novel_classes else f"{config.folds} fold {config.fold}"
    if config.is_target_only:
        fold_name = f"{config.dataset} of {config.benchmark}"
    image_count = len(splits.test)
    log_table(f"{config.metric} metric on {image_count} {config.eval_split} images, {fold_name}.")
    if splits.note:
        results_logger.info(f"Data: {splits.note}")
