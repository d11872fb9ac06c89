"""Convolutions on the small grids of RoIs, as matrix products.

The layout is [S, S, R, C], locations first, so that no product needs a transposed copy.
"""

import math
from functools import cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from fsdet.ops.conv_bn import ConvBN
from fsdet.ops.cpu.linear import apply_linear

MAX_GRID_SIZE = 8  # above it, the transforms cost as much as they save


def apply_pointwise(layer: ConvBN, locations: Tensor) -> Tensor:
    """Apply a 1×1 `layer` without its stride to `locations` [..., I]. Returns [..., O]."""
    weight, bias, _ = layer.get_fused_weights(locations.dtype)
    return apply_linear(locations, weight.flatten(1), bias)


def apply_to_grids(layer: ConvBN, grids: Tensor) -> Tensor:
    """Apply `layer` to `grids` [S, S, R, I]. Returns [⌈S / stride⌉, ⌈S / stride⌉, R, O]."""
    if layer.kernel_size == 1:
        strided = grids if layer.stride == 1 else grids[:: layer.stride, :: layer.stride]
        return apply_pointwise(layer, strided)
    grid_size = len(grids)
    if grid_size > MAX_GRID_SIZE:
        rois = grids.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)
        return layer.forward(rois).permute(2, 3, 0, 1)
    weight, bias, spectra = layer.get_fused_weights(grids.dtype)
    if grid_size not in spectra:
        spectra[grid_size] = compute_spectrum(weight, grid_size)
    return convolve_spectral(grids, spectra[grid_size], bias, layer.stride)


def compute_spectrum(weight: Tensor, grid_size: int) -> Tensor:
    """Transform a kernel [O, I, 3, 3] for grids of `grid_size`. Returns [F, I, O]."""
    transform = _build_transforms(grid_size, 1, weight.dtype, weight.device).kernel
    spectrum: Tensor = transform @ weight.permute(2, 3, 1, 0).reshape(9, -1)
    return spectrum.view(-1, weight.shape[1], weight.shape[0])


def convolve_spectral(grids: Tensor, spectrum: Tensor, bias: Tensor, stride: int) -> Tensor:
    """Convolve `grids` [S, S, R, I] with a kernel's `spectrum` and a padding of 1.

    Returns [⌈S / stride⌉, ⌈S / stride⌉, R, O].
    """
    grid_size, _, roi_count, _ = grids.shape
    transforms = _build_transforms(grid_size, stride, grids.dtype, grids.device)
    coefficients = transforms.forward @ grids.reshape(grid_size * grid_size, -1)
    coefficients = coefficients.unflatten(1, (roi_count, -1))
    if grids.dtype == torch.float32:
        pairs = zip(coefficients, spectrum, strict=True)
        coefficients = torch.stack([apply_linear(inputs, weight.T) for inputs, weight in pairs])
    else:
        coefficients = coefficients @ spectrum
    output_size = math.ceil(grid_size / stride)
    outputs: Tensor = transforms.inverse @ coefficients.flatten(1)
    return outputs.view(output_size, output_size, roi_count, -1) + bias


class _Transforms(NamedTuple):
    """A 3×3 convolution as F products: 37 instead of 144 on a 4×4 grid, 94 of 441 on 7×7."""

    kernel: Tensor  # [F, 9]
    forward: Tensor  # [F, S × S]
    inverse: Tensor  # [S' × S', F]


@cache
def _build_transforms(
    grid_size: int, stride: int, dtype: torch.dtype, device: torch.device
) -> _Transforms:
    """With one row and column of zeros, padding is cyclic, and the Fourier transform applies.

    A complex product is three real ones, of the factors' projections at 0°, 60° and 120°. Unlike
    Winograd's method, which saves as much, this hardly amplifies rounding, so it works in bf16.
    """
    period, components = grid_size + 1, []
    for frequency in product(range(period), repeat=2):
        conjugate = tuple(-part % period for part in frequency)
        if frequency == conjugate:
            components.append((*frequency, 0.0, 1.0))
        elif frequency < conjugate:  # the spectrum of a real signal repeats the other half
            components += [(*frequency, turn * math.pi / 3, 8 / 3) for turn in range(3)]
    y_frequency, x_frequency, phase, weight = torch.tensor(components, dtype=torch.float64).T[
        ..., None
    ]

    def compute_basis(coordinates: range, phase_factor: int) -> Tensor:
        y, x = torch.tensor(list(product(coordinates, repeat=2)), dtype=torch.float64).T
        angles = 2 * math.pi / period * (y_frequency * y + x_frequency * x)
        return torch.cos(angles + phase_factor * phase)

    kernel = compute_basis(range(1, -2, -1), 1)  # PyTorch's kernels are flipped
    forward = compute_basis(range(grid_size), 1) / period  # dividing early avoids fp16 overflow
    inverse = (compute_basis(range(0, grid_size, stride), 2) * weight / period).T
    matrices = (matrix.to(device, dtype).contiguous() for matrix in (kernel, forward, inverse))
    return _Transforms(*matrices)
