"""Fine-tuning, checkpoint selection and testing for runs that share a base model."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from fsdet.data.shots import write_shots
from fsdet.engine.calibration import calibrate_detections, set_prototypes
from fsdet.engine.evaluator import TestResult, detect_with_models
from fsdet.engine.recipe import FinetuneJob, TrainData
from fsdet.engine.recipe_runner import finetune
from fsdet.engine.runtime import Runtime, translate_out_of_memory
from fsdet.engine.selection import FinetunedModel, validate_heads
from fsdet.experiments.base_model import BaseModel
from fsdet.experiments.outcome import RunOutcome
from fsdet.experiments.results import summarize_scores
from fsdet.experiments.run_spec import RunSpec
from fsdet.experiments.shots import describe_shots
from fsdet.modeling.interfaces import DetectionModel, ScoreCalibration
from fsdet.modeling.pretrained import locate_weights
from fsdet.modeling.segmenter import check_segmenter
from fsdet.structures.samples import compute_areas_digest, compute_samples_digest
from fsdet.utils.errors import UserError, describe_error
from fsdet.utils.formats import add_header, read_document
from fsdet.utils.io import compute_short_digest, write_json
from fsdet.utils.layout import SHARED
from fsdet.utils.progress import track

logger = logging.getLogger(__name__)


def load_calibration(run: RunSpec, runtime: Runtime) -> ScoreCalibration | None:
    """Return the calibration of `run` on the device of `runtime`, or None if it has none.

    Its prototypes are not computed yet.
    """
    weights = run.calibration_weights
    if weights is None:
        return None
    runtime.run_on_main(lambda: locate_weights(weights))  # one download for all ranks
    calibration = run.recipe.build_calibration(weights, run.splits.fold.novel)
    return runtime.prepare(calibration).eval()


def check_auxiliary_weights(run: RunSpec, runtime: Runtime) -> None:
    """Load the calibration and the segmenter of `run`, so that bad weights fail before training."""
    segmenter = run.config.finetune.segmenter_weights
    if segmenter:
        runtime.run_on_main(lambda: check_segmenter(segmenter))
    is_requested = getattr(run.config.finetune, "calibration", None)
    if load_calibration(run, runtime) is None and is_requested:
        logger.info(
            "With model.pretrained=null, there is no calibration unless finetune.calibration "
            "names its weights."
        )


@dataclass(frozen=True)
class RunGroup:
    """Executes runs that have the same base model and the same data splits.

    Runs that train only the head share cached features, one pass over the validation images and
    one over the test images. A run's result does not depend on the other runs in its group.
    """

    base: BaseModel
    runtime: Runtime
    # In a sweep, receives the error message of each failed run by title, and the runs store only
    # the tensors that they changed. With None, errors propagate and complete models are stored.
    failures: dict[str, str] | None = None

    def execute(self, runs: Sequence[RunSpec]) -> None:
        """Fine-tune, validate and test each unfinished one of `runs`, and write its results."""
        runtime = self.runtime
        with ExitStack() as locks:
            # A fixed lock order prevents a deadlock between two sweeps.
            for run in sorted(runs, key=lambda run: run.directory.path):
                locks.enter_context(run.directory.lock(runtime))
            # A process that held a lock may have finished that run.
            finished_mask = runtime.run_on_main(lambda: [run.directory.is_finished for run in runs])
            pending_runs = [
                run for run, is_finished in zip(runs, finished_mask, strict=True) if not is_finished
            ]
            finetuned_models = self._finetune_runs(pending_runs)
            if not finetuned_models:
                return
            head_only_models = [
                model for run, model in finetuned_models.items() if run.config.finetune.is_head_only
            ]
            validate_heads(self.base.model, head_only_models, runs[0].splits.validation, runtime)
            self._test_runs(finetuned_models)

    def _map_runs[Value](
        self, title: str, runs: Sequence[RunSpec], function: Callable[[RunSpec], Value]
    ) -> dict[RunSpec, Value]:
        """Return `function(run)` for each of `runs` that succeeds. `title` labels the progress."""
        values = {}
        for run in track(runs, title, len(runs)) if len(runs) > 1 else runs:
            try:
                with translate_out_of_memory():
                    values[run] = function(run)
            except Exception as error:
                if self.failures is None:
                    raise
                self.failures[run.title] = describe_error(error)
                logger.info(f"{run.title} failed: {self.failures[run.title]}")
        return values

    def _finetune_runs(self, runs: Sequence[RunSpec]) -> dict[RunSpec, FinetunedModel]:
        runtime = self.runtime
        # For one seed, the shots of a smaller K are a subset of those of a larger K. In descending
        # order of K, their features are therefore cached already.
        ordered_runs = sorted(
            runs, key=lambda run: (run.config.recipe, run.config.seed, -len(run.shots))
        )
        shared_cache: dict[str, Any] = {}
        jobs = {run: self._build_job(run, shared_cache) for run in ordered_runs}
        jobs_by_recipe = defaultdict(list)
        for job in jobs.values():
            jobs_by_recipe[type(job.recipe)].append(job)
        try:
            for recipe_class, recipe_jobs in jobs_by_recipe.items():
                recipe_class.train_together(recipe_jobs, runtime)
        except (UserError, OSError, torch.OutOfMemoryError):
            # Each run resumes from its checkpoints below, where an error fails only that run.
            logger.info("Fine-tuning the heads together failed. Continuing one at a time.")

        def finetune_run(run: RunSpec) -> FinetunedModel:
            logger.info(f"Fine-tuning {run.title}")
            if run.full_run is None:
                path = run.directory.path / "shots.json"
                protocol = describe_shots(run.config, run.splits)
                runtime.run_on_main(lambda: write_shots(path, run.shots, protocol))
            return finetune(jobs[run], runtime)

        return self._map_runs("Runs fine-tuned", ordered_runs, finetune_run)

    def _build_job(self, run: RunSpec, shared_cache: dict[str, Any]) -> FinetuneJob:
        base = self.base
        data = TrainData(
            run.support_samples,
            run.splits.fold.novel,
            run.config.shots,
            base.model,
            base.samples,
            base.artifacts,
            shared_cache,
            run.unlabeled_samples,
        )
        origin = {"base_sha256": base.origin["sha256"]}
        return FinetuneJob(run.recipe, data, run.validation, run.directory.path, origin)

    def _test_runs(self, finetuned_models: dict[RunSpec, FinetunedModel]) -> None:
        """Test the selected and the last checkpoint of each run, and write the run's outputs."""
        runtime = self.runtime
        runs = list(finetuned_models)
        get_kept_steps = runtime.run_on_main(
            lambda: [finetuned.get_kept_steps() for finetuned in finetuned_models.values()]
        )
        steps_by_run = dict(zip(runs, get_kept_steps, strict=True))
        models_by_run = {}
        for run, finetuned in finetuned_models.items():
            distinct_steps = dict.fromkeys(steps_by_run[run].values())
            models_by_run[run] = {step: finetuned.load_model_at(step) for step in distinct_steps}
        results_by_model, base_scores = self._test_with_base_model(
            runs[0], [model for models in models_by_run.values() for model in models.values()]
        )
        in_sweep = self.failures is not None

        def score_run(run: RunSpec) -> None:
            # The entries are popped, so that their memory is freed after each run.
            models = models_by_run.pop(run)
            scored = set(run.test)
            keep_mask = [sample in scored for sample in run.splits.test]
            uncalibrated = {
                step: results_by_model.pop(model).select_images(keep_mask)
                for step, model in models.items()
            }
            test_results = self._calibrate_results(run, models, uncalibrated)
            checkpointer = finetuned_models[run].checkpointer
            outcome = RunOutcome(
                run, checkpointer, steps_by_run[run], models, test_results, uncalibrated
            )
            runtime.run_on_main(lambda: outcome.write(self.base, base_scores, runtime, in_sweep))

        self._map_runs("Runs scored", runs, score_run)

    def _calibrate_results(
        self, run: RunSpec, models: dict[int, DetectionModel], test_results: dict[int, TestResult]
    ) -> dict[int, TestResult]:
        """Attach the calibration of `run`, if any, to `models`, and apply it to `test_results`.

        Both arguments and the return value are keyed by step.
        """
        calibration = load_calibration(run, self.runtime)
        if calibration is None:
            return test_results
        set_prototypes(calibration, run.shots, self.runtime)
        uncalibrated = [result.detections for result in test_results.values()]
        calibrated = calibrate_detections(calibration, uncalibrated, run.test, self.runtime)
        for model in models.values():
            model.calibration = calibration
        return {
            step: replace(test_results[step], detections=detections)
            for step, detections in zip(test_results, calibrated, strict=True)
        }

    def _test_with_base_model(
        self, run: RunSpec, models: Sequence[DetectionModel]
    ) -> tuple[dict[DetectionModel, TestResult], dict[str, Any] | None]:
        """Return the results of `models` on the test set of `run`, and the base model's scores.

        The base scores are cached on disk: unless one of `models` shares the base model's feature
        extractor, they cost an extra pass over the test set. They are None without a base class.
        """
        runtime, base = self.runtime, self.base
        config, splits = run.config, run.splits
        if not splits.fold.base:
            test_results = detect_with_models(models, splits.test, runtime)
            return dict(zip(models, test_results, strict=True)), None
        test_digest = compute_samples_digest(splits.test)
        cache_key: list[object] = [base.digest, test_digest, config.metric, runtime.precision]
        if config.metric == "coco":
            cache_key += [config.max_dets, compute_areas_digest(splits.test)]
        cache_path = config.output / SHARED / f"base_scores-{compute_short_digest(cache_key)}.json"
        if not runtime.run_on_main(cache_path.exists):
            models = [base.model, *models]
        test_results = detect_with_models(models, splits.test, runtime)
        results_by_model = dict(zip(models, test_results, strict=True))

        def obtain_base_scores() -> dict[str, Any]:
            base_result = results_by_model.pop(base.model, None)
            if base_result is not None:
                scores = summarize_scores(
                    splits.test,
                    base_result.detections,
                    splits.fold.base,
                    splits.fold,
                    config.metric,
                    config.max_dets,
                )
                write_json(cache_path, add_header("base_scores", {"scores": scores}))
            return dict(read_document("base_scores", cache_path)["scores"])

        return results_by_model, runtime.run_on_main(obtain_base_scores)
