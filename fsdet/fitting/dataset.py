"""The training images of `fit`, and their split into cross-validation folds."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from fsdet.data.checks import decode_images, get_split_roles, raise_errors
from fsdet.data.duplicates import describe_leak, find_leaks
from fsdet.data.formats.dataset import Dataset, LabelSource
from fsdet.structures.samples import Sample, list_class_names
from fsdet.utils.io import compute_json_digest

logger = logging.getLogger(__name__)

# The stems of Roboflow's augmented copies of one image differ only in this suffix.
ROBOFLOW_SUFFIX = re.compile(r"\.rf\.\w{20,}$")


class TrainingSet(NamedTuple):
    samples: list[Sample]
    splits: list[str]  # their names
    test_samples: list[Sample]  # which no training may see


def read_training_samples(
    path: Path, split: str | None, label_orientation: str = "auto"
) -> TrainingSet:
    """Return the decoded training and test samples at `path`.

    With `split` None, the test split is excluded. Raises UserError for label errors and leaks.
    """
    labels = LabelSource(path, label_orientation)
    default_splits, test_split = get_split_roles(labels)
    splits = [split] if split else default_splits
    listed = sum(map(labels.read, splits), Dataset()) if splits else labels.read()
    train_by_path = {sample.path: sample for sample in listed.samples}
    test_samples = labels.read(test_split).samples if test_split else []
    test_by_path = {sample.path: sample for sample in test_samples}
    if not split and test_by_path and train_by_path.keys() - test_by_path:
        logger.info(f"The {test_split} split is held out for `fsdet evaluate`.")
        for test_path in test_by_path:
            train_by_path.pop(test_path, None)
    problems = list(dict.fromkeys(listed.problems))
    dataset = decode_images(Dataset(list(train_by_path.values()), problems))
    test_only = [sample for sample in test_by_path.values() if sample.path not in train_by_path]
    test_only = decode_images(Dataset(test_only)).samples
    leaks = find_leaks(dataset.samples, test_only)
    leak_problems = [describe_leak(sample, duplicate) for sample, duplicate in leaks.items()]
    raise_errors(dataset.problems + leak_problems)
    # Sorted, so that the model depends on neither the label format nor the order of a list.
    samples = sorted(dataset.samples, key=lambda sample: (sample.name, sample.content))
    return TrainingSet(samples, splits, test_only)


def count_boxes(samples: Sequence[Sample]) -> Counter[str]:
    """Count the boxes of `samples` that are not difficult, by class name."""
    return Counter(
        name for sample in samples for name in compress(sample.labels, ~sample.difficult)
    )


def select_shot_images(
    samples: Sequence[Sample], classes: Sequence[str], count: int, seed: int
) -> list[Sample]:
    """Select from `samples` in the order of `seed`, until each of `classes` has `count` boxes.

    A class with fewer boxes gets all of them. Duplicate images are selected once.
    """
    selected: dict[str, Sample] = {}
    counts: Counter[str] = Counter()
    for sample in _shuffle_samples(samples, seed):
        image_counts = count_boxes([sample])
        is_needed = any(image_counts[name] and counts[name] < count for name in classes)
        if is_needed and sample.content not in selected:
            selected[sample.content] = sample
            counts += image_counts
    shortfalls = [f"{counts[name]} of {name}" for name in classes if counts[name] < count]
    if shortfalls:
        logger.info(
            f"There are fewer than {count} usable boxes, so all are used: {', '.join(shortfalls)}."
        )
    return list(selected.values())


def split_into_folds(samples: Sequence[Sample], fold_count: int, seed: int) -> list[list[Sample]]:
    """Split `samples` into up to `fold_count` class-stratified folds, shuffled by `seed`.

    Duplicates and augmented copies of an image stay in one fold.
    """
    groups = _group_duplicates(_shuffle_samples(samples, seed))
    labelled_groups = [(group, set(list_class_names(group)) or {""}) for group in groups]
    totals = Counter(name for _, names in labelled_groups for name in names)
    # Greedy assignment, starting with the groups of the rarest class.
    labelled_groups.sort(key=lambda pair: min(totals[name] for name in pair[1]))
    folds: list[list[Sample]] = [[] for _ in range(fold_count)]
    fold_class_counts: list[Counter[str]] = [Counter() for _ in folds]
    for group, names in labelled_groups:
        rarest_first = sorted(names, key=lambda name: (totals[name], name))
        costs = [
            ([counts[name] for name in rarest_first], len(fold))
            for fold, counts in zip(folds, fold_class_counts, strict=True)
        ]
        fold_index = costs.index(min(costs))
        folds[fold_index] += group
        fold_class_counts[fold_index].update(names)
    return [fold for fold in folds if fold]


def _group_duplicates(samples: Sequence[Sample]) -> list[list[Sample]]:
    keys_by_content: dict[str, str] = {}
    groups = defaultdict(list)
    for sample in samples:
        source_stem, suffix_count = ROBOFLOW_SUFFIX.subn("", sample.path.stem)
        default_key = source_stem if suffix_count else sample.content
        key = keys_by_content.setdefault(sample.content, default_key)
        groups[key].append(sample)
    return list(groups.values())


def _shuffle_samples(samples: Sequence[Sample], seed: int) -> list[Sample]:
    return sorted(
        samples, key=lambda sample: compute_json_digest([seed, sample.path.stem, sample.content])
    )
