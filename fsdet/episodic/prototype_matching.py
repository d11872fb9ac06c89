"""One prototype for each class and one for the background (Wang et al., 2019, arXiv 1908.06391)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fsdet.episodic.adapter import Adapter
from fsdet.episodic.methods import EpisodeImage, LabeledImage, Segmenter

LOGIT_SCALE = 20


class PrototypeMatching(Segmenter):
    """The segmentation method `prototypes`, on feature maps with `channels` channels."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.adapter = Adapter(channels)

    def forward(self, support: Sequence[LabeledImage], query: EpisodeImage) -> Tensor:
        """Return the scaled cosines [G, G, 1 + N] of `query` to the prototypes of `support`."""
        features = self.adapter(torch.stack([shot.features for shot in support]))
        fractions = torch.stack([shot.shares for shot in support])
        prototypes = functional.normalize(torch.einsum("syxn,syxc->nc", fractions, features))
        logits: Tensor = LOGIT_SCALE * self.adapter(query.features) @ prototypes.T
        return logits
