"""Train the head that `fsdet fit` starts from: the base stage, on all of VOC2007's 20 classes.

python tools/train_start.py [data.root=datasets] [key=value ...]
"""

import logging
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from fsdet.config.loader import load_config
from fsdet.detectors.dinov2.box_classifier import BoxEmbeddings, pool_boxes
from fsdet.detectors.dinov2.config import DINOv2Config
from fsdet.detectors.dinov2.initialization import build_dinov2_detector
from fsdet.detectors.dinov2.loader import PatchLoader, build_reader
from fsdet.detectors.dinov2.model import DINOv2Detector
from fsdet.detectors.dinov2.rejection import GeneralNegatives, compute_general_negatives
from fsdet.detectors.dinov2.shipped_head import SHIPPED_HEAD_PATH, save_shipped_head
from fsdet.engine.environment import describe_runtime
from fsdet.engine.feature_cache import open_model_cache
from fsdet.engine.recipe import TrainData
from fsdet.engine.recipe_runner import train_base
from fsdet.engine.runtime import Runtime, open_run_runtime
from fsdet.experiments.base_model import build_base_recipe
from fsdet.experiments.splits import load_splits
from fsdet.structures.samples import Sample
from fsdet.utils.io import compute_json_digest, compute_short_digest

logger = logging.getLogger("fsdet.tools.train_start")

OVERRIDES = [
    "model=dinov2_small_refined",
    "data.years=[2007]",
    "base.steps=4000",
    "checkpoint_every=4000",
]
TRAINING_IMAGE_COUNT = 1200
BACKGROUND_BOXES = 2  # per image
MAX_BACKGROUND_SIDE = 10  # in patches


def collect_negatives(
    model: DINOv2Detector, samples: Sequence[Sample], runtime: Runtime
) -> GeneralNegatives:
    """Summarize the objects of `samples`, and random boxes whose centers lie away from them."""
    read = build_reader(model, open_model_cache(model, runtime))
    generator, channel_count = torch.Generator().manual_seed(0), model.architecture.channels
    parts = []
    for group in PatchLoader(read, samples, model.classes).iterate_images("Embedding boxes"):
        maps, object_boxes = group.maps.cpu(), group.boxes.cpu()
        centers, exponents = torch.rand(2, 3 * BACKGROUND_BOXES, 1, 2, generator=generator)
        centers, sides = centers * model.architecture.grid, MAX_BACKGROUND_SIDE**exponents
        is_near = (centers > object_boxes[..., :2] - 1) & (centers < object_boxes[..., 2:] + 1)
        boxes = torch.cat([centers - sides / 2, centers + sides / 2], dim=2)
        boxes = boxes[~is_near.all(dim=2).any(dim=1), 0][:BACKGROUND_BOXES]
        labels = torch.cat([group.labels[0].cpu(), torch.full((len(boxes),), len(model.classes))])
        features = pool_boxes(maps, torch.cat([object_boxes, boxes[None]], dim=1), channel_count)[0]
        parts.append(BoxEmbeddings(features[labels >= 0], labels[labels >= 0], torch.ones(0)))
    return compute_general_negatives(BoxEmbeddings.concatenate(parts), model.classes)


def main() -> None:
    config = load_config("dinov2", [*OVERRIDES, *sys.argv[1:]])
    splits = load_splits(config, need_test=False)
    samples = sorted(splits.training, key=lambda sample: compute_json_digest(sample.path.stem))
    samples = samples[:TRAINING_IMAGE_COUNT]
    recipe = build_base_recipe(config)
    model_config, pretrained = config.model, config.model.pretrained
    assert isinstance(model_config, DINOv2Config) and pretrained
    classes = sorted(splits.fold.classes)
    model = build_dinov2_detector(model_config, classes, pretrained, recipe.solver.seeds.weights)
    directory = config.output / f"start-{compute_short_digest(config.to_dict())}"
    with open_run_runtime(config) as runtime:
        runtime.prepare(model)
        data = TrainData(samples)
        checkpointer = train_base(recipe, model, data, splits.validation, directory, runtime)
        negatives = collect_negatives(model, samples, runtime)
    metadata = {
        "data": splits.sources,
        "training_pictures": len(samples),
        "step": checkpointer.select_step(),
        "validation_AP50": checkpointer.read_scores(),
        "settings": asdict(recipe.solver.config),
        **describe_runtime(runtime),
    }
    save_shipped_head(SHIPPED_HEAD_PATH, model, negatives, pretrained, metadata)
    logger.info(f"Wrote {SHIPPED_HEAD_PATH}.")


if __name__ == "__main__":
    main()
