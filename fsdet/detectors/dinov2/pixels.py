"""A small copy of the image that travels with its patch features, as their first channels.

The backbone's features blur an edge over a patch or two, so the second stage also reads pixels.
"""

from torch import Tensor
from torch.nn import functional

from fsdet.modeling.backbones.specs import PATCH_SIZE

PIXELS_PER_SIDE = 4  # of a patch, so the stride is 3.5 input pixels
PIXEL_CHANNELS = 3 * PIXELS_PER_SIDE**2


def encode_pixels(images: Tensor) -> Tensor:
    """Map `images` [B, 14 H, 14 W, 3] in uint8 to [B, H, W, PIXEL_CHANNELS] in fp16, in [0, 1]."""
    doubled = functional.interpolate(images.permute(0, 3, 1, 2) / 255, scale_factor=2)
    return pack_pixels(functional.avg_pool2d(doubled, 2 * PATCH_SIZE // PIXELS_PER_SIDE)).half()


def pack_pixels(pixels: Tensor) -> Tensor:
    """Map `pixels` [B, 3, 4 H, 4 W] to the channels of their patches, [B, H, W, PIXEL_CHANNELS]."""
    return functional.pixel_unshuffle(pixels, PIXELS_PER_SIDE).permute(0, 2, 3, 1)


def unpack_pixels(maps: Tensor) -> Tensor:
    """Return the pixels [B, 3, 4 H, 4 W] in the first channels of `maps` [B, H, W, C]."""
    channels_first = maps[..., :PIXEL_CHANNELS].permute(0, 3, 1, 2)
    return functional.pixel_shuffle(channels_first, PIXELS_PER_SIDE)
