"""The box head, which regresses a box and its quality at each patch."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdet.detectors.dinov2.config import DINOv2Config
from fsdet.detectors.dinov2.extents import VALUES_PER_MASK, Extents
from fsdet.detectors.dinov2.grid import compute_patch_centers, get_grid_shape
from fsdet.detectors.dinov2.projection import APPEARANCE_CHANNELS, FeatureProjection
from fsdet.detectors.dinov2.refinement import RefinementHead


class DenseBoxes(NamedTuple):
    """The box head's outputs for N = H × W patches."""

    boxes: Tensor  # [B, N, 4] in grid units
    quality: Tensor  # [B, N] the logit of the box's IoU with the patch's object
    hidden: Tensor  # [B, H, W, head_channels]
    appearance: Tensor  # [B, H, W, 32 L]
    keys: list[Tensor]  # L of [B, H, W, K]
    maps: Tensor  # the input


class BoxHead(nn.Module):
    """No weight is class-specific, so a novel class needs only its prototype."""

    def __init__(self, architecture: DINOv2Config) -> None:
        super().__init__()
        channels = architecture.head_channels
        layer_count = len(architecture.read_layers)
        self.has_class_input = architecture.class_input
        # Per layer: the appearance, 4 neighbor similarities and the extents. Then 4 class scores.
        layer_channels = APPEARANCE_CHANNELS + 4 + VALUES_PER_MASK * architecture.extents
        in_channels = layer_count * layer_channels + 4 * architecture.class_input
        # The attributes' names are tensor names in saved models.
        self.reading = FeatureProjection(layer_count, architecture.channels)
        self.extents = Extents(layer_count, architecture.grid) if architecture.extents else None
        self.entry = nn.Conv2d(in_channels, channels, 1)
        self.tower = nn.ModuleList(
            nn.Conv2d(channels, channels, 3, padding=dilation, dilation=dilation)
            for dilation in architecture.head_dilations
        )
        self.exit = nn.Linear(channels, 5)  # 4 log-distances to the edges, and the quality logit
        with torch.no_grad():
            self.exit.weight /= 10
            self.exit.bias.copy_(torch.tensor([1, 1, 1, 1, -3]))
        self.refinement = None
        if architecture.refinement:
            refinement_channels = channels + layer_count * APPEARANCE_CHANNELS
            self.refinement = RefinementHead(refinement_channels, layer_count, architecture.pixels)

    def forward(self, maps: Tensor, class_scores: Tensor) -> DenseBoxes:
        """Predict a box at each patch of the features `maps` [B, H, W, L × C].

        `class_scores` [B, N, classes] are the patches' class probabilities without the background.
        """
        shape = get_grid_shape(maps)
        class_scores = torch.unflatten(class_scores, 1, shape)
        if not self.has_class_input:
            class_scores = torch.zeros_like(class_scores[..., :1])
        keys, appearance = self.reading(maps)
        inputs = [self.extents(keys, class_scores)] if self.extents else []
        if self.has_class_input:
            inputs.append(_describe_class_scores(class_scores))
        inputs += [appearance / 2, *map(_compute_neighbor_similarity, keys)]
        hidden = torch.cat([tensor.to(maps.dtype) for tensor in inputs], dim=3)
        hidden = _apply_conv(self.entry, hidden)
        for layer in self.tower:
            normalized = functional.layer_norm(hidden, hidden.shape[3:])
            hidden = hidden + _apply_conv(layer, normalized.relu())
        hidden = functional.layer_norm(hidden.float(), hidden.shape[3:]).relu()
        log_distances, quality = self.exit(hidden).flatten(1, 2).split([4, 1], dim=2)
        left_top, right_bottom = log_distances.clamp(max=6).exp().chunk(2, dim=2)
        centers = compute_patch_centers(shape, maps.device)
        boxes = torch.cat([centers - left_top, centers + right_bottom], dim=2)
        return DenseBoxes(boxes, quality.squeeze(2), hidden, appearance, keys, maps)

    def refine_boxes(
        self, dense: DenseBoxes, boxes: Tensor, patch_indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run the second stage on `boxes` [B, R, 4] from the patches at `patch_indices` [B, R].

        Returns the refined boxes, and their IoU logits [B, R].
        """
        assert self.refinement is not None
        features = torch.cat([dense.hidden, dense.appearance.float() / 2], dim=3)
        refined, iou_logits = self.refinement(
            features, dense.keys, dense.maps, boxes, patch_indices
        )
        return refined, iou_logits


def _describe_class_scores(class_scores: Tensor) -> Tensor:
    """Map `class_scores` [B, H, W, classes] to 4 values per patch that name no class."""
    foreground_score = class_scores.sum(dim=3)
    max_score = class_scores.amax(dim=3)
    values = [
        2 * foreground_score,
        2 * max_score,
        (max_score + 1e-4).log() / 4 + 1,
        (1.001 - foreground_score).log() / 4,
    ]
    return torch.stack(values, dim=3)


def _compute_neighbor_similarity(keys: Tensor) -> Tensor:
    """Map `keys` [B, H, W, K] to similarities [B, H, W, 4], which are low at an object's edge."""
    horizontal = (keys[:, :, 1:] * keys[:, :, :-1]).sum(dim=3) - 0.6
    vertical = (keys[:, 1:] * keys[:, :-1]).sum(dim=3) - 0.6
    right = functional.pad(horizontal, (0, 1))
    left = functional.pad(horizontal, (1, 0))
    below = functional.pad(vertical, (0, 0, 0, 1))
    above = functional.pad(vertical, (0, 0, 1, 0))
    return 4 * torch.stack([right, left, below, above], dim=3)


def _apply_conv(layer: nn.Module, maps: Tensor) -> Tensor:
    """Apply `layer` to `maps` [B, H, W, I] in their dtype, and return [B, H, W, O]."""
    assert isinstance(layer, nn.Conv2d)
    weight, bias = (parameter.to(maps.dtype) for parameter in layer.parameters())
    channels_first = maps.permute(0, 3, 1, 2)
    convolved = functional.conv2d(channels_first, weight, bias, 1, layer.padding, layer.dilation)
    return convolved.permute(0, 2, 3, 1)
