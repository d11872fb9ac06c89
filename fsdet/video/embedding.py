"""Batched embedding of clips, and the cache of what a method's frozen layers compute."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import batched
from math import ceil
from typing import Any

import torch
from torch import Tensor

from fsdet.data.loader import prefetch_in_workers
from fsdet.engine.feature_cache import FeatureCache
from fsdet.engine.runtime import Runtime
from fsdet.utils.progress import track
from fsdet.video.data.clips import Clip
from fsdet.video.data.dataset import VerifiedClips
from fsdet.video.data.transforms import ClipTransform
from fsdet.video.methods.method import Method

PIXELS_PER_BATCH = {"cpu": 2**19, "cuda": 2**23}


@torch.no_grad()
def embed_clips(
    embed: Callable[[Tensor], Tensor],
    clips: Sequence[Clip],
    transform: ClipTransform,
    runtime: Runtime,
) -> Tensor:
    """Apply `embed` to the center crops of `clips`, and return [len(clips), ...]."""
    batch_size = _choose_batch_size(transform, runtime)
    batches = _load_center_crops(clips, transform, runtime, runtime.workers)
    return _concatenate_batches(map(embed, batches), len(clips), batch_size)


class EncodedClips:
    """`model.encode` of the center crops of `subset`, in the cache of `runtime`.

    Models with the same frozen layers share the entries. Without frozen layers, they are pixels.
    """

    def __init__(self, model: Method, subset: VerifiedClips, runtime: Runtime) -> None:
        self.model, self.subset, self.runtime = model, subset, runtime
        self.key_prefix = ["clip", model.describe_encoder(), *model.transform.describe()]
        dtype = torch.float16 if model.has_frozen_encoder else torch.uint8
        self.cache = FeatureCache[int](self._build_key, self._encode_clips, runtime, dtype)

    def fill_cache(self) -> None:
        """Encode the clips that the cache lacks. All ranks must call this."""
        if self.runtime.cache_bytes:
            indices = range(len(self.subset.clips))
            self.cache.fill(indices, self.cache.read_batch([0]).nbytes)

    def read_features(self, indices: Tensor) -> Tensor:
        """Return the features [*indices.shape, ...] of the clips at `indices`."""
        features = [self.cache.read(index) for index in indices.flatten().tolist()]
        return torch.unflatten(torch.stack(features), 0, indices.shape)

    @torch.no_grad()
    def compute_embeddings(self) -> Tensor:
        """Return the model's embeddings [clips, ...] in evaluation mode."""
        model, clips = self.model.eval(), self.subset.clips
        if not self.runtime.cache_bytes:
            return embed_clips(model.embed, clips, model.transform, self.runtime)
        batch_size = _choose_batch_size(model.transform, self.runtime)
        batches = map(self.cache.read_batch, batched(range(len(clips)), batch_size))
        return _concatenate_batches(map(model.embed_features, batches), len(clips), batch_size)

    def _build_key(self, index: int) -> list[Any]:
        return [*self.key_prefix, self.subset.digests[index]]

    @torch.no_grad()
    def _encode_clips(self, indices: Sequence[int], workers: int) -> Iterator[Tensor]:
        clips = [self.subset.clips[index] for index in indices]
        if clips:
            for frames in _load_center_crops(clips, self.model.transform, self.runtime, workers):
                yield from self.model.encode(frames)


def _choose_batch_size(transform: ClipTransform, runtime: Runtime) -> int:
    pixels_per_clip = transform.frame_count * transform.size**2
    return ceil(PIXELS_PER_BATCH[runtime.device.type] / pixels_per_clip)


def _load_center_crops(
    clips: Sequence[Clip], transform: ClipTransform, runtime: Runtime, workers: int
) -> Iterator[Tensor]:
    clip_batches = batched(clips, _choose_batch_size(transform, runtime))
    for frames in prefetch_in_workers(partial(_load_batch, transform), clip_batches, workers):
        yield frames.to(runtime.device)


def _load_batch(transform: ClipTransform, clips: Sequence[Clip]) -> Tensor:
    return torch.stack([transform.load_center_crop(clip) for clip in clips])


def _concatenate_batches(batches: Iterable[Tensor], clip_count: int, batch_size: int) -> Tensor:
    starts = range(0, clip_count, batch_size)
    for start, batch in zip(starts, track(batches, "Embedding", len(starts)), strict=True):
        if start == 0:  # preallocate: small results between large temporaries fragment the heap
            embeddings = batch.new_empty(clip_count, *batch.shape[1:])
        embeddings[start : start + batch_size] = batch
    return embeddings
