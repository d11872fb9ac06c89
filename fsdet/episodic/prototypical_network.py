"""Prototypical networks (Snell et al., 2017, arXiv 1703.05175), on L2-normalized embeddings."""

import torch
from torch import Tensor

from fsdet.episodic.adapter import Adapter
from fsdet.episodic.methods import Classifier

LOGIT_SCALE = 10


class PrototypicalNetwork(Classifier):
    """The classification method `prototypes`, on embeddings of size `channels`."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.adapter = Adapter(channels)

    def forward(self, support: Tensor, query: Tensor) -> Tensor:
        """Return the logits [E, M, N], given `support` [E, N, K, D] and `query` [E, M, D]."""
        prototypes = self.adapter(support).mean(dim=2)
        return -LOGIT_SCALE * torch.cdist(self.adapter(query), prototypes).square()
