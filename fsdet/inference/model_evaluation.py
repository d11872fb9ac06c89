"""Evaluation of a model on a data set: its AP, and its errors at the stored thresholds."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fsdet.data.image_io import read_image
from fsdet.evaluation.operating_point import OperatingPoint
from fsdet.inference.detector import Detector
from fsdet.inference.inputs import group_images
from fsdet.structures.detections import DRAWING_THRESHOLD, Detections
from fsdet.structures.samples import Sample
from fsdet.utils.outputs import Manifest
from fsdet.utils.progress import track
from fsdet.visualization.boxes import Annotation, draw_annotations
from fsdet.visualization.files import assign_drawing_paths, save_drawing

logger = logging.getLogger(__name__)

MAX_DRAWN_IMAGES = 12
TRUE_COLOR, FALSE_COLOR, MISS_COLOR = "#55dd77", "#ff5555", "#ffdd33"


@dataclass(frozen=True)
class ModelEvaluation:
    """A model's `detections[i]` on `samples[i]` down to a score of 0, and its errors."""

    samples: Sequence[Sample]
    detections: Sequence[Detections]
    thresholds: dict[str, float]
    operating_point: OperatingPoint

    def draw_worst_images(self, manifest: Manifest, overwrite: bool) -> None:
        """Draw the images with the most errors into the directory of `manifest`, worst first."""
        image_indices = self.operating_point.rank_images()[:MAX_DRAWN_IMAGES]
        names = [
            f"{rank:02} {self.samples[index].name}" for rank, index in enumerate(image_indices, 1)
        ]
        files = assign_drawing_paths(names)
        manifest.check_targets([manifest.directory / file for file in files.values()], overwrite)
        with manifest.publish() as staging:
            for name, index in zip(names, image_indices, strict=True):
                image = read_image(self.samples[index].path)
                drawing = draw_annotations(image, list(self._annotate_image(index)))
                save_drawing(staging / files[name], drawing)
        if names:
            logger.info(
                f"Drew the {len(names)} worst images into {manifest.directory}. False alarms are "
                "red, misses yellow and true positives green."
            )

    def _annotate_image(self, image_index: int) -> Iterator[Annotation]:
        point = self.operating_point
        objects, detections = point.matches.objects, point.matches.detections
        is_true = point.matches.is_true_positive
        for index in np.flatnonzero(point.is_missed & (objects.image_indices == image_index)):
            label = point.classes[objects.class_indices[index]]
            yield Annotation(objects.boxes[index], "missed", label, MISS_COLOR)
        for index in sorted(
            np.flatnonzero(detections.image_indices == image_index), key=is_true.item
        ):
            kind, color = ("true", TRUE_COLOR) if is_true[index] else ("false", FALSE_COLOR)
            label, score = (
                point.classes[detections.class_indices[index]],
                point.matches.scores[index],
            )
            yield Annotation(detections.boxes[index], kind, f"{label} {score:.2f}", color)


def evaluate_model(
    detector: Detector, samples: Sequence[Sample], classes: Sequence[str]
) -> ModelEvaluation:
    """Run `detector` on `samples`. `classes` are those of both."""
    detections = []
    tracked = track(samples, "Predicting", len(samples))
    for group in group_images(tracked, detector.group_size, lambda s: (s.width, s.height)):
        detections += detector.predict([sample.path for sample in group], threshold=0)
    thresholds = detector.get_thresholds(None, DRAWING_THRESHOLD)
    confident = [detector.apply_thresholds(candidates, thresholds) for candidates in detections]
    return ModelEvaluation(
        samples, detections, thresholds, OperatingPoint(samples, confident, classes)
    )
