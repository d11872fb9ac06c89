"""Evaluation of an episodic method on the folds of PASCAL-5i."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fsdet.engine.device import choose_device_or_cpu
from fsdet.engine.embedding_cache import open_embedding_cache
from fsdet.engine.environment import describe_runtime
from fsdet.engine.runtime import open_runtime
from fsdet.episodic.backbones import INPUT_SIZE, FrozenBackbone
from fsdet.episodic.digest import compute_training_digest
from fsdet.episodic.pascal import FOLDS, Example, PascalDirectory, build_sampler
from fsdet.episodic.prompted_matching import PromptedMatching
from fsdet.episodic.registry import resolve_method
from fsdet.episodic.statistics import average_metrics
from fsdet.episodic.tasks import Metrics, TaskResult
from fsdet.episodic.training import EPISODES_PER_STEP, train_on_episodes
from fsdet.modeling.backbones.specs import DEFAULT_SEGMENTER
from fsdet.modeling.segmenter import load_segmenter
from fsdet.utils.errors import UserError
from fsdet.utils.formats import add_header
from fsdet.utils.io import PathLike, compute_file_digest, compute_json_digest
from fsdet.utils.isolation import isolate_torch_state
from fsdet.utils.outputs import check_writable

MAX_CACHE_BYTES = 20 * 2**30


@dataclass(frozen=True)
class Options:
    """The options of `fsdet episodes`. `ways` and `episodes` default to the task's values."""

    task: str | None = None
    fold: int | Sequence[int] = range(len(FOLDS))
    ways: int | None = None
    shots: int = 1
    queries: int = 1
    episodes: int | None = None
    seed: int = 0
    split: str = "test"
    lists: PathLike | None = None
    small_objects: bool = True
    backbone: PathLike = "dinov2_small"
    pretrained: PathLike | None = None
    segmenter: PathLike = DEFAULT_SEGMENTER  # of the method sam2
    train_steps: int = 0
    out: PathLike = "checkpoints/episodes"
    cache: PathLike | None = None
    device: str = "auto"
    precision: str = "auto"


@isolate_torch_state()
def evaluate(data: PathLike, method: type | str | None = None, **options: Any) -> dict[str, Any]:
    """Evaluate `method` on the VOC directory `data`, and return the JSON of `fsdet episodes`.

    `method` is a `Classifier` or `Segmenter` subclass, a built-in method's name, or
    `FILE.py:CLASS`. `options` are the fields of `Options`.
    """
    config = Options(**options)
    task_class, method_class = resolve_method(config.task, method)
    folds = [config.fold] if isinstance(config.fold, int) else sorted(set(config.fold))
    ways = task_class.default_ways if config.ways is None else config.ways
    episode_count = task_class.default_episode_count if config.episodes is None else config.episodes
    if not folds:
        raise UserError("fold must contain at least one fold index.")
    if ways < task_class.min_ways:
        raise UserError(f"ways must be at least {task_class.min_ways}, got {ways}.")
    _check_training_options(config)

    # Load all data first, so that its errors are raised before any feature is computed.
    voc = PascalDirectory(data, config.lists, config.small_objects)
    sampling = {"ways": ways, "shots": config.shots, "queries": config.queries, "seed": config.seed}
    test_examples = {fold: voc.load_examples(fold, config.split) for fold in folds}
    test_samplers = {
        fold: build_sampler(examples, episodes=episode_count, **sampling)
        for fold, examples in test_examples.items()
    }
    train_folds = folds if config.train_steps else []
    train_examples = {fold: voc.load_examples(fold, "train") for fold in train_folds}
    train_samplers = {
        fold: build_sampler(examples, episodes=config.train_steps * EPISODES_PER_STEP, **sampling)
        for fold, examples in train_examples.items()
    }

    cache_directory = Path(config.cache or Path(torch.hub.get_dir(), "fsdet")).expanduser()
    device = str(choose_device_or_cpu(config.device))
    with open_runtime(device, config.precision, EPISODES_PER_STEP, 0, INPUT_SIZE**2) as runtime:
        runtime = replace(runtime, cache=cache_directory, cache_bytes=MAX_CACHE_BYTES)
        backbone = FrozenBackbone(config.backbone, config.pretrained, runtime)
        for fold in folds:
            _check_novel_classes_unseen(fold, backbone)
        protocol = sampling | {
            "task": task_class.__name__.lower(),
            "method": method_class.__name__,
            "backbone": backbone.name,
            "backbone_sha256": backbone.digest,
            "train_steps": config.train_steps,
        }
        method_arguments: list[Any] = [backbone.channels]
        if issubclass(method_class, PromptedMatching):
            segmenter = runtime.prepare(load_segmenter(os.fspath(config.segmenter)))
            embeddings = open_embedding_cache(segmenter, runtime, Path, compute_file_digest)
            method_arguments += [segmenter, embeddings]
            protocol["segmenter"] = Path(config.segmenter).name
        gpus = [runtime.device] if runtime.device.type == "cuda" else []
        results: dict[int, TaskResult] = {}
        for fold in folds:
            with torch.random.fork_rng(gpus):
                torch.manual_seed(config.seed)
                model = method_class(*method_arguments).to(runtime.device)
                test_task = task_class(model, test_examples[fold], backbone.extract_features)
                if config.train_steps:
                    data_digest = _compute_data_digest(train_examples[fold])
                    digest = compute_training_digest(
                        method_class, protocol, runtime.precision, data_digest
                    )
                    run_name = f"{method_class.__name__}_fold{fold}-{digest}"
                    output_directory = Path(config.out, run_name).expanduser()
                    train_task = task_class(model, train_examples[fold], backbone.extract_features)
                    train_on_episodes(
                        train_task, train_samplers[fold], output_directory, protocol, runtime
                    )
                with torch.no_grad():
                    model.eval()
                    results[fold] = test_task.evaluate_episodes(test_samplers[fold], f"Fold {fold}")

    all_examples = [example for fold in folds for example in test_examples[fold]]
    protocol |= {
        "figures": "measured",
        "data": voc.path.resolve().name,
        "data_sha256": _compute_data_digest(all_examples),
        "pictures": len({example.image_path for example in all_examples}),
        "folds": "alphabetical",
        "split": config.split,
        "lists": "published" if config.lists else "derived",
        "small_objects": config.small_objects and not config.lists,
    }
    content = _summarize_folds(task_class.primary_metric, results) | {"episodes": episode_count}
    return add_header("episodes", content | {"protocol": protocol | describe_runtime(runtime)})


