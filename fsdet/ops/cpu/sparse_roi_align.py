"""RoIAlign as a sparse matrix over the locations of one feature map.

Each bin is a weighted mean of locations. So pooling commutes with a 1×1 convolution, and bins that
are never read need not be computed.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fsdet.ops.roi_align import ROIPooler, compute_bin_weights
from fsdet.structures.image_list import ImageList


class SparseROIPooler(ROIPooler):
    def forward(self, features: Tensor, boxes: Tensor, images: ImageList) -> Tensor:
        pooled = []
        for feature_map, image_boxes in zip(
            images.unpad_features(features, self.stride), boxes, strict=True
        ):
            locations = feature_map[0].permute(1, 2, 0)
            height, width, _ = locations.shape
            pool = SparseROIAlign(
                image_boxes / self.stride, height, width, self.output_size, self.bin_step
            )
            pooled.append(pool(locations).permute(2, 3, 0, 1))
        return torch.cat(pooled)


class SparseROIAlign:
    """Pools each `bin_step`th of `bins` × `bins` bins of `boxes` [R, 4], given in locations."""

    def __init__(self, boxes: Tensor, height: int, width: int, bins: int, bin_step: int) -> None:
        x1, y1, x2, y2 = boxes.unbind(dim=1)
        y_weights = compute_bin_weights(y1, y2, height - 1, height, bins, bin_step)
        x_weights = compute_bin_weights(x1, x2, width - 1, width, bins, bin_step)
        self.matrix = _build_matrix(y_weights, x_weights)
        self.output_shape = (len(y_weights), len(x_weights), len(boxes), -1)

    def __call__(self, locations: Tensor) -> Tensor:
        """Map `locations` [height, width, C] to bins [S, S, R, C]."""
        if not locations.requires_grad:  # fvcore cannot trace a custom function
            return self.matrix.multiply(locations.flatten(0, 1)).view(self.output_shape)
        pooled: Tensor = _SparseProduct.apply(self.matrix, locations.flatten(0, 1))
        return pooled.view(self.output_shape)


@dataclass(frozen=True)
class _SparseMatrix:
    """Entries in coordinate format, sorted by row."""

    rows: Tensor
    columns: Tensor
    values: Tensor
    shape: tuple[int, int]

    def multiply(self, dense: Tensor) -> Tensor:
        row_offsets = torch.searchsorted(self.rows, torch.arange(self.shape[0]))
        return functional.embedding_bag(
            self.columns,
            dense.detach().contiguous(),
            row_offsets,
            mode="sum",
            per_sample_weights=self.values.to(dense.dtype),
        )

    def transpose(self) -> "_SparseMatrix":
        columns, order = self.columns.sort(stable=True)
        return _SparseMatrix(columns, self.rows[order], self.values[order], self.shape[::-1])


def _build_matrix(y_weights: Tensor, x_weights: Tensor) -> _SparseMatrix:
    """Return the outer products [S × S × R, h × w] of weights [S, R, h] and [S, R, w]."""
    # A bin's nonzero weights form one rectangle.
    tops, heights = (y_weights > 0).byte().argmax(dim=2), (y_weights > 0).sum(dim=2)
    lefts, widths = (x_weights > 0).byte().argmax(dim=2), (x_weights > 0).sum(dim=2)
    entry_counts = (heights[:, None] * widths).flatten()
    rows = torch.repeat_interleave(entry_counts)
    offsets_in_row = torch.arange(len(rows)) - (entry_counts.cumsum(0) - entry_counts)[rows]
    # For each entry, its index into the S × R rows of `y_weights` and of `x_weights`.
    bin_indices = torch.arange(tops.numel()).view_as(tops)
    y_bins, x_bins = torch.broadcast_tensors(bin_indices[:, None], bin_indices)
    y_bins, x_bins = y_bins.flatten()[rows], x_bins.flatten()[rows]
    entry_widths = widths.flatten()[x_bins]
    y = tops.flatten()[y_bins] + offsets_in_row // entry_widths
    x = lefts.flatten()[x_bins] + offsets_in_row % entry_widths
    values = y_weights.flatten(0, 1)[y_bins, y] * x_weights.flatten(0, 1)[x_bins, x]
    height, width = y_weights.shape[2], x_weights.shape[2]
    return _SparseMatrix(rows, y * width + x, values, (len(entry_counts), height * width))


class _SparseProduct(torch.autograd.Function):
    """The backward pass of `embedding_bag` is slow, and accumulates in the input's dtype."""

    @staticmethod
    def forward(context: Any, matrix: _SparseMatrix, dense: Tensor) -> Tensor:
        context.matrix = matrix
        return matrix.multiply(dense)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, context.matrix.transpose().multiply(gradient)
