"""Expanding the `key=a,b,c` overrides of a sweep into its runs."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from fsdet.config.loader import ConfigFile
from fsdet.config.parsing import parse_overrides
from fsdet.config.schema import LIST_KEYS, PATH_KEYS, Config
from fsdet.data.benchmarks.target_sets import list_target_sets
from fsdet.experiments.run_spec import RunSpec
from fsdet.experiments.shots import obtain_shots
from fsdet.experiments.splits import Splits, load_splits
from fsdet.utils.errors import UserError
from fsdet.utils.progress import track

logger = logging.getLogger(__name__)

MAX_RUNS = 10_000
SINGLE_VALUE_KEYS = ("output_dir", "device")
# A comma in the value of one of these keys is part of the value.
UNSPLIT_KEYS = PATH_KEYS | LIST_KEYS | {"OUTPUT_DIR", "MODEL.WEIGHTS"}


@dataclass(frozen=True)
class GridPoint:
    """One combination of the swept values."""

    overrides: str  # the swept keys with their values, as in "shots=1 seed=0"
    config: Config
    splits: Splits
    run: RunSpec | None  # None if its shots could not be sampled or loaded
    failure: str | None = None  # the error message in that case


def parse_axes(overrides: Sequence[str]) -> dict[str, list[str]]:
    """Return the distinct values of each key in `overrides`, such as `seed=0..2,5`.

    Paths and lists may contain commas, so they have one value.
    """
    axes = {}
    for key, text in parse_overrides(overrides).items():
        axes[key] = _split_values(key, text)
        if key in SINGLE_VALUE_KEYS and len(axes[key]) > 1:
            raise UserError(
                f"{key} must have one value in a sweep, got {text}. "
                "To use several GPUs, pass --num-gpus."
            )
        _check_run_count(math.prod(map(len, axes.values())))
    return axes


def _split_values(key: str, text: str) -> list[str]:
    if key in UNSPLIT_KEYS or text.startswith(("[", "{", "(")):
        return [text]
    values = []
    for item in map(str.strip, text.split(",")):
        if not item:
            raise UserError(f"{key} has an empty value. Write {key}=a,b,c with no spaces.")
        values += _expand_range(item)
    return list(dict.fromkeys(values))


def _expand_range(item: str) -> list[str]:
    """Return the integers of the inclusive range `FIRST..LAST`, or else `item` unchanged."""
    match = re.fullmatch(r"(\d{1,18})\.\.(\d{1,18})", item)
    if match is None:
        return [item]
    first, last = sorted(map(int, match.groups()))
    _check_run_count(last - first + 1)
    return [str(value) for value in range(first, last + 1)]


def _check_run_count(run_count: int) -> None:
    if run_count > MAX_RUNS:
        raise UserError(
            f"A sweep must have at most {MAX_RUNS:,} runs, got {run_count:,}. "
            "Split it into several sweeps."
        )


def expand_grid(file: str, overrides: Sequence[str]) -> dict[str, Config]:
    """Return the config `file` with each combination of the values in `overrides`.

    A key of the result lists the swept overrides of its combination, as in "shots=1 seed=0". A
    target-only config that names no `dataset` is expanded over all sets in its `data.root`.
    """
    axes = parse_axes(overrides)
    config_file = ConfigFile(file)
    first_config = config_file.load([f"{key}={values[0]}" for key, values in axes.items()])
    if first_config.is_target_only and first_config.dataset is None:
        axes["dataset"] = list_target_sets(first_config.benchmark, first_config.data_root)
        _check_run_count(math.prod(map(len, axes.values())))
    swept_keys = [key for key, values in axes.items() if len(values) > 1]
    combinations = list(product(*axes.values()))
    configs = {}
    for values in track(combinations, "Reading the settings", len(combinations)):
        run_overrides = {key: f"{key}={value}" for key, value in zip(axes, values, strict=True)}
        swept_overrides = " ".join(run_overrides[key] for key in swept_keys)
        configs[swept_overrides] = config_file.load(list(run_overrides.values()))
    if any(config.weights for config in configs.values()):
        raise UserError("weights= is for `fsdet train --eval-only`. Set base.weights instead.")
    return configs


def plan_runs(configs: dict[str, Config]) -> list[GridPoint]:
    """Return a point for each of the `configs` from `expand_grid`.

    Each data set is read once, and all shots are saved before any job starts.
    """
    points: list[GridPoint] = []
    splits_by_data: dict[str, Splits] = {}
    splits_by_fold: dict[tuple[str, object], Splits] = {}
    for overrides, config in track(configs.items(), "Sampling shots", len(configs)):
        data_key = _describe_data(config)
        if data_key not in splits_by_data:
            splits_by_data[data_key] = load_splits(config, write_cache=True)
        splits = splits_by_data[data_key]
        if not config.is_target_only:
            fold_key = (data_key, config.novel)
            if fold_key not in splits_by_fold:
                splits_by_fold[fold_key] = splits.replace_novel_classes(config.novel)
            splits = splits_by_fold[fold_key]
        try:
            run = RunSpec(config, splits, obtain_shots(config, splits))
            points.append(GridPoint(overrides, config, splits, run))
        except UserError as error:
            logger.info(f"{overrides} failed: {error}")
            points.append(GridPoint(overrides, config, splits, None, str(error)))
    _require_distinct_runs(points)
    return points


def _describe_data(config: Config) -> str:
    """Return the settings that decide the samples of `load_splits`."""
    has_given_shots = config.shot_origin == "given"
    split_settings = config.validation, config.eval_split, has_given_shots
    return repr((config.benchmark, config.dataset, config.data, split_settings))


def _require_distinct_runs(points: Sequence[GridPoint]) -> None:
    points_by_title: dict[str, GridPoint] = {}
    for point in points:
        if point.run is None:
            continue
        first_point = points_by_title.setdefault(point.run.title, point)
        if first_point is not point:
            reason = " novel_classes overrides fold." if point.config.novel_classes else ""
            raise UserError(
                f"`{first_point.overrides}` and `{point.overrides}` are the same run.{reason} "
                "Sweep only settings that change the training."
            )
