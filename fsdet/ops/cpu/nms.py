"""Proposal NMS that stops once it has kept enough boxes."""

import torch
from torch import Tensor
from torchvision import ops

from fsdet.ops.nms import ProposalNMS


class EarlyStoppingNMS(ProposalNMS):
    """NMS costs kept boxes × candidates, and no box depends on one with a lower score."""

    def compute_keep_mask(self, boxes: Tensor, valid: Tensor, topk: int) -> Tensor:
        scores = torch.arange(boxes.shape[1], 0, -1, dtype=boxes.dtype)
        keep_mask = torch.zeros_like(valid)
        for image_index, image_boxes in enumerate(boxes):
            candidates = valid[image_index].nonzero().squeeze(1)
            keep, seen_count = candidates[:0], 0
            while len(keep) < topk and seen_count < len(candidates):
                # Extrapolate from the fraction kept so far, with a quarter to spare.
                end = max(seen_count * topk // max(len(keep), 1) * 5 // 4, 2 * topk)
                keep, seen_count = torch.cat([keep, candidates[seen_count:end]]), end
                keep = keep[ops.nms(image_boxes[keep], scores[keep], self.iou_threshold)]
            keep_mask[image_index, keep] = True
        return keep_mask
