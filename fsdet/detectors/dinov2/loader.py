"""Training batches of cached patch features."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fsdet.data.collation import pad_targets
from fsdet.data.sampler import SampleRequest
from fsdet.data.transforms import Augmentation, ImageTransform
from fsdet.detectors.dinov2.config import GRID_STEP, DINOv2BaseConfig, DINOv2FinetuneConfig
from fsdet.detectors.dinov2.grid import compute_centerness, get_grid_shape, unpack_features
from fsdet.detectors.dinov2.head import DINOv2Head
from fsdet.detectors.dinov2.losses import LabeledPatches, PatchBatch
from fsdet.detectors.dinov2.model import DINOv2Detector
from fsdet.detectors.dinov2.pixels import (
    PIXEL_CHANNELS,
    PIXELS_PER_SIDE,
    pack_pixels,
    unpack_pixels,
)
from fsdet.detectors.dinov2.projection import l2_normalize
from fsdet.engine.feature_cache import FeatureCache
from fsdet.structures.samples import Sample
from fsdet.utils.progress import track

Reader = Callable[[Sample], Tensor]  # returns an image's features, [H, W, L × C]

# Patch features include global context, so this fraction of the background's mean is subtracted
# from a prototype. Otherwise the sky would match the aeroplane prototype.
CONTRAST = 0.2
SHRINK_PROBABILITY = 0.7  # the other images teach the box head the true scale of the features
IMAGES_IN_MEMORY = 160  # of augmented images, whose features are read repeatedly


def build_reader(model: DINOv2Detector, cache: FeatureCache[Sample]) -> Reader:
    """Return a function that reads a sample's features from the `cache` of `model`."""

    def read(sample: Sample) -> Tensor:
        shape = model.compute_grid_shape(sample.width, sample.height)
        return unpack_features(cache.read(sample), shape)

    return read


class _Example(NamedTuple):
    request: SampleRequest
    maps: Tensor  # augmented
    sample: Sample  # in grid units


@dataclass(frozen=True)
class PatchLoader:
    """Loads the features of `samples` with `read`.

    `flip`, `crop` and `shrink` apply to the features, so they need no forward pass of the backbone.
    With `has_pixels`, the first channels are pixels, which also move within each patch.
    """

    read: Reader
    samples: Sequence[Sample]
    classes: Sequence[str]
    flip: bool = False
    crop: float = 0.0
    shrink: float = 0.0
    has_pixels: bool = False

    @classmethod
    def from_config(
        cls,
        read: Reader,
        samples: Sequence[Sample],
        model: DINOv2Detector,
        config: DINOv2BaseConfig | DINOv2FinetuneConfig,
    ) -> Self:
        """Return the loader for the head of `model`, with a stage `config`'s augmentation."""
        return cls(
            read,
            samples,
            model.classes,
            flip=config.flip,
            crop=config.crop,
            shrink=config.shrink,
            has_pixels=model.architecture.pixels,
        )

    def load_batch(self, requests: Sequence[SampleRequest]) -> PatchBatch:
        """Return the features and targets of `requests`, on the device of the features."""
        examples = map(self._load_example, requests)
        runs = groupby(examples, key=lambda example: example.maps.shape)
        names = [self.samples[request.sample].name for request in requests]
        return PatchBatch(names, [self._collate_examples(list(run)) for _, run in runs])

    def load(self, micro_batches: Iterable[Sequence[SampleRequest]]) -> Iterator[PatchBatch]:
        """Lazily apply `load_batch` to each of `micro_batches`."""
        return map(self.load_batch, micro_batches)

    def iterate_images(self, title: str) -> Iterator[LabeledPatches]:
        """Yield each sample alone. `title` labels the progress."""
        for index in track(range(len(self.samples)), title, len(self.samples)):
            yield from self.load_batch([SampleRequest(index)]).groups

    def _collate_examples(self, examples: Sequence[_Example]) -> LabeledPatches:
        requests, maps, samples = zip(*examples, strict=True)
        device = maps[0].device
        boxes, labels = pad_targets(samples, self.classes)
        seeds = torch.tensor([request.sampling_seed for request in requests])
        return LabeledPatches(
            [request.sample for request in requests],
            torch.stack(maps),
            boxes.to(device, non_blocking=True),
            labels.to(device, non_blocking=True),
            seeds.to(device, non_blocking=True),
        )

    def _load_example(self, request: SampleRequest) -> _Example:
        sample = self.samples[request.sample]
        maps = self.read(sample)
        height, width = get_grid_shape(maps)
        resize = ImageTransform((0, 0, sample.width, sample.height), (width, height))
        transform = self._sample_transform(width, height, request.transform_seed)
        features = _transform_maps(maps[None].permute(0, 3, 1, 2), transform, 1)[0].permute(1, 2, 0)
        if self.has_pixels:
            pixels = _transform_maps(unpack_pixels(maps[None]), transform, PIXELS_PER_SIDE)
            features = torch.cat([pack_pixels(pixels)[0], features[..., PIXEL_CHANNELS:]], dim=2)
        return _Example(request, features, transform.apply_sample(resize.apply_sample(sample)))

    def _sample_transform(self, width: int, height: int, seed: int) -> ImageTransform:
        """Return the augmentation by `seed` of a grid of `width` × `height` patches."""
        augmentation = Augmentation([width], width, self.flip, self.crop)
        generator = np.random.default_rng([seed, 1])
        is_shrunk = generator.random() < SHRINK_PROBABILITY
        factors = 1 - is_shrunk * self.shrink * generator.random(2)
        step_counts = np.ceil(factors * (width, height) / GRID_STEP).astype(int)
        new_width, new_height = np.minimum(GRID_STEP * step_counts, (width, height)).tolist()
        transform = augmentation.sample_transform(width, height, seed)
        return replace(transform, size=(new_width, new_height))


def _transform_maps(maps: Tensor, transform: ImageTransform, scale: int) -> Tensor:
    """Apply `transform`, in grid units, to `maps` [1, C, h, w] of `scale` locations per patch."""
    left, top, right, bottom = (scale * edge for edge in transform.window)
    width, height = (scale * side for side in transform.size)
    maps = maps[..., top:bottom, left:right]
    if maps.shape[2:] != (height, width):
        maps = functional.interpolate(maps, (height, width), mode="bilinear")
    return maps.flip(3) if transform.flipped else maps


@torch.no_grad()
def compute_class_prototypes(head: DINOv2Head, read: Reader, samples: Sequence[Sample]) -> Tensor:
    """Return a prototype [classes, C] for each class of `head`, or 0 if `samples` lack the class.

    It is the mean feature inside the class's boxes, contrasted with the rest of their images.
    """
    loader = PatchLoader(read, samples, head.classes)
    sums = torch.zeros_like(head.rows)
    class_indices = torch.arange(len(sums), device=sums.device)
    for batch in loader.iterate_images("Computing prototypes"):
        centerness = compute_centerness(batch.boxes[0], get_grid_shape(batch.maps))
        features = head.embed_patches(batch.maps)[0].float()
        # Cubed, since a box's border is mostly background.
        inside = l2_normalize(centerness**3 @ features)
        outside = l2_normalize((centerness == 0).float() @ features)
        is_class = class_indices[:, None] == batch.labels
        sums += is_class.float() @ (inside - CONTRAST * outside)
    return l2_normalize(head.boxes.reading.damp_principal_components(sums))
