"""Validation of a data set before training."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fsdet.data.duplicates import describe_leak, find_leaks
from fsdet.data.formats.dataset import Dataset, LabelSource
from fsdet.data.formats.split_names import STANDARD_SPLITS
from fsdet.data.image_io import compute_fingerprints
from fsdet.structures.samples import Problem, Sample
from fsdet.utils.errors import UserError
from fsdet.utils.parallel import map_in_threads

logger = logging.getLogger(__name__)

MAX_LOGGED_WARNINGS = 10


def check_dataset(path: Path, split: str | None, label_orientation: str = "auto") -> Dataset:
    """Return the usable samples at `path`, and every problem that a run would encounter.

    With `split` None, all labels are read. `label_orientation` is auto, upright or stored.
    """
    labels = LabelSource(path, label_orientation)
    dataset = decode_images(labels.read(split))
    decoded_by_path = {sample.path: sample for sample in dataset.samples}

    def read_split(name: str) -> Dataset:
        listed = labels.read(name)
        undecoded = [sample for sample in listed.samples if sample.path not in decoded_by_path]
        for sample in decode_images(Dataset(undecoded)).samples:
            decoded_by_path[sample.path] = sample
        paths = [sample.path for sample in listed.samples if sample.path in decoded_by_path]
        return Dataset([decoded_by_path[image_path] for image_path in paths], listed.problems)

    training_splits, test_split = get_split_roles(labels)
    if test_split == "test":
        training_splits = [name for name in ("trainval", "train", "val") if labels.find_split(name)]
    elif test_split is None and split is not None:
        training_splits = []
    training = sum(map(read_split, training_splits), Dataset())
    test = read_split(test_split) if test_split else Dataset()

    problems = list(dataset.problems)
    if split is None:  # only the split lists reveal a missing label file
        split_problems = training.problems + test.problems
        problems += [problem for problem in split_problems if problem.severity == "error"]
    leaks = find_leaks(list(dict.fromkeys(training.samples)), test.samples)
    problems += [describe_leak(sample, duplicate) for sample, duplicate in leaks.items()]
    return Dataset(dataset.samples, list(dict.fromkeys(problems)))


def get_split_roles(labels: LabelSource) -> tuple[list[str], str | None]:
    """Return the names of the training splits of `labels`, and that of its test split, if any."""
    available = {name for name in STANDARD_SPLITS if labels.find_split(name)}
    if "trainval" in available:
        return ["trainval"], "test" if "test" in available else None
    test_split = next((name for name in ("test", "val") if name in available), None)
    remaining = available - {test_split}
    return [name for name in ("train", "val") if name in remaining], test_split


def decode_images(dataset: Dataset) -> Dataset:
    """Return `dataset` with each sample's digest and thumbnail. Undecodable ones become errors.

    A sample that has them already is not decoded.
    """

    def decode_sample(sample: Sample) -> Sample | Problem:
        try:
            content, thumbnail = compute_fingerprints(sample.path)
            return replace(sample, content=content, thumbnail=thumbnail)
        except UserError as error:
            return Problem(str(sample.path), "error", str(error))

    undecoded = [sample for sample in dataset.samples if not sample.content]
    decoded = iter(map_in_threads(decode_sample, undecoded, "Checking images"))
    results = [sample if sample.content else next(decoded) for sample in dataset.samples]
    return Dataset(
        [result for result in results if isinstance(result, Sample)],
        dataset.problems + [result for result in results if isinstance(result, Problem)],
        notes=dataset.notes,
    )


def raise_errors(problems: Sequence[Problem]) -> None:
    """Raise one UserError that lists all errors among `problems`, or else log the warnings."""
    errors = [problem for problem in problems if problem.severity == "error"]
    if errors:
        lines = "".join(f"\n  {error.file}: {error.message}" for error in errors)
        raise UserError(f"The data set has errors:{lines}")
    for warning in problems[:MAX_LOGGED_WARNINGS]:
        logger.warning(f"{warning.file}: {warning.message}")
    if len(problems) > MAX_LOGGED_WARNINGS:
        logger.info(f"`fsdet check` lists all {len(problems)} warnings.")
