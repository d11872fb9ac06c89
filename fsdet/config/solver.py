"""The settings of the two training stages. The recipes' values are in `configs/recipe`.

A default is part of the stored runs' format: a new field's must keep the earlier behavior, and none
may change. Digests leave defaults out, so that finished runs keep their directories.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from omegaconf import MISSING

from fsdet.config.validation import FRACTION_BELOW_ONE, NON_NEGATIVE, POSITIVE, Rule, one_of

if TYPE_CHECKING:
    from fsdet.config.plugin_resolver import PluginResolver

REFERENCE_BATCH_SIZE = 16  # learning rates are given for it, and scale with the real one
WARMUP_START_FACTOR = 0.001
BACKBONE_STAGES = ("stem", "res2", "res3", "res4")
ALL_BUT_HEAD = "trunk"  # the value of `frozen_through` that freezes the whole feature extractor


@dataclass
class Schedule:
    steps: int = MISSING
    warmup: int = 0
    drops: list[int] = field(default_factory=list)  # the steps at which the learning rate falls

    rules: ClassVar[dict[str, Rule]] = {
        "steps": POSITIVE,
        "warmup": NON_NEGATIVE,
        "drops": NON_NEGATIVE,
    }

    def stretch(self, steps: int | None) -> "Schedule":
        """Return this schedule over `steps`, with the drops at the same fractions of it."""
        if steps is None:
            return self
        drops = [round(drop * steps / self.steps) for drop in self.drops]
        return Schedule(steps, self.warmup, drops)

    def compute_factor(self, step: int, decay: str, drop_factor: float = 0.1) -> float:
        """Return the fraction of the full learning rate at `step`, which counts from 0.

        `decay` is "cosine", or "drops" for a multiplication by `drop_factor` at each drop.
        """
        warmup_progress = min(step / self.warmup, 1) if self.warmup else 1
        warmup_factor = WARMUP_START_FACTOR * (1 - warmup_progress) + warmup_progress
        if decay == "cosine":
            return warmup_factor * ((1 + math.cos(math.pi * step / self.steps)) / 2)
        return warmup_factor * drop_factor ** sum(step >= drop for drop in self.drops)


@dataclass
class StageConfig:
    recipe: str | None = None  # a plugin, instead of the detector's default
    steps: int | None = None  # stretches the recipe's schedule
    optimizer: str = "sgd"
    learning_rate: float = MISSING
    pretrained_factor: float = 1.0  # multiplies the learning rate of the pretrained layers
    decay: str = "drops"
    drop_factor: float = 0.1
    momentum: float = 0.9
    weight_decay: float = MISSING
    clip_norm: float | None = None
    flip: bool = True
    crop: float = 0.0  # the largest fraction that each edge may lose
    classifier: str = MISSING
    frozen_through: str = MISSING  # "none", one of BACKBONE_STAGES, or ALL_BUT_HEAD
    unfreeze: list[str] = field(default_factory=list)  # names of modules that train even so

    rules: ClassVar[dict[str, Rule]] = {
        **dict.fromkeys(("steps", "learning_rate", "drop_factor", "clip_norm"), POSITIVE),
        **dict.fromkeys(("pretrained_factor", "weight_decay"), NON_NEGATIVE),
        "optimizer": one_of(("sgd", "adamw")),
        "decay": one_of(("drops", "cosine")),
        "momentum": FRACTION_BELOW_ONE,
        "crop": Rule(lambda value: 0 <= value <= 0.25, "from 0 to 0.25"),
        "classifier": one_of(("cosine", "linear")),
        "frozen_through": one_of((ALL_BUT_HEAD, "none", *BACKBONE_STAGES)),
    }

    @property
    def trains_extractor(self) -> bool:
        """Whether these settings train a part of the feature extractor."""
        return self.frozen_through != ALL_BUT_HEAD or bool(self.unfreeze)

    @property
    def is_head_only(self) -> bool:
        """Whether runs may share the feature extractor. A recipe plugin might change it."""
        return not self.trains_extractor and self.recipe is None

    def resolve_plugins(self, resolver: "PluginResolver", section: str) -> None:
        """Replace the plugins' names by their identifiers. `section` is "base" or "finetune"."""


@dataclass
class BaseStageConfig(StageConfig):
    weights: str | None = None  # a finished base model, instead of training one
    seed: int = 0  # independent of the shots' seed, so that all seeds share one base stage
    schedule: Schedule = field(default_factory=Schedule)
    novel_objects: str = "background"

    rules: ClassVar[dict[str, Rule]] = {
        "seed": NON_NEGATIVE,
        "novel_objects": one_of(("background", "drop")),
    }


@dataclass
class FinetuneConfig(StageConfig):
    schedules: dict[int, Schedule] = field(default_factory=dict)  # by K
    classes: str = MISSING  # whose shots train: "novel" or "all"
    head: str = "grown"  # from the base model's, or "new" with only the classes that train
    frozen_through: str = ALL_BUT_HEAD
    records: str = MISSING  # one support image per "picture", or per "box" as in the references
    other_objects: str = MISSING  # what becomes of a support image's objects that are no shots
    # For a recipe that keeps the features of augmented support images in memory.
    cache: bool = True
    cache_views: int = 16  # augmented copies of each support image, at most
    cache_megabytes: int = 2048

    rules: ClassVar[dict[str, Rule]] = {
        **dict.fromkeys(("cache_views", "cache_megabytes"), POSITIVE),
        "classes": one_of(("novel", "all")),
        "head": one_of(("grown", "new")),
        "records": one_of(("picture", "box")),
        "other_objects": one_of(("unknown", "background", "ignore", "keep")),
    }

    @property
    def replays_base_images(self) -> bool:
        """Whether fine-tuning also trains on the base stage's images. Results record it."""
        return False

    @property
    def uses_unlabeled_images(self) -> bool:
        """Whether fine-tuning reads every training image, and so depends on all of them."""
        return False

    @property
    def segmenter_weights(self) -> str | None:
        """The name or directory of the SAM 2 that fine-tuning uses, if any."""
        return None

    def uses_pseudo_labels(self, shot_count: int) -> bool:
        """Return whether a run with `shot_count` shots trains on the model's own labels."""
        return False

    def get_schedule(self, shot_count: int) -> Schedule:
        """Return the schedule of `shot_count`, over `steps` if that is set."""
        return select_schedule(self.schedules, shot_count).stretch(self.steps)


def select_schedule(schedules: Mapping[int, Schedule], shot_count: int) -> Schedule:
    """Return the one of `schedules` for `shot_count`, or else the next larger K, or the largest."""
    larger_counts = (count for count in schedules if count >= shot_count)
    return schedules[min(larger_counts, default=max(schedules))]
