"""Converting a `FasterRCNNConfig` to and from detectron2's settings, without detectron2."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fsdet.config.detectron2_yaml import ARCHITECTURE_KEYS, FIXED_KEYS, PYRAMID_KEYS, Settings
from fsdet.detectors.faster_rcnn.config import PYRAMID_LEVELS, FasterRCNNConfig, build_resnet_config
from fsdet.modeling.backbones.specs import BLOCKS_PER_STAGE, CONVENTIONS
from fsdet.utils.errors import UserError

# These select what `layers.py` registers.
FSDET_META_ARCHITECTURE: Settings = {"MODEL.META_ARCHITECTURE": "FsdetRCNN"}
BASIC_BLOCK_BACKBONE: Settings = {"MODEL.BACKBONE.NAME": "build_basic_block_backbone"}
BASIC_BLOCK_ROI_HEADS: Settings = {"MODEL.ROI_HEADS.NAME": "BasicBlockROIHeads"}
DEFRCN_KEY_SUFFIXES = ("ENABLE_DECOUPLE", "BACKWARD_SCALE", "CLS_DROPOUT", "PCB_ENABLE")
DEFRCN_POOLER_RESOLUTION = 7  # a default in its code, so its YAML files omit it
MAX_RESNET_WIDTH = 256


def build_detectron2_settings(config: FasterRCNNConfig, class_count: int) -> Settings:
    """Return the settings of `config` with `class_count` classes, by detectron2's dotted keys.

    It includes every key whose value can differ from detectron2's default.
    """
    convention = CONVENTIONS[config.convention]
    if config.pyramid:
        sizes_per_level = [[size] for size in config.anchor_sizes]
    else:
        sizes_per_level = [config.anchor_sizes]
    settings = {key: getattr(config, name) for name, (key, _) in ARCHITECTURE_KEYS.items()}
    settings |= {
        "VERSION": 2,
        "INPUT.FORMAT": "BGR" if convention.bgr else "RGB",
        "INPUT.MAX_SIZE_TRAIN": config.max_size,
        "MODEL.PIXEL_MEAN": list(convention.mean),
        "MODEL.PIXEL_STD": [float(value) for value in convention.std],
        "MODEL.RESNETS.STRIDE_IN_1X1": convention.stride_in_1x1,
        "MODEL.RESNETS.WIDTH_PER_GROUP": config.width,
        "MODEL.RESNETS.RES2_OUT_CHANNELS": build_resnet_config(config).get_out_channels(2),
        "MODEL.ANCHOR_GENERATOR.SIZES": sizes_per_level,
        "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [config.anchor_ratios],
        "MODEL.ROI_HEADS.NUM_CLASSES": class_count,
    }
    if config.pyramid:
        settings |= PYRAMID_KEYS
    return settings | _get_basic_block_settings(config)


def _get_basic_block_settings(config: FasterRCNNConfig) -> Settings:
    if config.depth >= 50:
        return {}
    return BASIC_BLOCK_BACKBONE | ({} if config.pyramid else BASIC_BLOCK_ROI_HEADS)


def parse_model_config(settings: Settings, path: Path, *, affine: bool) -> FasterRCNNConfig:
    """Return the config that detectron2's `settings`, read from `path`, describe.

    `affine` is whether the checkpoint has DeFRCN's affine layers. Raises UserError for any setting
    with which fsdet would compute other detections.
    """
    if affine or any(key.endswith(DEFRCN_KEY_SUFFIXES) for key in settings):
        pooler_key, _ = ARCHITECTURE_KEYS["pooled_size"]
        settings = {pooler_key: DEFRCN_POOLER_RESOLUTION} | settings

    def get_value(key: str, default: Any) -> Any:
        value = settings.get(key, default)
        if not _is_valid_value(value, default):
            raise UserError(f"{path} has {key}: {value}. Expected a value such as {default}.")
        return value

    sizes = get_value("MODEL.ANCHOR_GENERATOR.SIZES", [[32.0, 64, 128, 256, 512]])
    ratios = get_value("MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS", [[0.5, 1, 2]])
    pyramid = bool(settings.get("MODEL.FPN.IN_FEATURES"))
    size_counts = [len(level_sizes) for level_sizes in sizes]
    expected_counts = [1] * PYRAMID_LEVELS if pyramid else size_counts[:1]
    if size_counts != expected_counts or any(level_ratios != ratios[0] for level_ratios in ratios):
        raise UserError(
            f"{path} has an unsupported MODEL.ANCHOR_GENERATOR. Expected one list of SIZES (C4) or "
            f"one size for each of {PYRAMID_LEVELS} levels (FPN), and equal ASPECT_RATIOS on all "
            "levels."
        )
    config = FasterRCNNConfig(
        engine="detectron2" if pyramid else "fsdet",
        pyramid=pyramid,
        affine=affine,
        anchor_sizes=[size for level_sizes in sizes for size in level_sizes],
        anchor_ratios=list(ratios[0]),
        **{name: get_value(key, default) for name, (key, default) in ARCHITECTURE_KEYS.items()},
    )
    _check_supported(settings, config, path)
    return replace(config, convention=_infer_convention(settings, config.depth, path))


def _is_valid_value(value: Any, default: Any) -> bool:
    """Return whether `value` has the type and the nesting of `default`, and is in range."""
    if isinstance(default, list):
        if not isinstance(value, list | tuple) or not value:
            return False
        return all(_is_valid_value(item, default[0]) for item in value)
    if isinstance(default, int):
        return isinstance(value, int) and value > 0
    return isinstance(value, int | float) and value >= 0


def _check_supported(settings: Settings, config: FasterRCNNConfig, path: Path) -> None:
    if config.depth not in BLOCKS_PER_STAGE or config.width > MAX_RESNET_WIDTH:
        raise UserError(
            f"{path} has an unsupported ResNet of depth {config.depth} and width {config.width}. "
            "Check MODEL.RESNETS."
        )
    export_settings = FSDET_META_ARCHITECTURE | _get_basic_block_settings(config)
    required_settings = FIXED_KEYS | (PYRAMID_KEYS if config.pyramid else {})
    for key, expected in required_settings.items():
        actual = settings.get(key, FIXED_KEYS.get(key))
        if actual not in (expected, export_settings.get(key, expected)):
            raise UserError(
                f"{path} has {key}: {actual}. fsdet converts only models with {expected}."
            )
    norm = settings.get("MODEL.RESNETS.NORM", "BN")
    if norm not in ("FrozenBN", "BN", "SyncBN"):
        raise UserError(f"{path} has MODEL.RESNETS.NORM: {norm}. Expected FrozenBN, BN or SyncBN.")


def _infer_convention(settings: Settings, depth: int, path: Path) -> str:
    """Return the key in `CONVENTIONS` of the input normalization and stride in `settings`."""
    name = "msra" if settings.get("INPUT.FORMAT", "BGR") == "BGR" else "torchvision"
    convention, msra = CONVENTIONS[name], CONVENTIONS["msra"]
    # Each key, detectron2's default and the expected value.
    checks: list[tuple[str, Any, Any]] = [
        ("INPUT.FORMAT", "BGR", "BGR" if convention.bgr else "RGB"),
        ("MODEL.PIXEL_MEAN", list(msra.mean), list(convention.mean)),
        ("MODEL.PIXEL_STD", list(msra.std), list(convention.std)),
    ]
    if depth >= 50:
        checks.append(("MODEL.RESNETS.STRIDE_IN_1X1", True, convention.stride_in_1x1))
    for key, default, expected in checks:
        actual = settings.get(key, default)
        if actual != expected:
            raise UserError(
                f"{path} has {key}: {actual}, where {name}'s ResNet has {expected}. fsdet converts "
                "models on MSRA's (BGR) and torchvision's (RGB) ResNets only."
            )
    return name
