"""Training several box predictors in the same steps, since one predictor underutilizes a GPU.

Each predictor keeps its data, seeds, events and checkpoints, so its result is that of training
alone, up to rounding. They must share their shape, their settings and their schedule.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.utils.rnn import pad_sequence

from fsdet.data.sampler import SampleRequest
from fsdet.detectors.faster_rcnn.losses import subsample_roi_labels
from fsdet.detectors.faster_rcnn.roi_cache import RoICache
from fsdet.detectors.faster_rcnn.roi_heads import LabeledRoIFeatures
from fsdet.engine.checkpoint import Checkpointer
from fsdet.engine.events import EventWriter
from fsdet.engine.runtime import Runtime
from fsdet.engine.stage import StageLoader, TrainStage
from fsdet.engine.trainer import run_stage
from fsdet.structures.batch import IGNORED


@dataclass(frozen=True)
class HeadJob:
    """The stage of one box predictor, with its input cache and its outputs."""

    stage: TrainStage  # its `loss` is a module that holds the predictor
    cache: RoICache
    checkpointer: Checkpointer
    writer: EventWriter


def train_stacked_heads(jobs: Sequence[HeadJob], runtime: Runtime) -> None:
    """Train the predictors of `jobs`, which have no checkpoint yet, with the first one's solver."""

    def after_step() -> None:
        for job in jobs:
            job.stage.after_step()

    solver = jobs[0].stage.solver
    stage = TrainStage(
        nn.ModuleList(job.stage.module for job in jobs),
        _StackedLoss([job.stage.loss for job in jobs]),
        StageLoader(1, _StackedCaches(jobs).load, micro_batch_size=solver.batch_size),
        replace(solver, title=f"{solver.title}, {len(jobs)} heads"),
        after_step=after_step,
    )
    checkpointer = _StackedCheckpointer(jobs[0].checkpointer.directory, "head", {}, jobs)
    run_stage(stage, runtime, checkpointer, _StackedEventWriter(jobs))


def _select_head[Value](values: Mapping[str, Value], head_index: int) -> dict[str, Value]:
    prefix = f"{head_index}."
    return {key.removeprefix(prefix): values[key] for key in values if key.startswith(prefix)}


class _StackedLoss:
    """Maps H loss modules over `LabeledRoIFeatures` whose tensors have a leading dimension H."""

    def __init__(self, modules: Sequence[Any]) -> None:
        self.template = modules[0]
        self.parameters = {
            name: [module.get_parameter(name) for module in modules]
            for name, _ in self.template.named_parameters()
        }
        self.buffers = {
            name: torch.stack([module.get_buffer(name) for module in modules])
            for name, _ in self.template.named_buffers()
        }

    def __call__(self, rois: LabeledRoIFeatures, step: int) -> dict[str, Tensor]:
        def compute_losses(state: dict[str, Tensor], *tensors: Tensor) -> Any:
            return functional_call(self.template, state, (LabeledRoIFeatures([], *tensors), step))

        state = {name: torch.stack(tensors) for name, tensors in self.parameters.items()}
        losses = vmap(compute_losses)(
            state | self.buffers,
            rois.features,
            rois.labels,
            rois.deltas,
            rois.ious,
            rois.image_labels,
            rois.seeds,
        )
        return {
            f"{head_index}.{term}": head_losses
            for term, stacked in losses.items()
            for head_index, head_losses in enumerate(stacked.unbind())
        }


class _StackedCaches:
    """Samples the RoIs of all heads at once. Only the labels are stacked, as features are large."""

    def __init__(self, jobs: Sequence[HeadJob]) -> None:
        self.jobs = jobs
        caches = [job.cache for job in jobs]
        max_rois = max(cache.labels.shape[1] for cache in caches)
        padded = [
            nn.functional.pad(cache.labels, (0, max_rois - cache.labels.shape[1]), value=IGNORED)
            for cache in caches
        ]
        self.labels = pad_sequence(padded, batch_first=True, padding_value=IGNORED)  # [H, T, R]

    def load(
        self, micro_batches: Iterable[Sequence[SampleRequest]]
    ) -> Iterator[LabeledRoIFeatures]:
        """Yield RoIs [H, B, ...]. Each head reads the requested positions of its own stream."""
        first_cache = self.jobs[0].cache
        for requests in micro_batches:
            positions = [request.position for request in requests]
            resolved = torch.tensor([_resolve_positions(job, positions) for job in self.jobs])
            entry_indices, seeds = resolved.to(self.labels.device, non_blocking=True).unbind(2)
            batch_shape = entry_indices.shape  # [H, B]
            gather_indices = entry_indices[..., None].expand(-1, -1, self.labels.shape[2])
            all_labels = self.labels.gather(1, gather_indices)
            roi_indices, labels = subsample_roi_labels(
                all_labels.flatten(0, 1),
                first_cache.background,
                seeds.flatten(),
                first_cache.num_samples,
            )
            roi_indices = roi_indices.unflatten(0, batch_shape)
            labels = labels.unflatten(0, batch_shape)
            gathered = []
            for job, entries, rois in zip(self.jobs, entry_indices, roi_indices, strict=True):
                # An unfilled slot may index the padding. Its label is IGNORED, so any RoI serves.
                max_index = job.cache.labels.shape[1] - 1
                gathered.append(job.cache.gather_rois(entries, rois.clamp(max=max_index)))
            features, deltas, ious = map(torch.stack, zip(*gathered, strict=True))
            names = [f"request {position}" for position in positions]
            yield LabeledRoIFeatures(names, features, labels, deltas, ious, all_labels, seeds)


def _resolve_positions(job: HeadJob, positions: Sequence[int]) -> list[tuple[int, int]]:
    """Return the cache entry and the sampling seed at `positions` of the stream of `job`."""
    seeds = job.stage.solver.seeds
    requests = [seeds.get_request(position, len(job.cache.names)) for position in positions]
    return job.cache.resolve_requests(requests)


@dataclass(frozen=True)
class _StackedCheckpointer(Checkpointer):
    jobs: Sequence[HeadJob]

    def find_resume_step(self) -> int:
        return 0

    def save(self, step: int, scaler: Mapping[str, Any], **groups: Mapping[str, Tensor]) -> None:
        for index, job in enumerate(self.jobs):
            head_groups = {name: _select_head(tensors, index) for name, tensors in groups.items()}
            job.checkpointer.save(step, scaler, **head_groups)


class _StackedEventWriter(EventWriter):
    def __init__(self, jobs: Sequence[HeadJob]) -> None:
        super().__init__(None)
        self.jobs = jobs

    def write_losses(self, step: int, means: Mapping[str, float], learning_rate: float) -> None:
        for index, job in enumerate(self.jobs):
            job.writer.write_losses(step, _select_head(means, index), learning_rate)
        self.status = f"mean loss {sum(means.values()) / len(self.jobs):.3f}"
