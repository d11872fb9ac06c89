"""Batched detection on windows of decoded images: the whole images, or their tiles."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from fsdet.data.collation import Example, collate
from fsdet.data.transforms import ImageTransform
from fsdet.engine.micro_batches import map_micro_batches
from fsdet.engine.runtime import Runtime
from fsdet.inference.tiling import Window
from fsdet.modeling.interfaces import DetectionModel
from fsdet.structures.batch import Batch
from fsdet.structures.detections import Detections
from fsdet.structures.image_list import compute_shape_key
from fsdet.structures.samples import Sample, to_box_array
from fsdet.utils.parallel import map_ahead
from fsdet.utils.progress import track


class Crop(NamedTuple):
    """A `window` of the image at `image_index`."""

    image_index: int
    window: Window

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the window."""
        left, top, right, bottom = self.window
        return right - left, bottom - top


def detect_crops(
    model: DetectionModel,
    images: Sequence[Image.Image],
    crops: Sequence[Crop],
    min_score: float,
    runtime: Runtime,
    show_progress: bool,
) -> dict[Crop, Detections]:
    """Return the detections above `min_score` in each of `crops`, in the crop's coordinates.

    With `show_progress`, tiles get a progress bar.
    """
    transforms: dict[Crop, ImageTransform] = {
        crop: model.test_transform.sample_transform(*crop.size, seed=0) for crop in crops
    }

    def crop_image(crop: Crop) -> Image.Image:
        image = images[crop.image_index]
        return image if crop.size == image.size else image.crop(crop.window)

    def build_example(crop: Crop) -> Example:
        transform = transforms[crop]
        unlabeled = Sample(Path(), *transform.size, to_box_array(), (), np.zeros(0, bool))
        return Example(transform.apply_image(crop_image(crop)), unlabeled, crop.size)

    def build_batch(examples: Sequence[Example]) -> Batch:
        batch = collate(examples, ())
        return batch.pin_memory() if runtime.device.type == "cuda" else batch

    def detect_batches(batches: Sequence[Sequence[Crop]]) -> Iterator[list[Detections]]:
        # Pillow and NumPy release the GIL, so threads prepare later batches while the model runs.
        lookahead = 2 * (len(batches[0]) - 1)
        examples = map_ahead(build_example, chain(*batches), lookahead)
        groups = (list(islice(examples, len(batch_crops))) for batch_crops in batches)
        host_batches = map_ahead(build_batch, groups, min(lookahead, 1))
        for batch_crops, batch in zip(batches, host_batches, strict=True):
            detections = model.detect(batch.to(runtime.device), min_score)
            if model.calibration is not None:
                detections = [
                    model.calibration(crop_image(crop), [uncalibrated], model.precision)[0]
                    for crop, uncalibrated in zip(batch_crops, detections, strict=True)
                ]
            yield detections

    ordered = sorted(crops, key=lambda crop: compute_shape_key(*transforms[crop].size))
    results = map_micro_batches(detect_batches, ordered, runtime.reproducible_batch_size)
    if show_progress and len(crops) > len(images):
        results = track(results, "Tiles", len(crops))
    return dict(zip(ordered, results, strict=True))
