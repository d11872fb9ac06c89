"""Trajectory matching, fsdet's original method, on a frozen DINOv2.

A clip is a trajectory in feature space, described by a discrete cosine transform (DCT) over time.
The constant coefficient is the *appearance*. The next two are the *trend*, and the first of them
changes sign if the clip is reversed. The *movement* is the DCT of the magnitude and location of the
patch changes. The *foreground* is the appearance of the patches that change most. The appearance
would dominate the other components, so each is L2-normalized before matching, and their weights are
learned on base episodes. The classifier is kernel ridge regression on the weighted similarities.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fsdet.episodic.classification import compute_episode_losses
from fsdet.video.methods.dinov2 import DINOv2Method, DINOv2Settings, split_layers
from fsdet.video.methods.method import EpisodicSettings, build_episodic_stage, split_episode
from fsdet.video.stages import ClipBatch, Objective, StageSpec, TrainDataset

# Tuned on ten training classes of Something-Something V2, and eight of UCF101.
INITIAL_WEIGHTS = (5.5, 3.0, 1.5, 2.0)  # of the appearance, trend, movement and foreground
MOVEMENT_CHANNELS = 18
SECOND_COEFFICIENT_WEIGHT = 0.6


@dataclass
class TrajectorySettings(DINOv2Settings, EpisodicSettings):
    """The schedule for learning the component weights, and the classifier."""

    episodes: int = 2000
    episodes_per_step: int = 8
    learning_rate: float = 0.01
    use_foreground: bool = True
    ridge_penalty: float = 1  # 0 matches each component to the class prototypes instead


def compute_dct(trajectory: Tensor) -> Tensor:
    """Return the first three DCT coefficients [B, 3, C] of `trajectory` [B, T, C] over time."""
    frame_count = trajectory.shape[1]
    times = (torch.arange(frame_count, device=trajectory.device) + 0.5) / frame_count
    basis = torch.stack([(math.pi * frequency * times).cos() for frequency in range(3)])
    return basis @ trajectory / frame_count


def _normalize_patches(patches: Tensor) -> Tensor:
    """Center `patches` [B, T, G², D] on each clip's mean, and scale them to unit length."""
    return normalize(patches - patches.mean(dim=(1, 2), keepdim=True), dim=3)


def compute_movement(patches: Tensor) -> Tensor:
    """Describe the change between consecutive frames of `patches` [B, T, G², D].

    Returns [B, T − 1, 6]: its log magnitude, and its first and second spatial moments.
    """
    change = _normalize_patches(patches).diff(dim=1).square().sum(dim=3) / 2 + 1e-6
    coordinates = torch.linspace(-1, 1, math.isqrt(change.shape[2]), device=change.device)
    y, x = torch.cartesian_prod(coordinates, coordinates).T
    moments = normalize(change, p=1, dim=2) @ torch.stack([x, y, x * x, y * y, x * y], dim=1)
    return torch.cat([change.mean(dim=2, keepdim=True).log(), moments], dim=2)


def pool_foreground(middle_patches: Tensor, final_patches: Tensor) -> Tensor:
    """Average `final_patches`, weighted by how far `middle_patches` are from their temporal mean.

    Both are [B, T, G², D], and the result is [B, D].
    """
    patches = _normalize_patches(middle_patches)
    deviations = (patches - patches.mean(dim=1, keepdim=True)).square().sum(dim=3)
    weights = deviations.square()[..., None] + 1e-12  # uniform in a still clip
    return normalize((normalize(weights, p=1, dim=2) * final_patches).sum(dim=2), dim=2).mean(dim=1)


