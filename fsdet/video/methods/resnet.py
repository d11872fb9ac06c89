"""The base class of methods with a per-frame ResNet, whose first stages can be frozen."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from fsdet.modeling.backbones.build import TORCHVISION_RESNET, build_backbone
from fsdet.modeling.backbones.torchvision_resnet import DEFAULT_WIDTH, TorchvisionResNet
from fsdet.modeling.interfaces import compute_weights_digest
from fsdet.structures.image_list import ImageList
from fsdet.video.methods.method import FeatureMapMethod, Settings


@dataclass
class ResNetSettings(Settings):
    """The weights and architecture of a ResNet backbone."""

    pretrained: str | None = "timm/resnet34.tv_in1k"
    depth: int = 34
    width: int = DEFAULT_WIDTH
    # As in detectron2: 1 freezes the stem, 2 also res2, and 5 all stages. Any value but 0 also
    # freezes the statistics of every batch normalization.
    freeze_at: int = 0


class ResNetMethod(FeatureMapMethod):
    """A method whose `backbone` is a ResNet with D = `channels` output channels."""

    def __init__(self, settings: ResNetSettings) -> None:
        super().__init__(settings)
        shape = {"depth": settings.depth, "width": settings.width}
        backbone = build_backbone(TORCHVISION_RESNET, shape)
        assert isinstance(backbone, TorchvisionResNet)
        self.backbone = backbone
        self.channels = self.backbone.out_channels["res5"]
        self.freeze_at = settings.freeze_at
        self.has_frozen_encoder = settings.freeze_at > 0
        self._get_frozen_stages().requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        """Set the training `mode`, except for a backbone with frozen stages."""
        super().train(mode)
        if self.has_frozen_encoder:
            self.backbone.eval()
        return self

    def load_pretrained(self, name: str) -> None:
        self.backbone.load_pretrained(name)

    def describe_encoder(self) -> str:
        return compute_weights_digest(self._get_frozen_stages())

    def encode(self, clips: Tensor) -> Tensor:
        """Return the output [B, T, C, H, W] of the frozen stages, or else `clips`."""
        if not self.has_frozen_encoder:
            return clips
        return self._run_stages(self._get_frozen_stages(), self._normalize(clips)).half()

    def compute_feature_maps(self, features: Tensor) -> Tensor:
        inputs = features.float() if self.has_frozen_encoder else self._normalize(features)
        trained_stages = nn.Sequential(*self.backbone.list_stages()[self.freeze_at :])
        return self._run_stages(trained_stages, inputs).float()

    def embed_features(self, features: Tensor) -> Tensor:
        """Return the feature maps of `features` averaged over time and space, [B, D]."""
        return self.compute_feature_maps(features).mean(dim=(1, 3, 4))

    def _get_frozen_stages(self) -> nn.Sequential:
        return nn.Sequential(*self.backbone.list_stages()[: self.freeze_at])

    def _normalize(self, clips: Tensor) -> Tensor:
        """Map `clips` [B, T, S, S, 3] to the stem's input [B, T, 3, S, S]."""
        frames = clips.flatten(0, 1)
        frame_count, side = frames.shape[:2]
        sizes = torch.full((frame_count, 2), side, device=frames.device)
        images = ImageList(frames, sizes, [(side, side)] * frame_count, is_padded=False)
        return torch.unflatten(self.backbone.normalize_pixels(images), 0, clips.shape[:2])

    def _run_stages(self, stages: nn.Sequential, inputs: Tensor) -> Tensor:
        """Apply `stages` to each frame of `inputs` [B, T, C, H, W]."""
        frames = inputs.flatten(0, 1).contiguous(memory_format=torch.channels_last)
        with self.autocast():
            outputs = stages(frames)
        return torch.unflatten(outputs, 0, inputs.shape[:2])
