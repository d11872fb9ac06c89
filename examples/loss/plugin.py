"""A loss plugin: center loss (Wen et al., 2016), which pulls an RoI towards its class's center."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdet.plugins import LabeledRoIFeatures, LossContext, RoILoss


@dataclass
class CenterLossConfig:
    weight: float = 0.5
    min_iou: float = 0.7  # looser RoIs hold too much background
    warmup_steps: int = 4


class CenterLoss(RoILoss):
    config_type = CenterLossConfig

    def __init__(self, config: CenterLossConfig, context: LossContext) -> None:
        super().__init__(config, context)
        # fsdet trains, checkpoints and saves a loss's parameters.
        self.centers = nn.Parameter(torch.rand(len(context.classes), context.in_features))

    def forward(self, rois: LabeledRoIFeatures, logits: Tensor, step: int) -> dict[str, Tensor]:
        """Return the mean cosine distance of each image's objects from their centers, [B]."""
        class_count = len(self.centers)
        is_object = (rois.labels >= 0) & (rois.labels < class_count)  # [B, R]
        is_counted = is_object & (rois.ious >= self.config.min_iou)
        centers = self.centers[rois.labels.clamp(0, class_count - 1)]  # [B, R, D]
        distances = 1 - functional.cosine_similarity(rois.features, centers, dim=2)
        loss = (distances * is_counted).sum(dim=1) / is_counted.sum(dim=1).clamp(min=1)
        warmup = min((step + 1) / max(self.config.warmup_steps, 1), 1)
        return {"center": self.config.weight * warmup * loss}
