"""The region proposal network of Faster R-CNN (Ren et al., 2015)."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdet.detectors.faster_rcnn.config import FasterRCNNConfig
from fsdet.detectors.faster_rcnn.losses import ANCHOR_CODER, compute_rpn_losses, sample_anchors
from fsdet.modeling.backbones.resnet import RES4_STRIDE
from fsdet.ops.boxes import clip_boxes, gather_rows, has_area
from fsdet.ops.nms import ProposalNMS
from fsdet.structures.batch import Batch
from fsdet.structures.image_list import ImageList

NMS_THRESHOLD = 0.7


class Proposals(NamedTuple):
    boxes: Tensor  # [B, R, 4] by descending objectness
    valid: Tensor  # [B, R] false for the slots that an image cannot fill
    losses: dict[str, Tensor]  # per image, [B]; empty without targets


class RPN(nn.Module):
    """Predicts an objectness logit and box deltas for A anchors at each location of res4."""

    cpu_class = "fsdet.detectors.faster_rcnn.cpu_modules:CpuRPN"
    cell_anchors: Tensor  # [A, 4] around the origin
    linear = staticmethod(functional.linear)

    def __init__(self, in_channels: int, config: FasterRCNNConfig) -> None:
        super().__init__()
        self.batch_size_per_image = config.sampled_anchors
        # Size-major and unrounded, as detectron2's weights expect; torchvision's are neither.
        half_sizes = torch.tensor(
            [
                (size / ratio**0.5 / 2, size * ratio**0.5 / 2)
                for size in config.anchor_sizes
                for ratio in config.anchor_ratios
            ]
        )
        cell_anchors = torch.cat([-half_sizes, half_sizes], dim=1)
        self.register_buffer("cell_anchors", cell_anchors, persistent=False)
        self.conv = nn.Conv2d(in_channels, in_channels, 3, padding=1)
        self.conv.weight.data = self.conv.weight.data.to(memory_format=torch.channels_last)
        self.objectness_logits = nn.Conv2d(in_channels, len(cell_anchors), 1)
        self.anchor_deltas = nn.Conv2d(in_channels, len(cell_anchors) * 4, 1)
        self.nms = ProposalNMS(NMS_THRESHOLD)

    def forward(
        self,
        features: Mapping[str, Tensor],
        images: ImageList,
        pre_nms_topk: int,
        post_nms_topk: int,
        targets: Batch | None = None,
    ) -> Proposals:
        """Propose `post_nms_topk` boxes per image from its `pre_nms_topk` best anchors.

        `features["res4"]` is [B, C, h, w]. With `targets`, the losses are computed too.
        """
        res4 = features["res4"]
        anchors = self.generate_anchors(*res4.shape[2:])[None]
        valid_locations = images.compute_valid_mask(res4, RES4_STRIDE)
        if valid_locations is None:
            valid_locations = torch.ones_like(res4[:, :1], dtype=torch.bool)
        else:
            res4 = res4 * valid_locations
        valid = valid_locations.flatten(1)[..., None].expand(-1, -1, len(self.cell_anchors))
        valid = valid.flatten(1)

        assert self.conv.bias is not None
        weight, bias = self.conv.weight.to(res4.dtype), self.conv.bias.to(res4.dtype)
        with torch.no_grad():
            hidden = self.convolve(res4, weight, bias, images)
            logits, deltas = self._predict(hidden.flatten(2).mT)
            logits = logits.flatten(1).masked_fill(~valid, -torch.inf)
            boxes, is_filled = self._select_proposals(
                anchors, logits, deltas.flatten(1, 2), images, pre_nms_topk, post_nms_topk
            )
        if targets is None:
            return Proposals(boxes, is_filled, {})
        sampled = sample_anchors(anchors, valid, targets, self.batch_size_per_image)
        logits, deltas = self._predict_sampled(res4, weight, bias, sampled.indices)
        losses = compute_rpn_losses(logits, deltas, sampled, self.batch_size_per_image)
        return Proposals(boxes, is_filled, losses)

    def generate_anchors(self, height: int, width: int) -> Tensor:
        """Return the anchors [height × width × A, 4] of a feature map, in row-major order."""
        rows, columns = (
            torch.arange(0, count * RES4_STRIDE, RES4_STRIDE, device=self.cell_anchors.device)
            for count in (height, width)
        )
        y, x = torch.meshgrid(rows, columns, indexing="ij")
        return (torch.stack([x, y, x, y], dim=-1)[:, :, None] + self.cell_anchors).flatten(0, 2)

    def convolve(self, res4: Tensor, weight: Tensor, bias: Tensor, images: ImageList) -> Tensor:
        """Apply the 3×3 convolution to `res4` [B, C, h, w], which is zero on the padding."""
        return functional.conv2d(res4, weight, bias, padding=1)

    def _predict(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Map [B, K, C] to logits [B, K, A] and deltas [B, K, A, 4]; in fp32, to avoid ties."""
        hidden = hidden.relu().float()
        logits, deltas = (
            functional.linear(hidden, layer.weight.flatten(1), layer.bias)
            for layer in (self.objectness_logits, self.anchor_deltas)
        )
        return logits, deltas.unflatten(2, (-1, 4))

    def _predict_sampled(
        self, res4: Tensor, weight: Tensor, bias: Tensor, indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Recompute the logits [B, K] and deltas [B, K, 4] of the anchors at `indices` [B, K].

        Only they have a loss, so the backward pass need not convolve the whole feature map.
        """
        anchor_count = len(self.cell_anchors)
        patches = _gather_patches(res4, indices // anchor_count)
        hidden = self.linear(patches, weight.permute(0, 2, 3, 1).flatten(1), bias)
        logits, deltas = self._predict(hidden)
        cell_indices = (indices % anchor_count)[..., None]
        delta_indices = cell_indices[..., None].expand(-1, -1, 1, 4)
        return logits.gather(2, cell_indices).squeeze(2), deltas.gather(2, delta_indices).squeeze(2)

    def _select_proposals(
        self,
        anchors: Tensor,
        logits: Tensor,
        deltas: Tensor,
        images: ImageList,
        pre_nms_topk: int,
        post_nms_topk: int,
    ) -> tuple[Tensor, Tensor]:
        """Return boxes [B, post_nms_topk, 4] and their valid mask, given [B, N] predictions."""
        topk = torch.sym_min(pre_nms_topk, torch.sym_int(logits.shape[1]))
        logits, indices = logits.topk(topk, dim=1)
        anchors = gather_rows(anchors.expand(len(indices), -1, -1), indices)
        boxes = ANCHOR_CODER.decode(anchors, gather_rows(deltas, indices))
        boxes = clip_boxes(boxes, images.sizes[:, None])
        valid = has_area(boxes) & (logits > -torch.inf)
        boxes = boxes.where(valid[..., None], 0)
        indices, valid = self.nms(boxes, valid, post_nms_topk)
        missing_count = post_nms_topk - indices.shape[1]
        boxes = functional.pad(gather_rows(boxes, indices), (0, 0, 0, missing_count))
        return boxes, functional.pad(valid, (0, missing_count))


def _gather_patches(features: Tensor, locations: Tensor) -> Tensor:
    """Return the 3×3 patches [B, K, 9 × C] of `features` [B, C, h, w] at `locations` [B, K]."""
    batch_size, channels, height, width = features.shape
    padded = functional.pad(features.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    padded_indices = torch.arange(padded.numel() // channels, device=features.device)
    windows = padded_indices.view(padded.shape[:3]).unfold(1, 3, 1).unfold(2, 3, 1)
    patch_indices = gather_rows(windows.reshape(batch_size, height * width, 9), locations)
    patches = padded.reshape(-1, channels).index_select(0, patch_indices.flatten())
    return patches.view(*locations.shape, 9 * channels)
