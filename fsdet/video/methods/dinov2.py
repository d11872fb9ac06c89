"""The base class of methods with a frozen per-frame DINOv2."""

import math
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from fsdet.modeling.backbones.specs import PATCH_SIZE
from fsdet.modeling.backbones.torchvision_resnet import RES5_STRIDE
from fsdet.modeling.backbones.vit import VisionTransformer, load_dinov2
from fsdet.modeling.interfaces import compute_weights_digest
from fsdet.video.methods.method import FeatureMapMethod, Settings


@dataclass
class DINOv2Settings(Settings):
    """A DINOv2 backbone. List it first among base classes, or the others reset `min_brightness`."""

    pretrained: str | None = "facebook/dinov2-small"
    min_brightness: int = 80
    channels: int = 384
    layers: int = 12

    def __post_init__(self) -> None:
        if self.size % PATCH_SIZE or self.channels % 64 or self.layers < 2:
            raise ValueError(
                f"size must be a multiple of {PATCH_SIZE}, channels a multiple of 64, "
                "and layers at least 2"
            )
        super().__post_init__()


class DINOv2Method(FeatureMapMethod):
    """A method whose `backbone` is a frozen DINOv2 with D = `channels` channels."""

    has_frozen_encoder = True

    def __init__(self, settings: DINOv2Settings) -> None:
        super().__init__(settings)
        output_layers = [2 * settings.layers // 3, settings.layers]
        self.backbone = VisionTransformer(settings.layers, settings.channels, output_layers)
        self.backbone.requires_grad_(False)
        self.channels = settings.channels

    def load_pretrained(self, name: str) -> None:
        load_dinov2(self.backbone, name)

    def describe_encoder(self) -> str:
        return compute_weights_digest(self.backbone)

    def encode(self, clips: Tensor) -> Tensor:
        """Return the tokens [B, T, 1 + P, 2 D] of `clips`, for P patches. See `split_layers`."""
        return self.backbone.compute_tokens(clips, self.precision)

    def compute_feature_maps(self, features: Tensor) -> Tensor:
        """Return the last layer's patches, averaged to the grid of a ResNet, [B, T, D, G, G]."""
        _, final_tokens = split_layers(features)
        patches = final_tokens[:, :, 1:].flatten(0, 1).mT
        patch_maps = patches.unflatten(2, (math.isqrt(patches.shape[2]), -1))
        grid_size = math.ceil(self.settings.size / RES5_STRIDE)
        feature_maps = functional.adaptive_avg_pool2d(patch_maps, grid_size)
        return feature_maps.view(*features.shape[:2], *feature_maps.shape[1:])


def split_layers(features: Tensor) -> tuple[Tensor, ...]:
    """Return the tokens after 2/3 and after all of the layers, each [B, T, 1 + P, D] in fp32."""
    return features.float().chunk(2, dim=3)
