"""fp32 matrix products through oneDNN. PyTorch sends them to MKL, at 40% of the speed on AMD."""

import torch
from torch import Tensor
from torch.nn import functional

MIN_INPUT_SIZE = 2**15  # elements; below it, setting up a convolution costs more than it saves


def apply_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `functional.linear` of `input` [..., I] and `weight` [O, I] as a 1×1 convolution."""
    if input.dtype != torch.float32 or input.numel() < MIN_INPUT_SIZE:
        return functional.linear(input, weight, bias)
    column = input.reshape(1, -1, 1, input.shape[-1]).permute(0, 3, 1, 2)
    if weight.is_contiguous():
        outputs = functional.conv2d(column, weight[:, :, None, None], bias)
    else:
        outputs = functional.conv_transpose2d(column, weight.T[:, :, None, None], bias)
    return outputs.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)
