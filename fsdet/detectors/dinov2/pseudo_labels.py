"""Pseudo-labelling the unlabelled novel objects in the training images."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from fsdet.detectors.dinov2.head import DINOv2Head
from fsdet.detectors.dinov2.loader import Reader
from fsdet.detectors.dinov2.model import DINOv2Detector
from fsdet.engine.embedding_cache import open_embedding_cache
from fsdet.engine.evaluator import detect_all
from fsdet.engine.feature_cache import FeatureCache
from fsdet.engine.runtime import Runtime
from fsdet.modeling.segmenter import Segmenter, correct_boxes
from fsdet.ops.boxes import pairwise_iou
from fsdet.structures.detections import Detections
from fsdet.structures.samples import BoolArray, FloatArray, Sample, to_box_array
from fsdet.utils.progress import track

CANDIDATE_IMAGES_PER_BOX = 3  # on which the full head runs
MIN_RELATIVE_SCORE = 0.7  # of a pseudo-label, as a fraction of the best score of its class
MIN_IGNORED_SCORE = 0.35  # above it, a novel detection that is no pseudo-label is ignored
DUPLICATE_IOU = 0.6  # above it, two boxes show the same object
MAX_IGNORED_IOU = 0.3  # of an ignored box with a pseudo-label


def generate_pseudo_labels(
    model: DINOv2Detector,
    read: Reader,
    samples: Sequence[Sample],
    novel_classes: Sequence[str],
    max_per_class: int,
    runtime: Runtime,
) -> list[Sample]:
    """Return the `samples` in which `model` detects `novel_classes`, with those boxes added.

    Each class gets up to `max_per_class` boxes in total. `read` returns a sample's features.
    """
    head = model.head
    class_indices = [head.classes.index(name) for name in novel_classes]
    shard = runtime.get_shard(samples)
    shard_scores = [
        _score_image(head, read(sample), class_indices)
        for sample in track(shard, "Scoring images", len(shard))
    ]
    # Copied to the host only now, so that a GPU is not synchronized after each image.
    image_scores = torch.tensor(runtime.gather([scores.tolist() for scores in shard_scores]))
    ranking = image_scores.T.argsort(descending=True, stable=True)  # [classes, images]
    top_indices = ranking[:, : CANDIDATE_IMAGES_PER_BOX * max_per_class]
    candidates = [samples[index] for index in top_indices.unique().tolist()]
    (result,) = detect_all(model, [head], candidates, runtime, "Labelling images")
    return select_pseudo_labels(candidates, result.detections, novel_classes, max_per_class)


@torch.no_grad()
def _score_image(head: DINOv2Head, maps: Tensor, class_indices: list[int]) -> Tensor:
    """Return the mean log-probability of the top 3 patches for each of `class_indices`.

    `maps` is [H, W, L × C]. The box head does not run.
    """
    logits = head.classify_patches(head.embed_patches(maps[None]))[0]
    log_probabilities = logits.log_softmax(dim=1)[:, class_indices]
    return log_probabilities.topk(3, dim=0).values.mean(dim=0)


def select_pseudo_labels(
    samples: Sequence[Sample],
    per_image: Sequence[Detections],
    novel_classes: Sequence[str],
    max_per_class: int,
) -> list[Sample]:
    """Add the best `max_per_class` detections of each of `novel_classes` to `samples` as labels.

    `per_image` holds each sample's detections by descending score. Returns only the samples that
    gain a label.
    """
    candidates_by_class = defaultdict(list)
    for image_index, (sample, detections) in enumerate(zip(samples, per_image, strict=True)):
        boxes = detections.boxes
        is_labeled = _find_overlaps(boxes, sample.boxes, DUPLICATE_IOU).any(axis=1)
        is_suppressed = np.tril(_find_overlaps(boxes, boxes, DUPLICATE_IOU), -1).any(axis=1)
        for box_index in np.flatnonzero(~is_labeled & ~is_suppressed).tolist():
            candidate = (detections.scores[box_index], image_index, box_index)
            candidates_by_class[detections.labels[box_index]].append(candidate)
    selected_by_image = defaultdict(list)
    for name in novel_classes:
        top_candidates = sorted(candidates_by_class[name], reverse=True)[:max_per_class]
        for score, image_index, box_index in top_candidates:
            best_score = top_candidates[0][0]
            if score > MIN_RELATIVE_SCORE * best_score:
                selected_by_image[image_index].append(box_index)
    return [
        _add_labels(samples[index], per_image[index], sorted(box_indices), novel_classes)
        for index, box_indices in sorted(selected_by_image.items())
    ]


def _add_labels(
    sample: Sample, detections: Detections, box_indices: list[int], novel_classes: Sequence[str]
) -> Sample:
    """Label the `detections` at `box_indices`, and ignore the other confident novel ones."""
    sample = sample.ignore_crowds()
    boxes = detections.boxes[box_indices]
    labels = [detections.labels[index] for index in box_indices]
    ignore_mask = np.isin(detections.labels, novel_classes)
    ignore_mask &= detections.scores > MIN_IGNORED_SCORE
    ignore_mask &= ~_find_overlaps(detections.boxes, boxes, MAX_IGNORED_IOU).any(axis=1)
    ignored = to_box_array(np.concatenate([sample.ignored, detections.boxes[ignore_mask]]))
    return replace(sample.add_boxes(boxes, labels), ignored=ignored)


def correct_pseudo_labels(
    segmenter: Segmenter, samples: Sequence[Sample], novel_classes: Sequence[str], runtime: Runtime
) -> list[Sample]:
    """Return `samples` with their boxes of `novel_classes` corrected by `segmenter`'s masks."""
    cache: FeatureCache[Sample] = open_embedding_cache(
        segmenter, runtime, attrgetter("path"), attrgetter("content")
    )
    shard = runtime.get_shard(samples)
    per_image = []
    for sample in track(shard, "Correcting pseudo-labels", len(shard)):
        is_novel, boxes = sample.match_classes(novel_classes), sample.boxes.copy()
        prompts, embedding = torch.from_numpy(boxes[is_novel]), cache.read_batch([sample])[0]
        segments = segmenter.segment_boxes(embedding, prompts, (sample.width, sample.height))
        boxes[is_novel] = correct_boxes(prompts, segments, mask_weight=1).numpy()
        per_image.append(boxes)
    corrected = zip(samples, runtime.gather(per_image), strict=True)
    return [replace(sample, boxes=boxes) for sample, boxes in corrected]


def _find_overlaps(first: FloatArray, second: FloatArray, iou_threshold: float) -> BoolArray:
    """Return where the IoU [M, N] of `first` [M, 4] and `second` [N, 4] exceeds `iou_threshold`."""
    return pairwise_iou(torch.from_numpy(first), torch.from_numpy(second)).numpy() > iou_threshold
