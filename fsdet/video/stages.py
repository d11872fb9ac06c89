"""The training data sets of the video methods, and the specification of a training stage."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import ceil
from random import Random
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from fsdet.data.sampler import SampleRequest, Seeds, derive_seed
from fsdet.engine.stage import LearningRates
from fsdet.episodic.sampling import EpisodeSampler
from fsdet.video.data.dataset import list_classes
from fsdet.video.data.train_splits import TrainSplits
from fsdet.video.data.transforms import ClipTransform

Crop = Literal["random", "center", "none"]
NO_INDEX = torch.tensor(-1)


class ClipSample(NamedTuple):
    """One training sample: a clip or an episode."""

    name: str
    clips: Tensor
    labels: Tensor  # indices among all base classes
    indices: Tensor  # of `TrainDataset.clips`, or -1 for an unlabelled clip


class ClipBatch(NamedTuple):
    """B stacked `ClipSample`s."""

    names: list[str]
    clips: Tensor  # [B, ...]
    labels: Tensor  # [B, ...]
    indices: Tensor  # [B, ...]
    first_request: SampleRequest
    cached_features: Tensor | None = None  # [B, ...], if the method has a frozen encoder

    @property
    def features(self) -> Tensor:
        """The result of `Method.encode` for the clips."""
        return self.clips if self.cached_features is None else self.cached_features


class Objective(NamedTuple):
    """The module that a stage trains and checkpoints, and its loss function."""

    module: nn.Module
    compute_losses: Callable[[Any], dict[str, Tensor]]  # `ClipBatch` → each term per sample, [B]
    after_step: Callable[[], None] = lambda: None
    pretrained_parameters: Iterable[nn.Parameter] = ()  # these use `LearningRates.pretrained`


@dataclass(frozen=True)
class StageSpec:
    """The objective, data and optimizer of one stage of a method's base training."""

    name: str  # also of its checkpoint directory
    objective: Objective
    load_sample: Callable[[SampleRequest], ClipSample]
    sample_count: int  # per epoch
    epochs: int
    batch_size: int
    get_learning_rates: Callable[[int], LearningRates]  # takes the number of samples seen
    optimizer: str = "adam"
    momentum: float = 0.9
    weight_decay: float = 0
    clip_norm: float | None = None
    accumulate_per_sample: bool = False  # use micro-batches of one sample
    uses_embeddings: bool = False  # nothing in `Method.embed` trains, so its result is cached

    @property
    def step_count(self) -> int:
        return ceil(self.sample_count * self.epochs / self.batch_size)


class TrainDataset:
    """Loads the training clips of `splits` with `transform`.

    `crop` is "random", or with cached features "center" for their frames or "none" for no frames.
    Each base set has separate class indices, even for classes with the same name.
    """

    def __init__(
        self, splits: TrainSplits, transform: ClipTransform, seed: int, crop: Crop = "random"
    ) -> None:
        self.transform = transform
        self.seed = seed
        self.crop = crop
        self.base_sets = [subset.clips for subset in splits.training]
        self.clips = [clip for clips in self.base_sets for clip in clips]
        self.unlabelled_clips = splits.unlabelled.clips
        self.class_count = 0
        labels = []
        for clips in self.base_sets:
            classes = list_classes(clips)
            class_indices = {name: index for index, name in enumerate(classes, self.class_count)}
            labels += [class_indices[clip.label] for clip in clips]
            self.class_count += len(classes)
        self.labels = torch.tensor(labels)

    def load_frames(self, index: int, seed: int) -> Tensor:
        """Return the labelled clip at `index`, [T, S, S, 3], with the random crop of `seed`."""
        if self.crop == "none":
            return torch.empty(0, dtype=torch.uint8)
        if self.crop == "center":
            return self.transform.load_center_crop(self.clips[index])
        return self.transform.load_random_crop(self.clips[index], seed)

    def load_labelled(self, request: SampleRequest) -> ClipSample:
        """Return the labelled clip of `request`, [T, S, S, 3]."""
        index = request.sample
        frames = self.load_frames(index, request.transform_seed)
        return ClipSample(self.clips[index].name, frames, self.labels[index], torch.tensor(index))

    def load_without_label(self, request: SampleRequest) -> ClipSample:
        """Return a clip with label -1. `request` indexes `clips` followed by `unlabelled_clips`."""
        if request.sample < len(self.clips):
            clip = self.clips[request.sample]
        else:
            clip = self.unlabelled_clips[request.sample - len(self.clips)]
        frames = self.transform.load_random_crop(clip, request.transform_seed)
        return ClipSample(clip.path.name, frames, NO_INDEX, NO_INDEX)

    def load_semi_supervised(self, request: SampleRequest) -> ClipSample:
        """Return [3, T, S, S, 3] for `request`.

        These are a labelled clip, and an unlabelled clip with weak and with strong augmentation.
        """
        sample = self.load_labelled(request)
        seeds = Seeds.derive(self.seed, 0)
        unlabelled_request = seeds.get_request(request.position, len(self.unlabelled_clips))
        weak, strong = self.transform.load_augmented_pair(
            self.unlabelled_clips[unlabelled_request.sample], unlabelled_request.transform_seed
        )
        return sample._replace(clips=torch.stack([sample.clips, weak, strong]))


class EpisodeDataset:
    """Training episodes of `dataset`. Each comes from one uniformly sampled base set.

    An episode has L = `ways` × (`shots` + `queries`) clips, with the support first.
    """

    def __init__(self, dataset: TrainDataset, ways: int, shots: int, queries: int) -> None:
        self.dataset = dataset
        options = {"ways": ways, "shots": shots, "queries": queries, "seed": dataset.seed}
        self.samplers = [
            EpisodeSampler([clip.label for clip in clips], None, episodes=1, **options)
            for clips in dataset.base_sets
        ]

    def load_episode(self, request: SampleRequest) -> ClipSample:
        """Return the episode of `request`, with frames [L, T, S, S, 3]."""
        dataset = self.dataset
        base_index = Random(request.sampling_seed).randrange(len(self.samplers))
        _, support, query = self.samplers[base_index].sample_episode(request.position)
        offset = sum(len(clips) for clips in dataset.base_sets[:base_index])
        indices = torch.tensor(support + query) + offset
        clips = [
            dataset.load_frames(index, derive_seed(request.transform_seed, index))
            for index in indices.tolist()
        ]
        name = f"episode {request.position}"
        return ClipSample(name, torch.stack(clips), dataset.labels[indices], indices)


def load_batch(
    load_sample: Callable[[SampleRequest], ClipSample], requests: Sequence[SampleRequest]
) -> ClipBatch:
    """Apply `load_sample` to each of `requests`, and collate the results."""
    names, *columns = zip(*map(load_sample, requests), strict=True)
    clips, labels, indices = map(torch.stack, columns)
    return ClipBatch(list(names), clips, labels, indices, requests[0])
