"""The interface of `fit`'s heads, which train on a frozen extractor that runs once for all."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from fsdet.config.solver import Schedule, StageConfig
from fsdet.data.sampler import Seeds
from fsdet.engine.runtime import Runtime
from fsdet.engine.stage import Solver, TrainStage
from fsdet.engine.trainer import run_stage
from fsdet.modeling.detection_head import DetectionHead
from fsdet.structures.samples import Sample

BATCH_SIZE, MIN_EPOCHS, WARMUP_STEPS = 4, 5, 5


class AugmentedImages(NamedTuple):
    """The training images that one of the user's images gives."""

    tiles: Sequence[Sample]  # or the whole image
    copies: Sequence[Sample]  # of the tiles, augmented


@dataclass(frozen=True)
class FitData:
    new_classes: Sequence[str]
    retrained_classes: Sequence[str]  # of the model, which the new head is to detect instead
    augmented: Mapping[Sample, AugmentedImages]
    partly_labeled: Collection[Sample]  # the images that may hold objects without a box
    allows_flip: bool
    seeds: Seeds
    keeps_classes: bool  # whether the model's classes remain, as with --from
    artifacts: Mapping[str, Mapping[str, Tensor]]  # what the model's file holds besides weights
    is_quick: bool

    @property
    def classes(self) -> list[str]:
        """The classes that train."""
        return [*self.retrained_classes, *self.new_classes]

    def list_augmented(self, samples: Iterable[Sample] | None = None) -> list[Sample]:
        """Return the tiles and copies of `samples`, or of all."""
        images = [
            self.augmented[sample] for sample in (self.augmented if samples is None else samples)
        ]
        return [sample for image in images for sample in (*image.tiles, *image.copies)]


class Learner(ABC):
    """Trains heads for `model` on subsets of `data`."""

    config: ClassVar[StageConfig]
    min_steps: ClassVar[int]
    quick_steps: ClassVar[int | None] = None  # for `data.is_quick`, if fewer steps will do
    augments_itself: ClassVar[bool] = False  # if so, `data` holds no augmented copies
    supports_retraining: ClassVar[bool] = False
    supports_partial_labels: ClassVar[bool] = False

    def __init__(self, model: Any, data: FitData, runtime: Runtime) -> None:
        self.model, self.data, self.runtime = model, data, runtime

    @classmethod
    def resize_input(cls, model: Any, side: int) -> Any:
        """Return `model` with an input of about `side` pixels, if its weights allow that."""
        return model

    @abstractmethod
    def build_stage(self, samples: Sequence[Sample], solver: Solver) -> TrainStage:
        """Return the stage that trains a new head, its `module`, on the augmented `samples`."""

    def finish_head(self, head: DetectionHead, samples: Sequence[Sample]) -> None:  # noqa: B027
        """Add anything to `head` after it has trained on the augmented images of `samples`."""

    def train_head(self, samples: Sequence[Sample], title: str) -> DetectionHead:
        """Train on `samples` for as many epochs as all images get. `title` names the progress."""
        augmented = self.data.list_augmented(samples)
        min_steps, min_epochs = self.min_steps, MIN_EPOCHS
        if self.data.is_quick and self.quick_steps:
            min_steps, min_epochs = self.quick_steps, 1
        epochs = max(min_steps * BATCH_SIZE / len(self.data.list_augmented()), min_epochs)
        steps = math.ceil(epochs * len(augmented) / BATCH_SIZE)
        schedule = Schedule(steps, WARMUP_STEPS)
        solver = Solver(title, self.config, schedule, self.data.seeds, BATCH_SIZE, steps)
        stage = self.build_stage(augmented, solver)
        run_stage(stage, self.runtime)
        assert isinstance(stage.module, DetectionHead)
        self.finish_head(stage.module.eval(), samples)
        return stage.module
