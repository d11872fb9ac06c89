"""What the engine knows of a detector: a large feature extractor, and a small head."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from PIL import Image
from torch import Tensor, nn

from fsdet.config.schema import ModelConfig
from fsdet.data.transforms import Augmentation
from fsdet.modeling.detection_head import DetectionHead
from fsdet.modeling.export_module import ExportModule
from fsdet.structures.batch import Batch
from fsdet.structures.detections import Detections
from fsdet.structures.image_list import ImageList
from fsdet.structures.samples import FloatArray
from fsdet.utils.errors import UserError


@dataclass(frozen=True)
class Usage:
    """The score threshold and the tile size that `fit` chose for a class."""

    threshold: float
    tile: int | None = None


class ScoreCalibration(nn.Module, ABC):
    """Rescores the detections of `classes` by their similarity to a prototype. It never trains."""

    classes: list[str]
    description: dict[str, Any]  # the arguments that rebuild it
    prototypes: Tensor  # [classes, D]

    @abstractmethod
    def embed_boxes(self, image: Image.Image, boxes: FloatArray, dtype: torch.dtype) -> Tensor:
        """Return the embeddings [N, D] of `boxes` [N, 4] on `image`, computing in `dtype`."""


class DenseEncoder(NamedTuple):
    """A frozen backbone as a function from square images to one feature map."""

    module: nn.Module  # maps (ImageList, dtype) to [B, G, G, out_channels] in fp16
    input_size: int
    out_channels: int
    digest: str  # of the weights
    layout: Any  # JSON of all else that decides the features
    saw_labels: bool  # whether the detector's training may have changed the weights


class DetectionModel(nn.Module, ABC):
    """A detector of `classes` with the settings `config`. A subclass builds its `head`."""

    config_type: ClassVar[type[ModelConfig]] = ModelConfig
    # Each is a class or "module:Class". By default, both stages minimize `compute_losses`.
    base_recipe: ClassVar[Any] = "fsdet.engine.recipe:Recipe"
    finetune_recipe: ClassVar[Any] = "fsdet.engine.recipe:Recipe"
    learner: ClassVar[Any] = None  # for `fsdet fit --from`

    architecture: Any  # of `config_type`
    head: Any  # a DetectionHead

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.architecture = config
        self.precision = torch.float32  # of the large products; weights and boxes stay in fp32
        self.calibration: ScoreCalibration | None = None
        self.usage: dict[str, Usage] = {}  # by class

    @classmethod
    def from_config(cls, config: ModelConfig, classes: Sequence[str]) -> Self:
        """Build the model without downloading anything, as loading a saved one requires."""
        build: Any = cls
        model: Self = build(config, classes)
        return model

    @property
    @abstractmethod
    def test_transform(self) -> Augmentation:
        """How an image is resized for inference."""

    @abstractmethod
    def extract_features(self, batch: Batch) -> Any:
        """Run the feature extractor on `batch`. Any head of this detector can take the result."""

    @abstractmethod
    def build_head(self, classes: Sequence[str]) -> DetectionHead:
        """Return a new head of `classes` for this feature extractor."""

    @abstractmethod
    def expand_head(self, novel_classes: Sequence[str], seed: int) -> DetectionHead:
        """Return a copy of the head with `novel_classes` appended, initialized from `seed`."""

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return each loss term per image of `batch`, [B], for the default recipe."""
        raise UserError(f"{type(self).__name__} needs compute_losses, or recipes of its own.")

    def load_pretrained(self, name: str) -> None:
        """Load the weights that `model.pretrained` has the `name` of, before the base stage."""
        raise UserError(f"{type(self).__name__} has no load_pretrained. Set model.pretrained=null.")

    def freeze_through(self, stage: str) -> None:
        """Freeze the backbone up to and including `stage`, if it has ResNet's stages."""

    def build_train_transform(self, flip: bool, crop: float) -> Augmentation:
        """Return the training augmentation, with `flip` and a crop of up to `crop` per edge."""
        return replace(self.test_transform, flip=flip, crop=crop)

    def build_export_module(self, min_score: float, thresholds: Sequence[float]) -> nn.Module:
        """Return the module that ONNX traces, with a score threshold for each class."""
        return ExportModule(self, min_score, thresholds)

    def build_dense_encoder(self) -> DenseEncoder:
        """Return the backbone for few-shot classification and segmentation."""
        raise UserError(f"{type(self).__name__} offers no backbone for episodes. Give another.")

    def load_calibration(self, description: dict[str, Any]) -> ScoreCalibration:
        """Rebuild the calibration with `description`, whose weights are then loaded."""
        raise UserError(f"{type(self).__name__} has no calibration.")

    def with_config(self, config: Any) -> Self:
        """Return a model with these weights and `config`, whose structural fields must be equal."""
        model = self.from_config(config, self.classes)
        model.head.load_options(self.head.describe_options())
        weights = {k: v for k, v in self.state_dict().items() if not k.startswith("calibration.")}
        model.load_state_dict(model.state_dict() | weights)
        return model

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.head.classes)

    def detect(self, batch: Batch, threshold: float | None = None) -> list[Detections]:
        """Return each image's detections above `threshold`, by default the config's."""
        config = self.architecture
        if threshold is not None:
            config = replace(config, score_threshold=threshold)
        head: DetectionHead = self.head
        return head.postprocess_detections(self.extract_features(batch), config)[0]

    def with_head(self, head: DetectionHead) -> Self:
        """Return a detector with `head` that shares this one's feature extractor."""
        other = copy.copy(self)
        other._modules = {**self._modules, "head": head}
        return other

    def has_same_extractor(self, other: "DetectionModel") -> bool:
        """Return whether `other` extracts the same features."""
        if self.architecture != other.architecture:
            return False
        first, second = (
            [
                tensor
                for name, tensor in model.state_dict().items()
                if not name.startswith(("head.", "calibration."))
            ]
            for model in (self, other)
        )
        return all(map(torch.equal, first, second))


class FrozenBackboneModel(DetectionModel):
    """A detector whose extractor never trains, so that the engine caches its output on disk."""

    @property
    @abstractmethod
    def feature_bytes(self) -> int:
        """The size of one image's features."""

    @abstractmethod
    def describe_encoder(self) -> list[Any]:
        """Return JSON values that change whenever `encode_images` would."""

    @abstractmethod
    def encode_images(self, images: ImageList) -> Tensor:
        """Return features [B, ...] in fp16, of one shape for any of `images`."""

    @abstractmethod
    def wrap_features(self, features: Tensor, original_sizes: Tensor) -> Any:
        """Return the head's input, given `features` [B, ...] and `original_sizes` [B, 2]."""

    @torch.no_grad()
    def extract_features(self, batch: Batch) -> Any:
        features = self.encode_images(batch.images).to(self.precision)
        return self.wrap_features(features, batch.original_sizes)


def compute_weights_digest(module: nn.Module) -> str:
    """Return the SHA-256 of the tensors of `module`, in their order."""
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy())
    return digest.hexdigest()
