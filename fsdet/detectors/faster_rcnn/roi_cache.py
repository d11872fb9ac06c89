"""A cache of the frozen feature extractor's RoI features.

An entry holds the RoIs of one support image under one of a bounded set of transforms.
"""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
from torch import Tensor
from torch.nn import functional

from fsdet.data.loader import ImageLoader
from fsdet.data.sampler import SampleRequest, Seeds, derive_seed
from fsdet.detectors.faster_rcnn.losses import count_max_positives, subsample_roi_labels
from fsdet.detectors.faster_rcnn.model import FasterRCNN
from fsdet.detectors.faster_rcnn.roi_heads import LabeledRoIFeatures
from fsdet.engine.micro_batches import map_micro_batches
from fsdet.engine.runtime import Runtime
from fsdet.engine.stage import StageLoader
from fsdet.ops.conv_bn import cache_fused_weights
from fsdet.structures.batch import IGNORED
from fsdet.structures.samples import compute_samples_digest
from fsdet.utils.errors import UserError
from fsdet.utils.progress import track

logger = logging.getLogger(__name__)

TARGET_BYTES = 8 + 4 * 4 + 4  # an RoI's label, deltas and IoU
CPU_VALUES_PER_BATCH = 2**22
OVERSAMPLING_FACTOR = 2  # an entry holds this many times the RoIs that a step samples from it


