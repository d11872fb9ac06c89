"""STRM: spatio-temporal relation modelling (Thatipelli et al., 2022, arXiv 2112.05132).

The auxiliary head is trained and saved, unlike in the authors' released code.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdet.episodic.classification import compute_episode_losses
from fsdet.video.methods.dinov2 import DINOv2Method, DINOv2Settings
from fsdet.video.methods.layers import build_mlp, build_position_encoding
from fsdet.video.methods.method import (
    EpisodicSettings,
    FeatureMapMethod,
    build_episodic_stage,
    split_episode,
)
from fsdet.video.methods.resnet import ResNetMethod, ResNetSettings
from fsdet.video.stages import ClipBatch, Objective, StageSpec, TrainDataset

PATCH_GRID_SIZE = 4
POSITION_SCALE = 0.1
DROPOUT = 0.1
AUXILIARY_WEIGHT = 0.1


@dataclass
class STRMHeadSettings(EpisodicSettings):
    """STRM's schedule, and the width of its cross-attention."""

    episodes: int = 44_000
    episodes_per_step: int = 16
    key_channels: int = 1152


@dataclass
class STRMSettings(STRMHeadSettings, ResNetSettings):
    """STRM on a ResNet."""


@dataclass
class STRMDINOv2Settings(DINOv2Settings, STRMHeadSettings):
    """STRM on a frozen DINOv2."""


class STRMHead(FeatureMapMethod):
    """Cross-attention between the P ordered frame pairs of a query and those of each class."""

    settings: STRMHeadSettings

    def __init__(self, settings: STRMHeadSettings) -> None:
        super().__init__(settings)
        channels, key_channels = self.channels, settings.key_channels
        self.dropout = nn.Dropout(DROPOUT)
        self.patch_attention = nn.Linear(channels, 3 * channels)
        self.gamma = nn.Parameter(torch.zeros(()))
        self.patch_mixer = build_mlp(channels, channels // 2, channels // 2, channels)
        self.time_mixer = build_mlp(settings.frames, settings.frames, settings.frames)
        self.channel_mixer = build_mlp(channels, channels, channels)
        self.keys = nn.Sequential(nn.Linear(2 * channels, key_channels), nn.LayerNorm(key_channels))
        self.values = nn.Linear(2 * channels, key_channels)
        self.auxiliary = nn.Sequential(nn.Linear(2 * channels, channels // 2), nn.ReLU())

    def embed_features(self, features: Tensor) -> Tensor:
        """Return the key, value and auxiliary feature of each frame pair of `features`.

        The shape is [B, P, 2 × key_channels + D / 2].
        """
        frames = self._enrich_patches(self.compute_feature_maps(features)).mean(dim=2)
        pairs = _concatenate_pairs(self._add_position_encoding(self._enrich_frames(frames)))
        auxiliary = self.auxiliary(_concatenate_pairs(self.dropout(frames)))
        return torch.cat([self.keys(pairs), self.values(pairs), auxiliary], dim=2)

    def _add_position_encoding(self, tokens: Tensor) -> Tensor:
        encoded: Tensor = self.dropout(tokens + POSITION_SCALE * build_position_encoding(tokens))
        return encoded

    def _enrich_patches(self, feature_maps: Tensor) -> Tensor:
        """Apply patch-level enrichment to `feature_maps` [B, T, D, G, G], giving [B, T, 16, D]."""
        patches = functional.adaptive_max_pool2d(feature_maps.flatten(0, 1), PATCH_GRID_SIZE)
        tokens = self._add_position_encoding(patches.flatten(2).mT)
        with self.autocast():
            queries, keys, values = self.patch_attention(tokens).float().chunk(3, dim=2)
        tokens = tokens + self.gamma * ((queries @ keys.mT).softmax(dim=2) @ values)
        with self.autocast():
            tokens = tokens + self.patch_mixer(tokens)
        return torch.unflatten(tokens, 0, feature_maps.shape[:2])

    def _enrich_frames(self, frames: Tensor) -> Tensor:
        """Apply frame-level enrichment to `frames` [B, T, D], keeping the shape."""
        frames = self._add_position_encoding(frames)
        frames = frames + self.time_mixer(frames.mT).mT
        enriched: Tensor = frames + self.channel_mixer(frames)
        return enriched

    def compute_logits(self, support: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        """Return the main and the auxiliary logits [E, M, N], for the arguments of `forward`."""
        key_channels = self.settings.key_channels
        widths = [key_channels, key_channels, self.channels // 2]
        support_pairs = support.flatten(2, 3)  # [E, N, K × P, ·]
        query_pairs = query.flatten(1, 2)[:, None]  # [E, 1, M × P, ·]
        support_keys, support_values, support_auxiliary = support_pairs.split(widths, dim=3)
        query_keys, query_values, query_auxiliary = query_pairs.split(widths, dim=3)
        similarity = query_keys[:, 0] @ support_keys.flatten(1, 2).mT
        similarity = similarity.unflatten(2, support_keys.shape[1:3]).transpose(1, 2)
        attention = (similarity / key_channels**0.5).softmax(dim=3)
        residuals = query_values - attention @ support_values
        main_distances = torch.linalg.vector_norm(residuals, dim=3).square()
        auxiliary_distances = torch.cdist(query_auxiliary, support_auxiliary).amin(dim=3)

        def average_pairs(distances: Tensor) -> Tensor:
            """Reduce [E, N, M × P] to [E, M, N]."""
            return torch.unflatten(distances, 2, query.shape[1:3]).mean(dim=3).mT

        return -average_pairs(main_distances), -average_pairs(auxiliary_distances)

    def forward(self, support: Tensor, query: Tensor) -> Tensor:
        main_logits, auxiliary_logits = self.compute_logits(support, query)
        return main_logits + AUXILIARY_WEIGHT * auxiliary_logits

    def compute_losses(self, batch: ClipBatch) -> dict[str, Tensor]:
        """Return each loss term [1] for the single episode in `batch`, summed over its queries."""
        support, query = split_episode(self.embed_features(batch.features[0]), self.settings)
        main_logits, auxiliary_logits = self.compute_logits(support, query)
        query_count = query.shape[1]
        return {
            "episode": query_count * compute_episode_losses(main_logits),
            "auxiliary": query_count * AUXILIARY_WEIGHT * compute_episode_losses(auxiliary_logits),
        }

    def build_stages(self, dataset: TrainDataset) -> Iterator[StageSpec]:
        yield build_episodic_stage(dataset, self.settings, Objective(self, self.compute_losses))


class STRM(STRMHead, ResNetMethod):
    """The published method."""

    name = "strm"
    title = "STRM"
    defaults = STRMSettings()


class STRMDINOv2(STRMHead, DINOv2Method):
    """STRM's enrichment and matching on the backbone of Trajectory."""

    name = "strm_dinov2"
    title = "STRM on DINOv2"
    defaults = STRMDINOv2Settings()


def _concatenate_pairs(frames: Tensor) -> Tensor:
    """Concatenate each of `frames` [B, T, D] with each later frame, giving [B, P, 2 D]."""
    index_pairs = torch.combinations(torch.arange(frames.shape[1], device=frames.device))
    return frames[:, index_pairs].flatten(2)
