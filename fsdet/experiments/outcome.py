"""Writing the outputs of a tested run: its models, its diagnostics and, last, its results."""

import copy
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from fsdet.data.detection_files import write_detections
from fsdet.data.folds import select_seen_classes
from fsdet.data.image_io import read_image
from fsdet.engine.checkpoint import Checkpointer
from fsdet.engine.environment import describe_runtime
from fsdet.engine.evaluator import TestResult
from fsdet.engine.events import open_event_writer
from fsdet.engine.runtime import Runtime
from fsdet.evaluation.diagnostics import Diagnosis
from fsdet.experiments.base_model import BaseModel
from fsdet.experiments.results import describe_protocol, summarize_scores
from fsdet.experiments.run_spec import RunSpec
from fsdet.modeling.interfaces import DetectionModel
from fsdet.modeling.pretrained import identify_weights
from fsdet.modeling.serialization import BaseModelFile, is_intact_model, save_model
from fsdet.report.examples import serialize_diagnostics
from fsdet.structures.detections import DRAWING_THRESHOLD
from fsdet.utils.formats import add_header
from fsdet.utils.io import (
    compute_file_digest,
    compute_json_digest,
    compute_short_digest,
    write_json,
)
from fsdet.utils.layout import (
    DETECTIONS,
    DIAGNOSTICS,
    HALF_SHOT_CHECK,
    MODEL_FILE,
    RESULTS,
    SHARED,
    THUMBNAILS,
)
from fsdet.visualization.boxes import draw_detections
from fsdet.visualization.files import save_drawing

MAX_VISUALIZED_IMAGES = 12


