"""Cross-validation: each image is scored by a model trained without it and its duplicates."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from fsdet.data.duplicates import find_leaks
from fsdet.engine.runtime import Runtime
from fsdet.evaluation.metrics import evaluate_detections
from fsdet.fitting.dataset import split_into_folds
from fsdet.fitting.resolution import Resolution
from fsdet.fitting.trainer import FitPlan, Trainer
from fsdet.structures.detections import Detections
from fsdet.structures.samples import Sample, list_class_names

logger = logging.getLogger(__name__)

MAX_PROBE_IMAGES = 12
MIN_TILING_GAIN = 1.0  # in AP, since tiles make prediction several times as slow


def cross_validate(
    trainer: Trainer, samples: Sequence[Sample], folds: Sequence[Sequence[Sample]]
) -> dict[Sample, Detections]:
    """Return the detections in each image of `folds`, after training on the rest of `samples`.

    If a fold's training samples lack a class, its boxes are marked difficult in the returned
    samples, so that it is not scored there.
    """
    detections_by_sample = {}
    for fold_number, held_out in enumerate(folds, 1):
        leaks = find_leaks(samples, held_out)
        training = [sample for sample in samples if sample not in leaks]
        trained_classes = set(list_class_names(training)) & set(trainer.plan.classes)
        title = f"Cross-validation {fold_number} of {len(folds)}"
        fold_detections = [Detections()] * len(held_out)
        if trained_classes:
            model = trainer.train_model(training, title)
            fold_detections = trainer.detect_samples(model, held_out, f"{title}: scoring")
        for sample, detections in zip(held_out, fold_detections, strict=True):
            difficult = sample.difficult | ~sample.match_classes(trained_classes)
            scored_sample = replace(sample, difficult=difficult)
            detections_by_sample[scored_sample] = detections.select_classes(trained_classes)
    return detections_by_sample


def choose_resolution(
    plan: FitPlan, samples: Sequence[Sample], candidates: Sequence[Resolution], runtime: Runtime
) -> Resolution:
    """Return the better of `candidates`, whole images and tiles, by quick fits on `samples`."""
    labeled = [sample for sample in samples if sample.labels]
    if len(candidates) == 1 or plan.is_quick or len(labeled) < 2:
        return candidates[0]
    # Two of these class-stratified folds make the probe.
    fold_count = max(2 * len(labeled) // MAX_PROBE_IMAGES, 2)
    folds = split_into_folds(labeled, fold_count, plan.seed)[:2]
    probe = [sample for fold in folds for sample in fold]
    scores = []
    for resolution in candidates:
        trainer = Trainer(replace(plan, is_quick=True), probe, resolution, runtime)
        held_out = cross_validate(trainer, probe, folds)
        result = evaluate_detections(list(held_out), list(held_out.values()), plan.classes, "coco")
        scores.append(result.compute_mean(key="AP") or 0)
    (whole, tiled), (whole_score, tiled_score) = candidates, scores
    logger.info(
        f"Held-out AP on {len(probe)} images is {whole_score:.1f} without tiles, and "
        f"{tiled_score:.1f} with tiles of {tiled.tile} pixels."
    )
    return tiled if tiled_score > whole_score + MIN_TILING_GAIN else whole
