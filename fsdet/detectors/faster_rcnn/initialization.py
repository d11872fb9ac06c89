"""New networks, from ImageNet's weights or from a seed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from fsdet.detectors.faster_rcnn.calibration import PrototypicalCalibration
from fsdet.detectors.faster_rcnn.config import FasterRCNNConfig
from fsdet.detectors.faster_rcnn.model import FasterRCNN
from fsdet.modeling.backbones.build import BackboneAdapter
from fsdet.modeling.backbones.specs import BLOCKS_PER_STAGE
from fsdet.modeling.legacy_checkpoint import read_tensors
from fsdet.modeling.loading import load_model
from fsdet.modeling.pretrained import convert_resnet_weights, locate_weights
from fsdet.modeling.serialization import IMAGENET_ONLY, load_strictly
from fsdet.utils.errors import UserError


def build_detector(
    config: FasterRCNNConfig,
    classes: Sequence[str],
    pretrained: str | None,
    *,
    cosine: bool,
    seed: int,
) -> FasterRCNN:
    """Build a detector whose backbone has the `pretrained` weights, a name or a file, if given.

    All other weights are drawn from `seed`. `cosine` selects the classifier.
    """
    weights = None
    if pretrained is not None and config.has_resnet:
        convention, weights = _read_imagenet_weights(pretrained)
        config = replace(config, convention=convention)
    model = build_seeded_detector(config, classes, cosine=cosine, seed=seed)
    if weights is not None:
        load_strictly(model.resnet, weights, f"{pretrained} is not a ResNet-{config.depth}")
    if isinstance(model.backbone, BackboneAdapter):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model.backbone.body.load_pretrained(pretrained)
    return model


def build_seeded_detector(
    config: FasterRCNNConfig, classes: Sequence[str], *, cosine: bool, seed: int
) -> FasterRCNN:
    """Build a detector of `classes` with all of its weights drawn from `seed`."""
    with torch.random.fork_rng(devices=[]):  # for the layers that fsdet does not initialize
        torch.default_generator.manual_seed(seed)
        model = FasterRCNN(config, classes, cosine=cosine)
    generator = torch.Generator().manual_seed(seed)
    for layer in model.proposals.children():
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            nn.init.normal_(layer.weight, std=0.01, generator=generator)
            nn.init.zeros_(layer.bias)
    model.head.initialize_weights(generator)
    if config.has_resnet:
        _seed_resnet(model.resnet.state_dict(), config, generator)
    return model


def _read_imagenet_weights(name: str) -> tuple[str, dict[str, Tensor]]:
    """Return the convention, and the weights from the stem to res5 under fsdet's names."""
    path = locate_weights(name)
    tensors = read_tensors(path)
    if not any(key.startswith("weights/head.") for key in tensors):
        return convert_resnet_weights(tensors, name)
    model, stored = load_model(path)
    untrained = stored.description.get("training", {}).get(IMAGENET_ONLY)
    if not (untrained and isinstance(model, FasterRCNN)):
        raise UserError(f"{name} is a trained detector. Give it as base.weights instead.")
    return model.architecture.convention, model.resnet.state_dict()


def build_calibration(name: str, classes: Sequence[str]) -> PrototypicalCalibration:
    """Build the PCB for `classes` from the ImageNet classifier `name`, with no prototypes yet."""
    tensors = read_tensors(locate_weights(name))
    if not {"conv1.weight", "fc.weight", "fc.bias"} <= tensors.keys():
        raise UserError(
            f"{name} is no ImageNet classifier of torchvision or timm. Set finetune.calibration "
            "to one, such as torchvision/resnet101."
        )
    weights = convert_resnet_weights(tensors, name)[1]
    depth = sum(".conv" in key and ".norm." not in key for key in weights) + 1  # and fc
    if depth not in BLOCKS_PER_STAGE:
        raise UserError(f"{name} has {depth} layers. Set finetune.calibration to a plain ResNet.")
    calibration = PrototypicalCalibration(
        classes, depth, len(tensors["conv1.weight"]), len(tensors["fc.bias"])
    )
    layers = {**dict(calibration.backbone.named_children()), "res5": calibration.res5}
    weights |= {key: tensors[key] for key in ("fc.weight", "fc.bias")}
    load_strictly(
        nn.ModuleDict({**layers, "fc": calibration.fc}), weights, f"{name} is no plain ResNet"
    )
    return calibration


def _seed_resnet(
    tensors: Mapping[str, Tensor], config: FasterRCNNConfig, generator: torch.Generator
) -> None:
    """Random weights whose activations stay near 1 at any depth, with no batch statistics."""
    last = "conv3" if config.depth >= 50 else "conv2"
    for name, tensor in tensors.items():
        if tensor.ndim == 4:
            std = (2 / tensor[0].numel()) ** 0.5
            tensor.copy_(torch.randn(tensor.shape, generator=generator) * std)
        elif name.endswith(f"{last}.norm.weight"):
            tensor.fill_(sum(BLOCKS_PER_STAGE[config.depth]) ** -0.5)
    if config.convention == "msra":
        tensors["stem.conv1.norm.running_var"].fill_(58.0**2)  # its pixels come unscaled
