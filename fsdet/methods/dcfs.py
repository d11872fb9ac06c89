"""DCFS: decoupling the classifier (Gao et al., NeurIPS 2022).

A support image may hold unlabelled objects of other classes. So a background RoI is classified only
among the background and the classes that its image is labelled with.
"""

import torch
from torch import Tensor
from torch.nn import functional

from fsdet.plugins import IGNORED, LabeledRoIFeatures, RoILoss


class DecoupledClassificationLoss(RoILoss):
    """Replaces the cross-entropy. It has no settings and no parameters."""

    def forward(self, rois: LabeledRoIFeatures, logits: Tensor, step: int) -> dict[str, Tensor]:
        background = len(self.context.classes)
        class_indices = torch.arange(background + 1, device=logits.device)
        is_labeled = (rois.image_labels[..., None] == class_indices).any(dim=1)  # [B, C + 1]
        class_mask = is_labeled | (class_indices == background)
        # As in the authors' code, the other logits become 0, not minus infinity.
        is_background = rois.labels == background
        decoupled = torch.where(is_background[..., None], logits * class_mask[:, None], logits)
        cross_entropy = functional.cross_entropy(
            decoupled.mT, rois.labels, ignore_index=IGNORED, reduction="none"
        )
        roi_counts = (rois.labels != IGNORED).sum(dim=1).clamp(min=1)
        return {"region_class": cross_entropy.sum(dim=1) / roi_counts}
