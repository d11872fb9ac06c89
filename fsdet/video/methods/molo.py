"""MoLo: motion-augmented long-short contrast (Wang et al., 2023, arXiv 2304.00946)."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdet.episodic.classification import compute_episode_losses
from fsdet.video.methods.dinov2 import DINOv2Method, DINOv2Settings
from fsdet.video.methods.layers import build_position_encoding, normalize_pixels
from fsdet.video.methods.method import (
    EpisodicSettings,
    FeatureMapMethod,
    build_episodic_stage,
    split_episode,
)
from fsdet.video.methods.resnet import ResNetMethod, ResNetSettings
from fsdet.video.stages import ClipBatch, Objective, StageSpec, TrainDataset

ATTENTION_HEADS = 8
FEED_FORWARD_CHANNELS = 2048
DECODER_CHANNELS = (128, 32, 16)
MOTION_WEIGHT = 0.3
CONTRAST_WEIGHT = 0.05
WARMUP_FACTOR = 0.2


@dataclass
class MoLoHeadSettings(EpisodicSettings):
    """MoLo's loss weights and learning rate schedule."""

    queries: int = 6
    episodes: int = 1680
    episodes_per_step: int = 4
    learning_rate: float = 5e-5
    weight_decay: float = 5e-4
    classification_weight: float = 0.6  # α
    reconstruction_weight: float = 0.05  # β
    period: int = 300  # S, in episodes: the length of the warm-up, and the unit of the schedule
    # After p periods, the milestones up to floor(p) + p have been reached.
    milestones: list[float] = field(default_factory=lambda: [3, 6])
    # The factor of `learning_rate` from each milestone on.
    factors: list[float] = field(default_factory=lambda: [0.1, 0.01])

    def __post_init__(self) -> None:
        if len(self.milestones) != len(self.factors):
            raise ValueError("milestones and factors must have the same length")
        super().__post_init__()

    def compute_learning_rate(self, episodes_seen: int) -> float:
        """Return the learning rate after `episodes_seen` training episodes."""
        periods = episodes_seen / self.period
        if periods < 1:
            return self.learning_rate * (WARMUP_FACTOR + (1 - WARMUP_FACTOR) * periods)
        rate = self.learning_rate
        for milestone, factor in sorted(zip(self.milestones, self.factors, strict=True)):
            if int(periods) + periods >= milestone:
                rate = self.learning_rate * factor
        return rate


@dataclass
class MoLoSettings(MoLoHeadSettings, ResNetSettings):
    """MoLo on a ResNet."""


@dataclass
class MoLoDINOv2Settings(DINOv2Settings, MoLoHeadSettings):
    """MoLo on a frozen DINOv2."""


