"""All that a plugin needs to import. `docs/plugins.md` explains each kind."""

from fsdet.config.schema import ModelConfig
from fsdet.config.solver import BaseStageConfig, FinetuneConfig, Schedule
from fsdet.data.formats.annotations import Annotation, DatasetReader, Entry, Shape
from fsdet.data.transforms import Augmentation
from fsdet.detectors.dinov2.config import DINOv2BaseConfig, DINOv2FinetuneConfig
from fsdet.detectors.dinov2.recipes import DINOv2BaseRecipe, ReplayRecipe
from fsdet.detectors.faster_rcnn.config import FasterRCNNBaseConfig, FasterRCNNFinetuneConfig
from fsdet.detectors.faster_rcnn.recipes import FasterRCNNBaseRecipe, FasterRCNNFinetuneRecipe
from fsdet.detectors.faster_rcnn.roi_heads import LabeledRoIFeatures
from fsdet.detectors.faster_rcnn.roi_loss import LossContext, RoILoss
from fsdet.engine.recipe import Recipe, TrainData
from fsdet.engine.runtime import Runtime
from fsdet.engine.stage import ParameterGroup, Solver, StageLoader, TrainStage
from fsdet.modeling.backbones.base import Backbone
from fsdet.modeling.backbones.build import BackboneAdapter, build_backbone
from fsdet.modeling.detection_head import DetectionHead
from fsdet.modeling.interfaces import DetectionModel
from fsdet.structures.batch import IGNORED, PADDING, Batch
from fsdet.structures.candidates import Candidates, ScoredBoxes
from fsdet.structures.image_list import ImageList
from fsdet.utils.errors import UserError

__all__ = [
    "IGNORED",
    "PADDING",
    "Annotation",
    "Augmentation",
    "Backbone",
    "BackboneAdapter",
    "BaseStageConfig",
    "Batch",
    "Candidates",
    "DINOv2BaseConfig",
    "DINOv2BaseRecipe",
    "DINOv2FinetuneConfig",
    "DatasetReader",
    "DetectionHead",
    "DetectionModel",
    "Entry",
    "FasterRCNNBaseConfig",
    "FasterRCNNBaseRecipe",
    "FasterRCNNFinetuneConfig",
    "FasterRCNNFinetuneRecipe",
    "FinetuneConfig",
    "ImageList",
    "LabeledRoIFeatures",
    "LossContext",
    "ModelConfig",
    "ParameterGroup",
    "Recipe",
    "ReplayRecipe",
    "RoILoss",
    "Runtime",
    "Schedule",
    "ScoredBoxes",
    "Shape",
    "Solver",
    "StageLoader",
    "TrainData",
    "TrainStage",
    "UserError",
    "build_backbone",
]
