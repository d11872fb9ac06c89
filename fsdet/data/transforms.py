"""Image transforms: a crop, a resize and a flip, applied to both pixels and boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from fsdet.structures.samples import FloatArray, Sample, compute_box_areas, to_box_array

MIN_VISIBLE_FRACTION = 0.5  # a box with less of its area inside the crop is ignored


def compute_scaled_size(
    width: int, height: int, short_side: int, long_side: int
) -> tuple[int, int]:
    """Scale `width` and `height` to a shorter side of `short_side`, capped by `long_side`."""
    scale = min(short_side / min(width, height), long_side / max(width, height))
    return max(int(width * scale + 0.5), 1), max(int(height * scale + 0.5), 1)


def compute_size_at_perimeter(width: int, height: int, side: int, step: int) -> tuple[int, int]:
    """Scale `width` and `height` to the perimeter of a square of `side`, in multiples of `step`.

    The area is at most the square's. An aspect ratio beyond about 3:1 is reduced to that.
    """
    step_count = 2 * side // step
    min_count = max(step_count // 4, 1)
    column_count = int(step_count * width / (width + height) + 0.5)
    column_count = min(max(column_count, min_count), step_count - min_count)
    return step * column_count, step * (step_count - column_count)


def shrink_image(image: Image.Image, max_side: int, resample: Image.Resampling) -> Image.Image:
    """Return `image` with no side over `max_side`. `Image.thumbnail` may round a side to 0."""
    size = compute_scaled_size(*image.size, min(image.size), max_side)
    return image.resize(size, resample, reducing_gap=2)


@dataclass(frozen=True)
class ImageTransform:
    """Crops to `window`, resizes to `size`, and flips horizontally if `flipped`."""

    # `fit` hashes the field names, so renaming one changes its seeded results.
    window: tuple[int, int, int, int]  # x1, y1, x2, y2, which may extend beyond the image
    size: tuple[int, int]  # width and height after resizing
    flipped: bool = False

    def apply_image(self, image: Image.Image) -> Image.Image:
        """Return the transformed `image`, padded with its mean color where `window` exceeds it."""
        window = self.window
        left, top, right, bottom = window
        if min(left, top, image.width - right, image.height - bottom) < 0:
            mean_color = image.resize((1, 1), Image.Resampling.BOX).getpixel((0, 0))
            padded = Image.new(image.mode, (right - left, bottom - top), mean_color)
            padded.paste(image, (-left, -top))
            image = padded
            window = (0, 0, *padded.size)
        image = image.resize(self.size, Image.Resampling.BILINEAR, box=window)
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.flipped else image

    def apply_sample(self, sample: Sample) -> Sample:
        """Return `sample` in output coordinates. Boxes that are mostly cropped become ignored."""
        visible_areas = compute_box_areas(self._crop_boxes(sample.boxes))
        keep_mask = visible_areas >= MIN_VISIBLE_FRACTION * compute_box_areas(sample.boxes)
        sample = sample.filter_boxes(keep_mask, ignore_others=True)
        ignored = self._transform_boxes(sample.ignored)
        return replace(
            sample,
            width=self.size[0],
            height=self.size[1],
            boxes=self._transform_boxes(sample.boxes),
            ignored=ignored[compute_box_areas(ignored) > 0],
        )

    def _crop_boxes(self, boxes: FloatArray) -> FloatArray:
        lower_bounds = self.window[:2] * 2
        upper_bounds = self.window[2:] * 2
        return to_box_array(boxes.clip(lower_bounds, upper_bounds) - lower_bounds)

    def _transform_boxes(self, boxes: FloatArray) -> FloatArray:
        left, top, right, bottom = self.window
        scales = np.divide(self.size, (right - left, bottom - top))
        boxes = self._crop_boxes(boxes) * np.tile(scales, 2)
        if self.flipped:
            boxes[:, [0, 2]] = self.size[0] - boxes[:, [2, 0]]
        return to_box_array(boxes)


@dataclass(frozen=True)
class Augmentation:
    """A distribution over `ImageTransform`s: a random crop, shortest-edge resize and flip."""

    short_sides: Sequence[int]  # one is sampled uniformly
    long_side: int  # the upper limit of the longer side
    flip: bool = False
    crop: float = 0.0  # the maximum fraction of the side that is cropped at each edge
    square: bool = False  # resizes both sides to the short side
    # Resizes to that square's perimeter instead, with both sides a multiple of this.
    perimeter_step: int | None = None

    def sample_transform(self, width: int, height: int, seed: int) -> ImageTransform:
        """Return the transform that `seed` determines for an image of `width` and `height`."""
        generator = np.random.default_rng(seed)
        short_side = self.short_sides[int(generator.integers(len(self.short_sides)))]
        flipped = self.flip and generator.random() < 0.5
        margins = generator.random(4) * self.crop * (width, height, width, height)
        left, top, right, bottom = (int(margin) for margin in margins)
        cropped_size = width - left - right, height - top - bottom
        if self.square:
            size = (short_side, short_side)
        elif self.perimeter_step:
            size = compute_size_at_perimeter(*cropped_size, short_side, self.perimeter_step)
        else:
            size = compute_scaled_size(*cropped_size, short_side, self.long_side)
        return ImageTransform((left, top, width - right, height - bottom), size, flipped)
