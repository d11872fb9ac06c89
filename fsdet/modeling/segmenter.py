"""SAM 2 (Ravi et al., 2024, arXiv 2408.00714), which segments the object at a box or a point.

It was trained on masks without classes. It needs the extra `fsdet[sam2]`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from fsdet.modeling.backbones.specs import CONVENTIONS, DEFAULT_SEGMENTER
from fsdet.ops.boxes import has_area
from fsdet.structures.samples import BoolArray
from fsdet.utils.errors import UserError

BOXES_PER_PASS = 8  # the decoder copies the embedding for each box
MAX_GROWTH = 0.25  # of a mask beyond each edge of its prompt, as a fraction of the side
MASK_WEIGHT = 0.5  # a mask often lacks thin parts, which the detector's box includes
CONVENTION = CONVENTIONS["torchvision"]


class Segments(NamedTuple):
    """The masks of N prompts in an image of `size`, which is its width and height."""

    logits: Tensor  # [N, S, S] over the whole image, positive inside the mask
    size: tuple[int, int]

    def compute_boxes(self) -> Tensor:
        """Return the boxes [N, 4] of the masks in the image's pixels. An empty mask's is empty."""
        is_inside = self.logits > 0
        side = is_inside.shape[1]
        occupied = torch.stack([is_inside.any(dim=1), is_inside.any(dim=2)], dim=1)  # x, then y
        coordinates = torch.arange(side)
        starts = coordinates.where(occupied, side).amin(dim=2)
        ends = (coordinates + 1).where(occupied, 0).amax(dim=2)
        return torch.cat([starts, ends.maximum(starts)], dim=1) * torch.tensor(self.size * 2) / side

    def iterate_masks(self) -> Iterator[BoolArray]:
        """Yield each mask [height, width] at the image's resolution, in column-major order.

        Only the pixels that a positive logit contributes to are interpolated, so that a small
        object in a large image takes little time.
        """
        identity = torch.eye(self.logits.shape[1])[None]
        x_weights, y_weights = (  # [S, width] and [S, height]
            functional.interpolate(identity, length, mode="linear")[0] for length in self.size
        )
        for logits in self.logits.float():
            is_inside = logits > 0
            columns = _find_span(x_weights[is_inside.any(dim=0)].any(dim=0))
            rows = _find_span(y_weights[is_inside.any(dim=1)].any(dim=0))
            transposed = x_weights[:, columns].T @ logits.T @ y_weights[:, rows]
            pixels = np.zeros(self.size, bool)
            pixels[columns, rows] = (transposed > 0).numpy()
            yield pixels.T


def _find_span(mask: Tensor) -> slice:
    """Return the smallest slice that holds every set element of `mask` [N]."""
    indices = mask.nonzero()
    return slice(int(indices[0]), int(indices[-1]) + 1) if len(indices) else slice(0)


class MaskProposals(NamedTuple):
    """Three masks for each of N prompts, such as a part, its object and their group."""

    logits: Tensor  # [N, 3, S, S] over the whole image, positive inside the mask
    qualities: Tensor  # [N, 3], the predicted IoU


class Segmenter(nn.Module):
    """Wraps `network`, a `Sam2Model` of transformers. It never trains."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network.eval().requires_grad_(False)
        self.input_size: int = network.config.prompt_encoder_config.image_size
        channels = network.config.mask_decoder_config.hidden_size
        level_channels = channels // 8, channels // 4, channels
        self.level_shapes = [
            (count, *size)
            for count, size in zip(level_channels, network.backbone_feature_sizes, strict=True)
        ]
        self.pixel_mean = nn.Buffer(torch.tensor(CONVENTION.mean), persistent=False)
        self.pixel_std = nn.Buffer(torch.tensor(CONVENTION.std), persistent=False)

    @torch.no_grad()
    def embed_image(self, image: Image.Image, dtype: torch.dtype) -> Tensor:
        """Return all levels of the embedding of `image` as one fp16 vector, computed in `dtype`."""
        resized = image.resize((self.input_size, self.input_size), Image.Resampling.BILINEAR)
        pixels = torch.from_numpy(np.array(resized)).to(self.pixel_mean.device)
        pixels = ((pixels - self.pixel_mean) / self.pixel_std).permute(2, 0, 1)[None]
        with torch.autocast(pixels.device.type, dtype, enabled=dtype != torch.float32):
            levels = self.network.get_image_embeddings(pixels)
        return torch.cat([level.half().flatten() for level in levels])

    @torch.no_grad()
    def segment_boxes(self, embedding: Tensor, boxes: Tensor, size: tuple[int, int]) -> Segments:
        """Return a mask for each of `boxes` [N, 4], given the `embedding` of an image of `size`."""
        levels = self._split_levels(embedding)
        prompts = boxes.float() * self.input_size / torch.tensor(size * 2)
        outputs = [
            self.network(image_embeddings=levels, input_boxes=chunk[None], multimask_output=False)
            for chunk in prompts.to(embedding.device).split(BOXES_PER_PASS)
        ]
        logits = torch.cat([output.pred_masks[0, :, 0] for output in outputs]).cpu()
        is_near = _mark_surroundings(prompts / self.input_size, logits.shape[1])
        return Segments(logits.where(is_near, logits.clamp(max=-1)), size)

    @torch.no_grad()
    def propose_masks(
        self, embedding: Tensor, *, boxes: Tensor | None = None, points: Tensor | None = None
    ) -> MaskProposals:
        """Return masks for each of `boxes` [N, 4] or else `points` [N, 2], which are in [0, 1]."""
        if points is not None:
            prompts = {"input_points": points[None, :, None]}
        else:
            assert boxes is not None
            prompts = {"input_boxes": boxes[None]}
        prompts = {
            key: self.input_size * value.to(embedding.device) for key, value in prompts.items()
        }
        output = self.network(image_embeddings=self._split_levels(embedding), **prompts)
        return MaskProposals(output.pred_masks[0], output.iou_scores[0])

    def _split_levels(self, embedding: Tensor) -> list[Tensor]:
        parts = embedding.float().split([int(np.prod(shape)) for shape in self.level_shapes])
        return [part.view(1, *shape) for part, shape in zip(parts, self.level_shapes, strict=True)]


