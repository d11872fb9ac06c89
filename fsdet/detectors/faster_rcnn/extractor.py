"""The three modules that turn an image into a feature vector for each RoI."""

from dataclasses import dataclass

from torch import Tensor, nn

Features = dict[str, Tensor]


@dataclass(frozen=True)
class FeatureExtractor:
    """Any modules that are called like `ResNet`, `RPN` and `Res5ROIHead`."""

    backbone: nn.Module
    rpn: nn.Module
    roi_head: nn.Module
    backbone_channels: int
    roi_channels: int
