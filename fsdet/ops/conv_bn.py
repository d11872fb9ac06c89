"""Convolutions fused with their frozen batch normalization."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import FrozenBatchNorm2d

BN_EPSILON = 1e-5


class FusedWeights(NamedTuple):
    weight: Tensor  # [O, I, K, K]
    bias: Tensor  # [O]
    spectra: dict[int, Tensor]  # the CPU kernels' transforms of `weight`, by grid size


class ConvBN(nn.Module):
    """A convolution and a frozen batch normalization that run as one, in the input's dtype."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, stride
        shape = (out_channels, in_channels, kernel_size, kernel_size)
        self.weight = nn.Parameter(torch.empty(shape, memory_format=torch.channels_last))
        self.norm = FrozenBatchNorm2d(out_channels, eps=BN_EPSILON)
        self.fused: FusedWeights | None = None

    def get_fused_weights(self, dtype: torch.dtype) -> FusedWeights:
        """Return the weights of an enclosing `cache_fused_weights`, or compute them in `dtype`."""
        return compute_fused_weights([self], dtype)[self] if self.fused is None else self.fused

    def forward(self, features: Tensor, stride: int | None = None) -> Tensor:
        """Map [N, I, H, W] to [N, O, ⌈H / stride⌉, ⌈W / stride⌉]; `stride` is an override."""
        weight, bias, _ = self.get_fused_weights(features.dtype)
        padding = self.kernel_size // 2
        return functional.conv2d(features, weight, bias, stride or self.stride, padding)


def compute_fused_weights(
    layers: Sequence[ConvBN], dtype: torch.dtype
) -> dict[ConvBN, FusedWeights]:
    """Fold each layer's normalization into its weight. Gradients reach the fp32 parameters.

    Layers of one shape are concatenated, so a ResNet-101 takes dozens of operators, not hundreds.
    """
    groups: dict[object, list[ConvBN]] = defaultdict(list)
    for layer in layers:
        groups[layer.weight.shape[1:], layer.weight.requires_grad].append(layer)
    ordered = [layer for group in groups.values() for layer in group]
    names = ("weight", "bias", "running_mean", "running_var")
    statistics = torch.cat([getattr(layer.norm, name) for name in names for layer in ordered])
    gamma, beta, mean, variance = statistics.chunk(len(names))
    scale = gamma * (variance + BN_EPSILON).rsqrt()
    biases = (
        beta.addcmul(mean, scale, value=-1)
        .to(dtype)
        .split([len(layer.weight) for layer in ordered])
    )

    weights: list[Tensor] = []
    channel_counts = [[len(layer.weight) for layer in group] for group in groups.values()]
    group_scales = scale[:, None, None, None].split([sum(counts) for counts in channel_counts])
    for group, counts, factors in zip(groups.values(), channel_counts, group_scales, strict=True):
        if len(group) == 1:
            weights.append((group[0].weight * factors).to(dtype))
        else:
            concatenated = torch.cat([layer.weight for layer in group])
            weights += concatenated.mul_(factors).to(dtype).split(counts)
    return {
        layer: FusedWeights(weight, bias, {})
        for layer, weight, bias in zip(ordered, weights, biases, strict=True)
    }


@contextmanager
def cache_fused_weights(module: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Fuse the layers of `module` in `dtype` once for the block, in which they must not change."""
    layers = [m for m in module.modules() if isinstance(m, ConvBN) and m.fused is None]
    try:
        if layers:
            for layer, fused in compute_fused_weights(layers, dtype).items():
                layer.fused = fused
        yield
    finally:
        for layer in layers:
            layer.fused = None


@torch.no_grad()
def fuse_conv_bn(module: nn.Module, dtype: torch.dtype) -> None:
    """Fuse the layers of `module` permanently, so that inference holds one copy, in `dtype`."""
    for layer in module.modules():
        if isinstance(layer, ConvBN):
            layer.fused = layer.get_fused_weights(dtype)
            layer.weight.data = layer.fused.weight
            layer.norm.weight.fill_(1)
            layer.norm.bias.copy_(layer.fused.bias)
            layer.norm.running_mean.zero_()
            layer.norm.running_var.fill_(1 - BN_EPSILON)