def _mark_surroundings(boxes: Tensor, side: int) -> Tensor:
    """Mark the locations [N, `side`, `side`] near `boxes` [N, 4], which are in [0, 1]."""
    margins = MAX_GROWTH * (boxes[:, 2:] - boxes[:, :2]) + 1 / side
    centers = (torch.arange(side) + 0.5) / side
    starts, ends = (boxes[:, :2] - margins)[..., None], (boxes[:, 2:] + margins)[..., None]
    columns, rows = ((centers > starts) & (centers < ends)).unbind(dim=1)
    return rows[:, :, None] & columns[:, None]


def correct_boxes(boxes: Tensor, segments: Segments, mask_weight: float = MASK_WEIGHT) -> Tensor:
    """Move `boxes` [N, 4] by `mask_weight` of the way to the boxes of their `segments`."""
    mask_boxes = segments.compute_boxes()
    return boxes.lerp(mask_boxes, mask_weight).where(has_area(mask_boxes)[:, None], boxes)


def load_segmenter(name: str) -> Segmenter:
    """Return SAM 2 with the weights `name`: a model on Hugging Face, or its directory."""
    try:
        from transformers import Sam2Model
    except ImportError as error:
        raise UserError("SAM 2 needs transformers. Run: pip install 'fsdet[sam2]'") from error
    path = Path(name).expanduser()
    try:
        with _silence_transformers():
            network, report = Sam2Model.from_pretrained(
                path if path.exists() else name, use_safetensors=True, output_loading_info=True
            )
    except Exception as error:  # the hub, the config and the weights each raise other types
        raise UserError(
            f"{name} could not be loaded as SAM 2 ({error}). Give a name such as "
            f"{DEFAULT_SEGMENTER}, or a directory with its config.json and model.safetensors."
        ) from error
    if report["missing_keys"]:  # transformers would leave these at random values
        raise UserError(f"{name} is no SAM 2, since it lacks {min(report['missing_keys'])}.")
    return Segmenter(network)


def check_segmenter(name: str) -> None:
    """Download `name` if necessary, and raise UserError unless it loads as SAM 2."""
    load_segmenter(name)


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """The published weights include SAM 2's video model, of which transformers would warn."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
