"""The images of `fit --negatives` and `fit --unlabeled`, which have no label files."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fsdet.data.checks import decode_images, raise_errors
from fsdet.data.duplicates import describe_leak, find_leaks
from fsdet.data.formats.dataset import Dataset
from fsdet.data.image_io import read_header
from fsdet.inference.sources import find_inputs
from fsdet.structures.detections import Detections
from fsdet.structures.samples import Problem, Sample, to_box_array
from fsdet.utils.io import PathLike, compute_json_digest

logger = logging.getLogger(__name__)

MAX_UNLABELED_IMAGES = 200  # each costs as much as a labelled one
MIN_IGNORED_FRACTION = 0.6  # of its threshold; a detection that scores less is background


def read_negatives(
    directory: PathLike, labeled: Sequence[Sample], test: Sequence[Sample]
) -> list[Sample]:
    """Return the images in `directory` as samples with no object.

    Raises UserError for one that has boxes in `labeled`, or that is in `test`.
    """
    samples = _decode_images(_find_images(directory))
    problems = [describe_leak(*pair) for pair in find_leaks(samples, test).items()]
    duplicates = find_leaks(samples, labeled)
    for sample, duplicate in duplicates.items():
        if duplicate.labels:
            message = f"This negative image has boxes as {duplicate.path}. Remove one of the two."
            problems.append(Problem(str(sample.path), "error", message))
    raise_errors(problems)
    return [sample for sample in samples if sample not in duplicates]


def read_unlabeled(directory: PathLike, excluded: Sequence[Sample], seed: int) -> list[Sample]:
    """Return images in `directory`, drawn by `seed`, other than duplicates of `excluded`."""
    paths = _find_images(directory)
    excluded_paths = {sample.path.resolve() for sample in excluded}
    names = [name for name, path in paths.items() if path.resolve() not in excluded_paths]
    names.sort(key=lambda name: compute_json_digest([seed, name]))
    samples = _decode_images({name: paths[name] for name in names[:MAX_UNLABELED_IMAGES]})
    duplicates = find_leaks(samples, excluded)
    samples = [sample for sample in samples if sample not in duplicates]
    logger.info(
        f"Self-training uses {len(samples)} of the {len(paths)} images in {directory}: at most "
        f"{MAX_UNLABELED_IMAGES}, and none that is labelled or in the test split."
    )
    return samples


def _find_images(directory: PathLike) -> dict[str, Path]:
    return find_inputs([Path(directory).expanduser()], include_videos=False)


def _decode_images(paths: Mapping[str, Path]) -> list[Sample]:
    samples = []
    for name, path in paths.items():
        width, height, *_ = read_header(path)
        no_flags = np.zeros(0, bool)
        samples.append(
            Sample(path, width, height, to_box_array(), (), no_flags, relative_path=name)
        )
    dataset = decode_images(Dataset(samples))
    raise_errors(dataset.problems)
    return dataset.samples


def add_pseudo_labels(
    samples: Sequence[Sample], per_image: Sequence[Detections], thresholds: Mapping[str, float]
) -> list[Sample]:
    """Label `samples` with the detections of `per_image` that reach their class's `thresholds`.

    Weaker detections are ignored in training. An image without a label is left out, since the
    model may have missed its objects.
    """
    labeled = []
    for sample, detections in zip(samples, per_image, strict=True):
        detections = detections.select_classes(thresholds)
        ratios = detections.scores / np.array([thresholds[name] for name in detections.labels])
        confident = detections[ratios >= 1]
        ignored = detections.boxes[(ratios < 1) & (ratios >= MIN_IGNORED_FRACTION)]
        if len(confident):
            sample = sample.add_boxes(confident.boxes, confident.labels)
            labeled.append(replace(sample, ignored=ignored))
    return labeled
