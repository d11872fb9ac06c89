"""The one training loop: a global batch a step, on any number of ranks, resumable."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

import torch

from fsdet.data.sampler import SampleRequest
from fsdet.engine.checkpoint import Checkpointer
from fsdet.engine.events import EventWriter
from fsdet.engine.loss_monitor import LossMonitor, StepLosses
from fsdet.engine.micro_batches import halve_batch_size, split_into_batches
from fsdet.engine.runtime import Runtime
from fsdet.engine.stage import TrainStage
from fsdet.engine.updater import Updater
from fsdet.utils.progress import track

logger = logging.getLogger(__name__)

STEPS_PER_LOG = 20


def run_stage(
    stage: TrainStage,
    runtime: Runtime,
    checkpointer: Checkpointer | None = None,
    writer: EventWriter | None = None,
    after_checkpoint: Callable[[], None] = lambda: None,
) -> None:
    """Train `stage` to its last step, from the newest checkpoint if `checkpointer` has one.

    `writer` gets the losses. `after_checkpoint` runs after each one that is saved or restored.
    """
    solver, writer = stage.solver, writer or EventWriter(None)
    first_step = runtime.run_on_main(checkpointer.find_resume_step) if checkpointer else 0
    if not first_step:
        stage.initialize()
    updater = Updater(stage, runtime)
    if checkpointer and first_step:
        logger.info(f"{solver.title}: going on from step {first_step}.")
        updater.restore(checkpointer, first_step)
        after_checkpoint()
    steps = run_steps(updater, runtime, writer, first_step)
    for step in track(steps, solver.title, solver.schedule.steps, first_step, writer.get_status):
        if checkpointer and solver.has_checkpoint_at(step):
            runtime.run_on_main(partial(updater.save, checkpointer, step))
            after_checkpoint()


def run_steps(
    updater: Updater, runtime: Runtime, writer: EventWriter, first_step: int = 0
) -> Iterator[int]:
    """Update the weights from `first_step` on, and yield the number of finished steps each time.

    The host reads the losses only every `STEPS_PER_LOG` steps, and before each checkpoint.
    """
    solver = updater.stage.solver
    monitor = LossMonitor(solver.title, runtime, writer)
    for losses in _accumulate_gradients(updater, runtime, first_step):
        rates = solver.get_learning_rates(losses.step - 1)
        updater.step(rates)
        monitor.add(losses)
        if losses.step % STEPS_PER_LOG == 0 or solver.has_checkpoint_at(losses.step):
            monitor.flush(rates.new)
        yield losses.step


def request_micro_batches(
    stage: TrainStage, step: int, runtime: Runtime, micro_batch_size: int
) -> list[Sequence[SampleRequest]]:
    """Return this rank's part of the global batch of `step`, which counts from 0."""
    solver, loader = stage.solver, stage.loader
    positions = range(step * solver.batch_size, (step + 1) * solver.batch_size)
    requests = [solver.seeds.get_request(position, loader.sample_count) for position in positions]
    if loader.sort_key:
        requests.sort(key=loader.sort_key)
    return split_into_batches(runtime.get_shard(requests), micro_batch_size)


def _accumulate_gradients(updater: Updater, runtime: Runtime, step: int) -> Iterator[StepLosses]:
    """Yield once per step, when this rank's gradient is complete.

    The requests depend on the step alone, so after an out-of-memory error the loader restarts.
    """
    stage, step_count = updater.stage, updater.stage.solver.schedule.steps
    shard_size = len(runtime.get_shard(range(stage.solver.batch_size)))
    micro_batch_size = min(stage.loader.micro_batch_size or runtime.micro_batch_size, shard_size)
    while step < step_count:
        micro_batch_count = math.ceil(shard_size / micro_batch_size)
        batches = stage.loader.load(
            requests
            for later_step in range(step, step_count)
            for requests in request_micro_batches(stage, later_step, runtime, micro_batch_size)
        )
        try:
            while step < step_count:
                yield updater.accumulate(islice(batches, micro_batch_count), step)
                step += 1
        except torch.OutOfMemoryError as error:
            if not stage.loader.is_divisible:
                raise
            micro_batch_size = halve_batch_size(micro_batch_size, error)
