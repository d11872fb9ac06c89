"""The geometry of a grid of H × W patches. A box in grid units measures patches, not pixels."""

from typing import NamedTuple

import torch
from torch import Tensor


class GridShape(NamedTuple):
    height: int
    width: int


def get_grid_shape(maps: Tensor) -> GridShape:
    """Return the grid of `maps` [..., H, W, C]."""
    return GridShape(maps.shape[-3], maps.shape[-2])


def build_grid_size(shape: GridShape, device: torch.device) -> Tensor:
    """Return the width and height [2] of `shape`, without a copy from the host to `device`."""
    lengths = [torch.full((), length, device=device) for length in (shape.width, shape.height)]
    return torch.stack(lengths)


def unpack_features(features: Tensor, shape: GridShape) -> Tensor:
    """Return the maps [..., H, W, C] of `shape` in the cached `features` [..., G, G, C]."""
    rows = features.flatten(-3, -2)[..., : shape.height * shape.width, :]
    return torch.unflatten(rows, -2, shape)


def compute_patch_centers(shape: GridShape, device: torch.device) -> Tensor:
    """Return the x and y [H × W, 2] of each patch's center."""
    rows, columns = (torch.arange(length, device=device) + 0.5 for length in shape)
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=2).flatten(0, 1)


def compute_centerness(boxes: Tensor, shape: GridShape) -> Tensor:
    """Map `boxes` [..., 4] to weights [..., H × W] of the patches of `shape`.

    A weight is 1 at the box's center, and 0 on the patches that the box does not overlap.
    """
    left, top, right, bottom = boxes.split(1, dim=-1)
    horizontal = _compute_axis_centerness(left, right, shape.width)
    vertical = _compute_axis_centerness(top, bottom, shape.height)
    return (vertical[..., None] * horizontal[..., None, :]).flatten(-2)


def _compute_axis_centerness(low: Tensor, high: Tensor, length: int) -> Tensor:
    """Map the edges `low` and `high` [..., 1] to weights [..., `length`] along one axis."""
    coordinates = torch.arange(length, device=low.device)
    coverage = (torch.minimum(high, coordinates + 1) - torch.maximum(low, coordinates)).clamp(min=0)
    center_offsets = (2 * coordinates + 1 - low - high) / (high - low).clamp(min=2)
    return coverage * (-center_offsets.square()).exp()
