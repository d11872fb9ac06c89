"""Aligned RoIAlign (He et al., 2017) with adaptive sampling, on a padded batch."""

import math

import torch
from torch import Tensor, nn
from torchvision.ops import roi_align

from fsdet.structures.image_list import ImageList

# Above this many bins × locations per box, sampling bounds the memory. The limit is not tuned.
MAX_MATRIX_ENTRIES_PER_BOX = 2**17


class ROIPooler(nn.Module):
    """Pools `output_size` × `output_size` bins per box from a feature map at `stride`.

    It returns each `bin_step`th bin of a row and of a column, S × S in all.
    """

    cpu_class = "fsdet.ops.cpu.sparse_roi_align:SparseROIPooler"

    def __init__(self, output_size: int, stride: int, bin_step: int = 1) -> None:
        super().__init__()
        self.output_size, self.stride, self.bin_step = output_size, stride, bin_step

    def forward(self, features: Tensor, boxes: Tensor, images: ImageList) -> Tensor:
        """Pool `boxes` [B, R, 4], which lie inside `images`, from `features` [B, C, h, w].

        Returns [B × R, C, S, S] in the dtype of `features`.
        """
        bin_count = math.ceil(self.output_size / self.bin_step) ** 2
        location_count = features.shape[2] * features.shape[3]
        if torch.compiler.is_exporting() or bin_count * location_count > MAX_MATRIX_ENTRIES_PER_BOX:
            return self.pool_by_sampling(features, boxes, images)
        return self.pool_by_matrix(features, boxes, images)

    def pool_by_matrix(self, features: Tensor, boxes: Tensor, images: ImageList) -> Tensor:
        """Pool with a matrix product per image: on tensor cores, and with no atomic sums."""
        _, channels, height, width = features.shape
        starts, ends = (boxes / self.stride).mT.chunk(2, dim=1)  # [B, 2, R], x first
        last_indices = ((images.sizes - 1) // self.stride)[:, :, None, None, None]
        weights = compute_bin_weights(
            starts, ends, last_indices, max(height, width), self.output_size, self.bin_step
        ).transpose(2, 3)  # [B, 2, R, S, max(h, w)]
        weights = weights.to(features.dtype, memory_format=torch.contiguous_format, copy=True)
        x_weights, y_weights = weights[:, 0, ..., :width], weights[:, 1, ..., :height]
        matrix = y_weights[:, :, :, None, :, None] * x_weights[:, :, None, :, None, :]
        pooled = matrix.view(len(boxes), -1, height * width) @ features.flatten(2).mT
        size = y_weights.shape[2]
        return pooled.view(-1, size, size, channels).permute(0, 3, 1, 2)

    def pool_by_sampling(self, features: Tensor, boxes: Tensor, images: ImageList) -> Tensor:
        """Pool with torchvision's operator, whose memory does not grow with the feature map."""
        # torchvision's kernel takes boxes and features in one dtype, and boxes need fp32.
        fp32_features = features.to(torch.float32, memory_format=torch.contiguous_format)
        if images.is_padded:
            fp32_features = _replicate_border(fp32_features, (images.sizes - 1) // self.stride)
        image_indices = torch.arange(len(boxes), dtype=boxes.dtype, device=boxes.device)
        image_indices = image_indices[:, None, None].expand(-1, boxes.shape[1], 1)
        rois = torch.cat([image_indices, boxes], dim=2).flatten(0, 1)
        pooled: Tensor = roi_align(
            fp32_features, rois, self.output_size, 1 / self.stride, aligned=True
        )
        pooled = pooled[:, :, :: self.bin_step, :: self.bin_step]
        return pooled.to(features.dtype, memory_format=torch.channels_last, copy=True)


def _replicate_border(features: Tensor, last_locations: Tensor) -> Tensor:
    """Extend each image beyond its `last_locations` [B, 2], x first, in `features` [B, C, h, w].

    RoIAlign clamps its sampling points to the border of an unpadded map; this gives equal values.
    """
    _, channels, height, width = features.shape
    coordinates = torch.arange(max(height, width), device=features.device)
    x, y = coordinates.minimum(last_locations[:, :, None]).unbind(dim=1)
    indices = x[:, None, :width].add(y[:, :height, None], alpha=width).flatten(1)
    return (
        features.flatten(2).gather(2, indices[:, None].expand(-1, channels, -1)).view_as(features)
    )


def compute_bin_weights(
    starts: Tensor, ends: Tensor, last_index: int | Tensor, length: int, bins: int, bin_step: int
) -> Tensor:
    """Express RoIAlign along one axis of a feature map with `length` locations as a matrix.

    `starts` and `ends` [..., R] are the boxes' edges in locations. Sampling points are clamped to
    `last_index`, a number or [..., 1, 1, 1]. Returns the weight of each location in each
    `bin_step`th of the `bins`, [..., S, R, length].
    """
    indices = torch.arange(max(length, bins), device=starts.device)
    bin_sizes = ((ends - starts) / bins)[..., None, :, None]
    point_counts = bin_sizes.ceil().clamp(min=1)
    point_indices = indices[: math.ceil(length / bins)]
    offsets = indices[:bins:bin_step, None, None] + (point_indices + 0.5) / point_counts
    points = torch.addcmul(starts[..., None, :, None] - 0.5, offsets, bin_sizes)
    points = points.clamp(min=0).clamp_max(last_index)
    point_weights = (point_indices < point_counts) / point_counts
    lower_indices = points.long()
    upper_weights = (points - lower_indices) * point_weights
    weights = points.new_zeros(*points.shape[:-1], length + 1)
    weights.scatter_add_(-1, lower_indices, point_weights - upper_weights)
    weights[..., 1:].scatter_add_(-1, lower_indices, upper_weights)
    return weights[..., :length]
