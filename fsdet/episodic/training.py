"""Episodic training in the shared training loop, with one episode as one sample."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from fsdet.config.solver import Schedule, StageConfig
from fsdet.data.sampler import SampleRequest, Seeds
from fsdet.engine.checkpoint import Checkpointer
from fsdet.engine.events import open_event_writer
from fsdet.engine.runtime import Runtime
from fsdet.engine.stage import Solver, StageLoader, TrainStage
from fsdet.engine.trainer import run_stage
from fsdet.episodic.sampling import Episode, EpisodeSampler
from fsdet.episodic.tasks import Task
from fsdet.utils.errors import UserError

logger = logging.getLogger(__name__)

EPISODES_PER_STEP = 4
WARMUP_STEPS = 10
CHECKPOINT_PERIOD = 500  # in steps
STAGE_CONFIG = StageConfig(
    optimizer="adamw", learning_rate=0.002, decay="cosine", weight_decay=0.01, clip_norm=5
)


class EpisodeBatch(NamedTuple):
    """A micro-batch of `episodes`, with the `names` that identify them in messages."""

    names: list[str]
    episodes: list[Episode]


def train_on_episodes(
    task: Task,
    sampler: EpisodeSampler,
    output_directory: Path,
    description: Mapping[str, Any],
    runtime: Runtime,
) -> None:
    """Train `task.method` for one epoch over `sampler`. It keeps the last step's weights.

    Training resumes from `output_directory`, whose checkpoints store `description`.
    """
    if not any(parameter.requires_grad for parameter in task.method.parameters()):
        method_name = type(task.method).__name__
        raise UserError(f"{method_name} has no trainable parameters. Omit --train-steps.")

    def load_batches(micro_batches: Iterable[Sequence[SampleRequest]]) -> Iterator[EpisodeBatch]:
        for requests in micro_batches:
            names = [f"episode {request.sample}" for request in requests]
            episodes = [sampler.sample_episode(request.sample) for request in requests]
            yield EpisodeBatch(names, episodes)

    schedule = Schedule(len(sampler) // EPISODES_PER_STEP, WARMUP_STEPS)
    seeds = Seeds.derive(sampler.seed, stage=1)
    solver = Solver("Training", STAGE_CONFIG, schedule, seeds, EPISODES_PER_STEP, CHECKPOINT_PERIOD)
    checkpointer = Checkpointer(output_directory, "method", description)
    output_directory.mkdir(parents=True, exist_ok=True)
    with (
        FileLock(output_directory / ".lock"),
        open_event_writer(output_directory, enabled=True) as writer,
    ):
        stage = TrainStage(
            task.method,
            lambda batch, step: {"episode": task.compute_losses(batch.episodes)},
            StageLoader(len(sampler), load_batches),
            solver,
        )
        run_stage(stage, runtime, checkpointer, writer, checkpointer.prune)
    logger.info(f"Trained weights: {checkpointer.get_path(schedule.steps)}")
