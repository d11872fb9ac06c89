"""Runs the stages of a video method with the engine's training loop, on any number of ranks."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fsdet.config.solver import Schedule, StageConfig
from fsdet.data.loader import prefetch_in_workers
from fsdet.data.sampler import SampleRequest, Seeds
from fsdet.engine.checkpoint import Checkpointer
from fsdet.engine.events import EventWriter, open_event_writer
from fsdet.engine.runtime import Runtime
from fsdet.engine.stage import (
    PRETRAINED_GROUP,
    LearningRates,
    ParameterGroup,
    Solver,
    StageLoader,
    TrainStage,
)
from fsdet.engine.trainer import run_stage
from fsdet.utils.errors import UserError
from fsdet.video.data.dataset import concatenate_clips
from fsdet.video.data.frame_cache import cache_frames
from fsdet.video.data.train_splits import TrainSplits
from fsdet.video.embedding import EncodedClips
from fsdet.video.methods.method import Method
from fsdet.video.stages import ClipBatch, Crop, StageSpec, TrainDataset, load_batch
from fsdet.video.validation import ValidationSets, Validator

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _SampleScheduleSolver(Solver):
    """A solver whose learning rates are a function of the number of samples seen."""

    get_rates_at_sample: Callable[[int], LearningRates]

    def get_learning_rates(self, step: int) -> LearningRates:
        return self.get_rates_at_sample(step * self.batch_size)


class StageRunner:
    """Trains `model` on `splits`, and selects each stage's checkpoint on `validation_sets`."""

    def __init__(
        self, model: Method, splits: TrainSplits, validation_sets: ValidationSets, runtime: Runtime
    ) -> None:
        self.model, self.splits, self.runtime = model, splits, runtime
        self.validation_sets = validation_sets
        crop: Crop = "random"
        if model.has_frozen_encoder:
            crop = "center" if model.needs_pixels else "none"
        self.dataset = TrainDataset(splits, model.transform, model.settings.seed, crop)

    def run(self, stage: StageSpec, stage_index: int, checkpointer: Checkpointer) -> dict[str, Any]:
        """Train `stage`, load its selected checkpoint into the model, and return its metadata."""
        runtime, module = self.runtime, stage.objective.module
        if stage.batch_size < runtime.world_size:
            raise UserError(
                f"A step has {stage.batch_size} samples for {runtime.world_size} ranks. Raise "
                "episodes_per_step or batch_size, or lower --num-gpus."
            )
        train_stage = self.build_train_stage(stage, stage_index)
        validator = Validator(self.model, self.validation_sets, runtime)

        def validate_step(writer: EventWriter, step: int) -> None:
            if self.validation_sets and step not in checkpointer.read_scores():
                if step not in checkpointer.list_steps():
                    checkpointer.save(step, {}, weights=module.state_dict())
                accuracy = validator.compute_accuracy()
                checkpointer.save_scores({step: accuracy})
                writer.write_scalar("validation/accuracy", accuracy, step)
                logger.info(f"Step {step}: {accuracy:.1f}% accuracy on the validation classes.")

        def validate_checkpoint(writer: EventWriter) -> None:
            # The model has the weights of the newest checkpoint, also after resuming.
            validate_step(writer, checkpointer.list_steps()[-1])
            checkpointer.prune()

        with open_event_writer(checkpointer.directory, enabled=runtime.is_main) as writer:
            # The initial weights compete too, so the stage cannot lower the validation accuracy.
            runtime.run_on_main(partial(validate_step, writer, 0))
            after_checkpoint = partial(runtime.run_on_main, partial(validate_checkpoint, writer))
            run_stage(train_stage, runtime, checkpointer, writer, after_checkpoint)
        selected_step = checkpointer.select_step()
        module.load_state_dict(checkpointer.read(selected_step).groups["weights"])
        metadata: dict[str, Any] = {"steps": stage.step_count, "selected": selected_step}
        if self.validation_sets:
            scores = checkpointer.read_scores()
            metadata |= {"initial_accuracy": scores[0], "accuracy": scores[selected_step]}
        return metadata

    def build_train_stage(self, stage: StageSpec, stage_index: int) -> TrainStage:
        """Fill the caches that `stage` reads, and return the engine's description of it."""
        model, objective = self.model, stage.objective

        def compute_losses(batch: ClipBatch, step: int) -> dict[str, Tensor]:
            torch.manual_seed(batch.first_request.sampling_seed)  # for dropout
            return objective.compute_losses(batch)

        config = StageConfig(
            optimizer=stage.optimizer,
            momentum=stage.momentum,
            weight_decay=stage.weight_decay,
            clip_norm=stage.clip_norm,
        )
        solver = _SampleScheduleSolver(
            f"{model.title}, {stage.name}",
            config,
            Schedule(stage.step_count),
            Seeds.derive(model.settings.seed, stage_index),
            stage.batch_size,
            model.settings.checkpoint_every,
            stage.get_learning_rates,
        )
        loader = StageLoader(
            stage.sample_count,
            partial(self._load_batches, stage, self._fill_caches(stage)),
            micro_batch_size=1 if stage.accumulate_per_sample else stage.batch_size,
            is_divisible=False,  # batch normalization depends on the micro-batch
        )
        return TrainStage(
            objective.module.to(self.runtime.device),
            compute_losses,
            loader,
            solver,
            {PRETRAINED_GROUP: ParameterGroup(list(objective.pretrained_parameters))},
            after_step=objective.after_step,
        )

    def _fill_caches(self, stage: StageSpec) -> Callable[[Tensor], Tensor] | None:
        """Return the map from clip indices to `ClipBatch.cached_features`, if there are any."""
        model, splits, runtime = self.model, self.splits, self.runtime
        if self.dataset.crop != "none" and runtime.cache_bytes:
            clip_sets = [*splits.training, splits.unlabelled]
            self.dataset.transform = cache_frames(model.transform, clip_sets, runtime)
        if not model.has_frozen_encoder:
            return None
        encoded_clips = EncodedClips(model, concatenate_clips(splits.training), runtime)
        encoded_clips.fill_cache()
        if stage.uses_embeddings:
            return encoded_clips.compute_embeddings().__getitem__
        return encoded_clips.read_features

    def _load_batches(
        self,
        stage: StageSpec,
        read_features: Callable[[Tensor], Tensor] | None,
        requests: Iterable[Sequence[SampleRequest]],
    ) -> Iterator[ClipBatch]:
        device, load = self.runtime.device, partial(load_batch, stage.load_sample)
        pin_memory = device.type == "cuda"
        for batch in prefetch_in_workers(load, requests, self.runtime.workers, pin_memory):
            yield batch._replace(
                clips=batch.clips.to(device, non_blocking=True),
                labels=batch.labels.to(device, non_blocking=True),
                cached_features=read_features(batch.indices) if read_features else None,
            )
