"""FSCE: contrastive proposal encoding (Sun et al., CVPR 2021, arXiv 2103.05950).

A supervised contrastive loss pulls the RoIs of one class together, across images.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdet.plugins import IGNORED, LabeledRoIFeatures, LossContext, RoILoss


@dataclass
class ShotSettings:
    weight: float = 0.0  # λ
    iou_threshold: float = 0.5  # φ
    halvings: list[int] = field(default_factory=list)  # the steps at which λ is halved
    steps: int = 1  # of the schedule that `halvings` refer to, so that they stretch with it


@dataclass
class ContrastiveConfig:
    temperature: float = 0.2
    embedding_size: int = 128
    micro_batch_size: int = 2  # the images that are contrasted: one GPU's share in the paper
    by_shots: dict[int, ShotSettings] = field(default_factory=dict)
    # These overrule the values in `by_shots`.
    weight: float | None = None
    iou_threshold: float | None = None


class ContrastiveLoss(RoILoss):
    config_type = ContrastiveConfig

    def __init__(self, config: ContrastiveConfig, context: LossContext) -> None:
        super().__init__(config, context)
        self.micro_batch_size = config.micro_batch_size
        self.projection = nn.Sequential(
            nn.Linear(context.in_features, context.in_features),
            nn.ReLU(),
            nn.Linear(context.in_features, config.embedding_size),
        )
        # As for the schedule, a K between the listed ones takes the next larger one's values.
        larger_counts = [count for count in config.by_shots if count >= context.shot_count]
        shot_count = min(larger_counts, default=max(config.by_shots, default=0))
        settings = config.by_shots.get(shot_count, ShotSettings())
        self.weight = settings.weight if config.weight is None else config.weight
        self.iou_threshold = config.iou_threshold or settings.iou_threshold
        self.halvings = [step * context.step_count / settings.steps for step in settings.halvings]

    def forward(self, rois: LabeledRoIFeatures, logits: Tensor, step: int) -> dict[str, Tensor]:
        labels, ious = rois.labels.flatten(), rois.ious.flatten()  # [N]
        embeddings = functional.normalize(self.projection(rois.features.flatten(0, 1)), dim=1)
        similarities = embeddings @ embeddings.T / self.config.temperature  # [N, N]

        is_valid = labels != IGNORED
        is_other = is_valid & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
        log_sums = similarities.masked_fill(~is_other, -1e4).logsumexp(dim=1, keepdim=True)
        has_same_label = labels[:, None] == labels
        # As in the authors' code, the count includes the RoI itself.
        log_likelihoods = ((similarities - log_sums) * (has_same_label & is_other)).sum(dim=1)
        per_roi = -log_likelihoods / has_same_label.sum(dim=1)

        is_counted = is_valid & (ious >= self.iou_threshold)
        loss = (per_roi * is_counted).sum() / is_counted.sum().clamp(min=1)
        weight = self.weight * 0.5 ** sum(step >= halving for halving in self.halvings)
        return {"contrastive": weight * loss}
