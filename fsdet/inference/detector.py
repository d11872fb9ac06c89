"""A trained model, for use from Python."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from PIL import Image

from fsdet.data.video_io import iterate_frames
from fsdet.engine.device import choose_device_or_cpu
from fsdet.engine.runtime import Runtime, build_runtime
from fsdet.inference.crops import Crop, detect_crops
from fsdet.inference.inputs import ImageSource, convert_to_image, group_images, is_image_batch
from fsdet.inference.segmentation import segment_detections
from fsdet.inference.tiling import Window, compute_windows, merge_detections
from fsdet.modeling.backbones.specs import DEFAULT_SEGMENTER
from fsdet.modeling.interfaces import DetectionModel
from fsdet.modeling.loading import load_model
from fsdet.modeling.segmenter import Segmenter, load_segmenter
from fsdet.ops.conv_bn import fuse_conv_bn
from fsdet.structures.detections import DRAWING_THRESHOLD, Detections
from fsdet.structures.samples import BoolArray
from fsdet.utils.errors import UserError
from fsdet.utils.io import PathLike
from fsdet.utils.isolation import isolate_torch_state, use_default_numerics
from fsdet.utils.parallel import MAX_THREADS, map_ahead
from fsdet.utils.plugins import load_plugin_files

if TYPE_CHECKING:
    from fsdet.inference.batch_predict import Predictions

BATCHES_PER_GROUP = 8

# One minimum score for all classes, or one for some by name, or None for the stored ones.
type Threshold = float | Mapping[str, float] | None


@dataclass(frozen=True)
class Detector:
    """Runs `model` on images, with the device and precision of `runtime`."""

    model: DetectionModel  # `load` fuses its batch norms, so it must not be trained or saved
    runtime: Runtime
    segmenter: Segmenter | None = field(default=None, kw_only=True)

    @staticmethod
    @isolate_torch_state()
    def load(
        path: PathLike,
        device: str = "auto",
        precision: str = "auto",
        kernels: str = "auto",
        plugins: Sequence[PathLike] = (),
        masks: bool = False,
        segmenter: PathLike = DEFAULT_SEGMENTER,
    ) -> "Detector":
        """Load the model file or run directory at `path`.

        `device`, `precision` and `kernels` take the values of the config keys of those names.
        `plugins` are the Python files that define the model's detector or backbone, if any do.
        With `masks`, SAM 2 gives each detection that would be drawn a mask and a corrected box.
        `segmenter` is its name on Hugging Face, or its directory.
        """
        load_plugin_files(plugins)
        model = load_model(path)[0].requires_grad_(False)
        max_pixels = model.architecture.max_pixels
        runtime = build_runtime(choose_device_or_cpu(device), precision, max_pixels, kernels)
        fuse_conv_bn(runtime.prepare(model), runtime.dtype)
        if masks:
            network = runtime.prepare(load_segmenter(os.fspath(segmenter)))
            return Detector(model, runtime, segmenter=network)
        return Detector(model, runtime)

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names of the model."""
        return self.model.classes

    @overload
    def predict(
        self,
        image: list[Any] | tuple[Any, ...],
        threshold: Threshold = None,
        tile: int | None = None,
    ) -> list[Detections]: ...

    @overload
    def predict(
        self, image: ImageSource, threshold: Threshold = None, tile: int | None = None
    ) -> Detections: ...

    def predict(
        self, image: Any, threshold: Threshold = None, tile: int | None = None
    ) -> Detections | list[Detections]:
        """Return the detections in the upright `image`, by descending score.

        Args:
            image: A path, encoded bytes, a binary file, a Pillow image, an RGB array [H, W, 3] in
                uint8, or a tensor [3, H, W] in uint8 or in [0, 1]. A list of those, or an array or
                tensor with a leading batch axis, gives a list.
            threshold: The minimum score, or a mapping from class names to theirs. It overrides
                what `fit` stored. A class with none gives all that the model keeps for evaluation.
            tile: A larger image is also searched in square tiles of this many pixels per side.
                It overrides what `fit` stored, and 0 disables tiling.
        """
        if is_image_batch(image):
            images = map_ahead(convert_to_image, image, self.lookahead)
            return list(self._detect_lazily(images, threshold, tile, self.group_size))
        return next(self._detect_lazily(map(convert_to_image, [image]), threshold, tile, 1))

    def predict_video(
        self,
        frames: PathLike | Iterable[ImageSource],
        threshold: Threshold = None,
        tile: int | None = None,
        batch_size: int | None = None,
    ) -> Iterator[Detections]:
        """Lazily yield the detections of each of `frames`, a video's path or any iterable.

        `threshold` and `tile` are as in `predict`. `batch_size` frames are read ahead: by default
        as many as suit the device. With 1, a live source has the least latency.
        """
        if batch_size is not None and batch_size < 1:
            raise UserError(f"batch_size must be at least 1, got {batch_size}.")
        if isinstance(frames, str | os.PathLike):
            path = Path(frames).expanduser()
            if not path.is_file():
                raise UserError(f"{path} is not a file. Pass a video, or an iterable of frames.")
            frames = iterate_frames(path)
        batch_size = batch_size or self.runtime.reproducible_batch_size
        return self._detect_lazily(map(convert_to_image, frames), threshold, tile, batch_size)

    def _detect_lazily(
        self, images: Iterable[Image.Image], threshold: Threshold, tile: int | None, count: int
    ) -> Iterator[Detections]:
        self.check_options(threshold, tile)
        groups = group_images(images, count, lambda image: image.size)
        return (
            self.apply_thresholds(candidates, threshold)
            for group in groups
            for candidates in self.detect_candidates(group, threshold, tile)
        )

    def predict_all(
        self,
        *paths: PathLike,
        out: PathLike | None = None,
        threshold: Threshold = None,
        tile: int | None = None,
        labels: Collection[str] = (),
        overwrite: bool = False,
        draw: bool = True,
    ) -> "Predictions":
        """Return the detections by image name for the images, videos and directories `paths`.

        `threshold` and `tile` are as in `predict`. With `out`, the outputs of `fsdet predict` are
        written there: label files in the formats `labels`, and with `draw` the visualizations.
        `overwrite` allows replacing existing files.
        """
        from fsdet.inference.batch_predict import predict_all  # drawing is slow to import

        inputs = [Path(path).expanduser() for path in paths]
        directory = None if out is None else Path(out).expanduser()
        return predict_all(self, inputs, directory, threshold, tile, labels, overwrite, draw)

    @property
    def group_size(self) -> int:
        """The number of images to detect together: several batches, to be sorted by shape."""
        batch_size = self.runtime.reproducible_batch_size
        return 1 if batch_size == 1 else BATCHES_PER_GROUP * batch_size

    @property
    def lookahead(self) -> int:
        """The images that threads decode or draw while the model runs, if it runs in batches."""
        return min(self.runtime.reproducible_batch_size - 1, MAX_THREADS)

    def get_thresholds(self, threshold: Threshold, default: float = 0) -> dict[str, float]:
        """Return each class's threshold: `threshold`, or else its stored one, or else `default`."""
        if threshold is None or isinstance(threshold, Mapping):
            overrides = dict(threshold or {})
        else:
            overrides = dict.fromkeys(self.classes, threshold)
        thresholds = dict.fromkeys(self.classes, default)
        for name, value in overrides.items():
            if name not in thresholds:
                raise UserError(
                    f"threshold names {name!r}, but the model has {', '.join(self.classes)}."
                )
            if not 0 <= value <= 1:
                raise UserError(f"threshold must be in [0, 1], got {value}.")
        stored = {name: usage.threshold for name, usage in self.model.usage.items()}
        return thresholds | stored | overrides

    def apply_thresholds(
        self, detections: Detections, threshold: Threshold, default: float = 0
    ) -> Detections:
        """Return the `detections` that reach their class's `threshold`, stored one or `default`."""
        return detections[self._compare_scores(detections, threshold, default)]

    def _compare_scores(
        self, detections: Detections, threshold: Threshold, default: float
    ) -> BoolArray:
        thresholds = self.get_thresholds(threshold, default)
        return detections.scores >= np.array([thresholds[name] for name in detections.labels])

    def get_min_score(self, threshold: Threshold) -> float:
        """Return the minimum score that `detect_candidates` keeps for `threshold`."""
        default: float = self.model.architecture.score_threshold
        return min(default, *self.get_thresholds(threshold, default).values())

    def check_options(self, threshold: Threshold, tile: int | None) -> None:
        """Raise UserError for a `threshold` or a `tile` that would fail on every image."""
        self.get_thresholds(threshold)
        self.compute_tilings((1, 1), tile)

    def compute_tilings(
        self, size: tuple[int, int], tile: int | None
    ) -> dict[int | None, list[Window]]:
        """Return the windows of an image of `size`, for each tile size that a class uses."""
        return {
            tile_size: compute_windows(*size, tile_size) for tile_size in self._group_classes(tile)
        }

    def get_tile_sizes(self, tile: int | None) -> dict[str, int]:
        """Return each class's tile size: `tile`, or else its stored one. 0 means no tiling."""
        stored = {name: usage.tile for name, usage in self.model.usage.items()}
        return {name: (stored.get(name) if tile is None else tile) or 0 for name in self.classes}

    def _group_classes(self, tile: int | None) -> dict[int | None, list[str]]:
        classes_by_tile = defaultdict(list)
        for name, tile_size in self.get_tile_sizes(tile).items():
            classes_by_tile[tile_size or None].append(name)
        return classes_by_tile

    @use_default_numerics()
    def detect_candidates(
        self,
        images: Sequence[Image.Image],
        threshold: Threshold,
        tile: int | None,
        show_progress: bool = False,
    ) -> list[Detections]:
        """Return the detections of each of `images`, down to the minimum score for `threshold`.

        With `show_progress`, tiles get a progress bar.
        """
        classes_by_tile = self._group_classes(tile)
        tilings = [self.compute_tilings(image.size, tile) for image in images]
        crops = {
            Crop(index, window): None
            for index, tiling in enumerate(tilings)
            for window in chain(*tiling.values())
        }
        min_score = self.get_min_score(threshold)
        detections_by_crop = detect_crops(
            self.model, images, list(crops), min_score, self.runtime, show_progress
        )

        nms_threshold = self.model.architecture.nms_threshold
        candidates = []
        for index, tiling in enumerate(tilings):
            merged = []
            for tile_size, image_windows in tiling.items():
                window_detections = [
                    detections_by_crop[Crop(index, window)] for window in image_windows
                ]
                detections = merge_detections(image_windows, window_detections, nms_threshold)
                merged.append(detections.select_classes(classes_by_tile[tile_size]))
            detections = replace(Detections.concatenate(merged), classes=self.classes)
            if self.segmenter is not None:
                is_drawn = self._compare_scores(detections, threshold, DRAWING_THRESHOLD)
                windows = list(chain(*tiling.values()))
                detections = segment_detections(
                    self.segmenter, images[index], detections, is_drawn, windows, self.runtime.dtype
                )
            candidates.append(detections)
        return candidates
