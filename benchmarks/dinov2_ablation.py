"""Ablate each component of the DINOv2 detector, and measure its AP on the validation images.

    python benchmarks/dinov2_ablation.py --out CSV [--only VARIANTS] [--grid GRID] [key=value ...]

A variant is a name, or overrides such as "finetune.steps=50 finetune.flip=false". Base models in
output_dir are reused. Rows that the CSV already has are not measured again.
"""

import argparse
import csv
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from torch import Tensor

from fsdet.config.loader import load_config
from fsdet.detectors.dinov2 import head, loader
from fsdet.detectors.dinov2.box_head import BoxHead
from fsdet.detectors.dinov2.config import DINOv2Config
from fsdet.detectors.dinov2.projection import FeatureProjection
from fsdet.engine.evaluator import detect_all
from fsdet.engine.feature_cache import FeatureCache
from fsdet.engine.recipe import FinetuneJob, TrainData
from fsdet.engine.recipe_runner import finetune
from fsdet.engine.runtime import open_run_runtime
from fsdet.experiments.base_model import obtain_base_model
from fsdet.experiments.grid import expand_grid, plan_runs
from fsdet.experiments.results import summarize_scores
from fsdet.experiments.run_spec import RunSpec
from fsdet.experiments.shots import create_shots
from fsdet.utils.io import compute_json_digest
from fsdet.utils.layout import CACHE
from fsdet.utils.logging import stdout_console
from fsdet.utils.progress import track

logger = logging.getLogger("fsdet.benchmarks.dinov2_ablation")

KEY_COLUMNS = ["variant", "base_steps", "fold", "shots", "seed"]
METRIC_COLUMNS = ["nAP50", "bAP50", "nAP75", "bAP75", "novel_AP50s"]

Patch = AbstractContextManager[object]


@dataclass(frozen=True)
class Variant:
    """An ablation: config `overrides`, and a patch of the code that depends on the model config."""

    stage: str  # the first that it changes: "base", "finetune" or "inference"
    overrides: Sequence[str] = ()
    build_patch: Callable[[DINOv2Config], Patch] = nullcontext


def _wrap_function(owner: object, function: Any, wrapper: Callable[..., Any]) -> Patch:
    """Replace `function` of the module or class `owner` by `wrapper(function, *arguments)`."""
    return patch.object(owner, function.__name__, lambda *arguments: wrapper(function, *arguments))


