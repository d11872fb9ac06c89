"""The specification of one run: a fold, a shot count K, a recipe and a seed, with their data."""

from collections import Counter
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from fsdet.config.schema import Config
from fsdet.data.duplicates import find_leaks
from fsdet.data.sampler import Seeds
from fsdet.data.shots import Shot, build_support_samples
from fsdet.engine.recipe import Recipe, get_recipe_class
from fsdet.engine.stage import Solver
from fsdet.experiments.base_model import describe_base_stage
from fsdet.experiments.directories import StageDirectory
from fsdet.experiments.shots import exclude_support_images
from fsdet.experiments.splits import Splits
from fsdet.modeling.pretrained import identify_weights
from fsdet.structures.samples import Sample, compute_areas_digest, compute_samples_digest
from fsdet.utils.layout import HALF_SHOT_CHECK, HALF_SHOTS, RESULTS


@dataclass(frozen=True, eq=False)
class RunSpec:
    """A fine-tuning run of `config` on `shots`, validated and tested on `splits`."""

    config: Config
    splits: Splits
    shots: list[Shot]
    full_run: "RunSpec | None" = None  # for a half-shot check, the run that has all the shots

    @property
    def title(self) -> str:
        """The name that identifies the run in messages."""
        if self.full_run:
            return f"{self.full_run.title}/{HALF_SHOTS}"
        return self.directory.path.name

    @property
    def solver(self) -> Solver:
        """The solver of the fine-tuning stage."""
        config, finetune = self.config, self.config.finetune
        schedule = finetune.get_schedule(config.shots)
        seeds = Seeds.derive(config.seed, stage=1)
        return Solver(
            "Fine-tuning", finetune, schedule, seeds, config.batch_size, config.checkpoint_every
        )

    @property
    def support_samples(self) -> list[Sample]:
        """The support images, with the labels that fine-tuning trains on."""
        finetune = self.config.finetune
        return build_support_samples(self.shots, finetune.records, finetune.other_objects)

    @property
    def unlabeled_samples(self) -> list[Sample]:
        """Every training image with its base labels alone, if the recipe reads them."""
        if not self.config.finetune.uses_unlabeled_images:
            return []
        return _remove_novel_labels(self.splits)

    @property
    def validation(self) -> list[Sample]:
        """The validation samples. A half-shot check has those of its `full_run`."""
        all_shots = (self.full_run or self).shots
        return exclude_support_images(self.splits.validation, all_shots)

    @cached_property
    def test(self) -> list[Sample]:
        """The samples to score. Given shots cannot be replaced, so their duplicates are omitted."""
        if self.config.eval_split == "test" and not self.config.is_target_only:
            return self.splits.test  # `obtain_shots` has ruled out duplicates
        support = list(dict.fromkeys(shot.sample for shot in (self.full_run or self).shots))
        duplicates = find_leaks(self.splits.test, support)
        return [sample for sample in self.splits.test if sample not in duplicates]

    def list_required_runs(self) -> list["RunSpec"]:
        """Return this run and, with `half_shot_check`, a run on each class's first K // 2 shots."""
        if not self.config.half_shot_check or self.config.shots < 2:
            return [self]
        shot_counts: Counter[str] = Counter()
        half_shots = []
        for shot in self.shots:
            shot_counts[shot.label] += 1
            if shot_counts[shot.label] <= self.config.shots // 2:
                half_shots.append(shot)
        return [self, replace(self, shots=half_shots, full_run=self)]

    @cached_property
    def recipe(self) -> Recipe:
        """The recipe of the fine-tuning stage."""
        recipe_class = get_recipe_class(self.config.model, "finetune", self.config.finetune.recipe)
        return recipe_class(self.solver)

    @cached_property
    def calibration_weights(self) -> str | None:
        """The name or file of the calibration's weights, or None if the recipe has none."""
        return self.recipe.resolve_calibration(self.config.model)

    @cached_property
    def base_settings(self) -> dict[str, Any]:
        """The settings and data digests that determine the base model."""
        return describe_base_stage(self.config, self.splits)

    @cached_property
    def directory(self) -> StageDirectory:
        """The output directory. That of a half-shot check is inside the one of its `full_run`."""
        if self.full_run:
            parent = self.full_run.directory.path
            settings = self._describe_half_shot_check()
            return StageDirectory(parent, HALF_SHOTS, settings, HALF_SHOT_CHECK)
        config = self.config
        title = (
            f"{config.model.name}_{config.fold_title}_{config.shots}shot_"
            f"{config.recipe}_seed{config.seed}"
        )
        return StageDirectory(config.output, title, self._describe_run(), RESULTS)

    def _describe_run(self) -> dict[str, Any]:
        config, schedule = self.config, self.solver.schedule
        finetune_settings = asdict(config.finetune) | {
            "steps": schedule.steps,
            "schedules": asdict(schedule),
            "calibration": identify_weights(self.calibration_weights),
        }
        if config.finetune.segmenter_weights:
            finetune_settings["segmenter"] = identify_weights(config.finetune.segmenter_weights)
        if config.finetune.uses_unlabeled_images:
            finetune_settings["unlabeled_images"] = compute_samples_digest(self.unlabeled_samples)
        # Runs on VOC or custom data keep the directories that they had without this key.
        areas = {"test_areas": compute_areas_digest(self.test)} if config.benchmark != "voc" else {}
        return self.base_settings | {
            **areas,
            "novel_classes": list(self.splits.fold.novel),
            "finetune": finetune_settings,
            "shot_source": config.shot_source,
            "shot_records": compute_samples_digest(self.support_samples),
            "validation_pictures": compute_samples_digest(self.validation),
            "test_pictures": compute_samples_digest(self.test),
            "eval_split": config.eval_split,
            "max_dets": config.max_dets,
        }

    def _describe_half_shot_check(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"shot_records": compute_samples_digest(self.support_samples)}
        finetune, shot_count = self.config.finetune, self.config.shots
        # The check follows its full run here, so it may differ from a run with K // 2 shots.
        if finetune.uses_pseudo_labels(shot_count // 2) != finetune.uses_pseudo_labels(shot_count):
            settings["uses_pseudo_labels"] = False
        return settings


@lru_cache(maxsize=8)  # called for every run of a sweep
def _remove_novel_labels(splits: Splits) -> list[Sample]:
    base_classes = set(splits.fold.base)
    return [sample.select_classes(base_classes) for sample in splits.training]
