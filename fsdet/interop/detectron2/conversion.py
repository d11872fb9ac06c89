"""Converting checkpoints of detectron2, DeFRCN and TFA, and ImageNet weights, to fsdet models."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from fsdet.config.detectron2_yaml import Settings, read_settings
from fsdet.config.schema import ModelConfig
from fsdet.data.folds import COCO_CLASSES, Fold
from fsdet.detectors.faster_rcnn.config import FasterRCNNConfig
from fsdet.detectors.faster_rcnn.detectron2.settings import parse_model_config
from fsdet.detectors.faster_rcnn.initialization import build_seeded_detector
from fsdet.detectors.faster_rcnn.model import FasterRCNN
from fsdet.modeling.legacy_checkpoint import read_tensors
from fsdet.modeling.pretrained import convert_resnet_weights
from fsdet.modeling.serialization import (
    IMAGENET_ONLY,
    is_foreign,
    load_strictly,
    read_stored,
    save_model,
)
from fsdet.utils.errors import UserError
from fsdet.utils.io import compute_file_digest
from fsdet.utils.layout import MODEL_FILE
from fsdet.utils.outputs import check_output_file

logger = logging.getLogger(__name__)

# From fsdet's tensor name prefixes to detectron2's. The first match applies.
DETECTRON2_PREFIXES = {
    "head.cosine": "roi_heads.box_predictor.cls_score.cosine",  # only in fsdet's exports
    "head.": "roi_heads.box_predictor.",
    "proposals.": "proposal_generator.rpn_head.",
    "regions.": "roi_heads.",
}
FSDET_PREFIXES = {value: key for key, value in DETECTRON2_PREFIXES.items()}
# These tensors follow from the config, or do not affect the detections.
IGNORED_TENSORS = re.compile(
    r"^pixel_(mean|std)$|\.cell_anchors\.|num_batches_tracked$|\.mask_head\."
)
# The first convolution's name in a Caffe2, a torchvision and a detectron2 ResNet.
IMAGENET_STEM_NAMES = {"conv1_w", "conv1.weight", "stem.conv1.weight"}
# The key that enables each affine layer in DeFRCN's config.
AFFINE_LAYER_KEYS = {
    "affine_rpn": "MODEL.RPN.ENABLE_DECOUPLE",
    "affine_rcnn": "MODEL.ROI_HEADS.ENABLE_DECOUPLE",
}
IS_COSINE_BY_OUTPUT_LAYER = {"FastRCNNOutputLayers": False, "CosineSimOutputLayers": True}


def to_detectron2_name(name: str) -> str:
    """Return detectron2's name for the tensor `name` of a `FasterRCNN`."""
    return _replace_prefix(name, DETECTRON2_PREFIXES)


def _replace_prefix(name: str, prefixes: Mapping[str, str]) -> str:
    for old_prefix, new_prefix in prefixes.items():
        if name.startswith(old_prefix):
            return new_prefix + name.removeprefix(old_prefix)
    return name


def _count_classes(tensors: Mapping[str, Tensor], path: Path) -> int:
    name = to_detectron2_name("head.cls_score.weight")
    weight = tensors.get(name)
    if weight is None or weight.ndim != 2:
        raise UserError(
            f"{path} has no {name}. Give a complete Faster R-CNN checkpoint, such as "
            "model_final.pth."
        )
    return len(weight) - 1


def build_from_checkpoint(
    tensors: Mapping[str, Tensor], config: FasterRCNNConfig, classes: Sequence[str], path: Path
) -> FasterRCNN:
    """Return a detector of `classes` with all weights from `tensors`, under detectron2's names.

    `path` is the checkpoint's file, for error messages.
    """
    class_count = _count_classes(tensors, path)
    if class_count != len(classes):
        raise UserError(
            f"{path} has {class_count} classes, but got {len(classes)} class names. Name each "
            "class in the checkpoint's order, without the background."
        )
    weights = {
        _replace_prefix(name, FSDET_PREFIXES): tensor
        for name, tensor in tensors.items()
        if not IGNORED_TENSORS.search(name)
    }
    is_tfa_cosine = "head.cls_score.bias" not in weights  # TFA's cosine classifier has no bias
    weights.setdefault("head.cls_score.bias", torch.zeros(class_count + 1))
    weights.setdefault("head.cosine", torch.full((class_count + 1,), is_tfa_cosine))
    model = FasterRCNN(config, classes, cosine=is_tfa_cosine)
    load_strictly(model, weights, f"{path} does not match its config")
    if is_tfa_cosine:
        model.head.normalize_weights()
    return model.eval()


