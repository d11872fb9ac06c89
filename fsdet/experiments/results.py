"""The contents of a run's results: its scores and its evaluation protocol."""

import copy
import re
from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

from fsdet.config.schema import PATH_KEYS, Config
from fsdet.data.folds import Fold
from fsdet.evaluation.coco import DEFAULT_MAX_DETS
from fsdet.evaluation.metrics import evaluate_detections
from fsdet.experiments.splits import Splits
from fsdet.modeling.pretrained import identify_weights
from fsdet.structures.detections import Detections
from fsdet.structures.samples import Sample, compute_samples_digest
from fsdet.utils.io import compute_json_digest

# Each is a public name or a path.
WEIGHTS_KEYS = {"model.pretrained", "finetune.calibration", "finetune.segmenter"}
PUBLIC_WEIGHTS = re.compile(r"\w[\w.-]*/[\w.-]+")  # such as timm/resnet34.tv_in1k


def summarize_scores(
    samples: Sequence[Sample],
    detections: Sequence[Detections],
    classes: Sequence[str],
    fold: Fold,
    metric: str,
    max_dets: int = DEFAULT_MAX_DETS,
) -> dict[str, Any]:
    """Evaluate `detections`, one entry for each of `samples`, on the model's `classes` by `metric`.

    The result has "per_class", and the means over the novel, the base and all classes of `fold`,
    such as "nAP50", "bAP50" and "AP50". A mean is None if it is over no class, or if `classes`
    lacks one of its classes. `max_dets` is the COCO metric's maxDets.
    """
    scores = evaluate_detections(samples, detections, classes, metric, max_dets)
    classes_by_prefix = {"n": fold.novel, "b": fold.base, "": fold.classes}
    summary: dict[str, Any] = {}
    for key in scores.metric_names:
        for prefix, class_group in classes_by_prefix.items():
            is_complete = set(class_group) <= set(classes)
            summary[f"{prefix}{key}"] = (
                scores.compute_mean(class_group, key) if is_complete else None
            )
    return summary | {"per_class": scores.per_class}


def describe_protocol(config: Config, splits: Splits) -> dict[str, Any]:
    """Return the part of a run's protocol that `config` and `splits` determine before training."""
    folds = "custom" if config.novel_classes else config.folds
    has_fold = not config.novel_classes and not config.is_target_only
    return {
        "figures": "measured",
        "data": splits.sources,
        "data_sha256": compute_json_digest(
            [compute_samples_digest(splits.trainval), compute_samples_digest(splits.test)]
        ),
        "test_pictures": len(splits.test),
        "test_copies_left_out": [sample.name for sample in splits.leaks],
        "metric": config.metric,
        "folds": config.benchmark if config.is_target_only else folds,
        "fold": config.fold if has_fold else None,
        **({"dataset": config.dataset} if config.is_target_only else {}),
        **({"data_note": splits.note} if splits.note else {}),
        "base_classes": list(splits.fold.base),
        "novel_classes": list(splits.fold.novel),
        "model": config.model.name,
        "recipe": config.recipe,
        "shots": config.shots,
        "shot_source": config.shot_origin,
        "seed": config.seed,
        "finetuned_classes": config.finetune.classes,
        "other_objects": config.finetune.other_objects,
        "replayed_base_pictures": config.finetune.replays_base_images,
        "model_labelled_base_pictures": config.finetune.uses_pseudo_labels(config.shots),
        **({"fold_dependent": config.fold_dependent} if config.fold_dependent else {}),
        "config": _describe_config(config),
    }


def _describe_config(config: Config) -> dict[str, Any]:
    settings = config.to_dict()
    for key in WEIGHTS_KEYS:
        section, name = key.split(".")
        if name in settings[section]:
            settings[section][name] = identify_weights(settings[section][name])
    return remove_directories(settings)


def remove_directories(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a config's `settings` with each path reduced to its last component.

    Results and models get published, and a directory path may contain a user name.
    """
    result = copy.deepcopy(dict(settings))
    for key in PATH_KEYS:
        section_name, _, name = key.rpartition(".")
        section = result.get(section_name, {}) if section_name else result
        path = section.get(name)
        is_public_name = key in WEIGHTS_KEYS and PUBLIC_WEIGHTS.fullmatch(str(path))
        if path is not None and not is_public_name:
            section[name] = PureWindowsPath(path).name  # splits at slashes and at backslashes
    return result
