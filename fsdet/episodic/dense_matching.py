"""Ridge regression from support patches to their masks, smoothed over the query's patches.

The closed-form learner is that of Bertinetto et al. (2019, arXiv 1805.08136).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fsdet.episodic.adapter import Adapter
from fsdet.episodic.methods import EpisodeImage, LabeledImage, Segmenter

RIDGE_PENALTY = 10
SIMILARITY_SCALE = 10
# Relative to the query's maximum score, since other instances score lower than the support's.
FOREGROUND_THRESHOLD = 0.45
LOGIT_SCALE = 10
EPSILON = 1e-6


class DenseMatching(Segmenter):
    """The segmentation method `dense`, on feature maps with `channels` channels."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.adapter = Adapter(channels)

    def forward(self, support: Sequence[LabeledImage], query: EpisodeImage) -> Tensor:
        """Fit the regression on `support`, and return the logits [G, G, 1 + N] of `query`."""
        support_features = torch.stack([shot.features for shot in support])
        support_patches = self.adapter(support_features).flatten(0, 2)
        targets = torch.stack([shot.shares[..., 1:] for shot in support]).flatten(0, 2)
        identity = torch.eye(support_patches.shape[1], device=support_patches.device)
        gram_matrix = support_patches.T @ support_patches + RIDGE_PENALTY * identity
        cholesky_factor = torch.linalg.cholesky(gram_matrix)
        weights = torch.cholesky_solve(support_patches.T @ targets, cholesky_factor)  # [C, N]

        query_patches = self.adapter(query.features).flatten(0, 1)
        attention = (SIMILARITY_SCALE * query_patches @ query_patches.T).softmax(dim=1)
        scores = attention @ (query_patches @ weights)
        scores = scores / scores.max().clamp(min=EPSILON)
        background_scores = torch.full_like(scores[:, :1], FOREGROUND_THRESHOLD)
        logits = LOGIT_SCALE * torch.cat([background_scores, scores], dim=1)
        return logits.view(*query.features.shape[:2], -1)
