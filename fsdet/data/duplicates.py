"""Train-test leakage: images that are identical, re-encoded or resized."""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from fsdet.data.image_io import THUMBNAIL_SIDE, read_image
from fsdet.structures.samples import Problem, Sample

# The RMS difference of 8-bit thumbnails. On VOC2007, copies at JPEG quality 50 or at half the size
# stay below 2.7, and the most similar pair of different trainval and test images is at 5.9.
MAX_THUMBNAIL_DISTANCE = 4.0
COARSE_THUMBNAIL_SIDE = 4
# A static camera gives similar thumbnails too, so duplicates must also match in every patch.
PATCH_SIDE = 4
MAX_PATCH_DISTANCE = 20
CHUNK_SIZE = 512  # training images per matrix product


def find_leaks(training: Sequence[Sample], test: Sequence[Sample]) -> dict[Sample, Sample]:
    """Map each decoded sample of `training` that has a duplicate in `test` to that duplicate."""
    test_by_content = {sample.content: sample for sample in test}
    duplicates = {sample: test_by_content.get(sample.content) for sample in training}
    unmatched = [sample for sample in training if duplicates[sample] is None]
    # Average pooling cannot increase the distance, so the coarse search has no false negatives.
    candidates = [sample for sample, _ in _match_thumbnails(unmatched, test, COARSE_THUMBNAIL_SIDE)]
    for sample, neighbor in _match_thumbnails(candidates, test, THUMBNAIL_SIDE):
        duplicates[sample] = neighbor if _is_same_image(sample, neighbor) else None
    return {sample: duplicate for sample, duplicate in duplicates.items() if duplicate is not None}


def describe_leak(sample: Sample, duplicate: Sample, is_official: bool = False) -> Problem:
    """Return the error for a training `sample` with a `duplicate` in the test set.

    It is only a warning if the data `is_official`, as a VOC2012 duplicate of a VOC2007 image is.
    """
    message = f"This training image is also in the test set, as {duplicate.path}."
    years = (sample.path.parent.parent.name, duplicate.path.parent.parent.name)
    if is_official or years == ("VOC2012", "VOC2007"):
        return Problem(str(sample.path), "warning", f"{message} It is excluded from training.")
    return Problem(str(sample.path), "error", f"{message} Remove it from one of the two splits.")


def _match_thumbnails(
    training: Sequence[Sample], test: Sequence[Sample], side: int
) -> Iterator[tuple[Sample, Sample]]:
    """Pair samples of `training` with their nearest neighbor in `test`, if it is close enough."""
    if not test:
        return
    test_vectors = _pool_thumbnails(test, side)
    squared_norms = np.square(test_vectors).sum(axis=1)
    for start in range(0, len(training), CHUNK_SIZE):
        chunk = training[start : start + CHUNK_SIZE]
        vectors = _pool_thumbnails(chunk, side)
        products = 2 * vectors @ test_vectors.T
        nearest = np.subtract(squared_norms, products, out=products).argmin(axis=1)
        distances = np.sqrt(np.square(vectors - test_vectors[nearest]).mean(axis=1))
        for index in np.flatnonzero(distances < MAX_THUMBNAIL_DISTANCE).tolist():
            yield chunk[index], test[nearest[index]]


def _pool_thumbnails(samples: Sequence[Sample], side: int) -> np.ndarray:
    """Return the zero-centered, average-pooled thumbnails of `samples`: [N, side * side * 3]."""
    pixels = np.stack([np.frombuffer(sample.thumbnail, np.uint8) for sample in samples])
    blocks = pixels.reshape(len(samples), side, THUMBNAIL_SIDE // side, side, -1, 3)
    centered: np.ndarray = blocks.mean(axis=(2, 4), dtype=np.float32) - 128
    return centered.reshape(len(samples), -1)


def _is_same_image(first: Sample, second: Sample) -> bool:
    width = max(min(first.width, second.width) // PATCH_SIDE, 1)
    height = max(min(first.height, second.height) // PATCH_SIDE, 1)

    def read_patch_means(sample: Sample) -> np.ndarray:
        gray = read_image(sample.path).convert("L")
        return np.asarray(gray.resize((width, height), Image.Resampling.BILINEAR), np.int16)

    differences = np.abs(read_patch_means(first) - read_patch_means(second))
    return bool(differences.max() < MAX_PATCH_DISTANCE)