def convert_checkpoint(
    weights_path: Path,
    config_path: Path,
    classes: Sequence[str],
    output_path: Path,
    overwrite: bool = False,
) -> Path:
    """Convert the checkpoint at `weights_path` with its YAML file, and return the written file.

    `classes` are in the checkpoint's order. `output_path` is a directory or a .safetensors file.
    Without `overwrite`, only an earlier conversion of the same checkpoint is replaced.
    """
    _check_class_names(classes)
    model_path = output_path if output_path.suffix == ".safetensors" else output_path / MODEL_FILE
    if not weights_path.is_file():
        raise UserError(f"{weights_path} does not exist. Give a .pth or .pkl file.")
    source_digest = compute_file_digest(weights_path)
    check_output_file(model_path, overwrite or _has_source_digest(model_path, source_digest))
    metadata: dict[str, object] = {
        "converted_from": weights_path.name,
        "source_sha256": source_digest,
    }
    settings = read_settings(config_path)
    tensors = read_tensors(weights_path)
    config = parse_model_config(settings, config_path, affine="affine_rpn.weight" in tensors)
    if tensors.keys() & IMAGENET_STEM_NAMES:
        model = _build_from_imagenet(tensors, config, classes, weights_path)
        metadata[IMAGENET_ONLY] = True
    else:
        model = build_from_checkpoint(tensors, config, classes, weights_path)
        _apply_layer_settings(model, settings, weights_path)
    save_model(model_path, model, metadata)
    return model_path


def _check_class_names(classes: Sequence[str]) -> None:
    ((name, count),) = Counter(classes).most_common(1)
    if count > 1 or "" in classes:
        invalid_name = name if count > 1 else ""
        raise UserError(f"Class names must be unique and non-empty, got {invalid_name!r}.")


def _has_source_digest(model_path: Path, source_digest: str) -> bool:
    with suppress(OSError, UserError):
        metadata = read_stored(model_path, "model").description.get("training", {})
        return bool(metadata.get("source_sha256") == source_digest)
    return False


def _build_from_imagenet(
    tensors: Mapping[str, Tensor], config: FasterRCNNConfig, classes: Sequence[str], path: Path
) -> FasterRCNN:
    if "stem.conv1.weight" in tensors:  # already renamed by detectron2's conversion tool
        convention = config.convention
        weights = {
            name: tensor
            for name, tensor in tensors.items()
            if not IGNORED_TENSORS.search(name) and ".fc." not in name
        }
    else:
        convention, weights = convert_resnet_weights(tensors, str(path))
    if convention != config.convention:
        raise UserError(
            f"{path} is {convention}'s ResNet, but the config is for {config.convention}'s. "
            "Give the matching config."
        )
    model = build_seeded_detector(config, classes, cosine=False, seed=0)
    load_strictly(model.resnet, weights, f"{path} is not a ResNet-{config.depth}")
    logger.info(
        f"{path} holds only ImageNet weights, so the detector's other layers are untrained. "
        "Train it with model.pretrained= set to the result."
    )
    return model


def _apply_layer_settings(model: FasterRCNN, settings: Settings, path: Path) -> None:
    """Check the optional layers of `model` against `settings`, and reset the disabled ones."""
    output_layer = settings.get("MODEL.ROI_HEADS.OUTPUT_LAYER", "FastRCNNOutputLayers")
    is_export = settings.get("MODEL.META_ARCHITECTURE") == "FsdetRCNN"
    is_cosine = bool(model.head.cosine.any())
    if not is_export and IS_COSINE_BY_OUTPUT_LAYER.get(str(output_layer)) != is_cosine:
        raise UserError(
            f"The classifier of {path} does not match MODEL.ROI_HEADS.OUTPUT_LAYER: "
            f"{output_layer}. Give the config that it was trained with."
        )
    for layer_name, key in AFFINE_LAYER_KEYS.items():
        if settings.get(key) and not model.architecture.affine:
            raise UserError(
                f"{path} has no {layer_name}, which {key} requires. Give the config that it was "
                "trained with."
            )
        if settings.get(key) is False:  # DeFRCN also saves a disabled layer; make it the identity
            for name, tensor in model.get_submodule(layer_name).state_dict().items():
                tensor.fill_(1 if name == "weight" else 0)
    if settings.get("TEST.PCB_ENABLE"):
        logger.info(
            "DeFRCN's checkpoints do not include the prototypical calibration block (PCB), so the "
            "scores are uncalibrated."
        )


def load_tfa_checkpoint(path: Path, config: ModelConfig, fold: Fold) -> FasterRCNN | None:
    """Load a checkpoint of TFA's code at `path` if `config` is its FPN detector, or return None.

    The class count selects the novel, the base or all classes of `fold`. A C4 checkpoint needs
    `convert_checkpoint`, since its tensors do not determine the pooler resolution.
    """
    if not (isinstance(config, FasterRCNNConfig) and config.pyramid and is_foreign(path)):
        return None
    tensors = read_tensors(path)
    class_count = _count_classes(tensors, path)
    classes_by_count = {len(names): names for names in (fold.novel, fold.base, fold.classes)}
    if class_count not in classes_by_count:
        raise UserError(
            f"{path} has {class_count} classes, but this fold has {len(fold.base)} base and "
            f"{len(fold.novel)} novel classes. Use `fsdet convert`."
        )
    classes = classes_by_count[class_count]
    if set(fold.classes) == set(COCO_CLASSES):
        classes = tuple(sorted(classes, key=COCO_CLASSES.index))
    logger.info(f"{path} has no class names. In TFA's order, they are {', '.join(classes)}.")
    return build_from_checkpoint(tensors, config, classes, path)
