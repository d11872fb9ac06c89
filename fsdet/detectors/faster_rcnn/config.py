"""The settings of Faster R-CNN and of its two stages."""

import re
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fsdet.config.plugin_resolver import PluginResolver
from fsdet.config.schema import ModelConfig
from fsdet.config.solver import BaseStageConfig, FinetuneConfig, Schedule, StageConfig
from fsdet.config.validation import FRACTION, FRACTION_BELOW_ONE, POSITIVE, Rule, one_of
from fsdet.modeling.backbones.specs import BLOCKS_PER_STAGE, CONVENTIONS, TIMM_NAME, ResNetConfig
from fsdet.utils.errors import UserError

PYRAMID_LEVELS = 5


@dataclass(kw_only=True)
class FasterRCNNConfig(ModelConfig):
    """The defaults are R101-C4 as DeFRCN uses it. Comments give detectron2's keys."""

    backbone: str = "resnet"  # or timm/NAME or a plugin, which get an RoI head of two FC layers
    backbone_settings: dict[str, Any] = field(default_factory=dict)  # a plugin's
    roi_channels: int = 1024  # of those FC layers
    engine: str = "fsdet"  # or "detectron2", which then builds the feature extractor
    pyramid: bool = False  # FPN instead of C4; needs engine=detectron2
    affine: bool = False  # DeFRCN's two affine layers after the backbone
    depth: int = 101
    width: int = 64
    # The input normalization and the layer that strides: "msra" or "torchvision". Pretrained
    # weights work under one convention only, so they set it.
    convention: str = "msra"
    anchor_sizes: list[float] = field(default_factory=lambda: [32, 64, 128, 256, 512])
    anchor_ratios: list[float] = field(default_factory=lambda: [0.5, 1, 2])
    pooled_size: int = 7  # ROI_BOX_HEAD.POOLER_RESOLUTION

    # INPUT.MIN_SIZE_TRAIN, MIN_SIZE_TEST and MAX_SIZE_*
    train_sizes: list[int] = field(default_factory=lambda: list(range(480, 801, 32)))
    test_size: int = 800
    max_size: int = 1333

    train_candidates: int = 12000  # RPN.PRE_NMS_TOPK_TRAIN
    train_proposals: int = 2000  # RPN.POST_NMS_TOPK_TRAIN
    test_candidates: int = 6000  # RPN.PRE_NMS_TOPK_TEST
    test_proposals: int = 1000  # RPN.POST_NMS_TOPK_TEST
    sampled_anchors: int = 256  # RPN.BATCH_SIZE_PER_IMAGE
    sampled_regions: int = 512  # ROI_HEADS.BATCH_SIZE_PER_IMAGE

    rules: ClassVar[dict[str, Rule]] = {
        **dict.fromkeys(("roi_channels", "width", "anchor_sizes", "anchor_ratios"), POSITIVE),
        **dict.fromkeys(("pooled_size", "train_sizes", "test_size", "max_size"), POSITIVE),
        **dict.fromkeys(("train_candidates", "train_proposals", "sampled_anchors"), POSITIVE),
        **dict.fromkeys(("test_candidates", "test_proposals", "sampled_regions"), POSITIVE),
        "engine": one_of(("fsdet", "detectron2")),
        "depth": one_of(BLOCKS_PER_STAGE),
        "convention": one_of(CONVENTIONS),
    }
    structural_fields = (
        *("backbone", "backbone_settings", "roi_channels", "pyramid", "depth", "width"),
        *("anchor_sizes", "anchor_ratios", "pooled_size"),
    )

    @property
    def has_resnet(self) -> bool:
        return self.backbone == "resnet"

    @property
    def max_pixels(self) -> int:
        """The area of the largest resized image with an aspect ratio of up to 2."""
        short_side = max(self.test_size, *self.train_sizes)
        return short_side * min(self.max_size, 2 * short_side)

    def resolve_plugins(self, resolver: PluginResolver) -> None:
        """Also drop the ResNet's name and weights, which the model group gives, for another."""
        if self.has_resnet:
            return
        if re.fullmatch(r"r\d+_c4", self.name):
            self.name = re.sub(r"[^\w.-]", "_", re.split("[:/]", self.backbone)[-1])
        is_timm = re.fullmatch(TIMM_NAME, self.backbone)
        if self.pretrained and re.match("msra/|torchvision/|timm/", self.pretrained):
            self.pretrained = self.backbone if is_timm else None
        if not is_timm:
            self.backbone, self.backbone_settings = resolver.resolve(
                "backbone", self.backbone, self.backbone_settings, "model.backbone_settings"
            )

    def validate(self) -> None:
        """Raise UserError if the fields do not fit together."""
        is_detectron2 = self.engine == "detectron2"
        if self.pyramid and not (is_detectron2 and len(self.anchor_sizes) == PYRAMID_LEVELS):
            raise UserError(
                f"model.pyramid needs model.engine=detectron2 and {PYRAMID_LEVELS} "
                "model.anchor_sizes, one for each level. Set those."
            )
        if is_detectron2 and not self.has_resnet:
            raise UserError("model.engine=detectron2 builds only ResNets. Set model.engine=fsdet.")
        if self.backbone_settings and (self.has_resnet or re.fullmatch(TIMM_NAME, self.backbone)):
            raise UserError("model.backbone_settings is for a backbone plugin. Remove it.")


