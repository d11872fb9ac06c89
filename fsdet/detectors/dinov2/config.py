"""The settings of the DINOv2 detector and of its fine-tuning."""

from dataclasses import dataclass, field
from typing import ClassVar

from fsdet.config.schema import ModelConfig
from fsdet.config.solver import ALL_BUT_HEAD, BaseStageConfig, FinetuneConfig, StageConfig
from fsdet.config.validation import (
    FRACTION,
    FRACTION_BELOW_ONE,
    NON_NEGATIVE,
    POSITIVE,
    Rule,
    one_of,
)
from fsdet.data.transforms import compute_size_at_perimeter
from fsdet.modeling.backbones.specs import CHANNELS_PER_HEAD, PATCH_SIZE
from fsdet.utils.errors import UserError

GRID_STEP = 2  # each side of a grid is a multiple of it, so that a data set has few shapes


@dataclass(kw_only=True)
class DINOv2Config(ModelConfig):
    """The defaults are ViT-S/14."""

    detector: str = field(default="dinov2", compare=False)
    layers: int = 12
    channels: int = 384
    read_layers: list[int] = field(default_factory=lambda: [4, 8, 12])  # counted from 1
    grid: int = 32  # patches along each side, on average over the two
    keep_aspect_ratio: bool = False  # otherwise every image is resized to a square
    head_channels: int = 128
    head_dilations: list[int] = field(default_factory=lambda: [1, 2, 4, 1])  # one per convolution
    extents: bool = True  # as inputs of the box head
    class_input: bool = True  # whether the box head sees the patches' class scores
    refinement: bool = False  # a class-agnostic second stage
    pixels: bool = False  # whether it also reads the image
    proposed_boxes: int = 100

    rules: ClassVar[dict[str, Rule]] = {
        **dict.fromkeys(("layers", "read_layers", "proposed_boxes"), POSITIVE),
        **dict.fromkeys(("head_channels", "head_dilations"), POSITIVE),
        "channels": Rule(
            lambda value: value > 0 and value % CHANNELS_PER_HEAD == 0, "a multiple of 64"
        ),
        "grid": Rule(lambda value: value in range(4, 97, 2), "even, from 4 to 96"),
    }
    default_recipe = "replay"
    structural_fields = (
        *("layers", "channels", "read_layers"),
        *("head_channels", "head_dilations", "extents", "class_input", "refinement", "pixels"),
    )

    @property
    def max_pixels(self) -> int:
        return (PATCH_SIZE * self.grid) ** 2

    @property
    def min_patch_count(self) -> int:
        """The number of patches of the most elongated image."""
        if not self.keep_aspect_ratio:
            return self.grid**2
        width, height = compute_size_at_perimeter(1, 0, self.grid, GRID_STEP)
        return width * height

    def validate(self) -> None:
        """Raise UserError if the fields do not fit together."""
        if self.read_layers != sorted(set(self.read_layers)) or self.read_layers[-1] > self.layers:
            raise UserError(f"model.read_layers must rise, and end at or before {self.layers}.")
        if self.pixels and not self.refinement:
            raise UserError("model.pixels needs the second stage. Set model.refinement=true.")


@dataclass
class DINOv2BaseConfig(BaseStageConfig):
    shrink: float = 0.0  # the largest fraction that each side of the grid may lose by resizing

    rules: ClassVar[dict[str, Rule]] = {"shrink": FRACTION_BELOW_ONE}

    def validate(self) -> None:
        """Raise UserError for a setting that the detector cannot follow."""
        _require_frozen_backbone(self, "base")


@dataclass
class DINOv2FinetuneConfig(FinetuneConfig):
    shrink: float = 0.0  # as in the base stage
    replay: int = 0  # base images beside each support image
    resemblance: float = 1.0  # a patch that is more similar to the shots is no sure background
    mine_below: int = 0  # with fewer shots, the model pseudo-labels the base images
    mined_boxes: int = 14  # of each class in the last round, at most
    mining_steps: int = 40  # of the head that labels them, in the first round
    mining_rounds: int = 1  # each has twice the boxes and steps of the one before
    mining_images: str = "base"  # or "training", with the images that have no base object
    shot_fraction: float = 0.5  # of the support images in training, beside pseudo-labelled ones
    verification: bool = False  # keeps a pseudo-label only if its nearest shot has its class
    segmenter: str | None = None  # SAM 2's weights, whose masks correct the pseudo-labels

    rules: ClassVar[dict[str, Rule]] = {
        **dict.fromkeys(("replay", "mine_below"), NON_NEGATIVE),
        **dict.fromkeys(("mined_boxes", "mining_steps", "mining_rounds"), POSITIVE),
        "mining_images": one_of(("base", "training")),
        **dict.fromkeys(("shrink", "shot_fraction"), FRACTION_BELOW_ONE),
        "resemblance": FRACTION,
    }

    @property
    def replays_base_images(self) -> bool:
        return self.replay > 0

    @property
    def uses_unlabeled_images(self) -> bool:
        return self.mining_images == "training"

    @property
    def segmenter_weights(self) -> str | None:
        return self.segmenter

    def uses_pseudo_labels(self, shot_count: int) -> bool:
        return shot_count < self.mine_below

    def validate(self) -> None:
        """Raise UserError for a setting that the detector cannot follow."""
        _require_frozen_backbone(self, "finetune")
        if self.head == "new" and (self.replay or self.mine_below):
            raise UserError(
                "finetune.head=new has no base class, so it cannot use base images. Use "
                "recipe=adapt, or set finetune.replay=0 and finetune.mine_below=0."
            )
        if self.head == "grown" and self.other_objects == "unknown":
            raise UserError(
                "finetune.other_objects=unknown is not possible with recipe=replay. It must be "
                "one of background, ignore, keep."
            )


def _require_frozen_backbone(config: StageConfig, section: str) -> None:
    required = {"classifier": "cosine", "frozen_through": ALL_BUT_HEAD, "unfreeze": []}
    for key, value in required.items():
        if getattr(config, key) != value:
            raise UserError(
                f"A dinov2 model cannot train with {section}.{key}={getattr(config, key)}. "
                "Use recipe=replay as it is."
            )


SCHEMAS: dict[str, type] = {
    "model": DINOv2Config,
    "base": DINOv2BaseConfig,
    "finetune": DINOv2FinetuneConfig,
}
