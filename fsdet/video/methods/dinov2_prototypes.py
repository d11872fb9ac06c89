"""Prototypes of a frozen DINOv2's class tokens: a baseline that ignores the frame order."""

from collections.abc import Iterator

from torch import Tensor
from torch.nn import functional

from fsdet.video.methods.dinov2 import DINOv2Method, DINOv2Settings, split_layers
from fsdet.video.methods.layers import compute_prototype_distances
from fsdet.video.stages import StageSpec, TrainDataset


class DINOv2Prototypes(DINOv2Method):
    """Nearest-prototype classification of the mean class token [B, D], with no training."""

    name = "dinov2_prototypes"
    title = "DINOv2 prototypes"
    defaults = DINOv2Settings()
    is_trainable = False

    def embed_features(self, features: Tensor) -> Tensor:
        _, final_tokens = split_layers(features)
        return functional.normalize(final_tokens[:, :, 0].mean(dim=1))

    def forward(self, support: Tensor, query: Tensor) -> Tensor:
        return -compute_prototype_distances(query, support)

    def build_stages(self, dataset: TrainDataset) -> Iterator[StageSpec]:
        return iter(())
