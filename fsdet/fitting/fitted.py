"""The result of `fit`: a detector with its cross-validation results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fsdet.data.shots import Shot
from fsdet.engine.evaluator import compute_proposal_ious
from fsdet.evaluation.diagnostics import Diagnosis
from fsdet.experiments.reporting import write_fit_page
from fsdet.inference.detector import Detector
from fsdet.modeling.serialization import TensorGroups, save_model
from fsdet.report.examples import serialize_diagnostics
from fsdet.structures.detections import Detections
from fsdet.structures.samples import Sample
from fsdet.utils.formats import add_header
from fsdet.utils.io import PathLike, write_json
from fsdet.utils.layout import FIT, MODEL_FILE, REPORT, THUMBNAILS
from fsdet.utils.logging import results_logger
from fsdet.utils.outputs import check_replaceable, check_writable, stage_outputs


@dataclass(frozen=True, repr=False)
class FittedDetector(Detector):
    """A `Detector` that `fit` trained, which can be saved with its report."""

    summary: Mapping[str, Any]  # the content of fit.json, without the diagnostics
    samples: Sequence[Sample]  # the labelled images
    held_out: Mapping[Sample, Detections]  # the cross-validation detections
    groups: TensorGroups  # the initial model's stored tensors, other than its weights

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the model and its report to the directory at `path`. This rereads the images.

        An existing model is replaced only with `overwrite`.
        """
        directory = check_output_directory(path, overwrite)
        # The model file omits the image names, since it may be shared more widely than the data.
        training = {key: value for key, value in self.summary.items() if key != "pictures"}
        with stage_outputs(directory) as staging:
            save_model(staging / MODEL_FILE, self.model, training, **self.groups)
            diagnostics = self._compute_diagnostics(staging / THUMBNAILS)
            document = add_header("fit", {**self.summary, "diagnostics": diagnostics})
            write_json(staging / FIT, document)
            write_fit_page(staging)
        results_logger.info(f"Model: {directory}\nReport: {directory / REPORT}")

    def _compute_diagnostics(self, thumbnail_directory: Path) -> dict[str, Any]:
        classes = list(self.summary["classes"])
        proposal_ious = [
            compute_proposal_ious(sample, torch.from_numpy(detections.boxes))
            for sample, detections in self.held_out.items()
        ]
        shots = [
            Shot(sample, index) for sample in self.samples for index in range(len(sample.labels))
        ]
        diagnosis = Diagnosis(
            list(self.held_out),
            list(self.held_out.values()),
            proposal_ious,
            classes,
            self.get_thresholds(None),
        )
        return serialize_diagnostics(diagnosis, classes, classes, shots, thumbnail_directory)


def check_output_directory(path: PathLike, overwrite: bool) -> Path:
    """Return the directory at `path`, or raise UserError if `fit` cannot or may not write there."""
    directory = Path(path).expanduser()
    for name in (MODEL_FILE, FIT, REPORT):
        check_replaceable(directory / name, overwrite)
    check_writable(directory)
    return directory
