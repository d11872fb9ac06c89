"""Class-agnostic features of how far the patches that are similar to each patch extend."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdet.detectors.dinov2.grid import get_grid_shape

# The distances beyond which a mask's mass is summed, as fractions of the grid size.
DISTANCES = (0.01, 0.04, 0.08, 0.14, 0.23, 0.35, 0.5, 0.7)
VALUES_PER_MASK = 4 * len(DISTANCES) + 1
MASK_STRIDE = 2  # in patches; at a stride of 1, the masks would be four times as large


class Extents(nn.Module):
    """Describes `mask_count` soft masks per patch, on grids of about `grid_size` patches a side.

    A mask covers the locations that are near the patch, and similar to it in key and in class.
    In the shapes, G is the longest possible side, T is G / MASK_STRIDE and D is the number of
    DISTANCES. A grid of H × W patches uses the first rows and columns of each table.
    """

    position_encoding: Tensor  # [G, G, 4]; the dot product of two decreases with their distance
    # [G, T, 2 D], the fraction of each mask row or column beyond each distance, in both directions
    distance_bins: Tensor

    def __init__(self, mask_count: int, grid_size: int) -> None:
        super().__init__()
        key_weights = torch.full((mask_count,), 10.0)
        class_weights = torch.full((mask_count,), 3.0)
        position_weights = torch.logspace(0.5, 1.5, mask_count)
        initial_weights = torch.stack([key_weights, class_weights, position_weights], dim=1)
        # Dividing the logarithms by 5 raises their effective learning rate.
        self.weights = nn.Parameter(initial_weights.log() / 5)
        self.thresholds = nn.Parameter(torch.full((mask_count,), 0.5))

        patch_indices = torch.arange(2 * grid_size)
        coordinates = torch.cartesian_prod(patch_indices, patch_indices)
        angles = coordinates.view(2 * grid_size, -1, 2) * (math.pi / grid_size)
        position_encoding = torch.cat([angles.cos(), angles.sin()], dim=2)
        self.position_encoding = nn.Buffer(position_encoding, persistent=False)

        mask_centers = (torch.arange(2 * grid_size // MASK_STRIDE) + 0.5) * MASK_STRIDE
        patch_centers = patch_indices[:, None] + 0.5
        offsets = (mask_centers - patch_centers)[..., None] / grid_size
        distances = torch.tensor(DISTANCES)
        excess = torch.cat([offsets - distances, -offsets - distances], dim=2)
        distance_bins = (excess * (grid_size // MASK_STRIDE) + 0.5).clamp(0, 1)
        self.distance_bins = nn.Buffer(distance_bins, persistent=False)

    def forward(self, keys: Sequence[Tensor], class_scores: Tensor) -> Tensor:
        """Return each mask's extent in four directions and its area, [B, H, W, M × 33].

        `keys` are M unit-length tensors [B, H, W, K], and `class_scores` is [B, H, W, classes].
        """
        dtype = keys[0].dtype
        height, width = shape = get_grid_shape(class_scores)
        mask_shape = height // MASK_STRIDE, width // MASK_STRIDE
        positions = self.position_encoding[:height, :width].expand(len(class_scores), -1, -1, -1)
        row_bins = self.distance_bins[:height, : mask_shape[0]]
        column_bins = self.distance_bins[:width, : mask_shape[1]]
        sqrt_scores = class_scores.sqrt()
        ones = torch.ones_like(class_scores[..., :1])
        shared_key = _downsample(torch.cat([sqrt_scores, positions, ones], dim=3).to(dtype))
        axis_one_hot = _build_axis_one_hot(*mask_shape, class_scores.device).to(dtype)
        outputs = []
        for key, log_weights, threshold in zip(keys, self.weights, self.thresholds, strict=True):
            key_weight, class_weight, position_weight = (5 * log_weights).exp()
            bias = -key_weight * threshold - 2 * position_weight
            # One matrix product sums the three weighted similarities and the bias.
            query_parts = [sqrt_scores * class_weight, positions * position_weight, ones * bias]
            query_suffix = torch.cat(query_parts, dim=3).to(dtype)
            query = torch.cat([key * key_weight.to(dtype), query_suffix], dim=3).flatten(1, 2)
            mask_keys = torch.cat([_downsample(key), shared_key], dim=2)
            masks = (query @ mask_keys.mT).sigmoid()
            profiles = torch.unflatten((masks @ axis_one_hot).float(), 1, shape)
            row_sums, column_sums = profiles.split(mask_shape, dim=3)
            area = row_sums.sum(dim=3, keepdim=True) + 0.1
            vertical = torch.einsum("byxo,yof->byxf", row_sums / area, row_bins)
            horizontal = torch.einsum("byxo,xof->byxf", column_sums / area, column_bins)
            outputs += [4 * vertical, 4 * horizontal, (area * MASK_STRIDE**2).log() / 2 - 1]
        return torch.cat(outputs, dim=3)


def _build_axis_one_hot(height: int, width: int, device: torch.device) -> Tensor:
    """Return the one-hot row and column [h × w, h + w] of each location of `height` × `width`."""
    rows = torch.eye(height, device=device)[:, None].expand(-1, width, -1)
    columns = torch.eye(width, device=device).expand(height, -1, -1)
    return torch.cat([rows, columns], dim=2).flatten(0, 1)


def _downsample(maps: Tensor) -> Tensor:
    """Average-pool `maps` [B, H, W, C] by MASK_STRIDE, and flatten them to [B, locations, C]."""
    pooled = functional.avg_pool2d(maps.permute(0, 3, 1, 2), MASK_STRIDE)
    return pooled.permute(0, 2, 3, 1).flatten(1, 2)
