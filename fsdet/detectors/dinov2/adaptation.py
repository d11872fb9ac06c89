"""Training a head of the novel classes alone, on support images that may be partly labelled."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from fsdet.data.augmented_images import (
    count_images_per_source,
    is_flip_allowed,
    sample_copy_transforms,
    write_transformed,
)
from fsdet.detectors.dinov2.config import DINOv2FinetuneConfig
from fsdet.detectors.dinov2.discriminant import Discriminant, fit_discriminant
from fsdet.detectors.dinov2.grid import compute_centerness, get_grid_shape
from fsdet.detectors.dinov2.head import DINOv2Head
from fsdet.detectors.dinov2.loader import IMAGES_IN_MEMORY, PatchLoader, Reader, build_reader
from fsdet.detectors.dinov2.losses import (
    LabeledPatches,
    PatchBatch,
    compute_class_weights,
    compute_patch_losses,
)
from fsdet.detectors.dinov2.model import DINOv2Detector
from fsdet.engine.feature_cache import open_model_cache
from fsdet.engine.recipe import TrainData
from fsdet.engine.runtime import Runtime
from fsdet.engine.stage import Solver, StageLoader, TrainStage
from fsdet.structures.samples import Sample

MAX_IMAGES_PER_SAMPLE = 16


def build_adaptation_stages(
    model: DINOv2Detector, data: TrainData, solver: Solver, runtime: Runtime
) -> Iterator[TrainStage]:
    """Yield the stage that trains the head of `model` on the shots of `data`, as `solver` says."""
    config, head, cache = solver.config, model.head, open_model_cache(model, runtime)
    assert isinstance(config, DINOv2FinetuneConfig)
    flip = config.flip and is_flip_allowed(model.classes)
    with tempfile.TemporaryDirectory(prefix="fsdet-") as directory:
        support = data.select_samples(model.classes)
        samples = augment_support(support, model, flip, solver.seeds.worker, Path(directory))
        cache.fill(samples, model.feature_bytes)
        read = lru_cache(IMAGES_IN_MEMORY)(build_reader(model, cache))
        recenter_features(head, read, samples)
        discriminant = fit_discriminant(head, read, samples)
        discriminant.initialize_classifier(head)
        class_weights = compute_class_weights(samples, head.classes).to(runtime.device)
        find_ignored = None
        if config.other_objects == "unknown":
            find_ignored = partial(find_unlabeled_objects, discriminant, config.resemblance)

        def compute_losses(batch: PatchBatch, step: int) -> dict[str, Tensor]:
            return compute_patch_losses(head, batch, find_ignored, class_weights)

        patches = replace(PatchLoader.from_config(read, samples, model, config), flip=flip)
        yield TrainStage(head, compute_losses, StageLoader(len(samples), patches.load), solver)


def recenter_features(head: DINOv2Head, read: Reader, samples: Sequence[Sample]) -> None:
    """Center the features that `head` reads on their mean over `samples`, which `read` loads."""
    image_means = [read(sample).mean(dim=(0, 1), dtype=torch.float32) for sample in samples]
    head.boxes.reading.recenter(torch.stack(image_means).mean(dim=0))


@torch.no_grad()
def find_unlabeled_objects(
    discriminant: Discriminant, min_similarity: float, batch: LabeledPatches, features: Tensor
) -> Tensor:
    """Return the mask [B, N] of the `features` [B, N, C] of `batch` that may be unboxed objects.

    Those are above `min_similarity` for some class. The patches next to a box are not among them,
    since only they can teach where the object ends.
    """
    is_similar = discriminant.compute_similarities(features).amax(dim=2) > min_similarity
    top_left, bottom_right = batch.boxes.chunk(2, dim=2)
    enlarged_boxes = torch.cat([top_left - 1, bottom_right + 1], dim=2)
    is_in_box = compute_centerness(enlarged_boxes, get_grid_shape(batch.maps)) > 0
    return is_similar & ~(is_in_box & (batch.labels >= 0)[..., None]).any(dim=1)


def augment_support(
    support: Sequence[Sample], model: DINOv2Detector, flip: bool, seed: int, directory: Path
) -> list[Sample]:
    """Return `support` and copies from `seed` in `directory`, of which `flip` mirrors half."""
    copy_count = count_images_per_source(len(support), MAX_IMAGES_PER_SAMPLE) - 1
    samples = []
    for sample in support:
        resize = model.test_transform.sample_transform(sample.width, sample.height, seed=0)
        transforms = sample_copy_transforms(sample, [resize], copy_count, seed, flip)
        samples += [sample, *write_transformed(sample, transforms, directory)]
    return samples
