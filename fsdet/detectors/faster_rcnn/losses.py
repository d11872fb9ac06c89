"""Target assignment and the four losses of Faster R-CNN.

Each loss is returned per image, [B], so that an update does not depend on how the global batch is
divided into micro-batches and ranks. The keys are the tags of the TensorBoard curves.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fsdet.ops.boxes import BoxCoder, gather_rows
from fsdet.ops.matcher import Matcher
from fsdet.ops.sampling import generate_random_keys, hash_counters, subsample_labels
from fsdet.structures.batch import IGNORED, PADDING, Batch

ANCHOR_CODER = BoxCoder(shift_weight=1, scale_weight=1)
ANCHOR_MATCHER = Matcher(0.3, 0.7, allow_low_quality_matches=True)
ANCHOR_POSITIVE_FRACTION = 0.5
ANCHOR_FOREGROUND, ANCHOR_BACKGROUND = 0, 1

ROI_CODER = BoxCoder(shift_weight=10, scale_weight=5)
ROI_MATCHER = Matcher(0.5, 0.5)
ROI_POSITIVE_FRACTION = 0.25
# A background RoI is a suspected unlabelled object above this probability and below this IoU.
# One that overlaps a shot more is a badly placed box on it, and stays a negative.
UNLABELED_MIN_PROBABILITY, UNLABELED_MAX_IOU = 0.15, 0.3


class SampledAnchors(NamedTuple):
    indices: Tensor  # [B, K]
    labels: Tensor  # [B, K] ANCHOR_FOREGROUND, ANCHOR_BACKGROUND or IGNORED
    deltas: Tensor  # [B, K, 4] the regression targets; undefined except on the foreground


class SampledRoIs(NamedTuple):
    boxes: Tensor  # [B, R, 4]
    labels: Tensor  # [B, R] a class index, the background's index or IGNORED
    deltas: Tensor  # [B, P, 4] the regression targets, or 0. No RoI after the Pth is foreground
    ious: Tensor  # [B, R] with the best ground-truth box


def count_max_positives(num_samples: int) -> int:
    """Return how many of `num_samples` RoIs can be foreground."""
    return int(num_samples * ROI_POSITIVE_FRACTION)


def sample_anchors(
    anchors: Tensor, valid: Tensor, batch: Batch, num_samples: int
) -> SampledAnchors:
    """Label the `valid` [B, N] of `anchors` [B or 1, N, 4], and sample `num_samples` per image."""
    gt_labels = batch.labels.clamp(max=ANCHOR_FOREGROUND)
    labels, gt_boxes, _ = ANCHOR_MATCHER(anchors, valid, batch.boxes, gt_labels, ANCHOR_BACKGROUND)
    # Counting valid anchors only makes the keys independent of the padding. The complement of the
    # seed makes them independent of the keys of the RoIs.
    keys = hash_counters(~batch.seeds, valid.cumsum(dim=1))
    indices, labels = subsample_labels(
        labels, num_samples, ANCHOR_POSITIVE_FRACTION, ANCHOR_BACKGROUND, keys
    )
    sampled = gather_rows(anchors.expand(len(valid), -1, -1), indices)
    deltas = ANCHOR_CODER.encode(sampled, gather_rows(gt_boxes, indices))
    return SampledAnchors(indices, labels, deltas)


def compute_rpn_losses(
    logits: Tensor, deltas: Tensor, targets: SampledAnchors, num_samples: int
) -> dict[str, Tensor]:
    """Score the sampled anchors' `logits` [B, K] and `deltas` [B, K, 4], over `num_samples`."""
    is_foreground = targets.labels == ANCHOR_FOREGROUND
    objectness = functional.binary_cross_entropy_with_logits(
        logits, is_foreground.float(), reduction="none"
    )
    errors = (deltas - targets.deltas).masked_fill(~is_foreground[..., None], 0)
    return {
        "proposal_class": (objectness * (targets.labels != IGNORED)).sum(dim=1) / num_samples,
        "proposal_box": errors.abs().sum(dim=(1, 2)) / num_samples,
    }


def sample_rois(
    proposals: Tensor, valid: Tensor, batch: Batch, background: int, num_samples: int | None
) -> SampledRoIs:
    """Label the `valid` [B, N] of `proposals` [B, N, 4] and the ground truth, and sample them.

    `background` is the background's class index. With `num_samples` None, all are kept, in order.
    """
    boxes = torch.cat([proposals, batch.boxes], dim=1)
    valid = torch.cat([valid, batch.labels != PADDING], dim=1)
    labels, gt_boxes, ious = ROI_MATCHER(boxes, valid, batch.boxes, batch.labels, background)
    max_positives = boxes.shape[1]
    if num_samples is not None:
        indices, labels = subsample_roi_labels(labels, background, batch.seeds, num_samples)
        boxes, gt_boxes = gather_rows(boxes, indices), gather_rows(gt_boxes, indices)
        ious = ious.gather(1, indices)
        max_positives = count_max_positives(num_samples)
    is_foreground = (labels != IGNORED) & (labels != background)
    deltas = ROI_CODER.encode(boxes, gt_boxes).where(is_foreground[..., None], 0)
    return SampledRoIs(boxes, labels, deltas[:, :max_positives], ious)


def subsample_roi_labels(
    labels: Tensor, background: int, seeds: Tensor, num_samples: int
) -> tuple[Tensor, Tensor]:
    """Apply `subsample_labels` to the RoIs' `labels` [B, N], with each image's seed."""
    keys = generate_random_keys(seeds, labels.shape[1])
    return subsample_labels(labels, num_samples, ROI_POSITIVE_FRACTION, background, keys)


def ignore_unlabeled_objects(labels: Tensor, ious: Tensor, logits: Tensor) -> Tensor:
    """Return `labels` [B, R] with IGNORED for background that may be an unlabelled object.

    That is an RoI away from the labelled boxes whose best class is one of its image's labels.
    `ious` [B, R] are with the labelled boxes, and `logits` are [B, R, C + 1].
    """
    background = logits.shape[2] - 1
    probabilities, best_classes = logits.softmax(dim=2)[..., :background].max(dim=2)
    is_class_labeled = torch.zeros_like(logits[:, 0], dtype=torch.bool).scatter(
        1, labels.where(labels != IGNORED, background), True
    )
    is_object = is_class_labeled.gather(1, best_classes) & (
        probabilities > UNLABELED_MIN_PROBABILITY
    )
    is_distant_background = (labels == background) & (ious < UNLABELED_MAX_IOU)
    return labels.masked_fill(is_object & is_distant_background, IGNORED)


def compute_roi_losses(
    logits: Tensor, deltas: Tensor, labels: Tensor, target_deltas: Tensor
) -> dict[str, Tensor]:
    """Score `logits` [B, R, C + 1] and `deltas` [B, P, C, 4], as means over each image's RoIs.

    `labels` [B, R] and `target_deltas` [B, P, 4] are those of `SampledRoIs`.
    """
    roi_counts = (labels != IGNORED).sum(dim=1).clamp(min=1)
    cross_entropy = functional.cross_entropy(
        logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORED, reduction="none"
    ).view_as(labels)
    box_labels = labels[:, : deltas.shape[1], None]
    is_foreground = (box_labels != IGNORED) & (box_labels != deltas.shape[2])
    class_indices = (box_labels * is_foreground)[..., None].expand(-1, -1, 1, 4)
    errors = deltas.gather(2, class_indices).squeeze(2) - target_deltas
    return {
        "region_class": cross_entropy.sum(dim=1) / roi_counts,
        "region_box": (errors.abs() * is_foreground).sum(dim=(1, 2)) / roi_counts,
    }
