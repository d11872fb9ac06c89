"""Faster R-CNN (Ren et al., 2015; He et al., 2016), as a feature extractor and a small head.

The feature extractor is the backbone, the RPN and the RoI head. The head is the box predictor.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from fsdet.config.solver import BACKBONE_STAGES
from fsdet.data.transforms import Augmentation
from fsdet.detectors.faster_rcnn.box_predictor import BoxPredictor, PredictorLoss
from fsdet.detectors.faster_rcnn.calibration import PrototypicalCalibration
from fsdet.detectors.faster_rcnn.config import FasterRCNNConfig, build_resnet_config
from fsdet.detectors.faster_rcnn.dense_encoder import INPUT_SIZE, DenseFeatures
from fsdet.detectors.faster_rcnn.extractor import FeatureExtractor, Features
from fsdet.detectors.faster_rcnn.gradient_decoupling import AffineLayer, scale_gradient
from fsdet.detectors.faster_rcnn.head_expansion import expand_predictor
from fsdet.detectors.faster_rcnn.losses import sample_rois
from fsdet.detectors.faster_rcnn.roi_heads import (
    FCROIHead,
    LabeledRoIFeatures,
    Res5ROIHead,
    RoIFeatures,
)
from fsdet.detectors.faster_rcnn.rpn import RPN, Proposals
from fsdet.modeling.backbones.build import BackboneAdapter, build_backbone
from fsdet.modeling.backbones.resnet import ResNet, ResNetStage
from fsdet.modeling.interfaces import DenseEncoder, DetectionModel, compute_weights_digest
from fsdet.structures.batch import Batch
from fsdet.utils.errors import UserError


def build_feature_extractor(config: FasterRCNNConfig) -> FeatureExtractor:
    """Build the modules that `config` describes, with uninitialized weights."""
    if config.engine == "detectron2":
        from fsdet.detectors.faster_rcnn.detectron2.extractor import build_detectron2_extractor

        return build_detectron2_extractor(config)
    if not config.has_resnet:
        backbone = BackboneAdapter(build_backbone(config.backbone, config.backbone_settings))
        channels = backbone.out_channels
        roi_head = FCROIHead(channels, config.pooled_size, config.roi_channels)
        return FeatureExtractor(
            backbone, RPN(channels, config), roi_head, channels, config.roi_channels
        )
    resnet = build_resnet_config(config)
    return FeatureExtractor(
        backbone=ResNet(resnet),
        rpn=RPN(resnet.get_out_channels(4), config),
        roi_head=Res5ROIHead(resnet, config.pooled_size),
        backbone_channels=resnet.get_out_channels(4),
        roi_channels=resnet.get_out_channels(5),
    )


class FasterRCNN(DetectionModel):
    """Detects `classes`, with a `cosine` or a linear classifier."""

    config_type = FasterRCNNConfig
    base_recipe = "fsdet.detectors.faster_rcnn.recipes:FasterRCNNBaseRecipe"
    finetune_recipe = "fsdet.detectors.faster_rcnn.recipes:FasterRCNNFinetuneRecipe"
    learner = "fsdet.detectors.faster_rcnn.learner:FasterRCNNLearner"

    architecture: FasterRCNNConfig
    head: BoxPredictor

    def __init__(
        self, config: FasterRCNNConfig, classes: Sequence[str], *, cosine: bool = True
    ) -> None:
        super().__init__(config)
        extractor = build_feature_extractor(config)
        # These attribute names are the prefixes of the tensor names in every saved model.
        self.backbone = extractor.backbone
        self.proposals = extractor.rpn
        self.regions = extractor.roi_head
        channels = extractor.backbone_channels
        self.affine_rpn = AffineLayer(channels) if config.affine else nn.Identity()
        self.affine_rcnn = AffineLayer(channels) if config.affine else nn.Identity()
        self.head = BoxPredictor(extractor.roi_channels, classes, cosine=cosine)

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the four losses per image, [B]."""
        rpn_losses, rois = self.compute_rois(batch)
        return rpn_losses | PredictorLoss(self.head).forward(rois)

    def compute_rois(
        self,
        batch: Batch,
        rpn_gradient_scale: float = 1,
        roi_gradient_scale: float = 1,
        num_samples: int | None = None,
    ) -> tuple[dict[str, Tensor], LabeledRoIFeatures]:
        """Return the RPN's losses per image, [B], and `num_samples` RoIs per image, with gradients.

        The two scales multiply the gradients that reach the backbone from the RPN and from the RoI
        head. `num_samples` defaults to the config's.
        """
        features = self.backbone(batch.images, self.precision)
        rpn_features = _decouple(features, self.affine_rpn, rpn_gradient_scale)
        proposals = self._propose_for_training(rpn_features, batch, targets=batch)
        roi_features = _decouple(features, self.affine_rcnn, roi_gradient_scale)
        num_samples = num_samples or self.architecture.sampled_regions
        return proposals.losses, self._label_rois(roi_features, proposals, batch, num_samples)

    @torch.no_grad()
    def extract_features(self, batch: Batch) -> RoIFeatures:
        config, images = self.architecture, batch.images
        features = self.backbone(images, self.precision)
        rpn_features = _decouple(features, self.affine_rpn)
        max_proposals = max(config.test_proposals, *(head.capacity for head in self.head.lineage))
        boxes, valid, _ = self.proposals(
            rpn_features, images, config.test_candidates, max_proposals
        )
        roi_features = self.regions(_decouple(features, self.affine_rcnn), boxes, images)
        return RoIFeatures(
            roi_features, boxes, valid, images.sizes, batch.original_sizes, config.test_proposals
        )

    @torch.no_grad()
    def extract_labeled_features(self, batch: Batch, num_samples: int | None) -> LabeledRoIFeatures:
        """Return `num_samples` RoIs per image, sampled as in training, or with None all of them."""
        features = self.backbone(batch.images, self.precision)
        proposals = self._propose_for_training(_decouple(features, self.affine_rpn), batch, None)
        roi_features = _decouple(features, self.affine_rcnn)
        return self._label_rois(roi_features, proposals, batch, num_samples)

    def _propose_for_training(
        self, features: Features, batch: Batch, targets: Batch | None
    ) -> Proposals:
        config = self.architecture
        proposals: Proposals = self.proposals(
            features, batch.images, config.train_candidates, config.train_proposals, targets
        )
        return proposals

    def _label_rois(
        self, features: Features, proposals: Proposals, batch: Batch, num_samples: int | None
    ) -> LabeledRoIFeatures:
        background = self.head.background
        rois = sample_rois(proposals.boxes, proposals.valid, batch, background, num_samples)
        roi_features = self.regions(features, rois.boxes, batch.images)
        return LabeledRoIFeatures(
            batch.names,
            roi_features,
            rois.labels,
            rois.deltas,
            rois.ious,
            batch.labels,
            batch.seeds,
        )

    @property
    def pretrained_layers(self) -> nn.Module:
        """The layers that start from `model.pretrained`."""
        return self.resnet if self.architecture.has_resnet else self.backbone

    @property
    def resnet(self) -> nn.ModuleDict:
        """The stages that ImageNet weights fill, from the stem to res5."""
        modules = (*self.backbone.named_modules(), *self.regions.named_modules())
        by_name = ((path.rpartition(".")[2], module) for path, module in modules)
        stage_names = (*BACKBONE_STAGES, "res5")
        return nn.ModuleDict({name: module for name, module in by_name if name in stage_names})

    @property
    def test_transform(self) -> Augmentation:
        return Augmentation([self.architecture.test_size], self.architecture.max_size)

    def build_train_transform(self, flip: bool, crop: float) -> Augmentation:
        """Return random resizing, with `flip` and a crop of up to the fraction `crop` per edge."""
        return Augmentation(self.architecture.train_sizes, self.architecture.max_size, flip, crop)

    def build_head(self, classes: Sequence[str]) -> BoxPredictor:
        return BoxPredictor(self.head.cls_score.in_features, classes, cosine=True)

    def expand_head(self, novel_classes: Sequence[str], seed: int) -> BoxPredictor:
        return expand_predictor(self.head, novel_classes, seed, cosine=True, convert_base=False)

    def freeze_through(self, stage: str) -> None:
        """Freeze the backbone up to and including `stage`; "none" freezes nothing."""
        if isinstance(self.backbone, BackboneAdapter):
            self.backbone.body.freeze_through(stage)
        elif stage != "none":
            for name in BACKBONE_STAGES[: BACKBONE_STAGES.index(stage) + 1]:
                self.resnet[name].requires_grad_(False)

    def load_calibration(self, description: dict[str, Any]) -> PrototypicalCalibration:
        return PrototypicalCalibration(**description)

    def with_config(self, config: FasterRCNNConfig) -> Self:
        """The weights decide the convention. Affine layers that they lack start as the identity."""
        convention, has_affine = self.architecture.convention, self.architecture.affine
        return super().with_config(
            replace(config, convention=convention, affine=has_affine or config.affine)
        )

    def build_export_module(self, min_score: float, thresholds: Sequence[float]) -> nn.Module:
        if self.architecture.engine != "fsdet":
            raise UserError("detectron2 builds this model. Export it --to detectron2.")
        if isinstance(self.backbone, BackboneAdapter):
            self.backbone.body.check_exportable()
        return super().build_export_module(min_score, thresholds)

    def build_dense_encoder(self) -> DenseEncoder:
        config = self.architecture
        if isinstance(self.backbone, BackboneAdapter):
            module, channels = (
                DenseFeatures(self.backbone, None, nn.Identity()),
                self.backbone.out_channels,
            )
            layout: Any = [config.backbone, config.backbone_settings]
        else:
            # Built by fsdet in any case: detectron2's engine and pyramid have the same stages.
            resnet = build_resnet_config(config)
            backbone, res5 = ResNet(resnet), ResNetStage(resnet, 5)
            stages = nn.ModuleDict({**dict(backbone.named_children()), "res5": res5})
            stages.load_state_dict(self.resnet.state_dict())
            module = DenseFeatures(backbone, res5, self.affine_rcnn)
            channels = resnet.get_out_channels(4) + resnet.get_out_channels(5)
            layout = [config.convention, config.affine]
        return DenseEncoder(
            module, INPUT_SIZE, channels, compute_weights_digest(module), layout, True
        )


def _decouple(features: Features, affine: nn.Module, gradient_scale: float = 1) -> Features:
    """Apply the gradient decoupled layer, which by default is the identity, to each feature map."""
    return {
        name: affine(scale_gradient(feature_map, gradient_scale))
        for name, feature_map in features.items()
    }
