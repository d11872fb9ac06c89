"""SAM 2's image embeddings in the feature cache, since each takes seconds on a CPU."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsdet.data.image_io import read_image
from fsdet.engine.feature_cache import FeatureCache
from fsdet.engine.runtime import Runtime
from fsdet.modeling.interfaces import compute_weights_digest
from fsdet.modeling.segmenter import Segmenter


def open_embedding_cache[Item: Hashable](
    segmenter: Segmenter,
    runtime: Runtime,
    get_path: Callable[[Item], Path],
    get_digest: Callable[[Item], str],
) -> FeatureCache[Item]:
    """Return the cache of `segmenter.embed_image` for items with a path and a content digest."""
    encoder = ["sam2", compute_weights_digest(segmenter)]

    def get_key(item: Item) -> list[Any]:
        return [*encoder, get_digest(item)]

    def compute(items: Sequence[Item], workers: int) -> Iterator[Tensor]:
        for item in items:
            yield segmenter.embed_image(read_image(get_path(item)), runtime.dtype)

    return FeatureCache(get_key, compute, runtime, torch.float16)
