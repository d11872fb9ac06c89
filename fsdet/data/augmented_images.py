"""Augmented copies of images on disk, so that a frozen backbone's cache can hold their features."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fsdet.data.copy_paste import sample_copy_paste
from fsdet.data.image_io import compute_pixel_digest, read_image
from fsdet.data.transforms import ImageTransform
from fsdet.structures.samples import Sample
from fsdet.utils.io import compute_json_digest

TARGET_IMAGE_COUNT = 120  # each costs one forward pass of the backbone
MIN_IMAGES_PER_SOURCE = 2


def is_flip_allowed(classes: Sequence[str]) -> bool:
    """Return False if `classes` name both left and right, which a horizontal flip would swap."""
    has_left = any("left" in name.lower() for name in classes)
    has_right = any("right" in name.lower() for name in classes)
    return not (has_left and has_right)


def count_images_per_source(source_count: int, max_count: int) -> int:
    """Return the images, the original included, that each of `source_count` sources is to give."""
    return min(max(round(TARGET_IMAGE_COUNT / source_count), MIN_IMAGES_PER_SOURCE), max_count)


def sample_copy_transforms(
    sample: Sample, sources: Sequence[ImageTransform], copy_count: int, seed: int, flip: bool
) -> list[ImageTransform]:
    """Return `copy_count` random variants of each of `sources`, which are windows of `sample`.

    They depend on `seed` and the pixels alone. With `flip`, every second one is flipped.
    """
    generator = np.random.default_rng(int(compute_json_digest([seed, sample.content]), 16))
    return [
        sample_copy_paste(source, sample, flip and index % 2 == 0, generator, flip)
        for source in sources
        for index in range(copy_count)
    ]


def write_transformed(
    sample: Sample, transforms: Sequence[ImageTransform], directory: Path
) -> list[Sample]:
    """Write `sample` under each of `transforms` to `directory`, and return the new samples."""
    original = read_image(sample.path)
    outputs = []
    for transform in transforms:
        image = transform.apply_image(original)
        content = compute_pixel_digest(image)
        path = directory / content / f"{sample.path.stem}.bmp"  # error messages show the stem
        path.parent.mkdir(exist_ok=True)
        image.save(path)
        outputs.append(replace(transform.apply_sample(sample), path=path, content=content))
    return outputs
