"""One stage of training, as base training, fine-tuning, `fit`, episodes and video describe it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from fsdet.config.solver import REFERENCE_BATCH_SIZE, Schedule, StageConfig
from fsdet.data.sampler import SampleRequest, Seeds

PRETRAINED_GROUP = "pretrained"


class LearningRates(NamedTuple):
    new: float
    pretrained: float


@dataclass(frozen=True)
class Solver:
    """How a stage optimizes: the optimizer's settings in `config`, and the schedule."""

    title: str
    config: StageConfig
    schedule: Schedule
    seeds: Seeds
    batch_size: int  # over all ranks
    checkpoint_every: int

    def get_learning_rates(self, step: int) -> LearningRates:
        """Return the rates at `step`, which counts from 0."""
        config = self.config
        full_rate = config.learning_rate * self.batch_size / REFERENCE_BATCH_SIZE
        rate = full_rate * self.schedule.compute_factor(step, config.decay, config.drop_factor)
        return LearningRates(rate, rate * config.pretrained_factor)

    def has_checkpoint_at(self, step: int) -> bool:
        """Return whether a checkpoint is saved once `step` steps are finished."""
        return step % self.checkpoint_every == 0 or step == self.schedule.steps


@dataclass(frozen=True)
class StageLoader:
    """`load` turns each list of requests into a micro-batch, which has its images' `names`."""

    sample_count: int
    load: Callable[[Iterable[Sequence[SampleRequest]]], Iterator[Any]]
    # Orders a global batch so that each micro-batch holds images of similar shapes.
    sort_key: Callable[[SampleRequest], Any] | None = None
    micro_batch_size: int | None = None  # instead of the runtime's
    is_divisible: bool = True  # false if a smaller micro-batch would change the update


class ParameterGroup(NamedTuple):
    parameters: Sequence[nn.Parameter]
    rate_factor: float = 1.0  # multiplies the learning rate


@dataclass(frozen=True)
class TrainStage:
    module: nn.Module  # what checkpoints hold; its parameters train if they require a gradient
    # Maps a micro-batch and the step, from 0, to each loss term per image, [B], or as a scalar.
    loss: Callable[[Any, int], Mapping[str, Tensor]]
    loader: StageLoader
    solver: Solver
    # The group PRETRAINED_GROUP also takes the config's `pretrained_factor`.
    parameter_groups: Mapping[str, ParameterGroup] = field(default_factory=dict)
    auxiliary: nn.Module | None = None  # trains and is saved too, but is no part of the model
    initialize: Callable[[], None] = lambda: None  # before the first step, and not on resuming
    after_step: Callable[[], None] = lambda: None
    name: str | None = None  # of a preliminary stage, which gets a temporary subdirectory
