"""Locating pretrained weights, and converting MSRA, torchvision and timm names to fsdet's."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from fsdet.modeling.serialization import get_weights_digest, resolve_model_file
from fsdet.utils.errors import UserError

HUB_SOURCES = ("timm", "facebook")
SOURCES = ("msra", "torchvision", *HUB_SOURCES)
MSRA_URL = "https://dl.fbaipublicfiles.com/detectron2/ImageNetPretrained/MSRA/{}.pkl"
MSRA_LAYERS = {"1": "shortcut", "2a": "conv1", "2b": "conv2", "2c": "conv3"}
MSRA_TENSORS = {
    "w": "weight",
    "bn_s": "norm.weight",
    "bn_b": "norm.bias",
    "bn_gamma": "norm.weight",
    "bn_beta": "norm.bias",
    "bn_running_mean": "norm.running_mean",
    "bn_running_var": "norm.running_var",
}
# The classifier, training state, and the convolution biases that detectron2 also leaves out.
UNUSED_TENSORS = re.compile(r"^(fc|pred_)|(_momentum|num_batches_tracked|(?<!_bn)_b)$")


def locate_weights(name: str) -> Path:
    """Return the file of `name`, which is a path, or a model of `SOURCES` to download."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        return resolve_model_file(name)
    source, _, model = name.partition("/")
    if source not in SOURCES:
        raise UserError(
            f"{name} is neither a file nor a name such as msra/R-101, "
            "torchvision/resnet101, timm/resnet34.tv_in1k or facebook/dinov2-small."
        )
    try:
        return _download_weights(source, model)
    except Exception as error:  # each client raises different exception types
        origins = {"msra": MSRA_URL.format(model), "torchvision": "torchvision"}
        raise UserError(
            f"{name} could not be downloaded ({error}). On another machine, fetch it from "
            f"{origins.get(source, 'Hugging Face')}, and give the file in place of the name "
            "(model.pretrained, finetune.calibration or --pretrained)."
        ) from error


def identify_weights(name: str | None) -> str | None:
    """Return the content digest if `name` is an existing path, and otherwise `name` itself."""
    if name and Path(name).expanduser().exists():
        return f"sha256:{get_weights_digest(locate_weights(name))}"
    return name


def _download_weights(source: str, model: str) -> Path:
    if source in HUB_SOURCES:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(f"{source}/{model}", "model.safetensors"))
    from torchvision.models import get_model_weights

    if source == "msra":
        url = MSRA_URL.format(model)
    else:
        url = get_model_weights(model)["IMAGENET1K_V1"].url
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path))
    return path


def convert_resnet_weights(
    tensors: Mapping[str, Tensor], source: str
) -> tuple[str, dict[str, Tensor]]:
    """Return the input convention of the ResNet `tensors`, and the tensors under fsdet's names.

    Unknown names are kept. `source` names the file in error messages.
    """
    tensors = {name: value for name, value in tensors.items() if not UNUSED_TENSORS.search(name)}
    if "conv1.weight" in tensors:
        return "torchvision", {
            _convert_torchvision_name(name): value for name, value in tensors.items()
        }
    if "conv1_w" not in tensors:
        raise UserError(
            f"{source} has tensors such as {min(tensors, default='none')}, which match no ImageNet "
            "ResNet of MSRA, torchvision or timm. Set model.pretrained to one of those."
        )
    renamed = {_convert_msra_name(name): value for name, value in tensors.items()}
    # Detectron1's files have their normalization statistics fused into the affine parameters.
    for name in [name for name in renamed if name.endswith("norm.weight")]:
        norm = name.removesuffix("weight")
        renamed.setdefault(f"{norm}running_mean", torch.zeros_like(renamed[name]))
        renamed.setdefault(f"{norm}running_var", torch.ones_like(renamed[name]))
    return "msra", renamed


def _convert_torchvision_name(name: str) -> str:
    name = re.sub(r"^(conv1|bn1)\.", r"stem.\1.", name)
    name = re.sub(r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}", name)
    name = re.sub(r"\.bn(\d)\.", r".conv\1.norm.", name)
    return name.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")


def _convert_msra_name(name: str) -> str:
    match = re.fullmatch(r"(?:res_)?conv1_(.+)", name)
    if match:
        return f"stem.conv1.{MSRA_TENSORS.get(match[1], match[1])}"
    match = re.fullmatch(r"(res\d)_(\d+)_branch(1|2[abc])_(.+)", name)
    if match:
        stage, block, layer, tensor = match.groups()
        return f"{stage}.{block}.{MSRA_LAYERS[layer]}.{MSRA_TENSORS.get(tensor, tensor)}"
    return name
