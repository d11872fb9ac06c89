"""Seeded sampling for a whole batch in fixed shapes, with no host synchronization."""

import torch
from torch import Tensor

from fsdet.structures.batch import IGNORED

KEY_RANGE = 2**62
_MULTIPLIERS = (0x9E3779B97F4A7C15 - 2**64, 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
_SHIFTS = (30, 27, 31)


def generate_random_keys(seeds: Tensor, count: int) -> Tensor:
    """Return `count` keys in [0, KEY_RANGE) for each of `seeds` [B], as [B, count]."""
    return hash_counters(seeds, torch.arange(1, count + 1, device=seeds.device))


def hash_counters(seeds: Tensor, counters: Tensor) -> Tensor:
    """Hash `seeds` [B] with `counters` [N] or [B, N] by SplitMix64 (Steele et al., 2014).

    Returns keys [B, N] in [0, KEY_RANGE). A key depends on its seed and its counter alone, and so
    not on the device or on the other images of the batch.
    """
    keys = counters.add(seeds[:, None], alpha=2**31)
    for multiplier, shift in zip(_MULTIPLIERS, _SHIFTS, strict=True):
        keys = keys * multiplier
        keys = keys ^ ((keys >> shift) & ((1 << (64 - shift)) - 1))  # a logical shift
    return keys & (KEY_RANGE - 1)


def subsample_labels(
    labels: Tensor, num_samples: int, positive_fraction: float, background: int, keys: Tensor
) -> tuple[Tensor, Tensor]:
    """Sample up to `num_samples` of each image's `labels` [B, N], by their random `keys` [B, N].

    At most `positive_fraction` of the samples are foreground, and they come first; the others have
    the label `background`. Returns indices and labels, both [B, min(num_samples, N)]. A slot that
    an image cannot fill has the label IGNORED.
    """
    slot_count = min(num_samples, labels.shape[1])
    max_positives = min(int(num_samples * positive_fraction), slot_count)
    is_background = labels == background
    positive_keys = keys.masked_fill(is_background | (labels < 0), -KEY_RANGE - 1)
    positives = positive_keys.topk(max_positives, dim=1)
    # The sampled positives rank above all background, and all else ranks at -1.
    priorities = keys.masked_fill(~is_background, -1)
    priorities = priorities.scatter_reduce(
        1, positives.indices, positives.values + KEY_RANGE, "amax"
    )
    priorities, indices = priorities.topk(slot_count, dim=1)
    return indices, labels.gather(1, indices).masked_fill_(priorities < 0, IGNORED)
