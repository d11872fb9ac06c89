"""Frame sampling, cropping and augmentation of clips."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from random import Random

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import v2

from fsdet.video.data.clips import Clip, read_frames

RESIZE_RATIO = 256 / 224  # of the resized frame to the crop
MAX_TEMPORAL_OFFSET = 5  # frames that training may skip at each end of a clip
EVALUATION_OFFSETS = 1, 1

FrameReader = Callable[[Path, Callable[[int], Sequence[int]], int], np.ndarray]


def sample_frame_indices(
    frame_count: int, sample_count: int, generator: Random | None = None
) -> list[int]:
    """Return `sample_count` evenly spaced indices in a clip of `frame_count` frames.

    One frame is skipped at each end, or a random number if there is a `generator`. None are
    skipped if too few would remain.
    """
    offsets = EVALUATION_OFFSETS
    if generator:
        max_offset = _get_max_offset(frame_count, sample_count)
        offsets = generator.randint(0, max_offset), generator.randint(0, max_offset)
    return _space_indices(frame_count, sample_count, *offsets)


def list_possible_indices(frame_count: int, sample_count: int) -> list[int]:
    """Return all that `sample_frame_indices` can return for its arguments, in ascending order."""
    max_offset = _get_max_offset(frame_count, sample_count)
    indices = set()
    for offsets in [EVALUATION_OFFSETS, *product(range(max_offset + 1), repeat=2)]:
        indices.update(_space_indices(frame_count, sample_count, *offsets))
    return sorted(indices)


def _get_max_offset(frame_count: int, sample_count: int) -> int:
    return min(MAX_TEMPORAL_OFFSET, max(frame_count - sample_count, 0) // 2)


def _space_indices(
    frame_count: int, sample_count: int, start_offset: int, end_offset: int
) -> list[int]:
    first, last = start_offset, frame_count - 1 - end_offset
    if last - first < sample_count:
        first, last = 0, frame_count - 1
    interval_count = max(sample_count - 1, 1)
    return [first + step * (last - first) // interval_count for step in range(sample_count)]


def brighten_clip(frames: np.ndarray, min_brightness: int) -> np.ndarray:
    """Return uint8 `frames`, scaled up to a mean of `min_brightness` if their mean is lower.

    All frames share one gain, so a change of brightness within the clip stays visible.
    """
    if not min_brightness:
        return frames
    gain = min_brightness / max(frames.mean(), 1)
    if gain <= 1:
        return frames
    lookup_table = (gain * np.arange(256)).round().clip(max=255).astype(np.uint8)
    brightened: np.ndarray = lookup_table[frames]
    return brightened


@dataclass(frozen=True)
class ClipTransform:
    """Loads a clip as [frame_count, size, size, 3] in uint8.

    Labelled clips are never flipped, since left and right may be different classes.
    """

    frame_count: int
    size: int
    min_brightness: int = 0  # see `brighten_clip`
    read_frames: FrameReader = read_frames

    @property
    def resized_size(self) -> int:
        """The side of a frame before it is cropped."""
        return round(self.size * RESIZE_RATIO)

    def describe(self) -> list[int]:
        """Return the values that determine a clip's center crop."""
        return [self.frame_count, self.size, self.min_brightness]

    def load_center_crop(self, clip: Clip) -> Tensor:
        """Return `clip` with the deterministic transform for evaluation."""
        frames = self._load_frames(clip, None)
        start = (frames.shape[1] - self.size) // 2
        return frames[:, start : start + self.size, start : start + self.size]

    def load_random_crop(self, clip: Clip, seed: int) -> Tensor:
        """Return `clip` with the temporal offsets and the crop that `seed` determines."""
        generator = Random(seed)
        frames = self._load_frames(clip, generator)
        top = generator.randint(0, frames.shape[1] - self.size)
        left = generator.randint(0, frames.shape[1] - self.size)
        return frames[:, top : top + self.size, left : left + self.size]

    def load_augmented_pair(self, clip: Clip, seed: int) -> list[Tensor]:
        """Return `clip` weakly and strongly augmented. All frames share the random parameters."""
        frames = self._load_frames(clip, Random(seed)).permute(0, 3, 1, 2)
        weak = [v2.RandomResizedCrop(self.size, scale=(0.5, 1)), v2.RandomHorizontalFlip()]
        strong = [
            *weak,
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(9, (0.1, 2))], 0.5),
        ]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return [v2.Compose(steps)(frames).permute(0, 2, 3, 1) for steps in (weak, strong)]

    def _load_frames(self, clip: Clip, generator: Random | None) -> Tensor:
        def select_indices(frame_count: int) -> list[int]:
            return sample_frame_indices(frame_count, self.frame_count, generator)

        frames = self.read_frames(clip.path, select_indices, self.resized_size)
        return torch.from_numpy(brighten_clip(frames, self.min_brightness))
