"""Prediction on files and directories, which writes detections, drawings and labels."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from fsdet.data.detection_files import write_detections
from fsdet.data.formats.writing import LabelExport, PredictedImage
from fsdet.data.image_io import read_header, read_image
from fsdet.data.video_io import (
    count_frames,
    is_video_file,
    iterate_frames,
    read_frame_rate,
    write_video,
)
from fsdet.inference.inputs import group_images
from fsdet.inference.sources import find_inputs
from fsdet.inference.uncertainty import compute_uncertainty
from fsdet.structures.detections import DRAWING_THRESHOLD, Detections
from fsdet.utils.errors import UserError
from fsdet.utils.layout import DETECTIONS, DRAWINGS
from fsdet.utils.outputs import Manifest
from fsdet.utils.parallel import map_ahead
from fsdet.utils.progress import track
from fsdet.visualization.boxes import draw_detections
from fsdet.visualization.files import assign_drawing_paths, save_drawing

if TYPE_CHECKING:
    from fsdet.inference.detector import Detector, Threshold

logger = logging.getLogger(__name__)


class Predictions(dict[str, Detections]):
    """Detections by each image's file name, or by its path relative to the input directory."""

    def __init__(self) -> None:
        super().__init__()
        self.videos: dict[str, list[Detections]] = {}  # of each frame, by such a name
        self.unreadable: dict[Path, str] = {}  # the error message of each file


class _NamedImage(NamedTuple):
    name: str
    pixels: Image.Image


def predict_all(
    detector: "Detector",
    inputs: Sequence[Path],
    out: Path | None,
    threshold: "Threshold",
    tile: int | None,
    labels: Collection[str],
    overwrite: bool,
    draw: bool,
) -> Predictions:
    """Implement `Detector.predict_all`."""
    detector.check_options(threshold, tile)
    predictor = _FilePredictor(detector, threshold, tile)
    if out is None:
        if labels:
            raise UserError("labels requires an output directory. Pass one as out=.")
        return predictor.predict_files(find_inputs(inputs), {})[0]

    manifest = Manifest(out, ["predict", *sorted(str(path.resolve()) for path in inputs)])
    paths = _find_new_inputs(inputs, manifest)
    videos = {name: path for name, path in paths.items() if is_video_file(path)}
    image_paths = {name: path for name, path in paths.items() if name not in videos}
    drawings = assign_drawing_paths(image_paths) | assign_drawing_paths(videos, ".mp4")
    drawings = {name: f"{DRAWINGS}/{file}" for name, file in drawings.items() if draw}
    new_drawings = {out / path for path in drawings.values()}
    real_inputs = {path.resolve() for path in paths.values()}
    collisions = real_inputs & {path.resolve() for path in new_drawings}
    if collisions:
        raise UserError(f"The input {min(collisions)} would be drawn over. Choose another --out.")
    manifest.check_targets([out / DETECTIONS, *sorted(new_drawings)], overwrite)
    export = LabelExport(out, labels, image_paths)
    export.check_outputs(manifest, overwrite)
    if labels and videos:
        logger.warning("--labels exports images only. A video's detections are in the JSON file.")

    with manifest.publish(preserved=export.list_preserved()) as staging:
        drawing_paths = {name: staging / path for name, path in drawings.items()}
        predictions, drawn = predictor.predict_files(paths, drawing_paths)
        read_count = len(predictions) + len(predictions.videos)
        if not read_count:
            logger.info(f"No input could be read, so {out} is unchanged.")
            return predictions
        write_detections(staging / DETECTIONS, list(predictions.items()), predictions.videos)
        export.write_outputs(staging, drawn, detector.classes)
    kind = "files" if videos else "images"
    logger.info(f"Wrote the detections of {read_count} of {len(paths)} {kind} to {out}.")
    return predictions


def _find_new_inputs(inputs: Sequence[Path], manifest: Manifest) -> dict[str, Path]:
    """Return the files of `inputs` by name, without the drawings that `manifest` records."""
    old_drawings = {
        path.resolve(): path
        for path in manifest.list_recorded_files()
        if path.is_relative_to(manifest.directory / DRAWINGS)
    }

    def is_old_drawing(real_path: Path) -> bool:
        return real_path in old_drawings and manifest.is_unchanged(old_drawings[real_path])

    return find_inputs(inputs, is_old_drawing)


