"""The trained head that fsdet ships for DINOv2. `MODEL_CARD.md` describes its training."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fsdet.detectors.dinov2.config import DINOv2Config
from fsdet.detectors.dinov2.initialization import build_dinov2_detector
from fsdet.detectors.dinov2.model import DINOv2Detector
from fsdet.detectors.dinov2.rejection import GeneralNegatives
from fsdet.modeling.serialization import describe_model, load_strictly, read_stored, write_stored
from fsdet.utils.errors import UserError

SHIPPED_HEAD_PATH = Path(__file__).with_name("head.safetensors")


def load_shipped_model(pretrained: str | None) -> DINOv2Detector:
    """Return the shipped head on its backbone, which is downloaded or read from `pretrained`."""
    stored = read_stored(SHIPPED_HEAD_PATH, "head")
    description = stored.description
    name = pretrained or description["pretrained"]
    architecture = DINOv2Config(**description["architecture"])
    model = build_dinov2_detector(architecture, description["classes"], name, 0)
    if model.compute_backbone_digest() != description["trunk_sha256"]:
        raise UserError(
            f"{name} has other weights than the {description['pretrained']} that fsdet's head "
            "was trained on. Give those with --pretrained."
        )
    load_strictly(model.head, stored.groups["weights"], f"{SHIPPED_HEAD_PATH} is damaged")
    return model


def load_general_negatives(model: DINOv2Detector) -> GeneralNegatives | None:
    """Return the shipped negatives, or None if `model` has other features than they are of."""
    stored = read_stored(SHIPPED_HEAD_PATH, "head")
    description = stored.description
    if (
        model.architecture.read_layers[-1] != description["architecture"]["read_layers"][-1]
        or model.compute_backbone_digest() != description["trunk_sha256"]
    ):
        return None
    return GeneralNegatives(**stored.groups["negatives"], classes=description["classes"])


def save_shipped_head(
    path: Path,
    model: DINOv2Detector,
    negatives: GeneralNegatives,
    pretrained: str,
    training: Mapping[str, Any],
) -> None:
    """Write the head of `model` and `negatives` to `path`.

    `pretrained` names the backbone, and `training` is metadata.
    """
    backbone = {"pretrained": pretrained, "trunk_sha256": model.compute_backbone_digest()}
    description = describe_model(model) | backbone | {"training": training}
    tensors = {name: value for name, value in negatives._asdict().items() if name != "classes"}
    write_stored(
        path, "head", description, {"weights": model.head.state_dict(), "negatives": tensors}
    )
