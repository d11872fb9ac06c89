"""Offline augmentation for `fit`: whole images or their tiles, and augmented copies of those."""

from collections.abc import Sequence
from pathlib import Path

from fsdet.data.augmented_images import (
    count_images_per_source,
    sample_copy_transforms,
    write_transformed,
)
from fsdet.data.transforms import Augmentation, ImageTransform
from fsdet.engine.learner import AugmentedImages
from fsdet.fitting.resolution import Resolution
from fsdet.inference.tiling import compute_windows
from fsdet.structures.samples import Sample
from fsdet.utils.io import compute_json_digest
from fsdet.utils.progress import track

MAX_IMAGES_PER_TILE = 8


def select_training_tiles(
    sample: Sample, tile: int | None, test_transform: Augmentation
) -> list[ImageTransform]:
    """Return transforms for the windows of `sample` that prediction with `tile` would use.

    All windows with a box are selected, and as many without one, but at least two if they exist.
    """
    transforms = []
    for window in compute_windows(sample.width, sample.height, tile):
        left, top, right, bottom = window
        size = test_transform.sample_transform(right - left, bottom - top, seed=0).size
        transforms.append(ImageTransform(window, size))
    positives = [transform for transform in transforms if transform.apply_sample(sample).labels]
    negatives = sorted(
        set(transforms) - set(positives),
        key=lambda transform: compute_json_digest([sample.content, vars(transform)]),
    )
    return positives + negatives[: max(len(positives), 2)]


def augment_samples(
    samples: Sequence[Sample],
    resolution: Resolution,
    test_transform: Augmentation,
    directory: Path,
    seed: int | None,
    allows_flip: bool,
) -> dict[Sample, AugmentedImages]:
    """Map each of `samples` to its tiles and augmented images, which are written to `directory`.

    If `resolution` has no tile size, the whole image is the only tile. With `seed` None, or
    without a box, an image gets no copies. With `allows_flip`, every second one is flipped.
    """
    tile = resolution.tile
    tiles = {sample: select_training_tiles(sample, tile, test_transform) for sample in samples}
    tile_count = sum(len(tiles[sample]) for sample in samples if sample.labels)
    # A larger input gets fewer copies, so that it takes about the same time.
    cost = max(resolution.input_scale, 1) ** 2
    copy_count = count_images_per_source(max(round(cost * tile_count), 1), MAX_IMAGES_PER_TILE) - 1
    augmented = {}
    for sample, tile_transforms in track(tiles.items(), "Preparing images", len(samples)):
        transforms = list(tile_transforms) if tile else []
        if seed is not None and sample.labels:
            transforms += sample_copy_transforms(
                sample, tile_transforms, copy_count, seed, allows_flip
            )
        written = write_transformed(sample, transforms, directory) if transforms else []
        # The sample replaces its only tile, so that evaluation hits the feature cache.
        images = written if tile else [sample, *written]
        split_index = len(tile_transforms)
        augmented[sample] = AugmentedImages(images[:split_index], images[split_index:])
    return augmented
