"""Exporting a model as weights and a config that detectron2 runs."""

from pathlib import Path

import torch
import yaml
from torch import Tensor

from fsdet.config.parsing import unflatten
from fsdet.detectors.faster_rcnn.detectron2 import settings as settings_module
from fsdet.detectors.faster_rcnn.detectron2.settings import (
    FSDET_META_ARCHITECTURE,
    build_detectron2_settings,
)
from fsdet.detectors.faster_rcnn.gradient_decoupling import AffineLayer
from fsdet.detectors.faster_rcnn.model import FasterRCNN
from fsdet.interop.detectron2.conversion import to_detectron2_name
from fsdet.modeling.interfaces import DetectionModel
from fsdet.utils.errors import UserError
from fsdet.utils.formats import add_header
from fsdet.utils.io import write_atomically, write_json, write_text
from fsdet.utils.outputs import Manifest

CLASSES_FILE = "classes.json"
CONFIG_FILE = "config.yaml"
WEIGHTS_FILE = "model.pth"
LAYERS_FILE = "fsdet_layers.py"


def export_to_detectron2(model: DetectionModel, manifest: Manifest, overwrite: bool) -> bool:
    """Write `model` into the directory of `manifest`, replacing other files only with `overwrite`.

    Returns whether the model needs fsdet_layers.py, since detectron2 lacks some of its layers.
    """
    if not isinstance(model, FasterRCNN) or not model.architecture.has_resnet:
        raise UserError(
            "--to detectron2 needs a Faster R-CNN with a ResNet backbone, but this is a "
            f"{model.architecture.detector} model with no ResNet. Use --to onnx."
        )
    if model.head.earlier:
        raise UserError("The model has several heads, but detectron2 supports one. Use --to onnx.")
    directory = manifest.directory
    file_names = CONFIG_FILE, WEIGHTS_FILE, LAYERS_FILE, CLASSES_FILE
    manifest.check_targets([directory / name for name in file_names], overwrite)
    config = model.architecture
    needs_layers = config.affine or config.depth < 50 or bool(model.head.cosine.any())
    settings = build_detectron2_settings(config, len(model.classes))
    settings["MODEL.WEIGHTS"] = str((directory / WEIGHTS_FILE).resolve())
    if needs_layers:
        settings |= FSDET_META_ARCHITECTURE
    weights = _convert_weights(model, needs_layers)

    with manifest.publish() as staging:
        write_json(staging / CLASSES_FILE, add_header("export", {"classes": list(model.classes)}))
        with write_atomically(staging / WEIGHTS_FILE) as temporary, temporary.open("wb") as file:
            torch.save({"model": weights}, file)
        write_text(
            staging / CONFIG_FILE, yaml.safe_dump(unflatten(settings), default_flow_style=None)
        )
        if needs_layers:
            source = Path(settings_module.__file__).with_name("layers.py")
            write_text(staging / LAYERS_FILE, source.read_text("utf-8"))
    return needs_layers


def _convert_weights(model: FasterRCNN, needs_layers: bool) -> dict[str, Tensor]:
    """Return the state dict of FsdetRCNN if `needs_layers`, and else that of GeneralizedRCNN."""
    weights = {
        name: tensor
        for name, tensor in model.state_dict().items()
        if not name.startswith("calibration.")
    }
    if needs_layers:
        # FsdetRCNN always has both affine layers, so missing ones are the identity.
        identity = AffineLayer(len(weights["proposals.conv.weight"]))
        for name, tensor in identity.state_dict().items():
            weights = {f"affine_rpn.{name}": tensor, f"affine_rcnn.{name}": tensor} | weights
    else:
        del weights["head.cosine"]
    return {to_detectron2_name(name): tensor.contiguous() for name, tensor in weights.items()}
