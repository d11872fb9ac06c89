"""The interface of a backbone."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fsdet.config.plugin_resolver import NoSettings
from fsdet.modeling.backbones.specs import CONVENTIONS
from fsdet.structures.image_list import ImageList


class Backbone(nn.Module):
    """Maps images to feature maps. A plugin is constructed with an instance of its `config_type`.

    The constructor must download nothing, since loading a saved model calls it too.
    """

    config_type: ClassVar[type] = NoSettings
    out_channels: Mapping[str, int]  # by the name of the feature map
    strides: Mapping[str, int]

    def forward(self, images: ImageList) -> dict[str, Tensor]:
        """Return each feature map [B, C, ⌈H / stride⌉, ⌈W / stride⌉] of `images`."""
        raise NotImplementedError

    def check_exportable(self) -> None:
        """Raise `UserError` if a trace of `forward` would hold for one input size only."""

    def load_pretrained(self, name: str | None) -> None:
        """Initialize the weights before the base stage. `name` is `model.pretrained`."""

    def freeze_through(self, stage: str) -> None:
        """Freeze up to the equivalent of ResNet's `stage`: "none", "stem", "res2" and so on."""
        if stage == "res4":
            self.requires_grad_(False)

    @staticmethod
    def normalize_pixels(images: ImageList, mean: Any = None, std: Any = None) -> Tensor:
        """Return `images` as [B, 3, H, W] in fp32, by `mean` and `std` [3] on a scale of 255.

        They default to ImageNet's.
        """
        imagenet, device = CONVENTIONS["torchvision"], images.tensor.device
        mean = torch.as_tensor(imagenet.mean if mean is None else mean, device=device)
        std = torch.as_tensor(imagenet.std if std is None else std, device=device)
        pixels: Tensor = (images.tensor - mean) / std
        return pixels.permute(0, 3, 1, 2)
