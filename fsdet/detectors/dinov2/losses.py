"""The head's losses. Boxes are weak labels, since not every patch in a box is of its object."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fsdet.detectors.dinov2.grid import build_grid_size, compute_centerness
from fsdet.detectors.dinov2.head import DINOv2Head, PatchPredictions
from fsdet.ops.boxes import clip_boxes, compute_giou_loss, gather_rows, pairwise_iou
from fsdet.ops.sampling import generate_random_keys
from fsdet.structures.batch import IGNORED
from fsdet.structures.samples import Sample

CLASSIFIED_BOXES_PER_IMAGE = 64
REFINED_BOXES_PER_IMAGE = 16
MAX_JITTER = 0.45  # of an edge that the second stage trains on, as a fraction of its side
MIN_ASSIGNMENT_SCORE = 0.15  # of a foreground patch, relative to its object's best patch
CLASS_BALANCE = 0.8  # at 1, each class weighs the same in all; at 0, each box does
MIN_BACKGROUND_PROBABILITY = 0.7  # below it, a patch may be of a known class


@dataclass(frozen=True)
class LabeledPatches:
    """The patch features of images of one shape, with their ground truth padded to M boxes."""

    sample_indices: list[int]  # into the loader's samples
    maps: Tensor  # [B, H, W, L × C]
    boxes: Tensor  # [B, M, 4] in grid units
    labels: Tensor  # [B, M] a class index, IGNORED or PADDING
    seeds: Tensor  # [B]


@dataclass(frozen=True)
class PatchBatch:
    """A micro-batch, as runs of images of one shape."""

    names: list[str]
    groups: list[LabeledPatches]


# Maps a group and its unit-length features [B, N, C] to the patches [B, N] that must not train as
# background.
IgnoreFunction = Callable[[LabeledPatches, Tensor], Tensor]


@torch.no_grad()
def find_known_objects(
    head: DINOv2Head, features: Tensor, excluded_classes: Sequence[int] = ()
) -> Tensor:
    """Return the mask [B, N] of the `features` [B, N, C] that may be of a class of `head`.

    The classes at the indices `excluded_classes` count as background.
    """
    probabilities = head.classify_patches(features).softmax(dim=2)
    excluded = (probabilities[..., index] for index in excluded_classes)
    return sum(excluded, probabilities[..., -1]) < MIN_BACKGROUND_PROBABILITY


def compute_patch_losses(
    head: DINOv2Head,
    batch: PatchBatch,
    compute_ignore_mask: IgnoreFunction | None = None,
    class_weights: Tensor | None = None,
) -> dict[str, Tensor]:
    """Return each loss term of `head` per image of `batch`, [B].

    `class_weights` [classes] is the weight of an object of each class.
    """
    per_group = [
        _compute_group_losses(head, group, compute_ignore_mask, class_weights)
        for group in batch.groups
    ]
    return {term: torch.cat([losses[term] for losses in per_group]) for term in per_group[0]}


def _compute_group_losses(
    head: DINOv2Head,
    batch: LabeledPatches,
    compute_ignore_mask: IgnoreFunction | None,
    class_weights: Tensor | None,
) -> dict[str, Tensor]:
    predictions = head.predict_patches(batch.maps)
    probabilities = predictions.logits.softmax(dim=2)
    valid_mask = batch.labels >= 0
    gt_classes = batch.labels.clamp(min=0)

    centerness = compute_centerness(batch.boxes, predictions.shape)  # [B, M, N]
    ignore_mask = ((centerness > 0) & (batch.labels == IGNORED)[..., None]).any(dim=1)
    if compute_ignore_mask:
        ignore_mask = ignore_mask | compute_ignore_mask(batch, predictions.features)
    max_centerness = centerness.amax(dim=2, keepdim=True).clamp(min=1e-12)
    centerness = valid_mask[..., None] * centerness / max_centerness
    is_inside = centerness.amax(dim=1) > 0
    is_background = ~is_inside & ~ignore_mask

    # Assign each patch to an object by its centerness, its class probability and its box's IoU.
    ious = pairwise_iou(batch.boxes, predictions.dense.boxes.detach())
    gt_probabilities = gather_rows(probabilities.detach().mT, gt_classes)
    assignment_scores = centerness * (gt_probabilities + 0.02) * (ious + 0.1) ** 2
    max_scores = assignment_scores.amax(dim=2, keepdim=True).clamp(min=1e-12)
    matched_scores, matched_indices = (assignment_scores / max_scores).max(dim=1)
    matched_ious = ious.gather(1, matched_indices[:, None]).squeeze(1)
    matched_classes = gt_classes.gather(1, matched_indices)
    is_foreground = matched_scores > MIN_ASSIGNMENT_SCORE

    # Each object has the same total weight, however many patches it has.
    foreground_scores = matched_scores * is_foreground
    assignment = functional.one_hot(matched_indices, gt_classes.shape[1])
    object_totals = (assignment * foreground_scores[..., None]).sum(dim=1)
    weights = foreground_scores / object_totals.gather(1, matched_indices).clamp(min=1)
    if class_weights is not None:
        weights = weights * class_weights[matched_classes]
    normalizer = valid_mask.sum(dim=1).clamp(min=1).sqrt()

    box_loss = compute_giou_loss(predictions.dense.boxes, gather_rows(batch.boxes, matched_indices))

    # Quality focal loss (Li et al., 2020). A box around a part targets its IoU with the object.
    quality_targets = matched_ious * (matched_scores / MIN_ASSIGNMENT_SCORE).clamp(max=1)
    quality_loss = functional.binary_cross_entropy_with_logits(
        predictions.dense.quality, quality_targets, reduction="none"
    )
    quality_loss = quality_loss * (predictions.dense.quality.sigmoid() - quality_targets).square()
    is_supervised = is_background | (is_inside & ~ignore_mask) | is_foreground
    quality_weights = weights * 8 + 0.05 * is_supervised

    # The box classifier trains on a sample of foreground boxes and hard negatives.
    negative_weights = is_background * (predictions.dense.quality.detach().sigmoid() + 0.01) / 4
    sampled_indices = _sample_patches(
        weights * 8 + negative_weights, batch.seeds, CLASSIFIED_BOXES_PER_IMAGE
    )
    box_labels = matched_classes.where(is_foreground & (matched_ious > 0.4), IGNORED)
    box_labels = box_labels.masked_fill(is_background, head.background).gather(1, sampled_indices)
    box_logits = head.classify_boxes(predictions, sampled_indices)
    box_class_loss = functional.cross_entropy(
        box_logits.mT, box_labels, ignore_index=IGNORED, reduction="none"
    )
    losses = {
        "patch_class": _compute_patch_class_loss(
            probabilities, centerness, gt_classes, is_background, ignore_mask
        ),
        "box": 2 * (box_loss * weights).sum(dim=1) / normalizer,
        "quality": (quality_loss * quality_weights).sum(dim=1) / normalizer,
        "box_class": box_class_loss.sum(dim=1) / CLASSIFIED_BOXES_PER_IMAGE,
    }
    if head.boxes.refinement is not None:
        # Patches outside the boxes are left out, so that the stage learns no preference of classes.
        patch_weights = weights + 0.002 * (is_inside & ~ignore_mask)
        targets = gather_rows(batch.boxes, matched_indices)
        refinement_losses = _compute_refinement_losses(
            head, predictions, patch_weights, targets, is_foreground, batch.seeds
        )
        losses |= refinement_losses
    return losses


def _compute_refinement_losses(
    head: DINOv2Head,
    predictions: PatchPredictions,
    patch_weights: Tensor,
    targets: Tensor,
    is_foreground: Tensor,
    seeds: Tensor,
) -> dict[str, Tensor]:
    """Return the second stage's losses [B], on the boxes of patches sampled by `patch_weights`.

    `targets` [B, N, 4] has each patch's object. The boxes are jittered, since the first stage is
    less accurate on novel classes than on those that it has trained on.
    """
    indices = _sample_patches(patch_weights, seeds + 1, REFINED_BOXES_PER_IMAGE)
    boxes = gather_rows(predictions.dense.boxes.detach(), indices)
    noise = _generate_uniform(seeds + 2, 5 * indices.shape[1]).unflatten(1, (-1, 5))
    sizes = (boxes[..., 2:] - boxes[..., :2]).repeat(1, 1, 2)
    boxes = boxes + MAX_JITTER * noise[..., 4:] * (2 * noise[..., :4] - 1) * sizes
    boxes = clip_boxes(boxes, build_grid_size(predictions.shape, boxes.device))
    refined, iou_logits = head.boxes.refine_boxes(predictions.dense, boxes, indices)

    targets = gather_rows(targets, indices)
    is_sampled = patch_weights.gather(1, indices) > 0
    is_positive = is_sampled & is_foreground.gather(1, indices)
    box_loss = compute_giou_loss(refined, targets) * is_positive
    ious = pairwise_iou(refined.detach()[:, :, None], targets[:, :, None]).flatten(1)
    iou_loss = functional.binary_cross_entropy_with_logits(iou_logits, ious, reduction="none")
    return {
        "refined_box": 2 * box_loss.mean(dim=1),
        "refined_iou": 2 * (iou_loss * is_sampled).mean(dim=1),
    }


def _generate_uniform(seeds: Tensor, count: int) -> Tensor:
    """Return `count` values in [0, 1] for each of `seeds` [B]."""
    return generate_random_keys(seeds, count) / 2**62


def _sample_patches(weights: Tensor, seeds: Tensor, count: int) -> Tensor:
    """Return up to `count` indices [B, R] by `weights` [B, N] and `seeds` [B], without repeats."""
    patch_count = weights.shape[1]
    exponential = -_generate_uniform(seeds, patch_count).clamp(1e-9, 1 - 1e-6).log()
    return (weights / exponential).topk(min(count, patch_count)).indices


def _compute_patch_class_loss(
    probabilities: Tensor,
    centerness: Tensor,
    gt_classes: Tensor,
    is_background: Tensor,
    ignore_mask: Tensor,
) -> Tensor:
    """Return the patch classification loss per image, [B].

    A patch may have the class of any box that contains it, and far from their centers it may also
    be background. `probabilities` is [B, N, classes + 1], `centerness` [B, M, N], `gt_classes`
    [B, M], and both masks are [B, N].
    """
    is_in_box = centerness > 0
    gt_one_hot = functional.one_hot(gt_classes, probabilities.shape[2]).float()
    allowed_classes = (is_in_box.float().mT @ gt_one_hot).clamp(max=1)
    max_centerness = centerness.amax(dim=1)
    allowed_probability = (probabilities * allowed_classes).sum(dim=2)
    other_probability = torch.where(ignore_mask, 1 - allowed_probability, probabilities[..., -1])
    likelihood = allowed_probability + (1 - max_centerness).square() * other_probability
    cross_entropy = -(likelihood + 1e-6).log()
    # The patches of small objects have higher weights.
    area_fractions = is_in_box.sum(dim=2, keepdim=True).clamp(min=1) / centerness.shape[2]
    weights = (is_in_box * area_fractions.rsqrt() / 2).amax(dim=1) + is_background
    return (cross_entropy * weights).mean(dim=1) * 2


def compute_class_weights(samples: Sequence[Sample], classes: Sequence[str]) -> Tensor:
    """Return the weight [classes] of a box: higher in a rare class, and 1 on average."""
    counts = Counter(label for sample in samples for label in sample.labels)
    box_counts = torch.tensor([counts[name] for name in classes])
    weights = box_counts.clamp(min=1) ** -CLASS_BALANCE
    return weights * box_counts.sum() / (weights * box_counts).sum().clamp(min=1)