class Trajectory(DINOv2Method):
    """A weighted sum of the cosine similarities in appearance, trend, movement and foreground."""

    name = "trajectory"
    title = "Trajectory"
    defaults = TrajectorySettings()
    first_values: ClassVar = {
        **DINOv2Method.first_values,
        "use_foreground": False,
        "ridge_penalty": 0,
    }
    settings: TrajectorySettings

    def __init__(self, settings: TrajectorySettings) -> None:
        super().__init__(settings)
        weights = INITIAL_WEIGHTS if settings.use_foreground else INITIAL_WEIGHTS[:-1]
        self.weights = nn.ParameterDict({"logarithms": torch.tensor(weights).log()})

    def embed_features(self, features: Tensor) -> Tensor:
        """Return the four components of `features`, [B, 2 D + 4 D + 18 + D]."""
        middle_tokens, final_tokens = split_layers(features)
        middle_patches = middle_tokens[:, :, 1:]
        class_dct = compute_dct(normalize(final_tokens[:, :, 0], dim=2))
        final_dct = compute_dct(normalize(final_tokens[:, :, 1:].mean(dim=2), dim=2))
        middle_dct = compute_dct(normalize(middle_patches.mean(dim=2), dim=2))
        appearance = [class_dct[:, 0], final_dct[:, 0]]
        trend_dct = torch.cat([class_dct, middle_dct], dim=2)
        trend = [trend_dct[:, 1], SECOND_COEFFICIENT_WEIGHT * trend_dct[:, 2]]
        movement = compute_dct(compute_movement(middle_patches)).flatten(1)
        foreground = pool_foreground(middle_patches, final_tokens[:, :, 1:])
        return torch.cat([*appearance, *trend, movement, foreground], dim=1)

    def forward(self, support: Tensor, query: Tensor) -> Tensor:
        ways, shots = support.shape[1:3]
        weights: Tensor = self.weights["logarithms"].exp()
        # Each is [E, N × K + M, ·], with the support first.
        components = self._normalize_components(support.flatten(1, 2), query)[: len(weights)]
        support_count = ways * shots
        if not self.settings.ridge_penalty:
            similarities = []
            for features in components:
                class_means = features[:, :support_count].unflatten(1, (ways, shots)).mean(dim=2)
                similarities.append(features[:, support_count:] @ normalize(class_means, dim=2).mT)
            return torch.stack(similarities, dim=3) @ weights
        kernels = [features @ features[:, :support_count].mT for features in components]
        kernel = torch.stack(kernels, dim=3) @ (weights / weights.sum())
        support_kernel, query_kernel = kernel.tensor_split([support_count], dim=1)
        identity = torch.eye(support_count, device=kernel.device)
        targets = identity.unflatten(1, (ways, shots)).sum(dim=2).expand(len(kernel), -1, -1)
        coefficients: Tensor = torch.linalg.solve(
            support_kernel + self.settings.ridge_penalty * identity, targets
        )
        return weights.sum() * query_kernel @ coefficients

    def _normalize_components(self, support: Tensor, query: Tensor) -> list[Tensor]:
        """Split `support` [E, N × K, ·] and `query` [E, M, ·] into centered unit vectors.

        Only support statistics are used, so a query's logits do not depend on other queries.
        """
        channels = self.settings.channels
        widths = [2 * channels, 4 * channels, MOVEMENT_CHANNELS, channels]
        centered = torch.cat([support, query], dim=1) - support.mean(dim=1, keepdim=True)
        appearance, trend, movement, foreground = centered.split(widths, dim=2)
        movement = movement / (movement[:, : support.shape[1]].std(dim=1, keepdim=True) + 1e-6)
        return [normalize(part, dim=2) for part in (appearance, trend, movement, foreground)]

    def build_stages(self, dataset: TrainDataset) -> Iterator[StageSpec]:
        def compute_losses(batch: ClipBatch) -> dict[str, Tensor]:
            support, query = split_episode(batch.features[0], self.settings)
            return {"episode": compute_episode_losses(self(support, query))}

        objective = Objective(self.weights, compute_losses)
        yield build_episodic_stage(dataset, self.settings, objective, uses_embeddings=True)
