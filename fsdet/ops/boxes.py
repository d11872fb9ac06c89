"""Box arithmetic over any leading dimensions. Always in fp32: bf16 is 16 px coarse at 3,500."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

MAX_SIZE_DELTA = math.log(1000 / 16)


def pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoU [..., M, N] of boxes [..., M, 4] with boxes [..., N, 4]; 0 for empty boxes."""
    # Results take the memory layout of the first operand, so N is their contiguous axis.
    rows, columns = first.mT.unsqueeze(-1), second.mT.contiguous().unsqueeze(-2)
    row_starts, row_ends = rows.chunk(2, dim=-3)  # [..., 2, M, 1]
    column_starts, column_ends = columns.chunk(2, dim=-3)  # [..., 2, 1, N]
    extents = torch.minimum(column_ends, row_ends).sub_(torch.maximum(column_starts, row_starts))
    width, height = extents.clamp_(min=0).unbind(-3)
    intersection = width * height
    union = compute_areas(first).unsqueeze(-1) + compute_areas(second).unsqueeze(-2) - intersection
    return intersection.div_(union.clamp_(min=1e-12))


def compute_giou_loss(boxes: Tensor, targets: Tensor, epsilon: float = 1e-7) -> Tensor:
    """Return 1 − GIoU [...] (Rezatofighi et al., 2019) of `boxes` and `targets`, both [..., 4].

    torchvision's version indexes by masks, which synchronizes the host with a GPU.
    """
    lower, upper = torch.minimum(boxes, targets), torch.maximum(boxes, targets)
    width, height = (lower[..., 2:] - upper[..., :2]).relu().unbind(-1)
    intersection = width * height
    union = compute_areas(boxes) + compute_areas(targets) - intersection
    hull = compute_areas(torch.cat([lower[..., :2], upper[..., 2:]], dim=-1))
    return 1 - intersection / (union + epsilon) + (hull - union) / (hull + epsilon)


def compute_areas(boxes: Tensor) -> Tensor:
    """Return the areas [...] of `boxes` [..., 4]."""
    width, height = (boxes[..., 2:] - boxes[..., :2]).unbind(-1)
    return width * height


def clip_boxes(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Clip `boxes` [..., 4] to `image_sizes` [..., 2], which are width and height."""
    return torch.minimum(boxes.clamp(min=0), torch.cat([image_sizes, image_sizes], dim=-1))


def has_area(boxes: Tensor) -> Tensor:
    """Return which `boxes` [..., 4] are neither empty nor NaN, as [...] in bool."""
    return (boxes[..., 2:] > boxes[..., :2]).all(dim=-1)


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Select `indices` [B, K] from each image's `values` [B, N, D]. Returns [B, K, D]."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[-1]))


@dataclass(frozen=True)
class BoxCoder:
    """R-CNN's deltas (Girshick et al., 2014): a shift in box sizes and the log of a scale."""

    shift_weight: float
    scale_weight: float

    def encode(self, sources: Tensor, targets: Tensor) -> Tensor:
        """Return the deltas [..., 4] that move `sources` [..., 4] onto `targets` [..., 4]."""
        center, size = _to_center_and_size(sources)
        target_center, target_size = _to_center_and_size(targets)
        shift = self.shift_weight * (target_center - center) / size
        return torch.cat([shift, self.scale_weight * (target_size / size).log()], dim=-1)

    def decode(self, sources: Tensor, deltas: Tensor) -> Tensor:
        """Apply `deltas` [..., 4] to `sources` [..., 4]. Returns boxes [..., 4]."""
        center, size = _to_center_and_size(sources)
        shift, scale = deltas.float().chunk(2, dim=-1)
        center = center.addcmul(shift, size, value=1 / self.shift_weight)
        size = size * (scale / self.scale_weight).clamp(max=MAX_SIZE_DELTA).exp()
        return torch.cat([center.sub(size, alpha=0.5), center.add(size, alpha=0.5)], dim=-1)


def _to_center_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2].add(size, alpha=0.5), size
