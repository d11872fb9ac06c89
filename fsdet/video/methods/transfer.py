"""Transfer: the "Baseline" of Chen et al., 2019 (arXiv 1904.04232).

It trains a classifier of the base classes in mini-batches, and a new linear head in each episode.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdet.engine.stage import LearningRates
from fsdet.video.methods.resnet import ResNetMethod, ResNetSettings
from fsdet.video.stages import ClipBatch, Objective, StageSpec, TrainDataset

# The SGD hyperparameters of an episode's head.
HEAD_BATCH_SIZE = 4
HEAD_LEARNING_RATE = 0.01
HEAD_MOMENTUM = 0.9
HEAD_DAMPENING = 0.9
HEAD_WEIGHT_DECAY = 0.001


@dataclass
class TransferSettings(ResNetSettings):
    """The schedules of base training and of an episode's head."""

    epochs: int = 70
    batch_size: int = 32
    learning_rate: float = 1e-3
    # The epochs at which the learning rate is multiplied by 0.1.
    drops: list[int] = field(default_factory=lambda: [25, 50])
    head_epochs: int = 100
    # Training grows the features, and the head's SGD oscillates once its rate × norm² / 4 exceeds
    # 1. Each episode is scaled down to this mean support norm. 0 disables that.
    max_feature_norm: float = 20
    tune_backbone: bool = False  # also in each episode, which is thousands of times slower


class Transfer(ResNetMethod):
    """A linear head that is trained on the support of each episode."""

    name = "transfer"
    title = "Transfer"
    defaults = TransferSettings()
    first_values: ClassVar = {**ResNetMethod.first_values, "max_feature_norm": 0}
    settings: TransferSettings

    def embed_features(self, features: Tensor) -> Tensor:
        """Return the embeddings [B, D] of `features`, or with `tune_backbone` `features` itself."""
        return features if self.settings.tune_backbone else super().embed_features(features)

    def initialize_head(self, ways: int, support_count: int) -> tuple[Tensor, list[Tensor]]:
        """Return a head [D + 1, ways], bias last, and batches of indices below `support_count`.

        Both are the same for all episodes, so no episode depends on the others in its batch.
        """
        generator = torch.Generator().manual_seed(self.settings.seed)
        uniform = 2 * torch.rand(self.channels + 1, ways, generator=generator) - 1
        head = uniform / self.channels**0.5
        permutations = [
            torch.randperm(support_count, generator=generator)
            for _ in range(self.settings.head_epochs)
        ]
        device = next(self.backbone.parameters()).device
        batches: list[Tensor] = []
        for permutation in torch.stack(permutations).to(device):
            batches += permutation.split(HEAD_BATCH_SIZE)
        return head.to(device), batches

    def compute_feature_scale(self, support: Tensor) -> Tensor:
        """Return the factor [E, 1, 1] that limits the mean norm of `support` [E, N × K, D]."""
        mean_norms: Tensor = support.norm(dim=2, keepdim=True).mean(dim=1, keepdim=True)
        max_norm = self.settings.max_feature_norm or math.inf
        return (max_norm * mean_norms.reciprocal()).clamp(max=1)

    def forward(self, support: Tensor, query: Tensor) -> Tensor:
        """Train a head on `support` [E, N, K, D], and return the logits [E, M, N] of `query`.

        SGD runs in dual form: the head is always scale × initial_head + supportᵀ × coefficients.
        """
        if self.settings.tune_backbone:
            return torch.stack(list(map(self._finetune_episode, support, query)))
        episode_count, ways, shots, _ = support.shape
        initial_head, batches = self.initialize_head(ways, ways * shots)
        feature_scale = self.compute_feature_scale(support.flatten(1, 2))
        support = functional.pad(feature_scale * support.flatten(1, 2), (0, 1), value=1)
        query = functional.pad(feature_scale * query, (0, 1), value=1)
        gram = support @ support.mT
        initial_logits = support @ initial_head
        targets = torch.eye(ways, device=initial_head.device).repeat_interleave(shots, dim=0)
        coefficients, velocity = support.new_zeros(2, episode_count, ways * shots, ways)
        scale, scale_velocity = 1.0, 0.0
        for step, batch in enumerate(batches):
            logits = torch.baddbmm(
                initial_logits[:, batch], gram[:, batch], coefficients, beta=scale
            )
            logit_gradients = (logits.softmax(dim=2) - targets[batch]) / len(batch)
            gradient_weight = 1 - HEAD_DAMPENING if step else 1
            decay = gradient_weight * HEAD_WEIGHT_DECAY
            velocity.mul_(HEAD_MOMENTUM).add_(coefficients, alpha=decay)
            velocity.index_add_(1, batch, logit_gradients, alpha=gradient_weight)
            scale_velocity = HEAD_MOMENTUM * scale_velocity + decay * scale
            coefficients.sub_(velocity, alpha=HEAD_LEARNING_RATE)
            scale -= HEAD_LEARNING_RATE * scale_velocity
        return torch.baddbmm(query @ initial_head, query @ support.mT, coefficients, beta=scale)

    def _finetune_episode(self, support: Tensor, query: Tensor) -> Tensor:
        """Train a head and a copy of the backbone on one episode's clips. Return logits [M, N]."""
        ways, shots = support.shape[:2]
        model = copy.deepcopy(self)
        head, batches = self.initialize_head(ways, ways * shots)
        optimizer = torch.optim.SGD(
            [head.requires_grad_(), *model.parameters()],
            lr=HEAD_LEARNING_RATE,
            momentum=HEAD_MOMENTUM,
            dampening=HEAD_DAMPENING,
            weight_decay=HEAD_WEIGHT_DECAY,
        )

        initial_embeddings = ResNetMethod.embed_features(model, support.flatten(0, 1)).detach()
        feature_scale = self.compute_feature_scale(initial_embeddings[None])[0]

        def compute_logits(features: Tensor) -> Tensor:
            embeddings = feature_scale * ResNetMethod.embed_features(model, features)
            return embeddings @ head[:-1] + head[-1]

        with torch.enable_grad():
            for batch in batches:
                optimizer.zero_grad()
                logits = compute_logits(support.flatten(0, 1)[batch])
                functional.cross_entropy(logits, batch // shots).backward()
                optimizer.step()
        return compute_logits(query)

    def compute_losses(self, classifier: nn.Linear, batch: ClipBatch) -> dict[str, Tensor]:
        """Return the cross-entropy [B] of the base `classifier` on `batch`."""
        logits = classifier(super().embed_features(batch.features))
        return {"classes": functional.cross_entropy(logits, batch.labels, reduction="none")}

    def build_stages(self, dataset: TrainDataset) -> Iterator[StageSpec]:
        settings = self.settings
        clip_count = len(dataset.clips)
        classifier = nn.Linear(self.channels, dataset.class_count)
        nn.init.zeros_(classifier.bias)

        def get_learning_rates(samples_seen: int) -> LearningRates:
            drop_count = sum(samples_seen >= epoch * clip_count for epoch in settings.drops)
            rate = settings.learning_rate * 0.1**drop_count
            return LearningRates(rate, rate)

        yield StageSpec(
            "classes",
            Objective(nn.ModuleList([self, classifier]), partial(self.compute_losses, classifier)),
            dataset.load_labelled,
            sample_count=clip_count,
            epochs=settings.epochs,
            batch_size=settings.batch_size,
            get_learning_rates=get_learning_rates,
        )
