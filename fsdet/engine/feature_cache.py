"""A frozen backbone's features on disk and on the device, so that it runs once for an image."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fsdet.data.loader import ImageLoader
from fsdet.data.sampler import SampleRequest
from fsdet.engine.feature_store import HEADER_BYTES, FeatureStore
from fsdet.engine.micro_batches import map_micro_batches
from fsdet.engine.runtime import Runtime
from fsdet.modeling.interfaces import FrozenBackboneModel
from fsdet.structures.samples import Sample
from fsdet.utils.progress import track

logger = logging.getLogger(__name__)


class FeatureCache[Item: Hashable]:
    """The features of items such as images, in one file each, given to the caller in `dtype`.

    `get_key` returns JSON of all that decides an item's features, but the runtime. `compute` maps
    items and a number of loader workers to their features, in order.
    """

    def __init__(
        self,
        get_key: Callable[[Item], list[Any]],
        compute: Callable[[Sequence[Item], int], Iterator[Tensor]],
        runtime: Runtime,
        dtype: torch.dtype,
    ) -> None:
        self._get_item_key, self.compute, self.runtime, self.dtype = (
            get_key,
            compute,
            runtime,
            dtype,
        )
        self.store = FeatureStore(runtime.cache, runtime.cache_bytes)
        self.resident: dict[Item, Tensor] = {}  # on the device
        self.resident_budget = runtime.get_feature_budget()

    def load(self, item: Item) -> Tensor | None:
        """Return the features of `item` on the CPU if the disk has them. A worker may call this."""
        return self.store.load(self._get_key(item))

    def read(self, item: Item) -> Tensor:
        """Return the features of `item`, for repeated use. They stay on the device if they fit."""
        features = self.resident.get(item)
        if features is None:
            features = self.read_batch([item])[0]
            if (len(self.resident) + 1) * features.nbytes <= self.resident_budget:
                self.resident[item] = features
        return features

    def read_batch(self, items: Sequence[Item]) -> Tensor:
        """Return features [B, ...] on the device, and compute those that the disk lacks."""
        keys = {item: self._get_key(item) for item in items}
        loaded = {item: self.store.load(key) for item, key in keys.items()}
        features = {item: tensor for item, tensor in loaded.items() if tensor is not None}
        missing = [item for item in keys if item not in features]
        for item, computed in zip(missing, self.compute(missing, 0), strict=True):
            features[item] = computed
            self.store.write(keys[item], computed)
        moved = [features[item].to(self.runtime.device, non_blocking=True) for item in items]
        return (torch.stack(moved) if len(moved) > 1 else moved[0][None]).to(self.dtype)

    def fill(self, items: Sequence[Item], item_bytes: int, title: str = "Caching features") -> None:
        """Compute `items`, of `item_bytes` each, over all ranks, unless they cannot all be kept."""
        runtime, store = self.runtime, self.store
        keys = [self._get_key(item) for item in items]
        missing = runtime.run_on_main(
            lambda: [index for index, key in enumerate(keys) if not store.contains(key)]
        )
        required_bytes = len(items) * (item_bytes + HEADER_BYTES)
        if required_bytes > runtime.run_on_main(store.get_capacity):
            logger.warning(
                f"The features of {len(items)} images take {required_bytes / 2**30:.1f} GiB, more "
                f"than cache_gigabytes or the disk of {runtime.cache} allows. The backbone will "
                "run again for those that do not fit, which is far slower."
            )
            return
        shard = runtime.get_shard(missing)
        computed = self.compute([items[index] for index in shard], runtime.workers)
        tracked = track(computed, title, len(shard))
        for index, features in zip(shard, tracked, strict=True):
            if not store.contains(keys[index]):  # another fold's job may be at it too
                store.write(keys[index], features)

    def _get_key(self, item: Item) -> list[Any]:
        return [*self._get_item_key(item), self.runtime.precision, self.runtime.device.type]


def open_model_cache(model: FrozenBackboneModel, runtime: Runtime) -> FeatureCache[Sample]:
    """Return the cache of `model.encode_images` for decoded samples, at the test size."""
    encoder, augmentation = model.describe_encoder(), model.test_transform

    def get_key(sample: Sample) -> list[Any]:
        assert sample.content, "the image must have been decoded"
        transform = augmentation.sample_transform(sample.width, sample.height, seed=0)
        return [*encoder, sample.content, vars(transform)]

    def compute(samples: Sequence[Sample], workers: int) -> Iterator[Tensor]:
        images = ImageLoader.create_unlabeled(samples, augmentation)

        def process(batches: Sequence[Sequence[SampleRequest]]) -> Iterator[Tensor]:
            for batch in images.load(batches, runtime.device, workers):
                yield model.encode_images(batch.images)

        requests = [SampleRequest(index) for index in range(len(samples))]
        return map_micro_batches(process, requests, runtime.reproducible_batch_size)

    return FeatureCache(get_key, compute, runtime, runtime.dtype)
