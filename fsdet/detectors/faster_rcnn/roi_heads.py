"""The RoI heads, which turn each box into one feature vector."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn

from fsdet.modeling.backbones.resnet import RES4_STRIDE, ResNetStage, run_blocks
from fsdet.modeling.backbones.specs import ResNetConfig
from fsdet.ops.conv_bn import cache_fused_weights
from fsdet.ops.roi_align import ROIPooler
from fsdet.structures.image_list import ImageList


@dataclass(frozen=True)
class RoIFeatures:
    """The feature extractor's output at inference: all that a box predictor needs."""

    features: Tensor  # [B, R, D]
    boxes: Tensor  # [B, R, 4] on the resized images
    valid: Tensor  # [B, R]
    sizes: Tensor  # [B, 2] of the resized images
    original_sizes: Tensor  # [B, 2]
    default_count: int  # the RoIs after it are only for heads with a larger capacity

    # Cached, because many predictors may share one instance.
    @cached_property
    def fp32_features(self) -> Tensor:
        return self.features.float()

    @cached_property
    def original_boxes(self) -> Tensor:
        """[B, R, 4] on the images at their original size, and empty where not valid."""
        scales = (self.original_sizes / self.sizes).repeat(1, 2)
        return (self.boxes * scales[:, None]).where(self.valid[..., None], 0)


@dataclass(frozen=True)
class LabeledRoIFeatures:
    """The feature extractor's output in training, with the targets of `SampledRoIs`."""

    names: list[str]
    features: Tensor  # [B, R, D]
    labels: Tensor  # [B, R] a class index, the background's index C, or IGNORED
    deltas: Tensor  # [B, P, 4]
    ious: Tensor  # [B, R] with the best ground-truth box
    # [B, M] each class that is labelled in the image, with repeats; other values are below 0 or C
    image_labels: Tensor
    seeds: Tensor  # [B]


class Res5ROIHead(nn.Module):
    """RoIAlign, res5 and global average pooling."""

    cpu_class = "fsdet.detectors.faster_rcnn.cpu_modules:CpuRes5ROIHead"

    def __init__(self, resnet: ResNetConfig, pooler_resolution: int) -> None:
        super().__init__()
        self.res5 = ResNetStage(resnet, 5)
        # With MSRA's stride, res5 reads every second bin, so the pooler returns only those.
        self.pooler = ROIPooler(pooler_resolution, RES4_STRIDE, self.res5.blocks[0].input_step)

    def forward(self, features: Mapping[str, Tensor], boxes: Tensor, images: ImageList) -> Tensor:
        """Map `boxes` [B, R, 4] on `features["res4"]` [B, C, h, w] to [B, R, D] in its dtype."""
        pooled = self.pooler(features["res4"], boxes, images)
        first_block, *other_blocks = self.res5.blocks
        with cache_fused_weights(self, pooled.dtype):
            if self.pooler.bin_step > 1:
                hidden = first_block(pooled, is_subsampled=True)
            else:
                hidden = first_block(pooled)
            hidden = run_blocks(other_blocks, hidden)
        # The gradient of a sum is a broadcast view, where that of a mean would be materialized.
        means = hidden.sum(dim=(2, 3)) / (hidden.shape[2] * hidden.shape[3])
        return means.view(*boxes.shape[:2], -1)


class FCROIHead(nn.Module):
    """RoIAlign and two fully connected layers, for a backbone that has no res5."""

    def __init__(self, in_channels: int, pooler_resolution: int, out_channels: int) -> None:
        super().__init__()
        self.pooler = ROIPooler(pooler_resolution, RES4_STRIDE)
        self.fc1 = nn.Linear(in_channels * pooler_resolution**2, out_channels)
        self.fc2 = nn.Linear(out_channels, out_channels)
        for layer in (self.fc1, self.fc2):  # as in detectron2
            nn.init.kaiming_uniform_(layer.weight, a=1)
            nn.init.zeros_(layer.bias)

    def forward(self, features: Mapping[str, Tensor], boxes: Tensor, images: ImageList) -> Tensor:
        """Map `boxes` [B, R, 4] on `features["res4"]` [B, C, h, w] to [B, R, D] in its dtype."""
        hidden: Tensor = self.pooler(features["res4"], boxes, images).flatten(1)
        for layer in (self.fc1, self.fc2):
            weight, bias = layer.weight.to(hidden.dtype), layer.bias.to(hidden.dtype)
            hidden = nn.functional.linear(hidden, weight, bias).relu()
        return hidden.view(*boxes.shape[:2], -1)
