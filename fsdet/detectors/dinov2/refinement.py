"""The class-agnostic second stage, which moves each edge of a proposal and predicts its IoU.

It sees a window around the proposal at one resolution whatever the proposal's size, so large
objects also teach it small ones.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdet.detectors.dinov2.grid import compute_centerness, get_grid_shape
from fsdet.detectors.dinov2.pixels import PIXELS_PER_SIDE, unpack_pixels
from fsdet.detectors.dinov2.projection import l2_normalize
from fsdet.ops.boxes import gather_rows

WINDOW_BINS = 14  # along each side
WINDOW_SCALE = 1.5  # a window's side is this times the proposal's, plus WINDOW_MARGIN patches
WINDOW_MARGIN = 1.5
UPSAMPLING = 2  # of the fine features, which have a stride of 7 pixels
FINE_CHANNELS = 16
STEM_CHANNELS = 16
CHANNELS = 24
DILATIONS = (1, 2, 1)
IOU_POOLING = 2
EDGE_PRIOR = 0.25  # the fall of an edge's logit with its squared distance, in bins, to the proposal


class RefinementHead(nn.Module):
    """Refines boxes, given `in_channels` per patch and the keys of `layer_count` layers.

    With `pixels`, it also reads the image. In the shapes, S is WINDOW_BINS.
    """

    def __init__(self, in_channels: int, layer_count: int, pixels: bool) -> None:
        super().__init__()
        self.upsample = nn.Linear(in_channels, UPSAMPLING**2 * FINE_CHANNELS)
        self.stem = None
        if pixels:
            self.stem = nn.Sequential(
                nn.Conv2d(4, STEM_CHANNELS, 4, stride=2, padding=1), nn.ReLU()
            )
        # Two similarities per layer, and the distance to each of the proposal's four edges.
        self.entry = nn.Conv2d(
            FINE_CHANNELS + 2 * layer_count + 4 + STEM_CHANNELS * pixels, CHANNELS, 1
        )
        self.tower = nn.ModuleList(
            nn.Conv2d(CHANNELS, CHANNELS, 3, padding=dilation, dilation=dilation)
            for dilation in DILATIONS
        )
        self.edges = nn.Linear(CHANNELS, 4)
        self.iou = nn.Sequential(
            nn.Linear(CHANNELS * (WINDOW_BINS // IOU_POOLING) ** 2, 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(
        self,
        features: Tensor,
        keys: Sequence[Tensor],
        maps: Tensor,
        boxes: Tensor,
        patch_indices: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the refined `boxes` [B, R, 4] in grid units, and their IoU logits [B, R].

        `features` is [B, H, W, I], and `keys` are L unit-length tensors [B, H, W, K].
        Only the pixels of `maps` [B, H, W, C] are read. `patch_indices` [B, R] are the patches
        that proposed the boxes. It computes in fp32.
        """
        centers, sizes = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
        bin_sizes = (WINDOW_SCALE * sizes + WINDOW_MARGIN) / WINDOW_BINS  # [B, R, 2]
        offsets = torch.arange(WINDOW_BINS, device=boxes.device) - (WINDOW_BINS - 1) / 2
        bin_centers = centers[..., None] + bin_sizes[..., None] * offsets  # [B, R, 2, S]
        edge_offsets = _compute_edge_offsets(boxes, bin_centers, bin_sizes)  # [B, R, S, S, 4]
        similarities = _compute_similarities(keys, boxes, patch_indices)
        inputs = [
            self._pool_fine_features(features.float(), bin_centers, bin_sizes),
            _pool_per_box(similarities, bin_centers, bin_sizes),
            edge_offsets / 6,
        ]
        if self.stem is not None:
            colors = self.stem(_pool_colors(unpack_pixels(maps).float(), centers, bin_sizes))
            inputs.append(colors.permute(0, 2, 3, 1).unflatten(0, patch_indices.shape))
        hidden = self.entry(torch.cat(inputs, dim=4).flatten(0, 1).permute(0, 3, 1, 2))
        for layer in self.tower:
            hidden = hidden + layer(hidden.relu())
        hidden = hidden.relu()

        # Each edge is the expected coordinate under a softmax over the window's bins.
        edge_logits = self.edges(hidden.permute(0, 2, 3, 1)).view_as(edge_offsets)
        edge_logits = edge_logits - EDGE_PRIOR * edge_offsets.square()
        probabilities = edge_logits.flatten(2, 3).softmax(dim=2)
        shifts = (probabilities * edge_offsets.flatten(2, 3)).sum(dim=2)
        moved = boxes + shifts * bin_sizes.repeat(1, 1, 2)
        top_left, bottom_right = moved.chunk(2, dim=2)
        refined = torch.cat([top_left, torch.maximum(bottom_right, top_left + 0.01)], dim=2)
        iou_logits = self.iou(functional.avg_pool2d(hidden, IOU_POOLING).flatten(1))
        return refined, iou_logits.view_as(patch_indices)

    def _pool_fine_features(
        self, features: Tensor, bin_centers: Tensor, bin_sizes: Tensor
    ) -> Tensor:
        """Decode each patch of `features` into its quarters, and pool those to [B, R, S, S, F]."""
        height, width = get_grid_shape(features)
        quarters = self.upsample(features).unflatten(3, (UPSAMPLING, UPSAMPLING, FINE_CHANNELS))
        fine = quarters.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)  # [B, F, 2 H, 2 W]
        horizontal, vertical = _compute_bin_weights(
            UPSAMPLING * bin_centers,
            UPSAMPLING * bin_sizes,
            UPSAMPLING * height,
            UPSAMPLING * width,
        )
        return _pool_windows(fine, horizontal, vertical).transpose(3, 4)


