"""Faster R-CNN's backbone as one dense feature map, for episodes."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdet.structures.image_list import ImageList

INPUT_SIZE = 448  # as DINOv2's; it needs no padding


class DenseFeatures(nn.Module):
    """res4 of `backbone`, and if there is a `res5`, its output on the `affine` res4 beside it."""

    def __init__(self, backbone: nn.Module, res5: nn.Module | None, affine: nn.Module) -> None:
        super().__init__()
        self.backbone, self.res5, self.affine = backbone, res5, affine

    def forward(self, images: ImageList, dtype: torch.dtype) -> Tensor:
        """Return [B, G, G, C] in fp16, with each stage's part of unit length."""
        res4 = self.backbone(images, dtype)["res4"]
        stages = [res4.float()]
        if self.res5 is not None:  # res5 knows the class, and res4 the outline
            res5 = self.res5(self.affine(res4)).float()
            stages.append(functional.interpolate(res5, res4.shape[2:], mode="bilinear"))
        return torch.cat([*map(functional.normalize, stages)], dim=1).permute(0, 2, 3, 1).half()
