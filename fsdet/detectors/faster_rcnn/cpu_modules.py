"""Subclasses that run Faster R-CNN's modules on the kernels of `ops.cpu`.

They add no state, and they compute the same values up to rounding. A CPU is busy with one image, so
they skip the padding, which would only add work.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fsdet.detectors.faster_rcnn.box_predictor import BoxPredictor
from fsdet.detectors.faster_rcnn.roi_heads import Res5ROIHead
from fsdet.detectors.faster_rcnn.rpn import RPN
from fsdet.modeling.backbones.resnet import RES4_STRIDE, Block
from fsdet.ops.conv_bn import cache_fused_weights
from fsdet.ops.cpu.linear import apply_linear
from fsdet.ops.cpu.padding import pad_and_concatenate
from fsdet.ops.cpu.sparse_roi_align import SparseROIAlign
from fsdet.ops.cpu.spectral_convolution import apply_pointwise, apply_to_grids
from fsdet.structures.image_list import ImageList

ROIS_PER_CHUNK = 128  # keeps the activations in the CPU's cache


class CpuRPN(RPN):
    linear = staticmethod(apply_linear)

    def convolve(self, res4: Tensor, weight: Tensor, bias: Tensor, images: ImageList) -> Tensor:
        outputs = [
            functional.conv2d(feature_map, weight, bias, padding=1)
            for feature_map in images.unpad_features(res4, RES4_STRIDE)
        ]
        return pad_and_concatenate(outputs, *res4.shape[2:])


class CpuBoxPredictor(BoxPredictor):
    linear = staticmethod(apply_linear)


class CpuRes5ROIHead(Res5ROIHead):
    """Sparse RoIAlign and spectral convolutions, on chunks of RoIs laid out as [S, S, R, C]."""

    def forward(self, features: Mapping[str, Tensor], boxes: Tensor, images: ImageList) -> Tensor:
        res4 = features["res4"]
        feature_maps = [
            feature_map.squeeze(0).permute(1, 2, 0)
            for feature_map in images.unpad_features(res4, RES4_STRIDE)
        ]
        # Each chunk also accumulates the gradients of all weights, so training takes larger ones.
        chunk_size = ROIS_PER_CHUNK * (2 if self.training and res4.itemsize == 2 else 1)
        group_size = max(chunk_size // boxes.shape[1], 1) if self.training else 1
        first_block, *other_blocks = self.res5.blocks
        outputs = []
        with cache_fused_weights(self, res4.dtype):
            for start in range(0, len(boxes), group_size):
                group = slice(start, start + group_size)
                chunks = (boxes[group] / RES4_STRIDE).split(chunk_size, dim=1)
                for hidden, shortcut in self._start_first_block(feature_maps[group], chunks):
                    grids = _finish_block(first_block, hidden, shortcut)
                    for block in other_blocks:
                        grids = _finish_block(block, apply_to_grids(block.conv1, grids), grids)
                    outputs.append(grids.mean(dim=(0, 1)))
        return torch.cat(outputs).view(*boxes.shape[:2], -1)

    def _start_first_block(
        self, feature_maps: Sequence[Tensor], chunks: Sequence[Tensor]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the outputs [S, S, B × R, O] of conv1 and of the shortcut per chunk [B, R, 4]."""
        conv1, shortcut = self.res5.blocks[0].conv1, self.res5.blocks[0].shortcut
        assert shortcut is not None
        if conv1.kernel_size > 1:
            for chunk in chunks:
                pooled = _pool(self._build_poolers(feature_maps, chunk, 1), feature_maps)
                yield apply_to_grids(conv1, pooled), apply_to_grids(shortcut, pooled)
            return
        # A map has fewer locations than its RoIs have bins, so convolve first and pool afterwards.
        hidden_maps = [apply_pointwise(conv1, feature_map) for feature_map in feature_maps]
        shortcut_maps = [apply_pointwise(shortcut, feature_map) for feature_map in feature_maps]
        for chunk in chunks:
            poolers = {
                stride: self._build_poolers(feature_maps, chunk, stride)
                for stride in {conv1.stride, shortcut.stride}
            }
            yield (
                _pool(poolers[conv1.stride], hidden_maps),
                _pool(poolers[shortcut.stride], shortcut_maps),
            )

    def _build_poolers(
        self, feature_maps: Sequence[Tensor], boxes: Tensor, bin_step: int
    ) -> list[SparseROIAlign]:
        bins = self.pooler.output_size
        return [
            SparseROIAlign(image_boxes, feature_map.shape[0], feature_map.shape[1], bins, bin_step)
            for image_boxes, feature_map in zip(boxes, feature_maps, strict=True)
        ]


def _pool(poolers: Sequence[SparseROIAlign], feature_maps: Sequence[Tensor]) -> Tensor:
    """Pool B maps [h, w, C] into [S, S, B × R, C]."""
    pooled = [pool(feature_map) for pool, feature_map in zip(poolers, feature_maps, strict=True)]
    return torch.cat(pooled, dim=2) if len(pooled) > 1 else pooled[0]


def _finish_block(block: Block, hidden: Tensor, shortcut: Tensor) -> Tensor:
    """Apply what follows conv1 in `block` to grids [S, S, R, C]."""
    for conv in block.get_convs()[1:]:
        hidden = apply_to_grids(conv, hidden.relu())
    # Autograd would copy a view that is changed in place.
    return (hidden + shortcut if hidden.requires_grad else hidden.add_(shortcut)).relu_()