def _pool_windows(maps: Tensor, horizontal: Tensor, vertical: Tensor) -> Tensor:
    """Pool `maps` [B, C, h, w] by `horizontal` [B, R, X, w] and `vertical` [B, R, Y, h].

    Returns [B, R, Y, C, X]. In that order, the large intermediate tensor needs no transposition.
    """
    _, box_count, bin_count, _ = vertical.shape
    rows = vertical.flatten(1, 2) @ maps.transpose(1, 2).flatten(2)  # [B, R × Y, C × w]
    rows = rows.reshape(len(maps), box_count, -1, maps.shape[3])
    return torch.unflatten(rows @ horizontal.mT, 2, (bin_count, -1))


def _pool_colors(pixels: Tensor, centers: Tensor, bin_sizes: Tensor) -> Tensor:
    """Pool `pixels` [B, 3, h, w] at twice the bins' resolution, to [B × R, 4, 2 S, 2 S].

    The channels are the difference from the color at the window's center and its length, in units
    of the window's contrast, so that they describe no object's color.
    """
    offsets = torch.arange(2 * WINDOW_BINS, device=centers.device) - (2 * WINDOW_BINS - 1) / 2
    half_bins = PIXELS_PER_SIDE * bin_sizes / 2
    points = PIXELS_PER_SIDE * centers[..., None] + half_bins[..., None] * offsets
    horizontal, vertical = _compute_bin_weights(points, half_bins, *pixels.shape[2:])
    row_coverage, column_coverage = vertical.sum(dim=3), horizontal.sum(dim=3)
    windows = _pool_windows(pixels, horizontal, vertical).transpose(2, 3).flatten(0, 1)
    coverage = (row_coverage[..., None] * column_coverage[:, :, None]).flatten(0, 1)[:, None]
    center = slice(WINDOW_BINS - 3, WINDOW_BINS + 3)
    center_color = windows[..., center, center].mean(dim=(2, 3), keepdim=True)
    center_coverage = coverage[..., center, center].mean(dim=(2, 3), keepdim=True)
    differences = windows - coverage * center_color / center_coverage.clamp(min=0.01)
    energy = differences.square().mean(dim=1, keepdim=True)
    contrast = energy.mean(dim=(2, 3), keepdim=True).sqrt() + 0.02
    return torch.cat([differences, energy.sqrt()], dim=1) * (2 / contrast)


def _compute_edge_offsets(boxes: Tensor, bin_centers: Tensor, bin_sizes: Tensor) -> Tensor:
    """Return each bin's signed distance [B, R, S, S, 4], in bins, from each edge of `boxes`."""
    distances = bin_centers.repeat(1, 1, 2, 1) - boxes[..., None]
    left, top, right, bottom = (distances / bin_sizes.repeat(1, 1, 2)[..., None]).unbind(dim=2)
    planes = left[:, :, None], top[..., None], right[:, :, None], bottom[..., None]
    return torch.stack(torch.broadcast_tensors(*planes), dim=4)


def _compute_similarities(keys: Sequence[Tensor], boxes: Tensor, patch_indices: Tensor) -> Tensor:
    """Compare `keys` with each box's source patch and its center. Returns [B, R, 2 L, H, W]."""
    shape = get_grid_shape(keys[0])
    center_weights = compute_centerness(boxes, shape) ** 3
    similarities = []
    for layer_keys in keys:
        rows = layer_keys.flatten(1, 2).float()
        for queries in (gather_rows(rows, patch_indices), l2_normalize(center_weights @ rows)):
            similarities.append(queries @ rows.mT)
    return 2 * torch.unflatten(torch.stack(similarities, dim=2), 3, shape)


def _pool_per_box(maps: Tensor, bin_centers: Tensor, bin_sizes: Tensor) -> Tensor:
    """Pool each box's `maps` [B, R, C, H, W] to [B, R, S, S, C]."""
    horizontal, vertical = _compute_bin_weights(bin_centers, bin_sizes, *maps.shape[3:])
    pooled_columns = torch.einsum("brchw,brxw->brchx", maps, horizontal)
    return torch.einsum("bryh,brchx->bryxc", vertical, pooled_columns)


def _compute_bin_weights(
    bin_centers: Tensor, bin_sizes: Tensor, height: int, width: int
) -> tuple[Tensor, Tensor]:
    """Return antialiased bilinear weights [B, R, S, `width`] and [B, R, S, `height`].

    Unlike RoIAlign's, they fall to zero outside the map, which shows where the image ends.
    """
    weights = []
    for axis, length in enumerate((width, height)):
        locations = torch.arange(length, device=bin_centers.device) + 0.5
        radii = bin_sizes[:, :, axis, None, None].clamp(min=1)
        distances = (bin_centers[:, :, axis, :, None] - locations).abs()
        weights.append((1 - distances / radii).relu() / radii)
    return weights[0], weights[1]
