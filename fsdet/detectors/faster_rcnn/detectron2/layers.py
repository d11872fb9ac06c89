"""The layers of an fsdet model that detectron2 lacks. Import this before building the model.

It needs PyTorch and detectron2 only, so that an exported model runs without fsdet.
"""

from typing import Any

import torch
from detectron2 import modeling
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem
from detectron2.modeling.roi_heads import Res5ROIHeads
from torch import Tensor, nn

BLOCKS_PER_STAGE = {10: (1, 1, 1, 1), 18: (2, 2, 2, 2), 34: (3, 4, 6, 3)}


def _build_stage(config: Any, index: int) -> Any:
    """Return the blocks of one ResNet stage. `index` 0 to 3 selects res2 to res5."""
    resnet = config.MODEL.RESNETS
    block_count = BLOCKS_PER_STAGE[resnet.DEPTH][index]
    width = resnet.STEM_OUT_CHANNELS
    return modeling.ResNet.make_stage(
        BasicBlock,
        block_count,
        in_channels=width << max(index - 1, 0),
        out_channels=width << index,
        stride_per_block=[2 if index else 1] + [1] * (block_count - 1),
        norm=resnet.NORM,
    )


def build_basic_block_backbone(config: Any, input_shape: Any) -> Any:
    """Return a ResNet of basic blocks, with an FPN if `config` has MODEL.FPN.IN_FEATURES."""
    resnet, levels = config.MODEL.RESNETS, config.MODEL.FPN.IN_FEATURES
    backbone = modeling.ResNet(
        BasicStem(input_shape.channels, resnet.STEM_OUT_CHANNELS, resnet.NORM),
        [_build_stage(config, index) for index in range(4 if levels else 3)],
        out_features=resnet.OUT_FEATURES,
        freeze_at=config.MODEL.BACKBONE.FREEZE_AT,
    )
    if not levels:
        return backbone
    return modeling.FPN(
        backbone, levels, config.MODEL.FPN.OUT_CHANNELS, top_block=LastLevelMaxPool()
    )


class BasicBlockROIHeads(Res5ROIHeads):  # type: ignore[misc]
    """The C4 RoI heads with a res5 of basic blocks."""

    @classmethod
    def _build_res5_block(cls, config: Any) -> tuple[nn.Module, int]:
        out_channels = config.MODEL.RESNETS.STEM_OUT_CHANNELS << 3
        return nn.Sequential(*_build_stage(config, 3)), out_channels


class CosineOrLinearClassifier(nn.Linear):
    """Each logit is linear or, where `cosine` is set, 20 × the cosine with a unit-norm weight."""

    cosine: Tensor  # [out_features], bool

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        self.register_buffer("cosine", torch.zeros(out_features, dtype=torch.bool))

    def forward(self, features: Tensor) -> Tensor:
        """Map `features` [R, in_features] to logits [R, out_features]."""
        products = features @ self.weight.T
        norms = features.norm(dim=1, keepdim=True) + 1e-5
        return torch.where(self.cosine, 20 * products / norms, products + self.bias)


class FsdetRCNN(modeling.GeneralizedRCNN):  # type: ignore[misc]
    """Faster R-CNN with fsdet's classifier and DeFRCN's two affine layers."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        predictor = self.roi_heads.box_predictor
        out_features, in_features = predictor.cls_score.weight.shape
        predictor.cls_score = CosineOrLinearClassifier(in_features, out_features)
        channels = self.proposal_generator.rpn_head.conv.in_channels
        self.affine_rpn = _prepend_affine_layer(self.proposal_generator, channels)
        self.affine_rcnn = _prepend_affine_layer(self.roi_heads, channels)


def _prepend_affine_layer(module: nn.Module, channels: int) -> nn.Module:
    """Scale and shift the feature maps that `module` receives, and return the parameters."""
    shape = (1, channels, 1, 1)
    layer = nn.ParameterDict({"weight": torch.ones(shape), "bias": torch.zeros(shape)})

    def apply_affine(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        images, features, *other_arguments = arguments
        weight, bias = layer["weight"], layer["bias"]
        transformed = {name: level * weight + bias for name, level in features.items()}
        return images, transformed, *other_arguments

    module.register_forward_pre_hook(apply_affine)
    return layer


for registry, entry in (
    (modeling.BACKBONE_REGISTRY, build_basic_block_backbone),
    (modeling.ROI_HEADS_REGISTRY, BasicBlockROIHeads),
    (modeling.META_ARCH_REGISTRY, FsdetRCNN),
):
    if entry.__name__ not in registry:  # each export has a copy of this file
        registry.register(entry)
