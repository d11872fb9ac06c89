"""The interfaces of episodic methods and of their inputs.

A custom method subclasses `Classifier` or `Segmenter`. Shapes: E episodes, N ways, K shots,
M queries per episode, a feature map of G × G patches with C channels, and embeddings of size D.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from fsdet.data.image_io import read_image
from fsdet.episodic.masks import Mask

FeatureExtractor = Callable[[Path], Tensor]  # maps an image's path to its features [G, G, C]


class EpisodeImage:
    """The image at `path` and its features from `extract_features`, both loaded lazily."""

    def __init__(self, path: Path, extract_features: FeatureExtractor) -> None:
        self.path = path
        self._extract_features = extract_features

    @cached_property
    def picture(self) -> Image.Image:
        """The decoded image."""
        return read_image(self.path)

    @cached_property
    def features(self) -> Tensor:
        """The feature map [G, G, C]."""
        return self._extract_features(self.path)


class LabeledImage(EpisodeImage):
    """An image with its `mask` [H, W]: 0 for the background, 1 to `ways`, or 255 to ignore."""

    def __init__(
        self, path: Path, extract_features: FeatureExtractor, mask: Mask, ways: int
    ) -> None:
        super().__init__(path, extract_features)
        self.mask = torch.from_numpy(mask)
        self.ways = ways

    @cached_property
    def shares(self) -> Tensor:
        """The fraction of each patch's pixels with each mask value from 0 to N, [G, G, 1 + N]."""
        values = torch.arange(1 + self.ways, dtype=torch.uint8)
        one_hot = self.mask == values[:, None, None]
        fractions = functional.adaptive_avg_pool2d(one_hot.float(), len(self.features))
        return fractions.permute(1, 2, 0).to(self.features.device)


class Method(nn.Module, ABC):
    """A method on features with `channels` channels. Episodic training updates its parameters."""

    def __init__(self, channels: int) -> None:
        super().__init__()


class Classifier(Method):
    """The base class of few-shot classification methods."""

    def embed(self, example: LabeledImage) -> Tensor:
        """Return the embedding [D] of `example`, by masked average pooling.

        It runs once per example, without gradients.
        """
        weights = example.shares[..., 1].flatten()
        return weights @ example.features.flatten(0, 1) / weights.sum()

    @abstractmethod
    def forward(self, support: Tensor, query: Tensor) -> Tensor:
        """Return the logits [E, M, N], given `support` [E, N, K, D] and `query` [E, M, D]."""


class Segmenter(Method):
    """The base class of few-shot segmentation methods."""

    @abstractmethod
    def forward(self, support: Sequence[LabeledImage], query: EpisodeImage) -> Tensor:
        """Return the logits [h, w, 1 + N] of `query`, given the N × K `support` images.

        h and w are arbitrary, and channel 0 is the background.
        """
