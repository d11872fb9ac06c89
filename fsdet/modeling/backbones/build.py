"""Getting a backbone by its name, and running any backbone on a padded batch."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdet.config.plugin_resolver import build_plugin_config
from fsdet.modeling.backbones.base import Backbone
from fsdet.modeling.backbones.specs import TIMM_NAME
from fsdet.modeling.backbones.timm_backbone import TimmBackbone
from fsdet.modeling.backbones.torchvision_resnet import TorchvisionResNet
from fsdet.structures.image_list import ImageList
from fsdet.utils.errors import UserError
from fsdet.utils.plugins import resolve_plugin

STRIDE = 16
TORCHVISION_RESNET = "torchvision/resnet"


def build_backbone(name: str, settings: Mapping[str, Any] | None = None) -> Backbone:
    """Build `name`: timm/NAME, or torchvision/resnet or a plugin with `settings`.

    It is not pretrained yet.
    """
    if name == TORCHVISION_RESNET:
        return TorchvisionResNet(**settings or {})
    if re.fullmatch(TIMM_NAME, name):
        return TimmBackbone(name.removeprefix("timm/"))
    config = build_plugin_config("backbone", name, settings or {})
    backbone: Backbone = resolve_plugin("backbone", name)(config)
    return backbone


class BackboneAdapter(nn.Module):
    """Gives `body` the behavior of fsdet's ResNet: an image's features depend on it alone.

    So images of different sizes run apart, without padding, and batch normalization is frozen.
    """

    def __init__(self, body: Backbone) -> None:
        super().__init__()
        names = [name for name, stride in body.strides.items() if stride == STRIDE]
        if not names:
            raise UserError(
                f"{type(body).__name__} has the strides {dict(body.strides)}, but the detector "
                f"needs a feature map at {STRIDE}. Add one."
            )
        self.body, self.feature_name = body, names[-1]
        self.out_channels = body.out_channels[self.feature_name]
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def forward(self, images: ImageList, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return "res4": [B, C, h, w] in `dtype`, at a stride of 16 on the padded batch."""
        if not images.is_padded:
            return {"res4": self._run_body(images, dtype)}
        indices_by_size = defaultdict(list)
        for index, size in enumerate(images.host_sizes):
            indices_by_size[size].append(index)
        pixels, feature_maps = images.unpad_images(), dict[int, Tensor]()
        height, width = (length // STRIDE for length in images.tensor.shape[1:3])
        for size, indices in indices_by_size.items():
            sizes = torch.stack([images.sizes[index] for index in indices])
            stacked = torch.stack([pixels[index] for index in indices])
            features = self._run_body(
                ImageList(stacked, sizes, [size] * len(indices), False), dtype
            )
            padding = (0, width - features.shape[3], 0, height - features.shape[2])
            feature_maps |= dict(zip(indices, functional.pad(features, padding), strict=True))
        return {"res4": torch.stack([feature_maps[index] for index in range(len(images))])}

    def _run_body(self, images: ImageList, dtype: torch.dtype) -> Tensor:
        is_mixed = dtype != torch.float32
        with torch.autocast(images.tensor.device.type, dtype if is_mixed else None, is_mixed):
            features = self.body(images)[self.feature_name].to(dtype)
        # A strided layer may round the size either way, and padding by a negative length crops.
        height, width = (math.ceil(length / STRIDE) for length in images.tensor.shape[1:3])
        padding = (0, width - features.shape[3], 0, height - features.shape[2])
        return functional.pad(features, padding)
