"""detectron2's YAML files, read without detectron2."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from fsdet.utils.errors import UserError
from fsdet.utils.io import check_file_size

Settings = dict[str, Any]  # under dotted keys

MAX_CONFIG_BYTES = 2**20
MAX_ALIASES = 16  # detectron2 writes a few; each may multiply the file's size


# Each field of FasterRCNNConfig, its key, and detectron2's default.
ARCHITECTURE_KEYS: dict[str, tuple[str, Any]] = {
    "depth": ("MODEL.RESNETS.DEPTH", 50),
    "width": ("MODEL.RESNETS.STEM_OUT_CHANNELS", 64),
    "pooled_size": ("MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION", 14),
    "train_sizes": ("INPUT.MIN_SIZE_TRAIN", [800]),
    "test_size": ("INPUT.MIN_SIZE_TEST", 800),
    "max_size": ("INPUT.MAX_SIZE_TEST", 1333),
    "train_candidates": ("MODEL.RPN.PRE_NMS_TOPK_TRAIN", 12000),
    "train_proposals": ("MODEL.RPN.POST_NMS_TOPK_TRAIN", 2000),
    "test_candidates": ("MODEL.RPN.PRE_NMS_TOPK_TEST", 6000),
    "test_proposals": ("MODEL.RPN.POST_NMS_TOPK_TEST", 1000),
    "sampled_anchors": ("MODEL.RPN.BATCH_SIZE_PER_IMAGE", 256),
    "sampled_regions": ("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 512),
    "score_threshold": ("MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.05),
    "nms_threshold": ("MODEL.ROI_HEADS.NMS_THRESH_TEST", 0.5),
    "max_detections": ("TEST.DETECTIONS_PER_IMAGE", 100),
}
# Defaults that shape the detections, leave no trace in the weights, and cannot change in fsdet.
FIXED_KEYS: Settings = {
    "MODEL.META_ARCHITECTURE": "GeneralizedRCNN",
    "MODEL.BACKBONE.NAME": "build_resnet_backbone",
    "MODEL.RESNETS.OUT_FEATURES": ["res4"],
    "MODEL.RESNETS.NUM_GROUPS": 1,
    "MODEL.RESNETS.RES5_DILATION": 1,
    "MODEL.RESNETS.DEFORM_ON_PER_STAGE": [False] * 4,
    "MODEL.FPN.FUSE_TYPE": "sum",
    "MODEL.ANCHOR_GENERATOR.NAME": "DefaultAnchorGenerator",
    "MODEL.ANCHOR_GENERATOR.OFFSET": 0,
    "MODEL.PROPOSAL_GENERATOR.NAME": "RPN",
    "MODEL.PROPOSAL_GENERATOR.MIN_SIZE": 0,
    "MODEL.RPN.HEAD_NAME": "StandardRPNHead",
    "MODEL.RPN.IN_FEATURES": ["res4"],
    "MODEL.RPN.BBOX_REG_WEIGHTS": [1, 1, 1, 1],
    "MODEL.RPN.NMS_THRESH": 0.7,
    "MODEL.ROI_HEADS.NAME": "Res5ROIHeads",
    "MODEL.ROI_HEADS.IN_FEATURES": ["res4"],
    "MODEL.ROI_HEADS.COSINE_SCALE": 20,  # TFA's
    "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS": [10, 10, 5, 5],
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlignV2",
    "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 0,
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": False,
    "TEST.AUG.ENABLED": False,
}
PYRAMID_KEYS: Settings = {
    "MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone",
    "MODEL.RESNETS.OUT_FEATURES": ["res2", "res3", "res4", "res5"],
    "MODEL.FPN.IN_FEATURES": ["res2", "res3", "res4", "res5"],
    "MODEL.RPN.IN_FEATURES": ["p2", "p3", "p4", "p5", "p6"],
    "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
    "MODEL.ROI_HEADS.IN_FEATURES": ["p2", "p3", "p4", "p5"],
    "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
    "MODEL.ROI_BOX_HEAD.NUM_FC": 2,
}


def is_detectron2_file(path: Path) -> bool:
    """Return whether the YAML file at `path` has one of detectron2's top-level keys."""
    check_file_size(path, MAX_CONFIG_BYTES)
    pattern = rb"^(?:\xef\xbb\xbf)?(_BASE_|MODEL|SOLVER|DATASETS) *:"
    return re.search(pattern, path.read_bytes(), re.MULTILINE) is not None


def parse_literal(text: str) -> Any:
    """Return the value of `text` as detectron2 reads it, as Python, with a tuple as a list."""
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        value = ast.literal_eval(text)
        return list(value) if isinstance(value, tuple) else value
    return text


class _Loader(yaml.SafeLoader):
    """detectron2 saves tuples. Its own loader would also run code."""


def _tuple(loader: _Loader, node: Any) -> list[Any]:
    return loader.construct_sequence(node)


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _tuple)


def read_settings(path: Path, children: tuple[Path, ...] = ()) -> Settings:
    """The file's values over those of its `_BASE_` files."""
    if path.resolve() in children:
        raise UserError(f"{path} is its own _BASE_. Correct that line.")
    if not path.is_file():
        referrer = f", which {children[-1]} names as its _BASE_," if children else ""
        raise UserError(f"{path}{referrer} does not exist. Give the config with its base files.")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise UserError(f"{path} is over the limit of 1 MiB for a config. Give the YAML file.")
    try:
        text = path.read_bytes()
        if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)) > MAX_ALIASES:
            raise UserError(f"{path} has over {MAX_ALIASES} YAML aliases. Write their values out.")
        tree = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not plain YAML ({error}). Give the model's config.") from error
    settings = _dotted(tree) if isinstance(tree, dict) else {}
    if base := settings.pop("_BASE_", None):
        parent = path.parent / Path(str(base)).expanduser()
        return read_settings(parent, (*children, path.resolve())) | settings
    if not children and not any(key.startswith("MODEL.") for key in settings):
        raise UserError(f"{path} has no MODEL section. Give the model's detectron2 config.")
    return settings


def _dotted(tree: Mapping[Any, Any], prefix: str = "") -> Settings:
    settings: Settings = {}
    for key, value in tree.items():
        if isinstance(value, dict) and prefix.count(".") < 3:  # deeper, YAML aliases could loop
            settings |= _dotted(value, f"{prefix}{key}.")
            continue
        settings[f"{prefix}{key}"] = parse_literal(value) if isinstance(value, str) else value
    return settings
