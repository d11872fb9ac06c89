"""Assigning anchors or proposals to ground-truth boxes, for a whole batch in fixed shapes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fsdet.ops.boxes import gather_rows, pairwise_iou
from fsdet.structures.batch import IGNORED, PADDING


@dataclass(frozen=True)
class Matcher:
    """Labels a box by its highest IoU with the ground truth.

    Below `low_threshold` it is background, from `high_threshold` it takes the matched label, and
    in between it is ignored. With `allow_low_quality_matches`, each ground-truth box also claims
    the boxes that overlap it most. An ignored ground-truth box passes on its label, IGNORED.
    """

    low_threshold: float
    high_threshold: float
    allow_low_quality_matches: bool = False

    def __call__(
        self, boxes: Tensor, valid: Tensor, gt_boxes: Tensor, gt_labels: Tensor, background: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Match `boxes` [B or 1, N, 4] to `gt_boxes` [B, M, 4] with `gt_labels` [B, M].

        Returns the labels [B, N], the matched ground-truth boxes [B, N, 4] and their IoUs [B, N].
        A label is IGNORED where `valid` [B, N] is false, and `background` where nothing matches.
        """
        iou = pairwise_iou(gt_boxes, boxes)  # [B, M, N]
        iou *= (gt_labels != PADDING)[..., None] & valid[:, None]
        best_iou, matched_indices = iou.max(dim=1)
        is_matched = best_iou >= self.high_threshold
        if self.allow_low_quality_matches:
            best_iou_per_gt = iou.amax(dim=2, keepdim=True)
            is_matched |= ((iou == best_iou_per_gt) & (best_iou_per_gt > 0)).any(dim=1)
        is_background = (best_iou < self.low_threshold) & valid
        labels = torch.full_like(matched_indices, IGNORED).masked_fill_(is_background, background)
        labels = torch.where(is_matched, gt_labels.gather(1, matched_indices), labels)
        return labels, gather_rows(gt_boxes, matched_indices), best_iou
