"""Decoded and resized frames on disk, so that training decodes each clip once.

A clip's entry has every frame that training or evaluation can sample, so the cache changes no
result. It is one byte vector: the clip's frame count, and then those frames.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsdet.data.loader import prefetch_in_workers
from fsdet.engine.feature_cache import FeatureCache
from fsdet.engine.feature_store import HEADER_BYTES
from fsdet.engine.runtime import Runtime
from fsdet.video.data.clips import read_frames
from fsdet.video.data.dataset import VerifiedClips
from fsdet.video.data.transforms import MAX_TEMPORAL_OFFSET, ClipTransform, list_possible_indices

logger = logging.getLogger(__name__)

COUNT_BYTES = 4


def cache_frames(
    transform: ClipTransform, clip_sets: Sequence[VerifiedClips], runtime: Runtime
) -> ClipTransform:
    """Decode `clip_sets` into the cache of `runtime`, and return `transform` reading from it.

    The clips that do not fit are decoded on each use.
    """
    digests = {
        clip.path: digest
        for subset in clip_sets
        for clip, digest in zip(subset.clips, subset.digests, strict=True)
    }
    cache = FeatureCache[Path](
        partial(_build_key, transform, digests),
        partial(_decode_clips, transform),
        runtime,
        torch.uint8,
    )
    max_frame_count = (1 + MAX_TEMPORAL_OFFSET) * transform.frame_count
    entry_bytes = COUNT_BYTES + max_frame_count * 3 * transform.resized_size**2
    # Evicting on a miss would rewrite most clips in every epoch, so the cached subset is fixed.
    cached_count = runtime.run_on_main(cache.store.get_capacity) // (entry_bytes + HEADER_BYTES)
    if cached_count < len(digests):
        logger.info(
            f"The cache has space for {cached_count} of {len(digests)} decoded clips. "
            "A larger cache_gigabytes can speed up training."
        )
    cache.fill(list(digests)[:cached_count], entry_bytes, "Decoding clips")
    return replace(transform, read_frames=partial(_read_cached_frames, cache, transform))


def _build_key(transform: ClipTransform, digests: dict[Path, str], path: Path) -> list[Any]:
    return ["frames", digests[path], transform.frame_count, transform.resized_size]


def _decode_clips(
    transform: ClipTransform, paths: Sequence[Path], workers: int
) -> Iterator[Tensor]:
    return prefetch_in_workers(partial(_decode_clip, transform), paths, workers)


def _decode_clip(transform: ClipTransform, path: Path) -> Tensor:
    frame_counts = []  # `read_frames` corrects its first count for a trimmed video

    def select_indices(frame_count: int) -> list[int]:
        frame_counts.append(frame_count)
        return list_possible_indices(frame_count, transform.frame_count)

    frames = read_frames(path, select_indices, transform.resized_size)
    header = np.frombuffer(frame_counts[-1].to_bytes(COUNT_BYTES), np.uint8)
    return torch.from_numpy(np.concatenate([header, frames.ravel()]))


def _read_cached_frames(
    cache: FeatureCache[Path],
    transform: ClipTransform,
    path: Path,
    select_indices: Callable[[int], Sequence[int]],
    size: int,
) -> np.ndarray:
    """Return what `read_frames` returns for `path`, `select_indices` and `size`."""
    entry = cache.load(path)
    if entry is None:
        return read_frames(path, select_indices, size)
    header, pixels = np.split(entry.numpy(), [COUNT_BYTES])
    frame_count = int.from_bytes(header.tobytes())
    cached_indices = list_possible_indices(frame_count, transform.frame_count)
    rows = [cached_indices.index(index) for index in select_indices(frame_count)]
    return pixels.reshape(-1, size, size, 3)[rows]