def _check_training_options(config: Options) -> None:
    if config.train_steps < 0:
        raise UserError(f"train_steps must be at least 0, got {config.train_steps}.")
    if not config.train_steps:
        return
    if config.split != "test":
        raise UserError(
            f"--train-steps requires the test split, got {config.split!r}, so that the training "
            "data is not evaluated. Omit --split or --train-steps."
        )
    check_writable(Path(config.out).expanduser())


def _check_novel_classes_unseen(fold: int, backbone: FrozenBackbone) -> None:
    seen_classes = [name for name in FOLDS[fold] if name in backbone.training_classes]
    if seen_classes:
        raise UserError(
            f"{backbone.name} was trained on {', '.join(seen_classes)}, which are novel in fold "
            f"{fold}. Use a base model of folds=alphabetical fold={fold + 1}."
        )


def _compute_data_digest(examples: Sequence[Example]) -> str:
    entries = []
    for example in examples:
        image_digest = compute_file_digest(example.image_path)
        entries.append((example.label, image_digest, compute_file_digest(example.mask_path)))
    return compute_json_digest(entries)


def _summarize_folds(primary_metric: str, results: dict[int, TaskResult]) -> dict[str, Any]:
    """Return the metrics' means over the folds, and under `per_fold` those of each fold."""
    per_fold = {}
    for fold, result in results.items():
        per_class = {
            name: _serialize_metrics({primary_metric: value}, primary_metric)
            for name, value in result.per_class.items()
        }
        fold_summary = _serialize_metrics(result.metrics, primary_metric)
        per_fold[str(fold)] = fold_summary | {"per_class": per_class}
    fold_metrics = [result.metrics for result in results.values()]
    means = {
        name: average_metrics([metrics[name] for metrics in fold_metrics])
        for name in fold_metrics[0]
    }
    return _serialize_metrics(means, primary_metric) | {"per_fold": per_fold}


def _serialize_metrics(metrics: Metrics, primary_metric: str) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for name, (value, interval) in metrics.items():
        interval_key = "interval" if name == primary_metric else f"{name} interval"
        entries[name] = value
        entries[interval_key] = interval
    return entries
