"""Training a detector on labelled images: cross-validation, then training on all of them."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fsdet.engine.device import choose_device_or_cpu
from fsdet.engine.environment import describe_runtime
from fsdet.engine.runtime import open_runtime
from fsdet.evaluation.held_out import evaluate_held_out
from fsdet.fitting.cross_validation import choose_resolution, cross_validate
from fsdet.fitting.dataset import (
    count_boxes,
    read_training_samples,
    select_shot_images,
    split_into_folds,
)
from fsdet.fitting.extra_images import add_pseudo_labels, read_negatives, read_unlabeled
from fsdet.fitting.fitted import FittedDetector, check_output_directory
from fsdet.fitting.resolution import list_resolutions
from fsdet.fitting.start import IMAGE_DIGESTS, load_start_model
from fsdet.fitting.trainer import FitPlan, Trainer
from fsdet.inference.tiling import compute_windows
from fsdet.modeling.interfaces import Usage
from fsdet.report.fit_summary import build_fit_table, list_fit_findings
from fsdet.structures.detections import DRAWING_THRESHOLD, Detections
from fsdet.structures.samples import Sample, compute_samples_digest
from fsdet.utils.errors import UserError
from fsdet.utils.io import PathLike
from fsdet.utils.isolation import isolate_torch_state
from fsdet.utils.logging import log_table, results_logger
from fsdet.utils.plugins import load_plugin_files

logger = logging.getLogger(__name__)

FOLD_COUNT = 3
CACHE_BYTES = 50 * 2**30


@isolate_torch_state()
def fit(
    data: PathLike,
    out: PathLike | None = None,
    *,
    split: str | None = None,
    shots: int | None = None,
    seed: int = 0,
    start: PathLike | None = None,
    pretrained: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    overwrite: bool = False,
    label_orientation: str = "auto",
    plugins: Sequence[PathLike] = (),
    negatives: PathLike | None = None,
    unlabeled: PathLike | None = None,
    partial_labels: bool = False,
    tile: int | None = None,
    quick: bool = False,
    retrain: bool = False,
) -> FittedDetector:
    """Train a detector on the labelled images at `data`, as `fsdet fit` does.

    Args:
        data: A data set directory or label file.
        out: The directory for the model and its report. With None, nothing is written.
        split: The split to train on. The default is the training split, or else all labels.
        shots: Train on random whole images, until each class has this many boxes.
        seed: Determines the shots, the folds, the augmentation and the training.
        start: A model to add the classes to, or to improve: the command's `--from`.
        pretrained: A local copy of the DINOv2 weights. Cannot be combined with `start`.
        device: auto, cpu, cuda or cuda:N.
        precision: auto, fp32, bf16 or fp16.
        overwrite: Replace an existing model in `out`.
        label_orientation: auto, upright or stored, for images with an EXIF rotation.
        plugins: The Python files that define the detector or backbone of `start`.
        negatives: A directory of images that contain none of the classes.
        unlabeled: A directory of images without labels, to self-train on.
        partial_labels: The images may contain objects of the classes that have no box.
        tile: The tile size in pixels, or 0 for no tiles. By default it follows from the data.
        quick: Train briefly, with no augmented copies and no cross-validation.
        retrain: Also improve the classes of `start` if `data` has new ones.
    """
    if seed < 0 or (shots is not None and shots < 1):
        raise UserError(f"seed must be 0 or more and shots 1 or more, got {seed=} and {shots=}.")
    if retrain and not start:
        raise UserError("--retrain improves the classes of a model. Name one with --from.")
    compute_windows(1, 1, tile or None)  # refuses an invalid size before any work
    data_path = Path(data).expanduser()
    samples, splits, test_samples = read_training_samples(data_path, split, label_orientation)
    if out is not None:
        check_output_directory(out, overwrite)
    negative_samples = read_negatives(negatives, samples, test_samples) if negatives else []
    load_plugin_files(plugins)
    initial = load_start_model(start, pretrained)
    if partial_labels and not initial.learner_class.supports_partial_labels:
        raise UserError(f"--partial-labels needs a DINOv2 detector, which {start} is not.")
    new_classes, retrained_classes = initial.split_classes(samples, retrain, data_path)
    if shots:
        samples = select_shot_images(samples, sorted(new_classes + retrained_classes), shots, seed)
        new_classes, retrained_classes = initial.split_classes(samples, retrain, data_path)
    partly_labeled = set(samples if partial_labels else ())
    plan = FitPlan(initial, new_classes, retrained_classes, partly_labeled, seed, quick)
    samples += negative_samples
    unlabeled_samples = read_unlabeled(unlabeled, samples + test_samples, seed) if unlabeled else []
    _log_plan(plan, samples)
    resolutions = list_resolutions(
        [sample.select_classes(plan.classes) for sample in samples],
        initial.model.test_transform,
        tile,
        is_resizable=not start,
    )

    device = str(choose_device_or_cpu(device))
    with (
        open_runtime(device, precision, None, 0, initial.model.architecture.max_pixels) as runtime,
        tempfile.TemporaryDirectory(prefix="fsdet-") as temporary_name,
    ):
        runtime = replace(runtime, cache=Path(temporary_name), cache_bytes=CACHE_BYTES)
        resolution = choose_resolution(plan, samples, resolutions, runtime)
        trainer = Trainer(plan, samples, resolution, runtime)
        # A retrained class would score too high on the images that the initial model trained on.
        seen = initial.select_seen_images(samples if retrained_classes else ())
        unseen = [sample for sample in samples if sample not in seen]
        folds = [] if quick else split_into_folds(unseen, FOLD_COUNT, seed)
        held_out = cross_validate(trainer, samples, folds)
        metrics = _summarize_classes(plan, samples, held_out)
        thresholds = {name: values["threshold"] for name, values in metrics["classes"].items()}

        model = trainer.train_model(samples, "Training on all images")
        pseudo_labeled = []
        if unlabeled_samples:
            detections = trainer.detect_samples(model, unlabeled_samples, "Labelling images")
            pseudo_labeled = add_pseudo_labels(unlabeled_samples, detections, thresholds)
        if pseudo_labeled:
            trainer.add_samples(pseudo_labeled)
            model = trainer.train_model(samples + pseudo_labeled, "Self-training")

    usage = {name: Usage(threshold, resolution.tile) for name, threshold in thresholds.items()}
    model.usage = model.usage | usage
    summary = {
        "figures": "measured",
        "data": data_path.resolve().name,
        "data_sha256": compute_samples_digest(samples),
        "splits": splits,
        "shots": shots,
        "seed": seed,
        **initial.describe_origin(plan.classes, samples + pseudo_labeled),
        "retrained_classes": retrained_classes,
        "may_have_seen_images": bool(retrained_classes) and IMAGE_DIGESTS not in initial.training,
        "pictures": [sample.unique_name for sample in samples],
        "model_labelled_images": len(pseudo_labeled),
        "partial_labels": partial_labels,
        "quick": quick,
        "parts": len(folds),
        "input_size": model.test_transform.short_sides[0],
        "tile": resolution.tile,
        **metrics,
        **describe_runtime(runtime),
    }
    log_table(build_fit_table(summary))
    results_logger.info("\n".join(list_fit_findings(summary)))
    detector = FittedDetector(model, runtime, summary, samples, held_out, initial.stored.groups)
    if out is not None:
        detector.save(out, overwrite)
    return detector


def _log_plan(plan: FitPlan, samples: Sequence[Sample]) -> None:
    counts = count_boxes(samples)
    unchanged_classes = sorted(set(counts) - set(plan.classes))
    if unchanged_classes:
        logger.info(
            f"The model's classes {', '.join(unchanged_classes)} stay unchanged. Their boxes are "
            "negatives for the new classes. To improve them too, add --retrain."
        )
    formatted_counts = ", ".join(f"{counts[name]} of {name}" for name in plan.classes)
    results_logger.info(f"Training on {len(samples)} images. Boxes: {formatted_counts}.")


def _summarize_classes(
    plan: FitPlan, samples: Sequence[Sample], held_out: Mapping[Sample, Detections]
) -> dict[str, Any]:
    """Return the `held_out` metrics and thresholds, with each class's counts in `samples`."""
    partial_contents = {sample.content for sample in plan.partly_labeled}
    metrics = evaluate_held_out(
        list(held_out),
        list(held_out.values()),
        plan.classes,
        DRAWING_THRESHOLD,
        # A lower threshold would admit more candidates of the known classes.
        min_threshold=plan.start.model.architecture.score_threshold,
        is_partly_labeled=[sample.content in partial_contents for sample in held_out],
    )
    counts = count_boxes(samples)
    for name, class_metrics in metrics["classes"].items():
        image_count = sum(name in sample.labels for sample in samples)
        class_metrics |= {"boxes": counts[name], "pictures": image_count}
    return metrics
