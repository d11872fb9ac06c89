"""Loading and checking a run's data set, and splitting it into training, validation and test."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fsdet.config.plugin_resolver import build_plugin_config
from fsdet.config.schema import Config
from fsdet.data.array_store import ArrayStore
from fsdet.data.benchmarks.coco import find_coco_layout
from fsdet.data.benchmarks.label_file import LabelFile
from fsdet.data.benchmarks.target_sets import TargetSet, find_target_set
from fsdet.data.benchmarks.voc import find_voc_layout
from fsdet.data.check_cache import CheckCache
from fsdet.data.checks import raise_errors
from fsdet.data.duplicates import describe_leak
from fsdet.data.folds import Fold, split_classes
from fsdet.data.formats.dataset import Dataset
from fsdet.data.validation import split_validation
from fsdet.structures.packed_samples import PackedSamples
from fsdet.structures.samples import Sample, list_class_names
from fsdet.utils.errors import UserError
from fsdet.utils.io import compute_json_digest, read_lines
from fsdet.utils.layout import DATA_CHECKS, DATA_NOTE
from fsdet.utils.plugins import resolve_plugin

logger = logging.getLogger(__name__)

MAX_NOTE_LENGTH = 300


@dataclass(frozen=True, eq=False)
class Splits:
    """The samples of a data set by split, and its base and novel classes."""

    sources: list[str]  # the names of the training data, such as VOC2007
    fold: Fold
    trainval: list[Sample]  # `training`, `validation` and the keys of `leaks`
    training: list[Sample]
    validation: list[Sample]
    test: list[Sample]  # the images to score: with eval_split=validation, `validation`
    leaks: dict[Sample, Sample]  # each excluded image of trainval, and its duplicate in `test`
    note: str = ""  # from the data set's root, for results to repeat
    writes_cache: bool = False  # whether the checks of further label files are cached too

    def replace_novel_classes(self, novel_classes: Sequence[str]) -> "Splits":
        """Return the same samples with a fold of `novel_classes`, and all others as base."""
        return replace(self, fold=split_classes(self.fold.classes, novel_classes))

    def __getstate__(self) -> dict[str, Any]:
        """Pack `training` for ranks and jobs, since its many small arrays are slow to pickle."""
        indices = {sample: index for index, sample in enumerate(self.training)}
        trainval = [indices.get(sample, sample) for sample in self.trainval]
        return vars(self) | {"training": PackedSamples.pack(self.training), "trainval": trainval}

    def __setstate__(self, state: dict[str, Any]) -> None:
        training = state["training"].unpack()
        trainval = [training[item] if isinstance(item, int) else item for item in state["trainval"]]
        vars(self).update(state, training=training, trainval=trainval)


def load_splits(config: Config, *, need_test: bool = True, write_cache: bool = False) -> Splits:
    """Read, check and split the data set of `config`. Raise UserError if it has errors.

    With `need_test=False`, the data set may lack a test split. The check is read from the cache
    where that is valid, and with `write_cache` stored in it.
    """
    cache = open_check_cache(config, write_cache)
    if config.is_target_only:
        return replace(_load_target_splits(config, cache), writes_cache=write_cache)
    novel_classes = config.novel
    load_datasets = _load_coco if config.benchmark == "coco" else _load_voc
    names, trainval, test = load_datasets(config, cache, need_test)
    leaks = _check_datasets(trainval, test, cache, is_official=config.benchmark == "coco")
    fold = split_classes(list_class_names(trainval.samples), novel_classes)
    usable_samples = [sample for sample in trainval.samples if sample not in leaks]
    training, validation = split_validation(usable_samples, config.validation_size)
    scored = _select_scored(config, validation, test.samples)
    note = _read_note(config)
    return Splits(
        names, fold, trainval.samples, training, validation, scored, leaks, note, write_cache
    )


def find_configured_set(config: Config) -> TargetSet:
    """Return the target-only set that `config` names."""
    return find_target_set(config.benchmark, config.data_root, config.dataset)


def open_check_cache(config: Config, is_writable: bool) -> CheckCache:
    """Return the cache of the data check in the cache directory of `config`."""
    return CheckCache(ArrayStore(config.cache_directory / DATA_CHECKS), is_writable)


def load_label_file(
    config: Config, cache: CheckCache, label_file: LabelFile, max_images: int | None = None
) -> Dataset:
    """Return the checked samples of `label_file`: all, or a fixed subset of `max_images`."""
    orientation = config.data.label_orientation

    def read_samples() -> Dataset:
        dataset = label_file.read(orientation)
        if max_images is None:
            return dataset
        shuffled = sorted(dataset.samples, key=lambda sample: compute_json_digest(sample.name))
        return Dataset(shuffled[:max_images], dataset.problems)

    inputs = [label_file.path, *label_file.image_directories]
    return cache.load_dataset(read_samples, inputs, [orientation, max_images], is_closed=True)


def _load_voc(
    config: Config, cache: CheckCache, need_test: bool
) -> tuple[list[str], Dataset, Dataset]:
    data, reader = config.data, None
    if data.reader:
        reader_config = build_plugin_config("reader", data.reader, data.reader_settings)
        reader = resolve_plugin("reader", data.reader)(reader_config)
    layout = find_voc_layout(config.data_root, data.years, data.label_orientation, reader)
    settings = [data.label_orientation, data.reader]
    trainval = cache.load_dataset(
        layout.read_trainval, layout.training_paths, ["trainval", *settings], layout.is_closed
    )
    test = Dataset()
    if config.eval_split == "test":
        read_test, test_settings = partial(layout.read_test, need_test), ["test", *settings]
        test = cache.load_dataset(read_test, [layout.test_path], test_settings, layout.is_closed)
    return layout.names, trainval, test


def _load_coco(
    config: Config, cache: CheckCache, need_test: bool
) -> tuple[list[str], Dataset, Dataset]:
    layout = find_coco_layout(config.data_root, config.shot_directory, config.data.years)
    test = Dataset()
    # The small file is first, so that a fault in it shows at once.
    if config.eval_split == "test" and (need_test or layout.test.path.is_file()):
        test = load_label_file(config, cache, layout.test)
    return [layout.name], load_label_file(config, cache, layout.training), test


def _load_target_splits(config: Config, cache: CheckCache) -> Splits:
    """Given shots bring their images, so `trainval` is read only to sample or look up others."""
    target_set = find_configured_set(config)
    trainval, validation, test = Dataset(), Dataset(), Dataset()
    validation_file = target_set.find_file("validation")
    if config.eval_split == "test":
        scored_file = target_set.require_file("test")
        test = load_label_file(config, cache, scored_file)
    else:
        # CD-FSOD has no validation split.
        scored_file = validation_file = validation_file or target_set.require_file("train")
    if validation_file and config.validation_size:
        validation = load_label_file(config, cache, validation_file, config.validation_size)
    if config.shot_origin != "given":
        trainval = load_label_file(config, cache, target_set.require_file("train"))
    leaks = _check_datasets(trainval + validation, test, cache, is_official=True)
    training, validation_samples = (
        [sample for sample in dataset.samples if sample not in leaks]
        for dataset in (trainval, validation)
    )
    return Splits(
        [str(config.dataset)],
        Fold((), tuple(scored_file.read_class_names())),
        trainval.samples,
        training,
        validation_samples,
        _select_scored(config, validation_samples, test.samples),
        leaks,
        _read_note(config),
    )


def _check_datasets(
    trainval: Dataset, test: Dataset, cache: CheckCache, is_official: bool
) -> dict[Sample, Sample]:
    """Raise UserError for their errors. Return the images of `trainval` that `test` repeats."""
    for note in trainval.notes + test.notes:
        logger.info(note)
    leaks = cache.find_leaks(trainval.samples, test.samples)
    leak_problems = [describe_leak(*pair, is_official) for pair in leaks.items()]
    raise_errors([*leak_problems, *trainval.problems, *test.problems])
    cache.save()
    return leaks


def _select_scored(config: Config, validation: list[Sample], test: list[Sample]) -> list[Sample]:
    if config.eval_split == "test":
        return test
    if not validation:
        raise UserError(
            f"{config.data_root} has too few training images to hold any out, which "
            "eval_split=validation needs. Add images."
        )
    return validation


def _read_note(config: Config) -> str:
    path = config.data_root / DATA_NOTE
    return " ".join(read_lines(path))[:MAX_NOTE_LENGTH] if path.is_file() else ""
