"""Running a recipe's stages, with their checkpoints and validation."""

import copy
import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from fsdet.engine.checkpoint import Checkpointer
from fsdet.engine.evaluator import validate_latest_checkpoint
from fsdet.engine.events import open_event_writer
from fsdet.engine.recipe import FinetuneJob, Recipe, TrainData
from fsdet.engine.runtime import Runtime
from fsdet.engine.selection import FinetunedModel
from fsdet.engine.stage import TrainStage
from fsdet.engine.trainer import run_stage
from fsdet.modeling.interfaces import DetectionModel
from fsdet.modeling.serialization import describe_model
from fsdet.structures.samples import Sample
from fsdet.utils.errors import UserError


def train_base(
    recipe: Recipe,
    model: DetectionModel,
    data: TrainData,
    validation: Sequence[Sample],
    directory: Path,
    runtime: Runtime,
) -> Checkpointer:
    """Train or resume in `directory`, and leave the selected checkpoint's weights in `model`."""
    kind = "head" if recipe.config.is_head_only else "model"
    checkpointer = Checkpointer(directory, kind, describe_model(model))
    _run_stages(recipe, model, data, validation, checkpointer, runtime)
    checkpointer.load_into(model, runtime.run_on_main(checkpointer.select_step))
    return checkpointer


def finetune(job: FinetuneJob, runtime: Runtime) -> FinetunedModel:
    """Train or resume in the job's directory. The base model stays as it is.

    Where only the head trains, its checkpoints are left for `validate_heads`.
    """
    recipe, model = job.recipe, job.build_model(runtime)
    if recipe.config.is_head_only:
        checkpointer = job.open_head_checkpointer(model.classes)
        if runtime.run_on_main(checkpointer.find_resume_step) < recipe.solver.schedule.steps:
            _run_stages(recipe, model, job.data, None, checkpointer, runtime)
    else:
        model = copy.deepcopy(model).requires_grad_(True)
        checkpointer = Checkpointer(job.directory, "model", {**describe_model(model), **job.origin})
        _run_stages(recipe, model, job.data, job.validation, checkpointer, runtime)
    return FinetunedModel(model, checkpointer, job.validation)


def _run_stages(
    recipe: Recipe,
    model: DetectionModel,
    data: TrainData,
    validation: Sequence[Sample] | None,
    checkpointer: Checkpointer,
    runtime: Runtime,
) -> None:
    saved_module = model.head if checkpointer.kind == "head" else model
    order_message = (
        f"{type(recipe).__name__}.build_stages must yield one stage without a name, as its last."
    )
    temporary_directories, is_finished = [], False
    with open_event_writer(checkpointer.directory, enabled=runtime.is_main) as writer:

        def validate() -> None:
            # Compiling the blocks again without gradients would cost more than it saves.
            with torch.compiler.set_stance("force_eager") if runtime.compile else nullcontext():
                if validation is not None:
                    validate_latest_checkpoint(model, validation, checkpointer, runtime, writer)

        for stage in recipe.build_stages(model, data, runtime):
            if is_finished:
                raise UserError(order_message)
            if stage.name:
                preliminary = replace(checkpointer, directory=checkpointer.directory / stage.name)
                temporary_directories.append(preliminary.directory)
                prune = partial(runtime.run_on_main, preliminary.prune)
                run_stage(stage, runtime, preliminary, after_checkpoint=prune)
            else:
                run_stage(
                    _widen_stage(stage, saved_module), runtime, checkpointer, writer, validate
                )
                is_finished = True
    if not is_finished:
        raise UserError(order_message)
    runtime.run_on_main(lambda: _remove_directories(temporary_directories))


def _widen_stage(stage: TrainStage, saved_module: nn.Module) -> TrainStage:
    """Return `stage` with checkpoints of all of `saved_module`, of which its module is a part."""
    if stage.module is saved_module:
        return stage
    trained, saved = set(stage.module.parameters()), set(saved_module.parameters())
    if not trained <= saved:
        raise UserError(
            "The last stage's module has parameters outside the model. Give those as `auxiliary`."
        )
    for parameter in saved - trained:
        parameter.requires_grad_(False)
    return replace(stage, module=saved_module)


def _remove_directories(directories: Sequence[Path]) -> None:
    for directory in directories:
        shutil.rmtree(directory, ignore_errors=True)
