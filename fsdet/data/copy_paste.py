"""Crop jitter and copy-paste augmentation, which vary the scale and position of objects."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from fsdet.data.transforms import ImageTransform
from fsdet.structures.samples import Sample, compute_box_areas, to_box_array

# The jitter is symmetric: with inward crops only, small objects get boxes that are too large.
MAX_JITTER = 0.12  # the shift of each edge, as a fraction of the side
MAX_COPIES = 5
ATTEMPT_COUNT = 20
LOG_SCALE_RANGE = (-0.4, 0.25)
MIN_COPY_SIDE = 6  # in pixels
MAX_COPY_AREA = 1 / 25  # as a fraction of the output image
MAX_OCCLUSION = 0.25  # the fraction of an existing box that a copy may cover
BLEND_MARGIN = 4  # the pixels around a copy over which its mask fades out


class ObjectCopy(NamedTuple):
    """An object that is pasted from the box `source` to the box `target`."""

    label: str
    source: tuple[float, float, float, float]  # in the input image
    target: tuple[int, int, int, int]  # in the output image
    flipped: bool


@dataclass(frozen=True)
class CopyPasteTransform(ImageTransform):
    """Also pastes `copies`. They come from the same image, so no held-out image can leak."""

    copies: tuple[ObjectCopy, ...] = ()

    def apply_image(self, image: Image.Image) -> Image.Image:
        """Return the transformed `image` with the copies blended in."""
        output = super().apply_image(image)
        for copy in self.copies:
            x1, y1, x2, y2 = copy.source
            left, top, right, bottom = copy.target
            width, height = right - left, bottom - top
            pad_x = BLEND_MARGIN * (x2 - x1) / width
            pad_y = BLEND_MARGIN * (y2 - y1) / height
            window = round(x1 - pad_x), round(y1 - pad_y), round(x2 + pad_x), round(y2 + pad_y)
            mask = ImageOps.expand(Image.new("L", (width, height), 255), BLEND_MARGIN)
            mask = mask.filter(ImageFilter.GaussianBlur(BLEND_MARGIN / 2))
            patch = ImageTransform(window, mask.size, copy.flipped).apply_image(image)
            output.paste(patch, (left - BLEND_MARGIN, top - BLEND_MARGIN), mask)
        return output

    def apply_sample(self, sample: Sample) -> Sample:
        """Return the transformed `sample` with a box for each copy. Crowds become ignored."""
        output = super().apply_sample(sample.ignore_crowds())
        copy_boxes = to_box_array([copy.target for copy in self.copies])
        return output.add_boxes(copy_boxes, [copy.label for copy in self.copies])


def sample_copy_paste(
    transform: ImageTransform,
    sample: Sample,
    flipped: bool,
    generator: np.random.Generator,
    flip_copies: bool = True,
) -> CopyPasteTransform:
    """Return `transform` with a jittered window and random copies of small objects of `sample`.

    `flipped` flips the image. With `flip_copies`, each copy is flipped with probability 0.5.
    """
    window_size = np.subtract(transform.window[2:], transform.window[:2])
    shifts = generator.uniform(-MAX_JITTER, MAX_JITTER, 4) * np.tile(window_size, 2)
    left, top, right, bottom = (transform.window + shifts.astype(int)).tolist()
    jittered = CopyPasteTransform((left, top, right, bottom), transform.size, flipped)

    sources = sample.filter_boxes(~sample.difficult)
    if not sources.labels:
        return jittered
    counts = Counter(sources.labels)
    probabilities = [1 / counts[label] / len(counts) for label in sources.labels]  # class-balanced
    output = jittered.apply_sample(sample)
    occupied = np.concatenate([output.boxes, output.ignored])
    max_area = MAX_COPY_AREA * np.prod(transform.size)
    copies = []
    for index in generator.choice(len(probabilities), ATTEMPT_COUNT, p=probabilities):
        source = sources.boxes[index]
        scale = np.exp(generator.uniform(*LOG_SCALE_RANGE))
        size = (source[2:] - source[:2]) / window_size * transform.size * scale
        corner = generator.random(2) * (transform.size - size)
        target = np.concatenate([corner, corner + size]).astype(int)
        is_small = (size < transform.size).all() and size.prod() <= max_area
        if not is_small or size.min() < MIN_COPY_SIDE:
            continue
        intersections = occupied.clip(np.tile(target[:2], 2), np.tile(target[2:], 2))
        if (compute_box_areas(intersections) > MAX_OCCLUSION * compute_box_areas(occupied)).any():
            continue
        occupied = np.vstack([occupied, target])
        is_copy_flipped = flip_copies and bool(generator.integers(2))
        label = sources.labels[index]
        copies.append(
            ObjectCopy(label, tuple(source.tolist()), tuple(target.tolist()), is_copy_flipped)
        )
    return replace(jittered, copies=tuple(copies[:MAX_COPIES]))
