"""Non-maximum suppression, through torchvision."""

import torch
from torch import Tensor, nn
from torchvision import ops

from fsdet.ops.streams import run_on_streams


def compute_nms_mask(boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """Run NMS within each of the `groups` [N] of clipped `boxes` [N, 4] with `scores` [N].

    Returns the keep mask [N].
    """
    if torch.compiler.is_exporting():
        # `batched_nms` branches on the number of boxes, which a graph cannot.
        keep = ops.nms(boxes + groups[:, None] * (boxes.max() + 1), scores, threshold)
    else:
        # It may offset each group's coordinates too, which in fp32 would round the boxes.
        keep = ops.batched_nms(boxes.double(), scores.double(), groups, threshold)
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(0, keep, True)


class ProposalNMS(nn.Module):
    """Class-agnostic NMS that returns a fixed number of slots per image."""

    cpu_class = "fsdet.ops.cpu.nms:EarlyStoppingNMS"

    def __init__(self, iou_threshold: float) -> None:
        super().__init__()
        self.iou_threshold = iou_threshold

    def forward(self, boxes: Tensor, valid: Tensor, topk: int) -> tuple[Tensor, Tensor]:
        """Suppress among the `valid` [B, N] of `boxes` [B, N, 4], sorted by descending score.

        Invalid boxes must be empty. Returns the indices [B, min(topk, N)] of the best boxes that
        are kept, in order, and a mask of the same shape that marks the filled slots.
        """
        keep = self.compute_keep_mask(boxes, valid, topk)
        is_filled, indices = keep.byte().sort(dim=1, descending=True, stable=True)
        return indices[:, :topk], is_filled[:, :topk].bool()

    def compute_keep_mask(self, boxes: Tensor, valid: Tensor, topk: int) -> Tensor:
        """Return a keep mask [B, N] that is exact up to each image's first `topk` kept boxes."""
        scores = torch.arange(boxes.shape[1], 0, -1, dtype=boxes.dtype, device=boxes.device)
        keep_mask = torch.zeros_like(valid)

        def suppress_image(index: int) -> None:
            keep_mask[index].scatter_(0, ops.nms(boxes[index], scores, self.iou_threshold), True)

        # NMS is quadratic in its input, so one call per image keeps it linear in the batch. Its
        # CUDA kernel scans the boxes in a single thread block, so the calls run concurrently.
        run_on_streams(suppress_image, range(len(boxes)), boxes.device)
        return keep_mask & valid