def compute_cache_shape(
    image_count: int, max_transforms: int, num_samples: int, roi_capacity: int
) -> tuple[int, int]:
    """Return the transforms per image and the RoIs per entry, for up to `roi_capacity` RoIs.

    Each of `image_count` images gets 1 to `max_transforms` entries of at least `num_samples` RoIs.
    """
    rois_per_image = roi_capacity // image_count
    if rois_per_image < num_samples:
        raise UserError(
            f"The feature cache is too small for one entry for each of {image_count} support "
            "images. Raise finetune.cache_megabytes, or set finetune.cache=false."
        )
    roi_count = min(OVERSAMPLING_FACTOR * num_samples, rois_per_image)
    return min(max_transforms, rois_per_image // roi_count), roi_count


@dataclass(frozen=True)
class RoICache:
    """V transforms of each of N support images, in T entries of R labelled RoIs, in memory."""

    names: list[str]  # [N]
    entry_indices: list[list[int]]  # [N, V] indices of entries
    features: Tensor  # [T, R, D] in the backbone's precision, so caching is lossless
    labels: Tensor  # [T, R]
    deltas: Tensor  # [T, R, 4]
    ious: Tensor  # [T, R]
    background: int  # its class index
    num_samples: int  # the RoIs that a step samples from an entry

    def build_loader(self, batch_size: int, runtime: Runtime) -> StageLoader:
        """Return a loader of whole batches of `batch_size`, or of what fits in a CPU's cache."""
        micro_batch_size = batch_size
        if runtime.kernels == "cpu":
            values_per_image = self.num_samples * self.features.shape[2]
            micro_batch_size = max(CPU_VALUES_PER_BATCH // values_per_image, 1)
        return StageLoader(len(self.names), self.load, micro_batch_size=micro_batch_size)

    def load(
        self, micro_batches: Iterable[Sequence[SampleRequest]]
    ) -> Iterator[LabeledRoIFeatures]:
        """Yield each of `micro_batches`, with RoIs resampled from one entry per request."""
        for requests in micro_batches:
            resolved = torch.tensor(self.resolve_requests(requests))
            entry_indices, seeds = resolved.to(self.labels.device, non_blocking=True).unbind(dim=1)
            all_labels = self.labels[entry_indices]
            roi_indices, labels = subsample_roi_labels(
                all_labels, self.background, seeds, self.num_samples
            )
            features, deltas, ious = self.gather_rois(entry_indices, roi_indices)
            names = [self.names[request.sample] for request in requests]
            yield LabeledRoIFeatures(names, features, labels, deltas, ious, all_labels, seeds)

    def resolve_requests(self, requests: Sequence[SampleRequest]) -> list[tuple[int, int]]:
        """Return the entry index and the sampling seed of each of `requests`."""
        transform_count = len(self.entry_indices[0])
        resolved = []
        for request in requests:
            entry_index = self.entry_indices[request.sample][
                request.transform_seed % transform_count
            ]
            resolved.append((entry_index, request.sampling_seed))
        return resolved

    def gather_rois(
        self, entry_indices: Tensor, roi_indices: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return features [B, K, D], deltas [B, P, 4] and IoUs [B, K].

        `roi_indices` [B, K] index the entries at `entry_indices` [B]. Only the first P RoIs of
        each can be foreground.
        """
        flat_indices = roi_indices.add(entry_indices[:, None], alpha=self.labels.shape[1])
        features = functional.embedding(flat_indices, self.features.flatten(0, 1))
        foreground_indices = flat_indices[:, : count_max_positives(self.num_samples)]
        return features, self.deltas.flatten(0, 1)[foreground_indices], self.ious.take(flat_indices)


def estimate_cache_bytes(model: FasterRCNN, entry_count: int, dtype: torch.dtype) -> int:
    """Return the size of `entry_count` entries of `model` in `dtype`, if no limit shrinks them."""
    roi_count = OVERSAMPLING_FACTOR * model.architecture.sampled_regions
    return entry_count * roi_count * count_roi_bytes(model, dtype)


def count_roi_bytes(model: FasterRCNN, dtype: torch.dtype) -> int:
    """Return the size of one cached RoI of `model`, with its features in `dtype`."""
    return model.head.cls_score.in_features * dtype.itemsize + TARGET_BYTES


def build_entry_requests(
    images: ImageLoader, sample_index: int, seeds: Seeds, transform_count: int
) -> list[SampleRequest]:
    """Return the requests of `transform_count` entries for the image at `sample_index`.

    Their seeds depend on the sample's content and not on its index, so they are the same at any K.
    """
    content_seed = int(compute_samples_digest([images.samples[sample_index]])[:16], 16)
    requests = []
    for transform_index in range(transform_count):
        transform_seed = derive_seed(seeds.worker, content_seed, transform_index)
        sampling_seed = derive_seed(seeds.sampling, content_seed, transform_index)
        requests.append(SampleRequest(sample_index, transform_seed, sampling_seed))
    return requests


class RoICacheBuilder:
    """Builds caches of one feature extractor. Each reuses the entries of the previous one."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, Sequence[Tensor]] = {}

    @torch.no_grad()
    def fill(
        self,
        model: FasterRCNN,
        images: ImageLoader,
        seeds: Seeds,
        max_transforms: int,
        max_bytes: int,
        runtime: Runtime,
        num_samples: int | None = None,
    ) -> RoICache:
        """Return a cache of up to `max_transforms` entries for each of `images`, in `max_bytes`.

        `num_samples` is the number of RoIs per image in a step, and defaults to that of `model`.
        """
        samples = images.samples
        num_samples = num_samples or model.architecture.sampled_regions
        roi_bytes = count_roi_bytes(model, runtime.dtype)
        transform_count, roi_count = compute_cache_shape(
            len(samples), max_transforms, num_samples, max_bytes // roi_bytes
        )

        settings = (repr(images.augmentation), model.classes, roi_count)
        requests: dict[Hashable, SampleRequest] = {}
        keys_per_image = []
        for index, sample in enumerate(samples):
            image_requests: dict[Hashable, SampleRequest] = {
                (settings, sample.path, request.transform_seed, request.sampling_seed): request
                for request in build_entry_requests(images, index, seeds, transform_count)
            }
            requests |= image_requests
            keys_per_image.append(list(image_requests))
        self.entries = {key: entry for key, entry in self.entries.items() if key in requests}
        missing_keys = [key for key in requests if key not in self.entries]
        index_by_key = {key: index for index, key in enumerate([*missing_keys, *self.entries])}
        entry_count = len(index_by_key)
        logger.info(
            f"Feature cache: {len(samples)} images, {transform_count} entries per image, "
            f"{roi_count} RoIs per entry, {entry_count * roi_count * roi_bytes / 2**20:.0f} MiB, "
            f"{len(missing_keys)} entries to compute."
        )

        device = runtime.device
        channels = model.head.cls_score.in_features
        features = torch.zeros(entry_count, roi_count, channels, dtype=runtime.dtype, device=device)
        labels = torch.full((entry_count, roi_count), IGNORED, device=device)
        deltas = torch.zeros(entry_count, roi_count, 4, device=device)
        ious = torch.zeros(entry_count, roi_count, device=device)
        buffers = (features, labels, deltas, ious)
        shard = {key: requests[key] for key in runtime.get_shard(missing_keys)}
        computed_entries = _compute_entries(model, images, shard, roi_count, runtime)
        for key, entry in chain(self.entries.items(), computed_entries):
            for buffer, values in zip(buffers, entry, strict=True):
                buffer[index_by_key[key], : len(values)] = values
        runtime.broadcast_shards(*(buffer[: len(missing_keys)] for buffer in buffers))

        self.entries = {
            key: [buffer[index] for buffer in buffers] for key, index in index_by_key.items()
        }
        entry_indices = [[index_by_key[key] for key in keys] for keys in keys_per_image]
        names = [sample.name for sample in samples]
        return RoICache(names, entry_indices, *buffers, model.head.background, num_samples)


def _compute_entries(
    model: FasterRCNN,
    images: ImageLoader,
    requests: Mapping[Hashable, SampleRequest],
    roi_count: int,
    runtime: Runtime,
) -> Iterator[tuple[Hashable, Sequence[Tensor]]]:
    """Yield each key of `requests` with its features, labels, deltas and IoUs, in any order.

    An entry keeps a sample of `roi_count` RoIs, or all of them if it has no more.
    """

    def process(
        num_samples: int | None, batches: Sequence[Sequence[Hashable]]
    ) -> Iterator[Iterable[Sequence[Tensor]]]:
        micro_batches = ([requests[key] for key in keys] for keys in batches)
        for batch in images.load(micro_batches, runtime.device, runtime.workers):
            rois = model.extract_labeled_features(batch, num_samples)
            yield zip(rois.features, rois.labels, rois.deltas, rois.ious, strict=True)

    keys_by_num_samples: dict[int | None, list[Hashable]] = defaultdict(list)
    for key in sorted(requests, key=lambda key: images.compute_sort_key(requests[key])):
        sample = images.samples[requests[key].sample]
        box_count = max(len(sample.boxes) + len(sample.ignored), 1)
        keeps_all = model.architecture.train_proposals + box_count <= roi_count
        keys_by_num_samples[None if keeps_all else roi_count].append(key)
    with cache_fused_weights(model.eval(), model.precision):
        for num_samples, keys in keys_by_num_samples.items():
            entries = map_micro_batches(
                partial(process, num_samples), keys, runtime.reproducible_batch_size
            )
            yield from zip(keys, track(entries, "Caching features", len(keys)), strict=True)
