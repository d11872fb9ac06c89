"""DeFRCN's gradient decoupled layer, GDL (Qiao et al., 2021, arXiv 2108.09017)."""

import torch
from torch import Tensor, nn


def scale_gradient(features: Tensor, factor: float) -> Tensor:
    """Return `features` unchanged, with the gradient through them multiplied by `factor`."""
    if factor == 1 or not features.requires_grad:
        return features
    if factor == 0:
        return features.detach()
    output = features.view_as(features)
    output.register_hook(lambda gradient: gradient * factor)
    return output


class AffineLayer(nn.Module):
    """A scale and a shift per channel, initialized to the identity."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1, channels, 1, 1))
        self.bias = nn.Parameter(torch.zeros(1, channels, 1, 1))

    def forward(self, features: Tensor) -> Tensor:
        """Map [B, C, h, w] to the same shape, computing in fp32: bf16 rounds 1.003 to 1."""
        return torch.addcmul(self.bias, features, self.weight).to(features.dtype)
