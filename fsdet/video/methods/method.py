"""The interface and the common settings of the video methods.

Tensor shapes use B clips of T frames with S × S pixels, feature maps of G × G locations with D
channels, and E episodes of N classes, with K support clips per class and M queries in total.

The defaults of the settings are part of the stored model format. An existing default must not
change. If the default of a new setting alters predictions, `Method.first_values` has the value
that does not.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fsdet.engine.stage import LearningRates
from fsdet.video.data.transforms import ClipTransform
from fsdet.video.stages import EpisodeDataset, Objective, StageSpec, TrainDataset


@dataclass
class Settings:
    """The settings that all methods have."""

    frames: int = 8
    size: int = 224
    min_brightness: int = 0  # a clip with a lower mean, out of 255, is scaled up to it
    seed: int = 0
    ways: int = 5  # of training and validation episodes
    shots: int = 5
    checkpoint_every: int = 500
    validation_episodes: int = 1000  # per base set
    hold_out: bool = True  # training classes for validation, in a base set that has none

    def __post_init__(self) -> None:
        """Raise ValueError for inconsistent settings. An override must call this too."""


@dataclass
class EpisodicSettings(Settings):
    """The settings of a method that trains on episodes."""

    queries: int = 4  # per class
    episodes: int = 20_000
    episodes_per_step: int = 1
    learning_rate: float = 1e-5


class Method(nn.Module, ABC):
    """A few-shot classifier that embeds each clip, and then matches queries to the support."""

    name: ClassVar[str]
    title: ClassVar[str]
    defaults: ClassVar[Settings]
    first_values: ClassVar[Mapping[str, Any]] = {"min_brightness": 0}
    is_trainable: ClassVar[bool] = True
    needs_unlabelled: ClassVar[bool] = False
    needs_pixels: ClassVar[bool] = False  # in training, even if the encoder's features are cached
    has_frozen_encoder = False
    precision = torch.float32  # of the backbone; matching is always in fp32

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.transform = ClipTransform(settings.frames, settings.size, settings.min_brightness)

    def embed(self, clips: Tensor) -> Tensor:
        """Map `clips` [B, T, S, S, 3] in uint8 to episode-independent embeddings [B, ...]."""
        return self.embed_features(self.encode(clips))

    def encode(self, clips: Tensor) -> Tensor:
        """Return the features of `clips` from the frozen layers, in fp16, or else `clips`."""
        return clips

    def describe_encoder(self) -> str:
        """Return a digest of the layers of `encode`."""
        return ""

    @abstractmethod
    def embed_features(self, features: Tensor) -> Tensor:
        """Map `features` [B, ...] from `encode` to the result of `embed`."""

    @abstractmethod
    def forward(self, support: Tensor, query: Tensor) -> Tensor:
        """Map embeddings `support` [E, N, K, ...] and `query` [E, M, ...] to logits [E, M, N]."""

    @abstractmethod
    def build_stages(self, dataset: TrainDataset) -> Iterator[StageSpec]:
        """Yield the training stages on `dataset`. Each is requested after the previous has run."""

    def load_pretrained(self, name: str) -> None:
        """Load the backbone weights `name`. Required if the settings have `pretrained`."""
        raise NotImplementedError

    def autocast(self) -> torch.autocast:
        """Return the autocast context for `precision` on the model's device."""
        device_type = next(self.parameters()).device.type
        return torch.autocast(device_type, self.precision, enabled=self.precision != torch.float32)


class FeatureMapMethod(Method):
    """A method whose backbone gives each frame a feature map with D = `channels` channels."""

    channels: int

    @abstractmethod
    def compute_feature_maps(self, features: Tensor) -> Tensor:
        """Map `features` [B, ...] from `encode` to feature maps [B, T, D, G, G] in fp32."""


def split_episode(embeddings: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """Split `embeddings` [N × K + M, ...] into the support [1, N, K, ...] and query [1, M, ...]."""
    support_count = settings.ways * settings.shots
    support = embeddings[:support_count].unflatten(0, (settings.ways, -1))
    return support[None], embeddings[None, support_count:]


def build_episodic_stage(
    dataset: TrainDataset,
    settings: EpisodicSettings,
    objective: Objective,
    schedule: Callable[[int], float] | None = None,
    *,
    weight_decay: float = 0,
    uses_embeddings: bool = False,
) -> StageSpec:
    """Return a stage that minimizes `objective` with Adam, one episode per micro-batch.

    `schedule` maps the number of episodes seen to the learning rate, which is otherwise constant.
    `uses_embeddings` is the field of `StageSpec`.
    """

    def get_learning_rates(episodes_seen: int) -> LearningRates:
        rate = schedule(episodes_seen) if schedule else settings.learning_rate
        return LearningRates(rate, rate)

    episodes = EpisodeDataset(dataset, settings.ways, settings.shots, settings.queries)
    return StageSpec(
        "episodes",
        objective,
        episodes.load_episode,
        sample_count=settings.episodes,
        epochs=1,
        batch_size=settings.episodes_per_step,
        get_learning_rates=get_learning_rates,
        weight_decay=weight_decay,
        accumulate_per_sample=True,
        uses_embeddings=uses_embeddings,
    )
