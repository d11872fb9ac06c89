"""The base model of a run: loaded from `base.weights`, reused from a base stage, or trained."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from torch import Tensor

from fsdet.config.schema import Config, ModelConfig
from fsdet.data.folds import Fold
from fsdet.data.sampler import Seeds
from fsdet.engine.environment import describe_runtime
from fsdet.engine.recipe import Recipe, TrainData, get_recipe_class
from fsdet.engine.recipe_runner import train_base
from fsdet.engine.runtime import Runtime
from fsdet.engine.stage import Solver
from fsdet.experiments.directories import StageDirectory
from fsdet.experiments.model_loading import load_configured_model, raise_detection_limit
from fsdet.experiments.splits import Splits
from fsdet.modeling.interfaces import DetectionModel
from fsdet.modeling.pretrained import identify_weights, locate_weights
from fsdet.modeling.provenance import list_trained_classes
from fsdet.modeling.serialization import IMAGENET_ONLY, StoredFile, resolve_model_file, save_model
from fsdet.structures.samples import Sample, compute_samples_digest
from fsdet.utils.errors import UserError
from fsdet.utils.io import compute_file_digest, compute_json_digest
from fsdet.utils.layout import MODEL_FILE
from fsdet.utils.plugins import (
    SHIPPED_DETECTOR,
    SHIPPED_HEAD_FILE,
    SHIPPED_MODEL_LOADER,
    load_object,
    strip_digest,
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BaseModel:
    """A detector of the base classes, with the data that fine-tuning may reuse."""

    path: Path
    model: DetectionModel
    samples: Sequence[Sample]  # the base stage's training images, without novel labels
    artifacts: dict[str, dict[str, Tensor]]  # the tensor groups that its recipe stored
    origin: dict[str, Any]  # the training metadata, and the file's "sha256"

    @property
    def trained_classes(self) -> set[str]:
        """The classes whose boxes the weights were trained on, as far as the file records."""
        return list_trained_classes(self.model.classes, self.origin)

    @property
    def digest(self) -> str:
        """The digest of the weights, and of the image sizes and thresholds used at inference."""
        architecture = self.model.architecture.describe_architecture()
        return compute_json_digest([self.origin["sha256"], architecture])


def build_base_solver(config: Config) -> Solver:
    """Return the solver of the base stage of `config`."""
    base = config.base
    schedule = base.schedule.stretch(base.steps)
    seeds = Seeds.derive(base.seed, stage=0)
    return Solver("Base stage", base, schedule, seeds, config.batch_size, config.checkpoint_every)


def build_base_recipe(config: Config) -> Recipe:
    """Return the recipe of the base stage of `config`."""
    recipe_class = get_recipe_class(config.model, "base", config.base.recipe)
    return recipe_class(build_base_solver(config))


def describe_base_stage(config: Config, splits: Splits) -> dict[str, Any]:
    """Return all of `config` and `splits` that determines the base model.

    Files are identified by their content, not by their path.
    """
    training, validation = _select_base_splits(splits, config.base.novel_objects)
    model_settings = asdict(config.model)
    stage_settings: dict[str, Any]
    if not config.has_base_stage:
        stage_settings = {"weights": compute_file_digest(_locate_start_model(config))}
        model_settings["pretrained"] = None
    else:
        schedule = build_base_solver(config).schedule
        stage_settings = asdict(config.base)
        stage_settings |= {"steps": schedule.steps, "schedule": asdict(schedule)}
        model_settings["pretrained"] = identify_weights(config.model.pretrained)
    reader_settings = {"type": config.data.reader, **config.data.reader_settings}
    return {
        "classes": list(splits.fold.base),
        "model": model_settings,
        "base": stage_settings,
        "batch_size": config.batch_size,
        **({"reader": reader_settings} if config.data.reader else {}),
        "checkpoint_every": config.checkpoint_every,
        "precision": config.precision,
        "data": {
            "training": compute_samples_digest(training),
            "validation": compute_samples_digest(validation),
        },
    }


def get_base_directory(config: Config, splits: Splits) -> StageDirectory | None:
    """Return the base stage's directory for `config` and `splits`, or None if it has none."""
    if not config.has_base_stage:
        return None
    title = f"{config.model.name}_{config.fold_title}"
    settings = describe_base_stage(config, splits)
    return StageDirectory(config.output / "base", title, settings, MODEL_FILE)


def obtain_base_model(
    config: Config, splits: Splits, runtime: Runtime, *, resume: bool
) -> BaseModel:
    """Load the base model of `config` into `runtime`, after training it on `splits` if necessary.

    With `resume`, raise UserError if an unfinished base stage has different settings.
    """
    directory = get_base_directory(config, splits)
    if directory is None:
        path = _locate_start_model(config)
    else:
        _train_if_unfinished(directory, config, splits, runtime, resume)
        path = directory.path / MODEL_FILE
    logger.info(f"Base model: {path}")
    if config.is_target_only and not config.base.weights:
        loaded_model = load_object(SHIPPED_MODEL_LOADER)(config.model.pretrained)
        stored = StoredFile({"training": {"start": "shipped", "uses_shipped_head": True}}, {})
    else:
        loaded_model, stored = load_configured_model(path, config, splits.fold)
    origin = {**stored.description.get("training", {}), "sha256": compute_file_digest(path)}
    if origin.get(IMAGENET_ONLY):
        raise UserError(f"{path} contains only ImageNet weights. Pass it as model.pretrained.")
    _require_compatible_model(loaded_model, path, config.model, splits.fold)
    if config.is_target_only:
        origin["classes"] = list(loaded_model.classes)  # the fine-tuned head has none of them
    model_config = raise_detection_limit(config.model, config.max_dets)
    model = runtime.prepare(loaded_model.with_config(model_config))
    training, _ = _select_base_splits(splits, config.base.novel_objects)
    return BaseModel(path, model, training, stored.groups, origin)


