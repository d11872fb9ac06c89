"""The shapes and input conventions of the built-in backbones. It needs no PyTorch."""

from dataclasses import dataclass

PATCH_SIZE = 14  # pixels
CHANNELS_PER_HEAD = 64
BLOCKS_PER_STAGE = {
    10: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
DEFAULT_SEGMENTER = "facebook/sam2.1-hiera-tiny"
TIMM_NAME = r"timm/[\w.-]+"


@dataclass(frozen=True)
class Convention:
    """The input normalization, in pixel values, and stride placement of pretrained weights."""

    bgr: bool
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    stride_in_1x1: bool


CONVENTIONS = {
    "msra": Convention(True, (103.530, 116.280, 123.675), (1, 1, 1), True),
    "torchvision": Convention(False, (123.675, 116.280, 103.530), (58.395, 57.120, 57.375), False),
}


@dataclass(frozen=True)
class ResNetConfig:
    """The shape and input convention of a ResNet."""

    depth: int
    width: int  # the stem's output channels
    convention: str  # a key of `CONVENTIONS`

    def get_out_channels(self, stage: int) -> int:
        """Return the output channels of res2 to res5, or for `stage` 1 of the stem."""
        if stage == 1:
            return self.width
        return (self.width << (stage - 2)) * (4 if self.depth >= 50 else 1)