def _disable_box_voting(config: DINOv2Config) -> Patch:
    def keep_boxes(original: Any, boxes: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        _, agreement = original(boxes, *arguments)
        return boxes, agreement

    return _wrap_function(head, head._apply_box_voting, keep_boxes)


def _disable_agreement(config: DINOv2Config) -> Patch:
    def drop_agreement(original: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        voted_boxes, agreement = original(*arguments)
        return voted_boxes, torch.ones_like(agreement)

    return _wrap_function(head, head._apply_box_voting, drop_agreement)


@contextmanager
def _use_mean_prototypes(config: DINOv2Config) -> Iterator[None]:
    def keep_prototypes(original: Any, projection: FeatureProjection, prototypes: Tensor) -> Tensor:
        return prototypes

    with (
        patch.object(loader, "CONTRAST", 0),
        _wrap_function(
            FeatureProjection, FeatureProjection.damp_principal_components, keep_prototypes
        ),
    ):
        yield


def _use_last_layer_only(config: DINOv2Config) -> Patch:
    def repeat_last_layer(original: Any, *arguments: Any) -> Tensor:
        features: Tensor = original(*arguments)
        layers = features[..., -config.channels :].tile(len(config.read_layers))
        return torch.cat([features[..., : -layers.shape[-1]], layers], dim=-1)

    return _wrap_function(FeatureCache, FeatureCache.read_batch, repeat_last_layer)


def _disable_second_stage(config: DINOv2Config) -> Patch:
    def keep_boxes(original: Any, box_head: BoxHead, *arguments: Any) -> tuple[Tensor, Tensor]:
        _, boxes, _ = arguments
        return boxes, torch.full_like(boxes[..., 0], torch.inf)

    return _wrap_function(BoxHead, BoxHead.refine_boxes, keep_boxes)


VARIANTS = {
    "whole": Variant("inference"),
    "no_voting": Variant("inference", build_patch=_disable_box_voting),
    "no_agreement": Variant("inference", build_patch=_disable_agreement),
    "first_stage_only": Variant("inference", build_patch=_disable_second_stage),
    "no_mining": Variant("finetune", ["finetune.mine_below=0"]),
    "no_replay": Variant("finetune", ["finetune.replay=0"]),
    "no_resemblance": Variant("finetune", ["finetune.resemblance=1"]),
    "frozen_boxes": Variant("finetune", ["finetune.pretrained_factor=0"]),
    "plain_means": Variant("finetune", build_patch=_use_mean_prototypes),
    "last_layer": Variant("base", build_patch=_use_last_layer_only),
}


def get_variant(name: str) -> Variant:
    """Return the variant `name`: one of `VARIANTS`, or overrides with spaces between them."""
    return VARIANTS.get(name) or Variant("finetune", name.split())


def limit_training_images(run: RunSpec, count: int) -> RunSpec:
    """Return `run` on a fixed subset of `count` training images, with shots from among them."""
    shuffled = sorted(run.splits.training, key=lambda sample: compute_json_digest(sample.path.stem))
    splits = replace(run.splits, training=shuffled[:count])
    return RunSpec(run.config, splits, create_shots(run.config, splits))


def evaluate_variant(name: str, run: RunSpec) -> list[str]:
    """Train `run` as the variant `name`, and return its values for `METRIC_COLUMNS`.

    A patch is not part of a stage's digest, so a variant that trains with one gets its directory.
    """
    variant, config, splits = get_variant(name), run.config, run.splits
    model_config = config.model
    assert isinstance(model_config, DINOv2Config)
    # The run's own name has a digest of its settings, and so of a variant's overrides.
    is_patched = variant.stage != "inference" and variant.build_patch is not nullcontext
    directory = config.output / "ablation" / (name if is_patched else "unpatched")
    if variant.stage == "base":
        cache_directory = config.cache_dir or str(config.output / CACHE)
        config = replace(config, output_dir=str(directory), cache_dir=cache_directory)
    with ExitStack() as patches, open_run_runtime(config) as runtime:

        def begin_stage(stage: str) -> None:
            if stage == variant.stage:
                patches.enter_context(variant.build_patch(model_config))

        begin_stage("base")
        base = obtain_base_model(config, splits, runtime, resume=False)

        begin_stage("finetune")
        data = TrainData(
            run.support_samples,
            splits.fold.novel,
            config.shots,
            base.model,
            base.samples,
            base.artifacts,
            unlabeled_samples=run.unlabeled_samples,
        )
        start_time = perf_counter()
        finetuned = finetune(FinetuneJob(run.recipe, data, [], directory / run.title, {}), runtime)
        logger.info(f"Fine-tuning took {perf_counter() - start_time:.1f} seconds.")

        begin_stage("inference")
        model = finetuned.load_model_at(run.recipe.solver.schedule.steps)
        (result,) = detect_all(model, [model.head], run.validation, runtime, "Validating")
    voc, coco = (
        summarize_scores(run.validation, result.detections, model.classes, splits.fold, metric)
        for metric in ("voc12", "coco")
    )
    means = voc["nAP50"], voc["bAP50"], coco["nAP75"], coco["bAP75"]
    novel = [f"{name}={voc['per_class'][name]['AP50'] or 0:.1f}" for name in splits.fold.novel]
    return [*(f"{mean:.2f}" for mean in means), " ".join(novel)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--config-file", default="dinov2")
    parser.add_argument("--only", default=",".join(VARIANTS), help="default: %(default)s")
    parser.add_argument("--grid", default="fold=1,2,3 shots=2", help="default: %(default)s")
    parser.add_argument("--training-images", type=int, help="default: all")
    parser.add_argument("--out", type=Path, required=True, help="a CSV file")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_intermixed_args()
    names = arguments.only.split(",")
    if not all(name in VARIANTS or "=" in name for name in names):
        parser.error(f"--only takes overrides or {', '.join(VARIANTS)}, got {arguments.only}")
    config_file, output_path = arguments.config_file, arguments.out
    if not output_path.exists():
        output_path.write_text(",".join([*KEY_COLUMNS, *METRIC_COLUMNS]) + "\n")
    existing_rows = csv.reader(output_path.read_text().splitlines())
    existing_keys = [row[: len(KEY_COLUMNS)] for row in existing_rows]

    overrides = [*arguments.overrides, *arguments.grid.split()]
    points = plan_runs(expand_grid(config_file, overrides))
    trials = [(name, point) for name in names for point in points]
    for name, point in track(trials, "Trials", len(trials)):
        assert point.run, point.failure
        trial_overrides = [*overrides, *point.overrides.split(), *get_variant(name).overrides]
        config = load_config(config_file, trial_overrides)
        base_steps = config.base.steps or config.base.schedule.steps
        key = [name, *map(str, (base_steps, config.fold, config.shots, config.seed))]
        if key in existing_keys:
            continue
        run = replace(point.run, config=config)
        if arguments.training_images:
            run = limit_training_images(run, arguments.training_images)
        line = ",".join([*key, *evaluate_variant(name, run)])
        stdout_console.out(line)
        with output_path.open("a") as file:
            print(line, file=file)


if __name__ == "__main__":
    main()