@dataclass(frozen=True)
class RunOutcome:
    """The tested checkpoints of `run`. The models and the test results are keyed by step."""

    run: RunSpec
    checkpointer: Checkpointer
    steps: Mapping[str, int]  # of the "selected" and the "last" checkpoint
    models: Mapping[int, DetectionModel]
    test_results: Mapping[int, TestResult]  # after the calibration, if there is one
    uncalibrated_results: Mapping[int, TestResult]

    @property
    def directory(self) -> Path:
        return self.checkpointer.directory

    def write(
        self,
        base: BaseModel,
        base_scores: Mapping[str, Any] | None,
        runtime: Runtime,
        in_sweep: bool,
    ) -> None:
        """Write the outputs, with the origin of `base`, its test `base_scores` and the `runtime`.

        A sweep has hundreds of runs, so with `in_sweep` the models hold only the tensors that
        changed, and neither checkpoints nor test detections are kept.
        """
        is_half_shot_check = self.run.full_run is not None
        if is_half_shot_check:
            self._write_half_shot_check()
        else:
            self._write_run_outputs(base, base_scores, runtime, in_sweep)
        if in_sweep or is_half_shot_check:
            self.checkpointer.remove()

    def _write_half_shot_check(self) -> None:
        config = self.run.config
        check = {
            "shots": config.shots // 2,
            **{key: self._compute_scores(step) for key, step in self.steps.items()},
            "uses_pseudo_labels": config.finetune.uses_pseudo_labels(config.shots),
        }
        write_json(self.directory / HALF_SHOT_CHECK, add_header("half_shot_check", check))

    def _write_run_outputs(
        self,
        base: BaseModel,
        base_scores: Mapping[str, Any] | None,
        runtime: Runtime,
        in_sweep: bool,
    ) -> None:
        protocol = self._describe_protocol(base, runtime)
        if in_sweep:
            model_files = self._write_models(protocol, self._obtain_shared_model(base))
            self._write_diagnostics(self.run.config.output / SHARED / THUMBNAILS)
        else:
            model_files = self._write_models(protocol, None)
            self._write_diagnostics(self.directory / THUMBNAILS)
            self._write_detections()
        checkpoint_results = {
            key: {"model": model_files[step], **self._compute_scores(step)}
            for key, step in self.steps.items()
        }
        digests = {
            name: compute_file_digest(self.directory / name) for name in model_files.values()
        }
        results = {
            "protocol": protocol,
            **checkpoint_results,
            "base_model": base_scores,
            "validation_AP50": self.checkpointer.read_scores(),
            "sha256": digests,
        }
        # This file marks the run as finished, so it is written last.
        write_json(self.directory / RESULTS, add_header("results", results))

    def _describe_protocol(self, base: BaseModel, runtime: Runtime) -> dict[str, Any]:
        run = self.run
        novel_classes, scored = run.splits.fold.novel, set(run.test)
        novel_shots = [shot.to_json() for shot in run.shots if shot.label in novel_classes]
        return {
            **describe_protocol(run.config, run.splits),
            **describe_runtime(runtime),
            "base_stage": base.origin,
            "seeds": asdict(run.solver.seeds),
            "validation_pictures": len(run.validation),
            "labelled_boxes_seen": sum(len(sample.labels) for sample in run.support_samples),
            "shots_sha256": compute_json_digest([shot.to_json() for shot in run.shots]),
            "novel_shots_sha256": compute_json_digest(
                sorted(map(compute_json_digest, novel_shots))
            ),
            "seen_classes": select_seen_classes(novel_classes, base.trained_classes),
            "unscored_support_copies": [s.unique_name for s in run.splits.test if s not in scored],
            "calibration": identify_weights(run.calibration_weights),
        }

    def _compute_scores(self, step: int) -> dict[str, Any]:
        fold, config = self.run.splits.fold, self.run.config
        model = self.models[step]

        def summarize_result(result: TestResult) -> dict[str, Any]:
            return summarize_scores(
                self.run.test,
                result.detections,
                model.classes,
                fold,
                config.metric,
                config.max_dets,
            )

        scores = {"step": step, **summarize_result(self.test_results[step])}
        if model.calibration:
            scores["uncalibrated"] = summarize_result(self.uncalibrated_results[step])
        return scores

    def _obtain_shared_model(self, base: BaseModel) -> BaseModelFile:
        """Return the model file that holds the unchanged tensors, and write it if it is missing.

        It is always under `output_dir`, so that this directory can be moved, and the file named
        by `base.weights` can be deleted.
        """
        config = self.run.config
        calibration = self.models[self.steps["last"]].calibration
        if config.has_base_stage and not calibration:
            return BaseModelFile(base.path)
        digest = compute_short_digest([base.digest, identify_weights(self.run.calibration_weights)])
        path = config.output / SHARED / f"frozen-{digest}.safetensors"
        path.parent.mkdir(exist_ok=True)
        with FileLock(path.with_name(".lock")):
            if not is_intact_model(path):
                model = base.model.with_head(base.model.head)
                model.calibration = copy.deepcopy(calibration)
                if model.calibration:
                    model.calibration.prototypes.zero_()  # each run stores its prototypes
                save_model(path, model, base.origin)
        return BaseModelFile(path)

    def _write_models(
        self, protocol: Mapping[str, Any], shared_model: BaseModelFile | None
    ) -> dict[int, str]:
        """Save the models, relative to `shared_model` if given. Return their file names by step."""
        # If the last checkpoint is the selected one, only MODEL_FILE is written.
        model_files = {self.steps["last"]: "last.safetensors", self.steps["selected"]: MODEL_FILE}
        save = shared_model.save_partial_model if shared_model else save_model
        for step, name in model_files.items():
            metadata = {"step": step, "protocol": protocol}
            auxiliary = self.checkpointer.read_auxiliary(step)
            save(self.directory / name, self.models[step], metadata, **auxiliary)
        return model_files

    def _write_diagnostics(self, thumbnail_directory: Path) -> None:
        splits, step = self.run.splits, self.steps["selected"]
        result = self.test_results[step]
        diagnosis = Diagnosis(
            self.run.test, result.detections, result.proposal_ious, splits.fold.classes
        )
        model_classes = self.models[step].classes
        diagnostics = serialize_diagnostics(
            diagnosis, model_classes, splits.fold.novel, self.run.shots, thumbnail_directory
        )
        document = add_header("diagnostics", diagnostics)
        write_json(self.directory / DIAGNOSTICS, document, indent=None)

    def _write_detections(self) -> None:
        """Write all test detections, and visualize the first images with a novel ground truth."""
        splits, step = self.run.splits, self.steps["selected"]
        pairs = list(zip(self.run.test, self.test_results[step].detections, strict=True))
        named_detections = [(sample.unique_name, detections) for sample, detections in pairs]
        write_detections(self.directory / DETECTIONS, named_detections)
        novel_pairs = [
            (sample, detections)
            for sample, detections in pairs
            if sample.match_classes(splits.fold.novel).any()
        ]
        with open_event_writer(self.directory, enabled=True) as writer:
            for sample, detections in novel_pairs[:MAX_VISUALIZED_IMAGES]:
                name = os.path.splitext(sample.unique_name)[0]
                image = draw_detections(
                    read_image(sample.path), detections.filter_by_score(DRAWING_THRESHOLD)
                )
                save_drawing(self.directory / "pictures" / f"{name}.jpg", image)
                writer.write_image(f"test/{name}", image, step)
