"""The keys of detectron2, TFA and DeFRCN, as fsdet's settings.

A key that fsdet has no setting for is an error, unless its value is what fsdet does anyway.
"""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from fsdet.config.detectron2_yaml import ARCHITECTURE_KEYS, FIXED_KEYS, PYRAMID_KEYS
from fsdet.config.schema import Config
from fsdet.config.solver import REFERENCE_BATCH_SIZE, Schedule
from fsdet.utils.errors import UserError

logger = logging.getLogger(__name__)

RUN_KEYS = {
    "OUTPUT_DIR": "output_dir",
    "SOLVER.IMS_PER_BATCH": "batch_size",
    "SOLVER.CHECKPOINT_PERIOD": "checkpoint_every",
    "DATALOADER.NUM_WORKERS": "workers",
    "MODEL.DEVICE": "device",
    "INPUT.MAX_SIZE_TRAIN": "model.max_size",
    **{key: f"model.{name}" for name, (key, _) in ARCHITECTURE_KEYS.items()},
}
# Of the stage that the file describes.
STAGE_KEYS = {
    "SOLVER.MOMENTUM": "momentum",
    "SOLVER.WEIGHT_DECAY": "weight_decay",
    "SOLVER.GAMMA": "drop_factor",
    "MODEL.RPN.BACKWARD_SCALE": "proposal_gradient",
    "MODEL.ROI_HEADS.BACKWARD_SCALE": "region_gradient",
    "MODEL.ROI_HEADS.DROPOUT_RATIO": "dropout",
}
# They depend on the batch size and on K, which any override may still change.
SOLVER_KEYS = ("SOLVER.BASE_LR", "SOLVER.MAX_ITER", "SOLVER.STEPS", "SOLVER.WARMUP_ITERS")
# Whatever their value, they change no result here, or the data set's name decides.
IGNORED_KEYS = {
    "VERSION",
    "MUTE_HEADER",
    "CUDNN_BENCHMARK",
    "TEST.EVAL_PERIOD",
    "TEST.PCB_MODELTYPE",
}
IGNORED_KEYS |= {"MODEL.ROI_HEADS.NUM_CLASSES", "DATASETS.TEST", "MODEL.ANCHOR_GENERATOR.ANGLES"}
ACCEPTED_VALUES = {
    "MODEL.MASK_ON": False,
    "MODEL.RESNETS.NORM": "FrozenBN",
    "MODEL.RESNETS.STRIDE_IN_1X1": True,
    "INPUT.FORMAT": "BGR",
    "INPUT.CROP.ENABLED": False,
    "SOLVER.LR_SCHEDULER_NAME": "WarmupMultiStepLR",
    "TEST.PCB_ALPHA": 0.5,
}
# In DeFRCN's templates, x stands for the fold and the seed, which overrides then give.
VOC_DATASET = re.compile(
    r"voc_(?P<year>2007|2012)_trainval_(?P<classes>base|all|novel)(?P<fold>[123x])"
    r"(?:_(?P<shots>\d+)shot(?:_seed(?P<seed>\d+|x))?)?"
)
COCO_DATASET = re.compile(
    r"coco(?:14)?_trainval_(?P<classes>base|all|novel)"
    r"(?:_(?P<shots>\d+)shot(?:_seed(?P<seed>\d+|x))?)?"
)
PLACEHOLDER_PREFIX = "/Path/to/"  # in DeFRCN's files
FREEZE_AT = ("none", "stem", "res2", "res3", "res4", "res4")
FINETUNED_MODULES = {
    "MODEL.BACKBONE.FREEZE": "backbone",
    "MODEL.PROPOSAL_GENERATOR.FREEZE": "proposals",
    "MODEL.ROI_HEADS.FREEZE_FEAT": "regions",
}


@dataclass
class Translation:
    groups: dict[str, str] = field(default_factory=dict)  # the model and the recipe
    values: dict[str, Any] = field(default_factory=dict)  # by fsdet's dotted key
    stage: str = "finetune"  # the section that SOLVER describes
    solver: dict[str, Any] = field(default_factory=dict)  # by SOLVER_KEYS

    def apply_solver(self, config: Config, overridden_keys: Collection[str]) -> None:
        """Set the learning rate and schedule in `config`, except for its `overridden_keys`."""
        if not self.solver:
            return
        stage = getattr(config, self.stage)
        rate = self.solver.get("SOLVER.BASE_LR")
        if rate is not None and f"{self.stage}.learning_rate" not in overridden_keys:
            stage.learning_rate = rate * REFERENCE_BATCH_SIZE / config.batch_size
        if self.solver.keys() == {"SOLVER.BASE_LR"}:
            return
        is_base = self.stage == "base"
        current = stage.schedule if is_base else stage.get_schedule(config.shots)
        current = current.stretch(self.solver.get("SOLVER.MAX_ITER"))
        warmup = self.solver.get("SOLVER.WARMUP_ITERS", current.warmup)
        schedule = Schedule(current.steps, warmup, self.solver.get("SOLVER.STEPS", current.drops))
        if f"{self.stage}.steps" not in overridden_keys:
            stage.steps = None
        if is_base:
            stage.schedule = schedule
        else:
            stage.schedules = dict.fromkeys(stage.schedules, schedule)


