"""Choosing the fine-tuning jobs whose box predictors train as one stack."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from fsdet.detectors.faster_rcnn.roi_cache import (
    RoICacheBuilder,
    estimate_cache_bytes,
)
from fsdet.detectors.faster_rcnn.stacked_heads import HeadJob, train_stacked_heads
from fsdet.engine.events import open_event_writer
from fsdet.engine.micro_batches import split_into_batches
from fsdet.engine.recipe import FinetuneJob
from fsdet.engine.runtime import Runtime

MAX_STACKED_HEADS = 16


def train_in_stacks(jobs: Sequence[FinetuneJob], runtime: Runtime) -> None:
    """Stack the box predictors that have not started and differ only in data and seeds.

    It applies as far as the device holds their caches.
    """
    jobs = [job for job in jobs if _is_stackable(job, runtime)] if runtime.world_size == 1 else []
    job_bytes = max((_estimate_job_bytes(job, runtime) for job in jobs), default=1)
    stack_size = min(runtime.get_feature_budget() // job_bytes, MAX_STACKED_HEADS)
    if stack_size < 2:
        return
    all_seeds = list(dict.fromkeys(job.recipe.solver.seeds for job in jobs))
    for seeds in split_into_batches(all_seeds, stack_size):
        # A builder per seed lets each K take over the entries of the larger K before it.
        builders = {seed: RoICacheBuilder() for seed in seeds}
        similar_jobs = defaultdict(list)
        for job in jobs:
            if job.recipe.solver.seeds in builders:
                solver = replace(job.recipe.solver, seeds=seeds[0])
                similar_jobs[repr((solver, job.data.novel_classes))].append(job)
        for group in similar_jobs.values():
            for stack in split_into_batches(group, stack_size):
                if len(stack) > 1:
                    _train_stack(stack, builders, runtime)


def _is_stackable(job: FinetuneJob, runtime: Runtime) -> bool:
    recipe: Any = job.recipe
    return bool(
        recipe.config.is_head_only
        and recipe.config.clip_norm is None  # it would couple the heads
        and not recipe.config.losses
        and not recipe.config.has_novel_stage
        and recipe.count_cached_transforms(job.data, runtime)
        and not job.open_head_checkpointer(()).list_steps()
    )


def _estimate_job_bytes(job: FinetuneJob, runtime: Runtime) -> int:
    recipe: Any = job.recipe
    entry_count = len(job.data.samples) * recipe.count_cached_transforms(job.data, runtime)
    cache_bytes = estimate_cache_bytes(job.data.base_model, entry_count, runtime.dtype)
    return int(min(cache_bytes, recipe.config.cache_megabytes * 2**20))


def _train_stack(
    jobs: Sequence[FinetuneJob], builders: dict[Any, RoICacheBuilder], runtime: Runtime
) -> None:
    with ExitStack() as writers:
        head_jobs = []
        for job in jobs:
            recipe: Any = job.recipe
            model = job.build_model(runtime)
            cache = recipe.fill_cache(model, job.data, runtime, builders[recipe.solver.seeds])
            loader = cache.build_loader(recipe.solver.batch_size, runtime)
            head_jobs.append(
                HeadJob(
                    recipe.build_head_stage(model, job.data, runtime, loader),
                    cache,
                    job.open_head_checkpointer(model.classes),
                    writers.enter_context(open_event_writer(job.directory, enabled=True)),
                )
            )
        train_stacked_heads(head_jobs, runtime)
