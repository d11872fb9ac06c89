"""The kinds of image that `Detector.predict` takes, and grouping them for the model."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fsdet.data.bit_depth import scale_to_uint8
from fsdet.data.image_io import convert_to_upright_rgb, read_image
from fsdet.data.video_io import is_video_file
from fsdet.utils.errors import UserError
from fsdet.utils.io import PathLike

MAX_GROUP_PIXELS = 2**27  # of the decoded images that wait for the model
UNIT_TOLERANCE = 0.1  # bicubic resizing overshoots [0, 1]

type ImageSource = PathLike | bytes | BinaryIO | Image.Image | np.ndarray | Tensor


def is_image_batch(source: Any) -> bool:
    """Return whether `source` is a list of images, or an array or tensor with a batch axis."""
    if isinstance(source, np.ndarray | Tensor):
        return source.ndim == 4
    return isinstance(source, list | tuple)


def convert_to_image(source: ImageSource) -> Image.Image:
    """Return `source`, one of the kinds that `Detector.predict` lists, as an upright RGB image."""
    if isinstance(source, str | os.PathLike):
        return _read_path(Path(source).expanduser())
    if isinstance(source, Tensor):
        source = _convert_tensor(source)
    if isinstance(source, np.ndarray):
        source = _convert_array(source)
    if isinstance(source, Image.Image):
        return convert_to_upright_rgb(source)
    if hasattr(source, "read"):
        if source.read(0) != b"":
            raise UserError("The file is open in text mode. Open it with 'rb'.")
        source = source.read()
    if isinstance(source, bytes | bytearray | memoryview):
        return read_image(Path("The data"), bytes(source))
    raise UserError(
        f"A {type(source).__name__} is not an image. Pass a path, bytes, a binary file, a Pillow "
        "image, an array, a tensor or a list of those. For an iterator, call predict_video."
    )


def _read_path(path: Path) -> Image.Image:
    if path.is_dir():
        raise UserError(f"{path} is a directory. Pass one image, or call predict_all.")
    if is_video_file(path):
        raise UserError(f"{path} is a video. Call predict_video or predict_all.")
    return read_image(path)


def _convert_tensor(tensor: Tensor) -> np.ndarray:
    """Return `tensor` [C, H, W], [H, W, C] or [H, W] as an array [H, W, C] or [H, W]."""
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and tensor.numel():
        low, high = tensor.min().item(), tensor.max().item()
        if not -UNIT_TOLERANCE <= low <= high <= 1 + UNIT_TOLERANCE:
            raise UserError(
                f"A floating-point tensor must be in [0, 1], got {low:.3g} to {high:.3g}. "
                "Pass it without normalization, or in uint8."
            )
        tensor = (255 * tensor.float().clamp(0, 1)).round().to(torch.uint8)
    if tensor.ndim == 3 and len(tensor) in (1, 3, 4):
        tensor = tensor.permute(1, 2, 0).squeeze(2)
    return tensor.numpy()


def _convert_array(array: np.ndarray) -> Image.Image:
    """`array` is [H, W, 3 or 4] in uint8, or [H, W] in any numeric dtype, scaled like a file."""
    is_color = array.dtype == np.uint8 and array.shape[2:] in ((3,), (4,))
    is_gray = array.ndim == 2 and array.dtype.kind in "uif"
    if not array.size or not (is_color or is_gray):
        raise UserError(
            f"An array of shape {array.shape} in {array.dtype} is no image. "
            "Give [height, width, 3] in uint8, as RGB."
        )
    return Image.fromarray(array if array.dtype == np.uint8 else scale_to_uint8(array))


def group_images[Item](
    items: Iterable[Item], max_count: int, get_size: Callable[[Item], tuple[int, int]]
) -> Iterator[list[Item]]:
    """Lazily split `items` into lists of `max_count`, or fewer if `get_size` gives large sizes."""
    group, pixel_count = [], 0
    for item in items:
        group.append(item)
        pixel_count += math.prod(get_size(item))
        if len(group) == max_count or pixel_count > MAX_GROUP_PIXELS:
            yield group
            group, pixel_count = [], 0
    if group:
        yield group
