"""The interface of a recipe, which turns a model and its data into training stages."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from fsdet.config.schema import ModelConfig
from fsdet.config.solver import ALL_BUT_HEAD, StageConfig
from fsdet.data.loader import ImageLoader
from fsdet.engine.checkpoint import Checkpointer
from fsdet.engine.runtime import Runtime
from fsdet.engine.stage import Solver, StageLoader, TrainStage
from fsdet.modeling.interfaces import DetectionModel, ScoreCalibration
from fsdet.structures.samples import Sample
from fsdet.utils.errors import UserError
from fsdet.utils.plugins import load_object, resolve_plugin


@dataclass(frozen=True)
class TrainData:
    """All the labels that a stage may train on."""

    samples: Sequence[Sample]  # the base stage's images, or the support images with their shots
    # The other fields are for fine-tuning.
    novel_classes: Sequence[str] = ()
    shot_count: int = 0  # K
    base_model: Any = None  # a DetectionModel that other runs share, so it must not change
    base_samples: Sequence[Sample] = ()  # with no novel label
    base_artifacts: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    shared: dict[str, Any] = field(default_factory=dict)  # a cache for the runs of one base model
    # Every training image, also those without a base object, with no novel label.
    unlabeled_samples: Sequence[Sample] = ()

    def select_samples(self, classes: Sequence[str]) -> list[Sample]:
        """Return `samples`, with the objects of other than `classes` as background."""
        class_set = set(classes)
        return [sample.select_classes(class_set) for sample in self.samples]


class Recipe:
    """Minimizes the model's `compute_losses` as `solver` says. A subclass overrides any part."""

    # A subclass of the stage's config with more settings, or None for the detector's.
    config_type: ClassVar[type[StageConfig] | None] = None

    def __init__(self, solver: Solver) -> None:
        self.solver = solver
        self.config: Any = solver.config

    def build_stages(self, model: Any, data: TrainData, runtime: Runtime) -> Iterator[TrainStage]:
        """Yield the stages that train `model`. Each is requested once the one before has run.

        The last has no `name`, and its checkpoints become the run's models.
        """
        self.freeze_modules(model)
        yield TrainStage(
            model.head if self.config.is_head_only else model,
            lambda batch, step: model.compute_losses(batch),
            self.build_loader(model, data, runtime),
            self.solver,
        )

    def freeze_modules(self, model: DetectionModel) -> None:
        """Apply the config's `frozen_through` and `unfreeze` to `model`."""
        if self.config.frozen_through == ALL_BUT_HEAD:
            model.requires_grad_(False)
            model.head.requires_grad_(True)
        else:
            model.freeze_through(self.config.frozen_through)
        modules = dict(model.named_modules())
        for pattern in self.config.unfreeze:
            if pattern not in modules and "*" not in pattern:
                children = ", ".join(name for name, _ in model.named_children())
                raise UserError(f"unfreeze names {pattern}, but the model has: {children}.")
            for name, module in modules.items():
                if fnmatchcase(name, pattern):
                    module.requires_grad_(True)

    def build_images(self, model: DetectionModel, data: TrainData) -> ImageLoader:
        """Return the samples of `data` with the config's augmentation."""
        transform = model.build_train_transform(self.config.flip, self.config.crop)
        return ImageLoader(data.select_samples(model.classes), model.classes, transform)

    def build_loader(self, model: DetectionModel, data: TrainData, runtime: Runtime) -> StageLoader:
        """Return a loader of `Batch`es of `build_images`, on the device."""
        images = self.build_images(model, data)
        load = partial(images.load, device=runtime.device, workers=runtime.workers)
        return StageLoader(len(images.samples), load, images.compute_sort_key)

    # For the base stage

    @classmethod
    def create_model(
        cls, config: Any, classes: Sequence[str], seed: int, classifier: str = "cosine"
    ) -> DetectionModel:
        """Return a new detector of `classes`: pretrained as `config` says, and else from `seed`."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model_class = resolve_plugin("detector", config.detector)
            model: DetectionModel = model_class.from_config(config, classes)
            if config.pretrained is not None:
                model.load_pretrained(config.pretrained)
        return model

    def compute_artifacts(
        self, model: Any, data: TrainData, runtime: Runtime
    ) -> dict[str, dict[str, Tensor]]:
        """Return tensor groups to store with the trained `model`, as `base_artifacts`."""
        return {}

    # For fine-tuning

    def build_head(self, data: TrainData) -> Any:
        """Return the head that fine-tuning starts from."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.solver.seeds.weights)
            if self.config.head == "new":
                base_classes = data.base_model.classes if self.config.classes == "all" else ()
                return data.base_model.build_head((*base_classes, *data.novel_classes))
            return data.base_model.expand_head(data.novel_classes, self.solver.seeds.weights)

    def resolve_calibration(self, model_config: Any) -> str | None:
        """Return the name or file of the calibration's weights, or None if there is none."""
        return None

    def build_calibration(self, weights: str, classes: Sequence[str]) -> ScoreCalibration:
        """Return the calibration of `classes`, given the `weights` of `resolve_calibration`."""
        raise NotImplementedError

    @classmethod
    def train_together(cls, jobs: Sequence["FinetuneJob"], runtime: Runtime) -> None:
        """Optionally train some head-only `jobs` at once, and leave their last checkpoints."""


@dataclass(frozen=True)
class FinetuneJob:
    recipe: Recipe
    data: TrainData
    validation: Sequence[Sample]
    directory: Path
    origin: Mapping[str, Any]  # identifies the base model in each checkpoint

    def build_model(self, runtime: Runtime) -> Any:
        """Return the base model's feature extractor with the recipe's first head."""
        head = self.recipe.build_head(self.data).requires_grad_(True)
        return self.data.base_model.with_head(runtime.prepare(head))

    def open_head_checkpointer(self, classes: Sequence[str]) -> Checkpointer:
        """Return the checkpointer of a fine-tune in which only a head of `classes` trains."""
        return Checkpointer(self.directory, "head", {"classes": list(classes), **self.origin})


def get_recipe_class(model_config: ModelConfig, section: str, plugin: str | None) -> type[Recipe]:
    """Return the recipe `plugin`, or else the detector's for the `section` base or finetune."""
    if plugin:
        return cast(type[Recipe], resolve_plugin("recipe", plugin))
    model_class = resolve_plugin("detector", model_config.detector)
    return cast(type[Recipe], load_object(getattr(model_class, f"{section}_recipe")))