def is_detectron2_key(key: str) -> bool:
    """Return whether `key` is written as detectron2's are, in upper case."""
    return key.partition(".")[0].isupper()


def translate_settings(
    file_settings: Mapping[str, Any], overrides: Mapping[str, Any], path: Path, eval_only: bool
) -> Translation:
    """Translate the `file_settings` of the YAML file at `path`, and the `overrides` over them.

    With `eval_only`, MODEL.WEIGHTS is the model to test.
    """
    settings, translation = {**file_settings, **overrides}, Translation()
    if not settings:
        return translation
    try:
        _translate_dataset(settings, translation)
        _translate_model(settings, translation, has_file=bool(file_settings))
        _translate_weights(settings, translation, "MODEL.WEIGHTS" in overrides, eval_only)
        _translate_freezing(settings, translation)
        _translate_defrcn(settings, translation)
    except (AttributeError, LookupError, TypeError) as error:
        raise UserError(f"A detectron2 setting for {path} has the wrong type ({error}).") from error

    is_pyramid = translation.groups.get("model") == "d2_r101_fpn"
    accepted = ACCEPTED_VALUES | FIXED_KEYS | (PYRAMID_KEYS if is_pyramid else {})
    for key, value in settings.items():
        if str(value).startswith(PLACEHOLDER_PREFIX):
            continue
        if key in RUN_KEYS:
            is_sizes = key == "INPUT.MIN_SIZE_TRAIN" and not isinstance(value, list)
            translation.values[RUN_KEYS[key]] = [value] if is_sizes else value
        elif key in STAGE_KEYS:
            translation.values[f"{translation.stage}.{STAGE_KEYS[key]}"] = value
        elif key in SOLVER_KEYS:
            translation.solver[key] = _parse_solver_value(key, value)
        elif key == "SEED":
            translation.values |= {"base.seed": value} if value != -1 else {}
            translation.values |= {"seed": value} if value != -1 and not file_settings else {}
        elif key not in IGNORED_KEYS and (key not in accepted or accepted[key] != value):
            only = (
                f"supports only {key} {accepted[key]}" if key in accepted else "has no such setting"
            )
            raise UserError(f"{key} is {value!r}, but fsdet {only}. Remove it.")
    return translation


def _parse_solver_value(key: str, value: Any) -> Any:
    if key == "SOLVER.STEPS":
        steps = value if isinstance(value, list) else [value]
        if all(isinstance(step, int) for step in steps):
            return steps
    elif isinstance(value, int | float if key == "SOLVER.BASE_LR" else int):
        return value
    raise UserError(f"{key} is {value!r}. Write it as in detectron2, such as 0.01 or (800,).")


def _translate_dataset(settings: dict[str, Any], translation: Translation) -> None:
    """A data set's name, such as voc_2007_trainval_all1_5shot_seed0, gives the fold and shots."""
    names = settings.pop("DATASETS.TRAIN", None)
    if names is None:
        return
    names = [names] if isinstance(names, str) else names
    is_coco = len(names) == 1 and names[0].startswith("coco")
    pattern = COCO_DATASET if is_coco else VOC_DATASET
    matches = [match for match in map(pattern.fullmatch, names) if match]
    if len(matches) < max(len(names), 1):
        raise UserError(
            f"DATASETS.TRAIN is {names}, but fsdet knows only VOC's and COCO's few-shot names, "
            "such as voc_2007_trainval_all1_5shot_seed0 and coco_trainval_all_10shot."
        )
    dataset, values = matches[0].groupdict(), translation.values
    if is_coco:
        values |= dict.fromkeys(("benchmark", "folds", "metric"), "coco")
    for key in ("fold", "shots", "seed"):
        if dataset.get(key) not in (None, "x"):
            values[key] = int(dataset[key])
    if dataset["classes"] == "base":
        translation.stage = "base"
        if not is_coco:
            values["data.years"] = sorted({int(match["year"]) for match in matches})
        return
    if dataset["shots"]:
        values["shot_source"] = "published"
    if dataset["classes"] == "novel":
        values |= {"finetune.classes": "novel", "finetune.head": "new"}


