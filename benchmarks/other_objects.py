"""Compares the values of `finetune.other_objects` on the validation images, never on the test set.

python benchmarks/other_objects.py --out CSV 'data.years=[2007]' [key=value ...]
"""

import argparse
import tempfile
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from fsdet.config.loader import ConfigFile
from fsdet.data.sampler import Seeds
from fsdet.data.shots import build_support_samples, sample_shots
from fsdet.engine.evaluator import detect_all
from fsdet.engine.recipe import FinetuneJob, TrainData, get_recipe_class
from fsdet.engine.recipe_runner import finetune
from fsdet.engine.runtime import open_run_runtime
from fsdet.engine.stage import Solver
from fsdet.experiments.base_model import obtain_base_model
from fsdet.experiments.results import summarize_scores
from fsdet.experiments.splits import load_splits
from fsdet.utils.io import write_text
from fsdet.utils.process import configure_process

POLICIES = ("unknown", "background", "ignore")
SHOT_COUNTS, SEEDS = (10, 3), (0, 1, 2)


def compare_policies(file: str, overrides: Sequence[str]) -> list[str]:
    """Return CSV lines with the last checkpoint's scores, for each policy, K and seed."""
    source = ConfigFile(file)
    config = source.load(overrides)
    splits = load_splits(config, need_test=False)
    fold, heads = splits.fold, {}
    with open_run_runtime(config) as runtime:
        base = obtain_base_model(config, splits, runtime, resume=False)
        # `ignore` labels its RoIs differently, so it has a feature cache of its own.
        caches: dict[bool, dict[str, Any]] = {True: {}, False: {}}
        for seed, shot_count, policy in product(SEEDS, SHOT_COUNTS, POLICIES):
            stage = source.load([*overrides, f"finetune.other_objects={policy}"]).finetune
            schedule, seeds = stage.get_schedule(shot_count), Seeds.derive(seed, stage=1)
            solver = Solver(policy, stage, schedule, seeds, config.batch_size, schedule.steps)
            shots = sample_shots(splits.training, fold.novel, shot_count, seed)
            data = TrainData(
                build_support_samples(shots, stage.records, policy),
                fold.novel,
                shot_count,
                base.model,
                base_artifacts=base.artifacts,
                shared=caches[policy == "ignore"],
            )
            recipe = get_recipe_class(config.model, "finetune", stage.recipe)(solver)
            with tempfile.TemporaryDirectory() as directory:
                job = FinetuneJob(recipe, data, (), Path(directory), {})
                heads[policy, shot_count, seed] = finetune(job, runtime).model.head
        results = detect_all(base.model, [*heads.values()], splits.validation, runtime, "Scoring")

    lines = ["other_objects,shots,seed,nAP50,bAP50"]
    for (policy, shot_count, seed), result in zip(heads, results, strict=True):
        # VOC12's metric is steadier than VOC07's on so few images.
        scores = summarize_scores(splits.validation, result.detections, fold.classes, fold, "voc12")
        lines.append(f"{policy},{shot_count},{seed},{scores['nAP50']:.2f},{scores['bAP50']:.2f}")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config-file", default="cpu")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    configure_process()
    lines = compare_policies(arguments.config_file, arguments.overrides)
    write_text(arguments.out, "\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
