"""Fine-tuning on novel boxes alone, without forgetting the base classes.

The base and background weights would get only negative gradients, so they are frozen. The novel
weights would see no base object and give false positives on similar ones, so features sampled from
the base stage's statistics serve as negatives.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdet.detectors.faster_rcnn.box_predictor import (
    COSINE_SCALE,
    BoxPredictor,
    PredictorLoss,
    normalize_vectors,
)
from fsdet.detectors.faster_rcnn.feature_statistics import FeatureStatistics
from fsdet.detectors.faster_rcnn.roi_heads import LabeledRoIFeatures
from fsdet.ops.sampling import generate_random_keys

NEGATIVE_COUNT = 16384
NEGATIVES_PER_IMAGE = 256
NEGATIVES_WEIGHT = 4.0  # at 1, base AP50 on validation fell by up to 1.8; at 8, novel AP50 fell
MAX_FALSE_POSITIVE_RATE = 0.01  # of a novel class on the negatives, at initialization


class NovelClassLoss(PredictorLoss):
    """Adds to `loss` a term on `negatives` [N, D], whose class indices are `labels` [N]."""

    def __init__(self, loss: PredictorLoss, negatives: Tensor, labels: Tensor) -> None:
        super().__init__(loss.head, loss.dropout, loss.is_partly_labeled, loss.plugins)
        self.negatives = nn.Buffer(negatives)
        self.labels = nn.Buffer(labels)

    def forward(self, rois: LabeledRoIFeatures, step: int = 0) -> dict[str, Tensor]:
        """Return each term per image of `rois`, [B], at `step`, including "base_negatives"."""
        keys = generate_random_keys(rois.seeds + 2**32, NEGATIVES_PER_IMAGE)
        indices = keys % len(self.negatives)
        logits = self.head.predict_logits(self.negatives[indices]).transpose(1, 2)
        cross_entropy = functional.cross_entropy(logits, self.labels[indices], reduction="none")
        losses = super().forward(rois, step)
        return losses | {"base_negatives": NEGATIVES_WEIGHT * cross_entropy.mean(dim=1)}


def prepare_novel_training(
    loss: PredictorLoss,
    novel_count: int,
    shots: tuple[Tensor, Tensor],
    statistics: FeatureStatistics,
    seed: int,
) -> tuple[PredictorLoss, Callable[[], None]]:
    """Initialize the last `novel_count` classes of the head of `loss` from `shots`.

    Those are features [N, D] and their class indices [N]. Returns the loss with negatives from
    `statistics`, and the function that restores the other classes' weights after a step.
    """
    head = loss.head
    device = head.cosine.device
    base_count = head.background - novel_count
    generator = torch.Generator().manual_seed(seed)
    negatives, labels = statistics.sample_features(NEGATIVE_COUNT, generator)
    negatives = negatives.to(device)
    labels = labels.where(labels < statistics.background, head.background).to(device)
    shot_features, shot_labels = (tensor.to(device) for tensor in shots)
    initialize_novel_weights(head, base_count, shot_features, shot_labels, negatives)
    frozen = {name: parameter.detach().clone() for name, parameter in head.named_parameters()}

    @torch.no_grad()
    def restore_frozen_weights() -> None:
        head.normalize_weights()
        # Restoring also undoes weight decay and momentum, which a masked gradient would not.
        for name, parameter in head.named_parameters():
            outputs_per_class = 4 if name.startswith("bbox_pred") else 1
            novel_start = base_count * outputs_per_class
            novel_end = head.background * outputs_per_class
            parameter[:novel_start] = frozen[name][:novel_start]
            parameter[novel_end:] = frozen[name][novel_end:]

    return NovelClassLoss(loss, negatives, labels), restore_frozen_weights


@torch.no_grad()
def initialize_novel_weights(
    head: BoxPredictor, base_count: int, features: Tensor, labels: Tensor, negatives: Tensor
) -> None:
    """Initialize the classes of `head` from index `base_count` on.

    A class weight is the mean of the `features` [N, D] with its index in `labels` [N], centered
    and calibrated on `negatives` [M, D].
    """
    # Box regression is similar for all classes, so it starts at the mean of the base classes.
    for parameter in head.bbox_pred.parameters():
        by_class = parameter.unflatten(0, (-1, 4))
        by_class[base_count:] = by_class[:base_count].mean(dim=0)

    logits = head.predict_logits(negatives)
    max_other_logits = torch.cat([logits[:, :base_count], logits[:, -1:]], dim=1).amax(dim=1)
    unit_negatives = normalize_vectors(negatives)
    center = unit_negatives.mean(dim=0)
    mean_norm = negatives.norm(dim=1).mean()
    shifts = torch.linspace(-1, 2, 121, device=center.device)[:, None]
    is_novel = (labels >= base_count) & (labels < head.background)
    for class_index in labels[is_novel].unique().tolist():
        class_mean = normalize_vectors(features[labels == class_index]).mean(dim=0)
        # Features after a ReLU all have similar directions, so only the difference discriminates.
        direction = normalize_vectors(class_mean - center)
        # A cosine classifier has no bias. Shifting the weight away from the center replaces it.
        candidates = normalize_vectors(direction - shifts * normalize_vectors(center))
        is_false_positive = COSINE_SCALE * candidates @ unit_negatives.T > max_other_logits
        is_acceptable = is_false_positive.float().mean(dim=1) <= MAX_FALSE_POSITIVE_RATE
        weight = candidates[is_acceptable.byte().argmax() if is_acceptable.any() else -1]
        if not head.cosine[class_index]:
            weight = weight * COSINE_SCALE / mean_norm
        head.cls_score.weight[class_index] = weight
