"""Prototypical networks (Snell et al., 2017, arXiv 1703.05175), on the mean of a clip's frames."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from fsdet.episodic.classification import compute_episode_losses
from fsdet.video.methods.layers import compute_prototype_distances
from fsdet.video.methods.method import EpisodicSettings, build_episodic_stage, split_episode
from fsdet.video.methods.resnet import ResNetMethod, ResNetSettings
from fsdet.video.stages import ClipBatch, Objective, StageSpec, TrainDataset


@dataclass
class ProtoNetSettings(EpisodicSettings, ResNetSettings):
    """Episodic training of a ResNet, with no further settings."""


class ProtoNet(ResNetMethod):
    """Nearest-prototype classification by squared Euclidean distance."""

    name = "protonet"
    title = "ProtoNet"
    defaults = ProtoNetSettings()
    settings: ProtoNetSettings

    def forward(self, support: Tensor, query: Tensor) -> Tensor:
        return -compute_prototype_distances(query, support)

    def compute_losses(self, batch: ClipBatch) -> dict[str, Tensor]:
        """Return the cross-entropy [1] of the single episode in `batch`."""
        support, query = split_episode(self.embed_features(batch.features[0]), self.settings)
        return {"episode": compute_episode_losses(self(support, query))}

    def build_stages(self, dataset: TrainDataset) -> Iterator[StageSpec]:
        yield build_episodic_stage(dataset, self.settings, Objective(self, self.compute_losses))
