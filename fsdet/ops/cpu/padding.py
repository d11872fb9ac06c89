"""Joining feature maps that were computed without padding."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def pad_and_concatenate(feature_maps: Sequence[Tensor], height: int, width: int) -> Tensor:
    """Join B maps [1, C, h', w'] into [B, C, height, width]."""
    padded = [
        feature_map
        if feature_map.shape[2:] == (height, width)
        else functional.pad(
            feature_map, (0, width - feature_map.shape[3], 0, height - feature_map.shape[2])
        )
        for feature_map in feature_maps
    ]
    return torch.cat(padded) if len(padded) > 1 else padded[0]
