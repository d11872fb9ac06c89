"""A micro-batch of images with their ground truth."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from fsdet.structures.image_list import ImageList

IGNORED = -1  # the label of a box that contributes to no loss
PADDING = -2  # the label of a slot that holds no box


@dataclass(frozen=True)
class Batch:
    """B images. Their boxes are padded to one length M, so that no operator loops over images."""

    names: list[str]
    images: ImageList
    original_sizes: Tensor  # [B, 2] width and height before resizing
    boxes: Tensor  # [B, M, 4]
    labels: Tensor  # [B, M] a class index, IGNORED or PADDING
    seeds: Tensor  # [B] for sampling each image's anchors and RoIs

    def to(self, device: torch.device) -> Self:
        """Copy a batch on the host to `device`, without waiting for the copy."""
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> Self:
        """Copy to page-locked memory. `DataLoader` calls this in a background thread."""
        return self._map_tensors(Tensor.pin_memory)

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(
            self,
            images=self.images.map_tensors(function),
            original_sizes=function(self.original_sizes),
            boxes=function(self.boxes),
            labels=function(self.labels),
            seeds=function(self.seeds),
        )
