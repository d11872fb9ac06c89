"""The trainable part of the built-in methods, whose backbone is frozen."""

from torch import Tensor, nn
from torch.nn import functional

BOTTLENECK_RANK = 64


class Adapter(nn.Module):
    """A low-rank residual layer on `channels` features. Untrained, it only L2-normalizes them."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.down = nn.Linear(channels, BOTTLENECK_RANK)
        self.up = nn.Linear(BOTTLENECK_RANK, channels)
        for parameter in self.up.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        """Map `features` [..., C] to L2-normalized features [..., C]."""
        features = functional.normalize(features, dim=-1)
        return functional.normalize(features + self.up(self.down(features)), dim=-1)
