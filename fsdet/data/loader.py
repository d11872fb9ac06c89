"""Loading and augmenting images into batches, in worker processes."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from fsdet.data.collation import Example, collate
from fsdet.data.image_io import read_unchanged_image
from fsdet.data.sampler import SampleRequest
from fsdet.data.transforms import Augmentation
from fsdet.structures.batch import Batch
from fsdet.structures.image_list import compute_shape_key
from fsdet.structures.packed_samples import PackedSamples
from fsdet.structures.samples import Sample
from fsdet.utils.errors import UserError
from fsdet.utils.signals import block_sigterm, initialize_loader_worker


@dataclass(frozen=True)
class _MappedDataset(Dataset[Any]):
    load: Callable[[Any], Any]

    def __getitem__(self, request: Any) -> Any:
        try:
            return self.load(request)
        except UserError as error:
            return error  # if raised, a worker would wrap the message in its traceback


def _initialize_worker(worker_id: int) -> None:
    gc.freeze()  # a collection would write to every inherited object, and so copy its page
    initialize_loader_worker(worker_id)


def prefetch_in_workers[Request, Loaded](
    load: Callable[[Request], Loaded],
    requests: Iterable[Request],
    workers: int,
    pin_memory: bool = False,
) -> Iterator[Loaded]:
    """Map `load` over `requests` in `workers` processes, which each prefetch two results.

    With `pin_memory`, a thread copies each result to page-locked memory, for a fast transfer.
    """
    # A fork server's workers take seconds to start, and outlive a run that is killed.
    start_method = "fork" if workers and sys.platform == "linux" else None
    loader = DataLoader(
        _MappedDataset(load),
        batch_size=None,
        sampler=requests,
        num_workers=workers,
        pin_memory=pin_memory,
        generator=torch.Generator(),  # otherwise it advances the global generator
        worker_init_fn=_initialize_worker,
        multiprocessing_context=start_method,
    )
    with block_sigterm():
        iterator = iter(loader)
    for loaded in iterator:
        if isinstance(loaded, UserError):
            raise loaded
        yield loaded


@dataclass(frozen=True)
class ImageLoader:
    """Maps lists of `SampleRequest`s to batches, whose labels are indices into `classes`."""

    samples: Sequence[Sample]
    classes: Sequence[str]
    augmentation: Augmentation

    @classmethod
    def create_unlabeled(
        cls, samples: Sequence[Sample], augmentation: Augmentation
    ) -> "ImageLoader":
        """Return a loader of `samples` without their labelled boxes, for inference."""
        unlabeled = [sample.filter_boxes(sample.match_classes(())) for sample in samples]
        return cls(unlabeled, (), augmentation)

    def __getitem__(self, requests: Sequence[SampleRequest]) -> Batch:
        return _load_batch(self.samples, self.classes, self.augmentation, requests)

    @cached_property
    def _packed_samples(self) -> PackedSamples:
        return PackedSamples.pack(self.samples)

    def get_image_size(self, request: SampleRequest) -> tuple[int, int]:
        """Return the transformed width and height for `request`, without reading its image."""
        sample = self.samples[request.sample]
        seed = request.transform_seed
        return self.augmentation.sample_transform(sample.width, sample.height, seed).size

    def compute_sort_key(self, request: SampleRequest) -> int:
        """Return a key that sorts `request` next to similar shapes, to minimize padding."""
        return compute_shape_key(*self.get_image_size(request))

    def load(
        self, micro_batches: Iterable[Sequence[SampleRequest]], device: torch.device, workers: int
    ) -> Iterator[Batch]:
        """Yield a batch on `device` for each of `micro_batches`, prefetched by `workers`."""
        # A worker that used `self.samples` would copy their pages by counting references.
        samples = self._packed_samples if workers else self.samples
        load_batch = partial(_load_batch, samples, self.classes, self.augmentation)
        batches = prefetch_in_workers(load_batch, micro_batches, workers, device.type == "cuda")
        return (batch.to(device) for batch in batches)


def _load_batch(
    samples: Sequence[Sample] | PackedSamples,
    classes: Sequence[str],
    augmentation: Augmentation,
    requests: Sequence[SampleRequest],
) -> Batch:
    def load_example(request: SampleRequest) -> Example:
        sample = samples[request.sample]
        image = read_unchanged_image(sample.path, sample.content)
        transform = augmentation.sample_transform(*image.size, request.transform_seed)
        return Example(
            transform.apply_image(image),
            transform.apply_sample(sample),
            image.size,
            request.sampling_seed,
        )

    return collate([load_example(request) for request in requests], classes)
