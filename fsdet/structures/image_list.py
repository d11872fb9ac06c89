"""Images of different sizes in one padded tensor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

# cuDNN plans each convolution again for every new input shape, so the shapes must be few.
SIZE_DIVISIBILITY = 64


def compute_padded_size(image_sizes: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """Return the padded extent, per axis, of a batch of images with these `image_sizes`."""
    first, second = (
        math.ceil(max(lengths) / SIZE_DIVISIBILITY) * SIZE_DIVISIBILITY
        for lengths in zip(*image_sizes, strict=True)
    )
    return first, second


def compute_shape_key(width: int, height: int) -> int:
    """Return a key that sorts images by orientation and area.

    The smallest portrait and landscape images meet, so a batch that mixes them pads the least.
    """
    return width * height * (1 if width >= height else -1)


@dataclass(frozen=True)
class ImageList:
    """B images, each in the top left corner of a zero-padded tensor."""

    tensor: Tensor  # [B, H, W, 3] RGB in uint8
    sizes: Tensor  # [B, 2] width and height without padding, on the device
    host_sizes: list[tuple[int, int]]  # the same, readable without a host synchronization
    is_padded: bool

    @classmethod
    def from_images(cls, images: Sequence[Image.Image]) -> Self:
        """Pad RGB `images` to a common size that `SIZE_DIVISIBILITY` divides."""
        sizes = [image.size for image in images]
        width, height = compute_padded_size(sizes)
        pixels = np.zeros((len(images), height, width, 3), np.uint8)
        for index, image in enumerate(images):
            pixels[index, : image.height, : image.width] = np.asarray(image)
        is_padded = any(size != (width, height) for size in sizes)
        return cls(torch.from_numpy(pixels), torch.tensor(sizes), sizes, is_padded)

    def __len__(self) -> int:
        return len(self.host_sizes)

    def to(self, device: torch.device) -> Self:
        """Copy images on the host to `device`, without waiting for the copy."""
        return self.map_tensors(lambda tensor: tensor.to(device, non_blocking=True))

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy with `function` applied to each tensor."""
        return replace(self, tensor=function(self.tensor), sizes=function(self.sizes))

    def unpad_images(self) -> list[Tensor]:
        """Return B views [height, width, 3] without the padding."""
        return [
            image[:height, :width]
            for image, (width, height) in zip(self.tensor, self.host_sizes, strict=True)
        ]

    def unpad_features(self, features: Tensor, stride: int) -> list[Tensor]:
        """Split `features` [B, C, h, w] at `stride` into B views [1, C, h', w'] without padding."""
        return [
            feature_map[:, :, : math.ceil(height / stride), : math.ceil(width / stride)]
            for feature_map, (width, height) in zip(features.split(1), self.host_sizes, strict=True)
        ]

    def compute_valid_mask(self, features: Tensor, stride: int) -> Tensor | None:
        """Mark the locations of `features` [B, C, h, w] at `stride` that are not padding.

        Returns [B, 1, h, w] in bool, or None if no image is padded.
        """
        if not self.is_padded:
            return None
        height, width = features.shape[2:]
        pixel_offsets = torch.arange(0, max(height, width) * stride, stride, device=features.device)
        valid_columns, valid_rows = (pixel_offsets < self.sizes[:, :, None]).unbind(dim=1)
        return valid_rows[:, None, :height, None] & valid_columns[:, None, None, :width]
