"""Running convolutions on overlapping horizontal strips, whose activations fit the CPU's cache."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

STRIP_BYTES = 2**19  # per color channel of the input


def run_in_strips(
    network: Callable[[Tensor], Tensor],
    image: Tensor,
    stride: int,
    receptive_radius: int,
    dtype: torch.dtype,
) -> Tensor:
    """Return `network(image)`, which maps [H, W, 3] to [1, C, ⌈H / stride⌉, ⌈W / stride⌉].

    An output depends on pixels up to `receptive_radius` away. `dtype` is that of the activations.
    """
    height, width, _ = image.shape
    strip_count = math.ceil(height * width * dtype.itemsize / STRIP_BYTES)
    strip_height = stride * math.ceil(height / strip_count / stride)
    margin = stride * math.ceil(receptive_radius / stride)
    strips = []
    for top in range(0, height, strip_height):
        top_margin = min(top, margin)
        features = network(image[top - top_margin : top + strip_height + margin])
        strips.append(features[:, :, top_margin // stride : (top_margin + strip_height) // stride])
    return torch.cat(strips, dim=2)