class TemporalEncoder(nn.Module):
    """One transformer layer over frame tokens of `channels`, with a learned global token."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, 1, channels))
        self.dropout = nn.Dropout(0.1)
        # The query, key and value projection.
        self.parts = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, 3 * channels, False))
        self.output = nn.Sequential(nn.Linear(channels, channels), nn.Dropout(0.2))
        self.feed_forward = nn.Sequential(
            nn.Linear(channels, FEED_FORWARD_CHANNELS),
            nn.GELU(),
            nn.Dropout(0.05),
            nn.Linear(FEED_FORWARD_CHANNELS, channels),
            nn.Dropout(0.05),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """Map `tokens` [B, L, D] to [B, 1 + L, D], with the global token first."""
        tokens = torch.cat([self.token.expand(len(tokens), -1, -1), tokens], dim=1)
        scale = (tokens.shape[2] / 10) ** 0.5
        tokens = self.dropout(scale * tokens + build_position_encoding(tokens, paired=False))
        qkv = self.parts(tokens).unflatten(2, (3, ATTENTION_HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2)
        tokens = tokens + self.output(attended)
        return functional.relu(tokens + self.feed_forward(tokens))


class TrainingHeads(nn.Module):
    """The contrast scales, the base classifier, and the decoder of motion maps to `size` pixels."""

    def __init__(self, channels: int, class_count: int, size: int) -> None:
        super().__init__()
        self.scales = nn.Parameter(torch.ones(2))
        self.classifier = nn.Linear(channels, class_count)
        # A last scale_factor of 4 would give the frame size only if that is a multiple of 32.
        upsampling = ({"scale_factor": 2}, {"scale_factor": 4}, {"size": size})
        channel_pairs = pairwise((channels // 8, *DECODER_CHANNELS))
        self.decoder = nn.Sequential()
        for options, (in_channels, out_channels) in zip(upsampling, channel_pairs, strict=True):
            self.decoder.append(nn.UpsamplingBilinear2d(**options))
            self.decoder.append(nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False))
            self.decoder.extend([nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)])
        self.decoder.append(nn.Conv2d(DECODER_CHANNELS[-1], 3, 1))


class MoLoHead(FeatureMapMethod):
    """Bidirectional frame matching, in an appearance branch and a motion branch."""

    needs_pixels = True  # the target of the motion decoder
    settings: MoLoHeadSettings

    def __init__(self, settings: MoLoHeadSettings) -> None:
        super().__init__(settings)
        motion_channels = self.channels // 8
        self.reduction = nn.Conv3d(self.channels, motion_channels, 3, padding=1)
        self.alignment = nn.Conv2d(motion_channels, motion_channels, 3, padding=1)
        self.expansion = nn.Conv2d(motion_channels, self.channels, 1)
        self.appearance = TemporalEncoder(self.channels)
        self.motion = TemporalEncoder(self.channels)

    def embed_features(self, features: Tensor) -> Tensor:
        """Return [B, 2 T + 1, D] for `features`: 1 + T appearance tokens, and T motion tokens."""
        tokens, _ = self._compute_tokens(features)
        return tokens

    def _compute_tokens(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tokens of `embed`, and the motion maps [B × (T − 1), D / 8, G, G]."""
        feature_maps = self.compute_feature_maps(features)
        with self.autocast():
            reduced = self.reduction(feature_maps.transpose(1, 2)).transpose(1, 2)
            next_frames = self.alignment(reduced[:, 1:].flatten(0, 1))
            motion_maps = next_frames - reduced[:, :-1].flatten(0, 1)
            motion_features = self.expansion(motion_maps).relu().float().mean(dim=(2, 3))
        appearance_tokens = self.appearance(feature_maps.mean(dim=(3, 4)))
        motion_tokens = self.motion(motion_features.unflatten(0, (len(features), -1)))
        return torch.cat([appearance_tokens, motion_tokens], dim=1), motion_maps

    def _split_branches(self, tokens: Tensor) -> tuple[Tensor, ...]:
        """Return the appearance tokens and the motion tokens."""
        return tokens.tensor_split([1 + self.settings.frames], dim=-2)

    def _compute_distances(self, support: Tensor, query: Tensor) -> list[Tensor]:
        """Return each branch's cosine distances δ of query and prototype tokens [E, M, N, L, L]."""
        prototype_branches = self._split_branches(support.mean(dim=2))
        query_branches = self._split_branches(query)
        distances = []
        for queries, prototypes in zip(query_branches, prototype_branches, strict=True):
            products = torch.einsum("emid,enjd->emnij", queries, prototypes)
            norms = torch.einsum("emi,enj->emnij", queries.norm(dim=3), prototypes.norm(dim=3))
            distances.append(1 - products / (norms + 0.01))
        return distances

    def forward(self, support: Tensor, query: Tensor) -> Tensor:
        appearance, motion = map(_match_frames, self._compute_distances(support, query))
        return -(appearance + MOTION_WEIGHT * motion)

    def compute_losses(self, heads: TrainingHeads, batch: ClipBatch) -> dict[str, Tensor]:
        """Return each loss term [1] for the single episode in `batch`, using `heads`."""
        settings = self.settings
        (clips,) = batch.clips
        (labels,) = batch.labels
        tokens, motion_maps = self._compute_tokens(batch.features[0])
        support, query = split_episode(tokens, settings)

        contrast_losses = []
        branch_distances = self._compute_distances(support, query)
        for scale, distances in zip(heads.scales, branch_distances, strict=True):
            for global_to_local in (distances[..., 0, 1:], distances[..., 1:, 0]):
                contrast_losses.append(compute_episode_losses(-scale * global_to_local.sum(dim=3)))
        pooled = sum(branch.mean(dim=1) for branch in self._split_branches(tokens))
        logits = heads.classifier(pooled)
        with self.autocast():
            decoded = heads.decoder(motion_maps.contiguous(memory_format=torch.channels_last))
        frame_differences = normalize_pixels(clips).diff(dim=1).flatten(0, 1).permute(0, 3, 1, 2)
        reconstruction_loss = functional.mse_loss(decoded.float(), frame_differences)
        losses = {
            "episode": compute_episode_losses(self(support, query)),
            "classes": settings.classification_weight * functional.cross_entropy(logits, labels),
            "contrast": CONTRAST_WEIGHT * torch.stack(contrast_losses).sum(),
            "motion": settings.reconstruction_weight * reconstruction_loss,
        }
        # MoLo sums a step's episodes, and the trainer averages. The scale matters for weight decay.
        return {name: settings.episodes_per_step * loss.view(1) for name, loss in losses.items()}

    def build_stages(self, dataset: TrainDataset) -> Iterator[StageSpec]:
        settings = self.settings
        heads = TrainingHeads(self.channels, dataset.class_count, settings.size)
        objective = Objective(nn.ModuleList([self, heads]), partial(self.compute_losses, heads))
        yield build_episodic_stage(
            dataset,
            settings,
            objective,
            settings.compute_learning_rate,
            weight_decay=settings.weight_decay,
        )


class MoLo(MoLoHead, ResNetMethod):
    """The published method."""

    name = "molo"
    title = "MoLo"
    defaults = MoLoSettings()


class MoLoDINOv2(MoLoHead, DINOv2Method):
    """MoLo's encoders and matching on the backbone of Trajectory."""

    name = "molo_dinov2"
    title = "MoLo on DINOv2"
    defaults = MoLoDINOv2Settings()


def _match_frames(distances: Tensor) -> Tensor:
    """Sum each frame's nearest match in `distances` [E, M, N, L, L], in both directions."""
    local_distances = distances[..., 1:, 1:]  # without the global tokens
    return (local_distances.amin(dim=3) + local_distances.amin(dim=4)).sum(dim=3)
