"""Giving detections a mask from SAM 2, which also corrects their boxes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from fsdet.inference.tiling import Window
from fsdet.modeling.segmenter import Segmenter, correct_boxes
from fsdet.structures.detections import Detections
from fsdet.structures.masks import Mask
from fsdet.structures.samples import BoolArray, FloatArray, compute_box_areas


def segment_detections(
    segmenter: Segmenter,
    image: Image.Image,
    detections: Detections,
    selected_mask: BoolArray,
    windows: Sequence[Window],
    dtype: torch.dtype,
) -> Detections:
    """Return `detections` with masks and corrected boxes where `selected_mask` [N] is set.

    Each is segmented in the smallest of `windows` that holds it, so that a small object in a large
    `image` keeps its resolution. The image encoder computes in `dtype`.
    """
    boxes = detections.boxes.copy()
    masks: list[Mask | None] = [None] * len(detections)
    window_indices = _assign_windows(boxes, windows)
    for window_index in np.unique(window_indices[selected_mask]).tolist():
        left, top, right, bottom = window = windows[window_index]
        indices = np.flatnonzero(selected_mask & (window_indices == window_index))
        crop, offset = image.crop(window), np.array([left, top, left, top], np.float32)
        prompts = torch.from_numpy(boxes[indices] - offset)
        segments = segmenter.segment_boxes(segmenter.embed_image(crop, dtype), prompts, crop.size)
        boxes[indices] = correct_boxes(prompts, segments).numpy() + offset
        for index, window_pixels in zip(indices, segments.iterate_masks(), strict=True):
            pixels = np.zeros((image.height, image.width), bool, order="F")
            pixels[top:bottom, left:right] = window_pixels
            masks[index] = Mask.from_array(pixels)
    return replace(detections, boxes=boxes, masks=masks)


def _assign_windows(boxes: FloatArray, windows: Sequence[Window]) -> np.ndarray:
    """Return the index [N] of the smallest of `windows` around each of `boxes` [N, 4]."""
    corners = np.array(windows, np.float32)
    starts_inside = (boxes[:, None, :2] >= corners[:, :2]).all(axis=2)
    ends_inside = (boxes[:, None, 2:] <= corners[:, 2:]).all(axis=2)
    areas = compute_box_areas(corners)
    # The largest window is the whole image. It also takes a box that rounding puts beyond it.
    fits = (starts_inside & ends_inside) | (areas == areas.max())
    indices: np.ndarray = np.where(fits, areas, np.inf).argmin(axis=1)
    return indices