def _locate_start_model(config: Config) -> Path:
    """Return the file that a run without a base stage starts from."""
    if config.base.weights:
        return resolve_model_file(config.base.weights)
    if config.model.detector != SHIPPED_DETECTOR:
        raise UserError(
            f"{config.benchmark} has no base class to train on, and fsdet ships a head only for "
            "model=dinov2_small_refined. Set base.weights to a trained model of this detector."
        )
    shipped_path: Path = load_object(SHIPPED_HEAD_FILE)
    return shipped_path


def select_base_samples(samples: Sequence[Sample], fold: Fold, novel_objects: str) -> list[Sample]:
    """Return `samples` with only the boxes of the base classes of `fold`.

    With `novel_objects="background"`, an image with a novel object is kept if it also has a base
    object, as in the published protocol. With "drop", it is excluded. An image without any object
    is a negative, and is always kept.
    """
    base_samples, base_classes = [], set(fold.base)
    for sample in samples:
        if base_classes.issuperset(sample.labels):
            base_samples.append(sample)
        elif novel_objects == "background" and not base_classes.isdisjoint(sample.labels):
            base_samples.append(sample.select_classes(base_classes))
    return base_samples


@lru_cache(maxsize=8)  # called for every run of a sweep
def _select_base_splits(splits: Splits, novel_objects: str) -> tuple[list[Sample], list[Sample]]:
    """Return the base stage's training and validation samples, which have no novel label."""
    if not splits.fold.base:
        return [], []
    training = select_base_samples(splits.training, splits.fold, novel_objects)
    if not any(sample.labels for sample in training):
        raise UserError(
            f"No labelled training image remains with base.novel_objects={novel_objects}. "
            "Set base.novel_objects=background."
        )
    validation = [sample.select_classes(splits.fold.base) for sample in splits.validation]
    return training, validation


def _require_compatible_model(
    model: DetectionModel, path: Path, model_config: ModelConfig, fold: Fold
) -> None:
    """Raise UserError unless `model` matches `model_config` and has the base classes of `fold`."""
    detector = strip_digest(model.architecture.detector)
    expected_detector = strip_digest(model_config.detector)
    if detector != expected_detector:
        raise UserError(
            f"{path} is a {detector} model, but the config has model.detector={expected_detector}. "
            "Use the config that the weights were trained with."
        )
    if model.head.earlier:
        raise UserError(
            f"`fsdet fit --from` added classes to {path}. Set base.weights to a base stage's model."
        )
    for name in model_config.structural_fields:
        actual = getattr(model.architecture, name)
        expected = getattr(model_config, name)
        if isinstance(actual, str):  # a plugin's source may have changed since the training
            actual, expected = strip_digest(actual), strip_digest(expected)
        if actual != expected:
            raise UserError(
                f"{path} has model.{name}={actual}, but the config has "
                f"{getattr(model_config, name)}. Use the config that the weights were trained with."
            )
    mismatched_classes = sorted(set(model.classes) ^ set(fold.base))
    if mismatched_classes and fold.base:
        raise UserError(
            f"{path} has {len(model.classes)} classes, which differ from this fold's "
            f"{len(fold.base)} base classes in {', '.join(mismatched_classes)}. "
            "Set base.weights to this fold's base model."
        )


def _train_if_unfinished(
    directory: StageDirectory, config: Config, splits: Splits, runtime: Runtime, resume: bool
) -> None:
    if resume:
        runtime.run_on_main(directory.check_resumable)
    if runtime.run_on_main(lambda: directory.is_finished):
        return
    # The model is created first, so that incompatible pretrained weights leave no directory.
    model = _create_model(config, splits, runtime)
    with directory.lock(runtime):
        # The process that held the lock may have finished the stage.
        if not runtime.run_on_main(lambda: directory.is_finished):
            _train_and_save(model, config, splits, directory, runtime)


def _create_model(config: Config, splits: Splits, runtime: Runtime) -> DetectionModel:
    recipe = build_base_recipe(config)
    pretrained = config.model.pretrained
    if pretrained is not None:
        runtime.run_on_main(lambda: locate_weights(pretrained))  # one download for all ranks
    seed = recipe.solver.seeds.weights
    model = recipe.create_model(config.model, splits.fold.base, seed, config.base.classifier)
    return runtime.prepare(model)


def _train_and_save(
    model: DetectionModel,
    config: Config,
    splits: Splits,
    directory: StageDirectory,
    runtime: Runtime,
) -> None:
    solver = build_base_solver(config)
    training, validation = _select_base_splits(splits, config.base.novel_objects)
    logger.info(
        f"Base stage: {solver.schedule.steps} steps on {len(training)} images, in {directory.path}"
    )
    recipe = build_base_recipe(config)
    data = TrainData(training)
    checkpointer = train_base(recipe, model, data, validation, directory.path, runtime)
    artifacts = recipe.compute_artifacts(model, data, runtime)

    def save_base_model() -> None:
        selected_step = checkpointer.select_step()
        origin = {
            "step": selected_step,
            "validation_AP50": checkpointer.read_scores(),
            "novel_objects": config.base.novel_objects,
            "data": splits.sources,
            "training_pictures": len(training),
            "validation_pictures": len(validation),
            "seeds": asdict(solver.seeds),
            "settings": directory.settings,
            **describe_runtime(runtime),
        }
        auxiliary = checkpointer.read_auxiliary(selected_step)
        save_model(directory.path / MODEL_FILE, model, origin, **artifacts, **auxiliary)
        checkpointer.prune(latest=1)

    runtime.run_on_main(save_base_model)