def _translate_model(settings: dict[str, Any], translation: Translation, has_file: bool) -> None:
    values = translation.values
    if has_file:
        is_defrcn = any(key.endswith(("ENABLE_DECOUPLE", "PCB_ENABLE")) for key in settings)
        is_fsod = values.get("finetune.classes") == "novel"
        recipe = ("defrcn_fsod" if is_fsod else "defrcn") if is_defrcn else "tfa"
        translation.groups["recipe"] = recipe
        translation.groups["model"] = "r101_c4"
        if settings.get("MODEL.FPN.IN_FEATURES"):
            translation.groups["model"] = "d2_r101_fpn"
        # detectron2's defaults, of which DeFRCN changes the second.
        settings.setdefault("MODEL.RESNETS.DEPTH", 50)
        settings.setdefault("MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION", 7 if is_defrcn else 14)
    if "MODEL.RESNETS.DEPTH" in settings:
        depth = settings["MODEL.RESNETS.DEPTH"]
        if translation.groups.get("model") == "d2_r101_fpn":
            values |= {"model.name": f"d2_r{depth}_fpn", "model.pretrained": f"msra/R-{depth}"}
        else:
            translation.groups["model"] = f"r{depth}_c4"
    if sizes := settings.pop("MODEL.ANCHOR_GENERATOR.SIZES", None):
        values["model.anchor_sizes"] = [size for level in sizes for size in level]
    if ratios := settings.pop("MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS", None):
        values["model.anchor_ratios"] = ratios[0]
    classifiers = {"FastRCNNOutputLayers": "linear", "CosineSimOutputLayers": "cosine"}
    layer = settings.get(
        "MODEL.ROI_HEADS.OUTPUT_LAYER", "FastRCNNOutputLayers" if has_file else None
    )
    if layer in classifiers:
        settings.pop("MODEL.ROI_HEADS.OUTPUT_LAYER", None)
        values[f"{translation.stage}.classifier"] = classifiers[layer]


def _translate_weights(
    settings: dict[str, Any], translation: Translation, is_override: bool, eval_only: bool
) -> None:
    weights = settings.pop("MODEL.WEIGHTS", None)
    if not weights:
        return
    weights = str(weights)
    imagenet = re.fullmatch(r"detectron2://ImageNetPretrained/MSRA/(R-\d+)\.pkl", weights)
    if imagenet:
        translation.values["model.pretrained"] = f"msra/{imagenet[1]}"
    elif not is_override and not Path(weights).expanduser().exists():
        _warn_once(f"MODEL.WEIGHTS {weights} does not exist, so fsdet's own weights are used.")
    elif eval_only:
        translation.values["weights"] = weights
    elif translation.stage == "base" or re.fullmatch(r"R-\d+\.pkl", Path(weights).name):
        translation.values["model.pretrained"] = weights
    else:
        translation.values["base.weights"] = weights


def _translate_freezing(settings: dict[str, Any], translation: Translation) -> None:
    stage, values = translation.stage, translation.values
    if "MODEL.BACKBONE.FREEZE_AT" in settings:
        values[f"{stage}.frozen_through"] = FREEZE_AT[settings.pop("MODEL.BACKBONE.FREEZE_AT")]
    if "MODEL.RPN.FREEZE" in settings:  # DeFRCN's name
        settings["MODEL.PROPOSAL_GENERATOR.FREEZE"] = settings.pop("MODEL.RPN.FREEZE")
    # In a file for fine-tuning, whatever is not frozen trains.
    is_finetuning_file = "recipe" in translation.groups and "shots" in values
    switches = dict.fromkeys(FINETUNED_MODULES, False) if is_finetuning_file else {}
    switches |= {key: settings.pop(key) for key in FINETUNED_MODULES if key in settings}
    if not switches:
        return
    frozen = {module for key, module in FINETUNED_MODULES.items() if switches.get(key)}
    if "backbone" in frozen and stage == "finetune":
        values["finetune.frozen_through"] = "trunk"
    elif frozen - ({"regions"} if stage == "finetune" else set()):
        raise UserError(
            f"fsdet cannot freeze only {', '.join(key for key in switches if switches[key])} in "
            f"the {stage} stage. Set {stage}.frozen_through and {stage}.unfreeze instead."
        )
    if stage == "finetune":
        # Beside a backbone that trains, fsdet trains the RPN anyway, and the RoI head if named.
        trains_backbone = switches.get("MODEL.BACKBONE.FREEZE") is False
        implied = {"backbone", "proposals"} if trains_backbone else set()
        values["finetune.unfreeze"] = [
            module
            for key, module in FINETUNED_MODULES.items()
            if switches.get(key) is False and module not in implied
        ]
        if trains_backbone and translation.groups.get("recipe") not in ("defrcn", "defrcn_fsod"):
            values.setdefault("finetune.frozen_through", "res2")  # detectron2's default


def _translate_defrcn(settings: dict[str, Any], translation: Translation) -> None:
    values = translation.values
    keys = ("MODEL.RPN.ENABLE_DECOUPLE", "MODEL.ROI_HEADS.ENABLE_DECOUPLE")
    switches = {settings.pop(key) for key in keys if key in settings}
    if len(switches) > 1:
        raise UserError(f"fsdet needs {keys[0]} and {keys[1]} to be equal. Correct one.")
    if switches:
        values["model.affine"] = switches.pop()
    if settings.pop("MODEL.ROI_HEADS.CLS_DROPOUT", True) is False:
        settings["MODEL.ROI_HEADS.DROPOUT_RATIO"] = 0
    network = settings.pop("TEST.PCB_MODELPATH", None)
    is_enabled = settings.pop("TEST.PCB_ENABLE", None)
    if is_enabled is not None:
        values["finetune.calibration"] = "auto" if is_enabled else None
    if network and is_enabled is not False and Path(network).expanduser().is_file():
        values["finetune.calibration"] = network


@cache  # a sweep translates the file once for each run
def _warn_once(message: str) -> None:
    logger.warning(message)
