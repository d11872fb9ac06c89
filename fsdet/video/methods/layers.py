"""Layers and functions that several methods share."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from fsdet.modeling.backbones.specs import CONVENTIONS

PIXEL_STATISTICS = CONVENTIONS["torchvision"]


def normalize_pixels(clips: Tensor) -> Tensor:
    """Normalize `clips` [..., 3] in uint8 with the ImageNet mean and standard deviation."""
    statistics = [PIXEL_STATISTICS.mean, PIXEL_STATISTICS.std]
    mean, std = torch.tensor(statistics, device=clips.device)
    return torch.div(clips - mean, std)


def build_position_encoding(tokens: Tensor, *, paired: bool = True) -> Tensor:
    """Return the sinusoidal position encoding [L, D] for `tokens` [..., L, D].

    If `paired`, each sine and the next cosine share a frequency. Otherwise all frequencies differ.
    """
    positions = torch.arange(tokens.shape[-2], device=tokens.device)
    channels = torch.arange(tokens.shape[-1], device=tokens.device)
    exponents = 2 * (channels // 2 if paired else channels) / len(channels)
    angles = positions[:, None] / 10000**exponents
    return torch.where(channels % 2 == 0, angles.sin(), angles.cos())


def build_mlp(*widths: int) -> nn.Sequential:
    """Return linear layers between consecutive `widths`, with a ReLU after all but the last."""
    layers: list[nn.Module] = []
    for in_features, out_features in pairwise(widths):
        layers += [nn.Linear(in_features, out_features), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def compute_prototype_distances(query: Tensor, support: Tensor) -> Tensor:
    """Return squared distances [E, M, N] from `query` [E, M, D] to the class prototypes.

    A prototype is the mean over K of `support` [E, N, K, D].
    """
    prototypes = support.mean(dim=2)
    return (query[:, :, None] - prototypes[:, None]).square().sum(dim=3)
