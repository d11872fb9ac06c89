"""The shots of a run: sampled or taken from published lists once, then read from a saved file."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fsdet.config.schema import Config
from fsdet.data.benchmarks.coco_shots import get_shot_file_path, load_coco_shots
from fsdet.data.benchmarks.voc_shots import get_shot_list_path, load_published_shots
from fsdet.data.checks import raise_errors
from fsdet.data.shots import Shot, read_shots, sample_shots, write_shots
from fsdet.experiments.splits import Splits, find_configured_set, load_label_file, open_check_cache
from fsdet.structures.samples import Sample, compute_samples_digest, list_class_names
from fsdet.utils.errors import UserError
from fsdet.utils.io import compute_file_digest, compute_short_digest

logger = logging.getLogger(__name__)


def get_shot_classes(config: Config, splits: Splits) -> tuple[str, ...]:
    """Return the classes of `splits.fold` that have shots under `config`: all, or the novel."""
    return splits.fold.classes if config.finetune.classes == "all" else splits.fold.novel


def describe_shots(config: Config, splits: Splits) -> dict[str, Any]:
    """Return the protocol that is stored with the shots of `config` and `splits`."""
    return {
        "source": config.shot_origin,
        "per_class": config.shots,
        "seed": config.seed,
        "novel_classes": list(splits.fold.novel),
        "data": splits.sources,
    }


def create_shots(config: Config, splits: Splits) -> list[Shot]:
    """Sample shots from `splits.training`, or load the published ones, by `config.shot_source`."""
    classes = get_shot_classes(config, splits)
    if config.shot_source == "drawn":
        return sample_shots(
            splits.training, classes, config.shots, config.seed, config.min_shot_size
        )
    if config.is_target_only:
        return _load_given_shots(config, splits, classes)
    load_shots = load_coco_shots if config.benchmark == "coco" else load_published_shots
    return load_shots(splits.trainval, classes, config.shots, config.seed, config.shot_directory)


def _load_given_shots(config: Config, splits: Splits, classes: Sequence[str]) -> list[Shot]:
    """Return every box of the set's K-shot file, which may have more or fewer than K of a class."""
    target_set = find_configured_set(config)
    label_file = target_set.require_file("shots", config.shots, config.seed)
    cache = open_check_cache(config, splits.writes_cache)
    dataset = load_label_file(config, cache, label_file)
    raise_errors(dataset.problems)
    cache.save()
    samples = [sample.ignore_crowds() for sample in dataset.samples]
    labeled_classes = list_class_names(samples)
    if not labeled_classes:
        raise UserError(f"{label_file.path} contains no box. Replace it.")
    unknown_classes = [name for name in labeled_classes if name not in classes]
    if unknown_classes:
        raise UserError(
            f"{label_file.path} has the classes {', '.join(unknown_classes)}, but the set's are "
            f"{', '.join(classes)}. Give its files the same categories."
        )
    target_set.check_shot_count(samples, config.shots)
    missing_classes = [name for name in classes if name not in labeled_classes]
    if missing_classes:
        logger.warning(f"{label_file.path} has no shot of {', '.join(missing_classes)}.")
    return [Shot(sample, index) for sample in samples for index in range(len(sample.labels))]


def obtain_shots(config: Config, splits: Splits) -> list[Shot]:
    """Read the shots from `config.shot_file`, or else from a file that is created on first use.

    Raise UserError if a support image has a duplicate in `splits.test`.
    """
    if config.shot_origin == "given":
        return create_shots(config, splits)
    if config.shot_file:
        path = Path(config.shot_file).expanduser()
    else:
        path = _compute_shot_file_path(config, splits)
        if not path.exists():
            write_shots(path, create_shots(config, splits), describe_shots(config, splits))
    shots = read_shots(path, splits.trainval, get_shot_classes(config, splits), config.shots)
    for shot in shots:
        if shot.sample in splits.leaks:
            raise UserError(
                f"The support image {shot.sample.path} is also in the test set, as "
                f"{splits.leaks[shot.sample].path}. Choose another seed or other shots."
            )
    return shots


def exclude_support_images(samples: list[Sample], shots: list[Shot]) -> list[Sample]:
    """Return the `samples` whose image contains none of `shots`.

    A published shot may be in a validation image, which must then be excluded from validation.
    """
    support_digests = {shot.sample.content for shot in shots}
    return [sample for sample in samples if sample.content not in support_digests]


def _compute_shot_file_path(config: Config, splits: Splits) -> Path:
    """Return a path under `output_dir` whose name has a digest of the inputs of `create_shots`."""
    classes = get_shot_classes(config, splits)
    if config.shot_source == "drawn":
        candidates = splits.training
        list_paths = []
    else:
        candidates = splits.trainval
        get_path = get_shot_file_path if config.benchmark == "coco" else get_shot_list_path
        list_paths = [
            get_path(config.shot_directory, name, config.shots, config.seed) for name in classes
        ]
    inputs = [
        classes,
        [sample.name for sample in candidates],
        compute_samples_digest(candidates),
        [compute_file_digest(path) for path in list_paths if path.is_file()],
        *([config.min_shot_size] if config.min_shot_size else []),
    ]
    title = f"{config.fold_title}_{config.shots}shot_{config.shot_source}_seed{config.seed}"
    return config.output / "shots" / f"{title}-{compute_short_digest(inputs)}.json"