def build_resnet_config(config: FasterRCNNConfig) -> ResNetConfig:
    """Return the part of `config` that describes the ResNet."""
    return ResNetConfig(config.depth, config.width, config.convention)


@dataclass
class FasterRCNNStageConfig(StageConfig):
    # DeFRCN's: the fractions of the two branches' gradients that reach the backbone, and the
    # dropout on the classifier's input.
    proposal_gradient: float = 1.0
    region_gradient: float = 1.0
    dropout: float = 0.0
    rois_per_image: int | None = None  # by default, model.sampled_regions
    losses: dict[str, Any] = field(default_factory=dict)  # by any name: a `type` and its settings

    rules: ClassVar[dict[str, Rule]] = {
        **dict.fromkeys(("proposal_gradient", "region_gradient"), FRACTION),
        "dropout": FRACTION_BELOW_ONE,
        "rois_per_image": POSITIVE,
    }

    def resolve_plugins(self, resolver: PluginResolver, section: str) -> None:
        resolved = {}
        for name, values in self.losses.items():
            if values is None:  # an override removed it
                continue
            key = f"{section}.losses.{name}"
            if not isinstance(values, dict) or not isinstance(values.get("type"), str):
                raise UserError(f"{key} names no loss. Set {key}.type=FILE.py:Class.")
            settings = {field: value for field, value in values.items() if field != "type"}
            identifier, settings = resolver.resolve("loss", values["type"], settings, key)
            resolved[name] = {"type": identifier, **settings}
        self.losses = resolved


@dataclass
class FasterRCNNBaseConfig(FasterRCNNStageConfig, BaseStageConfig):
    def validate(self) -> None:
        """Raise UserError for a setting that the detector cannot follow."""
        if not self.trains_extractor:
            raise UserError(
                "Faster R-CNN's base stage must train the RPN. Set base.frozen_through to a "
                "backbone stage, or choose a recipe such as recipe=novel."
            )


@dataclass
class FasterRCNNFinetuneConfig(FinetuneConfig, FasterRCNNStageConfig):
    calibration: str | None = None  # an ImageNet ResNet for DeFRCN's PCB, or "auto"
    # TFA's stage on COCO, in which a new linear predictor learns the novel classes' first weights.
    novel_schedules: dict[int, Schedule] = field(default_factory=dict)  # by K
    novel_learning_rate: float = 0.01

    rules: ClassVar[dict[str, Rule]] = {"novel_learning_rate": POSITIVE}

    @property
    def has_novel_stage(self) -> bool:
        """Whether a stage on the novel shots precedes the one on all shots."""
        return bool(self.novel_schedules) and self.classes == "all"

    @property
    def keeps_base_weights(self) -> bool:
        """Whether only the novel classes' weights in the box predictor train."""
        return self.classes == "novel" and self.head == "grown"

    def validate(self) -> None:
        """Raise UserError if the fields do not fit together."""
        if self.keeps_base_weights and self.trains_extractor:
            raise UserError(
                "A feature extractor that trains on novel boxes alone would forget the base "
                "classes. Set finetune.classes=all, or give them up with finetune.head=new."
            )


SCHEMAS: dict[str, type] = {
    "model": FasterRCNNConfig,
    "base": FasterRCNNBaseConfig,
    "finetune": FasterRCNNFinetuneConfig,
}