@dataclass(frozen=True)
class _FilePredictor:
    detector: "Detector"
    threshold: "Threshold"
    tile: int | None

    def predict_files(
        self, paths: Mapping[str, Path], drawing_paths: Mapping[str, Path]
    ) -> tuple[Predictions, list[PredictedImage]]:
        """Return the detections that pass the threshold, and each image's drawn ones."""
        predictions = Predictions()
        videos = {name: path for name, path in paths.items() if is_video_file(path)}
        images = {name: path for name, path in paths.items() if name not in videos}
        drawn = self._predict_images(images, drawing_paths, predictions)
        for name, path in videos.items():
            try:
                predictions.videos[name] = self._predict_video(path, drawing_paths.get(name))
            except (UserError, FileNotFoundError, PermissionError) as error:
                logger.error(f"{error}")
                predictions.unreadable[path] = str(error)
        return predictions, drawn

    def _predict_images(
        self, paths: Mapping[str, Path], drawing_paths: Mapping[str, Path], predictions: Predictions
    ) -> list[PredictedImage]:
        """Add the images at `paths` to `predictions`, and return their drawn detections."""
        thresholds = self.detector.get_thresholds(self.threshold, DRAWING_THRESHOLD)

        def read_inputs() -> Iterator[_NamedImage]:
            tracked = track(paths.values(), "Predicting", len(paths))
            results = map_ahead(self._read_image, tracked, self.detector.lookahead)
            for name, pixels in zip(paths, results, strict=True):
                if isinstance(pixels, UserError):
                    logger.error(f"{pixels}")
                    predictions.unreadable[paths[name]] = str(pixels)
                else:
                    yield _NamedImage(name, pixels)

        def draw_result(item: tuple[_NamedImage, Detections]) -> tuple[PredictedImage, Detections]:
            (name, pixels), candidates = item
            confident = self.detector.apply_thresholds(candidates, thresholds)
            if name in drawing_paths:
                save_drawing(drawing_paths[name], draw_detections(pixels, confident))
            uncertainty = compute_uncertainty(candidates, thresholds)
            return PredictedImage(name, pixels.size, confident, uncertainty), candidates

        drawn = []
        rejected_candidates = {}  # of the images in which no detection is drawn
        detected = self._detect_in_groups(read_inputs())
        for predicted, candidates in map_ahead(draw_result, detected, self.detector.lookahead):
            predictions[predicted.name] = self.detector.apply_thresholds(candidates, self.threshold)
            drawn.append(predicted)
            if not len(predicted.detections):
                rejected_candidates[predicted.name] = candidates
        if rejected_candidates:
            count, hint = len(rejected_candidates), self._describe_best_score(rejected_candidates)
            logger.info(f"In {count} of the images no score reaches the threshold. {hint}")
        return drawn

    def _read_image(self, path: Path) -> Image.Image | UserError:
        try:
            pixels = read_image(path)
            for warning in read_header(path).list_warnings(path):
                logger.warning(f"{warning}")
        except UserError as error:
            return error
        try:
            self.detector.compute_tilings(pixels.size, self.tile)
        except UserError as error:
            return UserError(f"{path}: {error}")
        return pixels

    def _predict_video(self, path: Path, drawing_path: Path | None) -> list[Detections]:
        """Return the detections of each frame at `path`, and draw them to any `drawing_path`."""
        frames = track(iterate_frames(path), "Predicting frames", count_frames(path, decode=False))
        per_frame = []
        with ExitStack() as stack:
            if drawing_path:
                write_frame = stack.enter_context(write_video(drawing_path, read_frame_rate(path)))
            named_frames = (_NamedImage(path.name, frame) for frame in frames)
            for (_, frame), candidates in self._detect_in_groups(named_frames):
                per_frame.append(self.detector.apply_thresholds(candidates, self.threshold))
                if drawing_path:
                    drawn = self.detector.apply_thresholds(
                        candidates, self.threshold, DRAWING_THRESHOLD
                    )
                    write_frame(draw_detections(frame, drawn))
        return per_frame

    def _detect_in_groups(
        self, images: Iterable[_NamedImage]
    ) -> Iterator[tuple[_NamedImage, Detections]]:
        for group in group_images(images, self.detector.group_size, lambda item: item.pixels.size):
            candidates = self.detector.detect_candidates(
                [image.pixels for image in group], self.threshold, self.tile, show_progress=True
            )
            yield from zip(group, candidates, strict=True)

    def _describe_best_score(self, candidates: Mapping[str, Detections]) -> str:
        top_detections = [
            (detections.scores[0], detections.labels[0], name)
            for name, detections in candidates.items()
            if len(detections)
        ]
        if not top_detections:
            return f"The best score there is below {self.detector.get_min_score(self.threshold)}."
        score, label, name = max(top_detections)
        min_score = self.detector.get_thresholds(self.threshold, DRAWING_THRESHOLD)[label]
        return (
            f"The best score there is {score:.3f}, for {label} in {name}, which needs "
            f"{min_score:.3f}. See --threshold."
        )
