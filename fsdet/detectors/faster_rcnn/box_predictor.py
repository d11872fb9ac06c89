"""The head: class scores and box deltas from each RoI's feature, in fp32.

The cosine classifier is TFA's (Wang et al., 2020, arXiv 2003.06957).
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdet.detectors.faster_rcnn.losses import (
    ROI_CODER,
    compute_roi_losses,
    ignore_unlabeled_objects,
)
from fsdet.detectors.faster_rcnn.roi_heads import LabeledRoIFeatures, RoIFeatures
from fsdet.modeling.detection_head import DetectionHead
from fsdet.ops.sampling import KEY_RANGE, generate_random_keys
from fsdet.structures.candidates import Candidates, ScoredBoxes

COSINE_SCALE = 20.0
NORM_EPSILON = 1e-5


def normalize_vectors(vectors: Tensor) -> Tensor:
    """Scale `vectors` [..., D] to unit length, with TFA's epsilon."""
    return vectors.div(vectors.norm(dim=-1, keepdim=True) + NORM_EPSILON)


def apply_seeded_dropout(features: Tensor, seeds: Tensor, probability: float) -> Tensor:
    """Apply dropout to `features` [B, R, D], with masks that depend on `seeds` [B] alone."""
    if not probability:
        return features
    keys = generate_random_keys(seeds + 2**32, features[0].numel()).view_as(features)
    return features * (keys >= int(probability * KEY_RANGE)) / (1 - probability)


class BoxPredictor(DetectionHead):
    """A classifier over C classes and the background, which is last, and a box per class.

    Each class is cosine or linear by itself, so that cosine classes can join a linear base model.
    """

    cpu_class = "fsdet.detectors.faster_rcnn.cpu_modules:CpuBoxPredictor"
    cosine: Tensor  # [C + 1] in bool
    linear = staticmethod(functional.linear)

    def __init__(self, in_features: int, classes: Sequence[str], *, cosine: bool) -> None:
        super().__init__(classes)
        self.cls_score = nn.Linear(in_features, len(classes) + 1)
        self.bbox_pred = nn.Linear(in_features, len(classes) * 4)
        self.register_buffer("cosine", torch.full((len(classes) + 1,), cosine))

    @torch.no_grad()
    def initialize_weights(self, generator: torch.Generator) -> None:
        """Draw detectron2's initial weights from `generator`."""
        for layer, std in ((self.cls_score, 0.01), (self.bbox_pred, 0.001)):
            layer.weight.copy_(torch.randn(layer.weight.shape, generator=generator) * std)
            layer.bias.zero_()
        self.normalize_weights()

    @torch.no_grad()
    def normalize_weights(self) -> None:
        """Scale cosine classes' weights to unit length. As in TFA, the norm has no gradient."""
        weight = self.cls_score.weight
        weight.copy_(normalize_vectors(weight).where(self.cosine[:, None], weight))

    def predict_logits(self, features: Tensor) -> Tensor:
        """Map `features` [..., D] to logits [..., C + 1]."""
        features = features.float()
        products = self.linear(features, self.cls_score.weight)
        norms = features.norm(dim=-1, keepdim=True) + NORM_EPSILON
        return torch.where(
            self.cosine, COSINE_SCALE * products / norms, products + self.cls_score.bias
        )

    def predict_deltas(self, features: Tensor) -> Tensor:
        """Map `features` [..., D] to box deltas [..., C, 4]."""
        deltas = self.linear(features.float(), self.bbox_pred.weight, self.bbox_pred.bias)
        return deltas.view(*features.shape[:-1], self.background, 4)

    def predict_candidates(self, encoded: RoIFeatures, min_score: float) -> Candidates:
        roi_count = max(encoded.default_count, self.capacity)
        features = encoded.fp32_features[:, :roi_count]
        scores = self.predict_logits(features).softmax(dim=-1)[..., :-1]
        keep_mask = (scores > min_score) & encoded.valid[:, :roi_count, None]
        indices = image_indices, roi_indices, class_indices = keep_mask.nonzero(as_tuple=True)
        deltas = self.predict_deltas(features)[indices]
        boxes = ROI_CODER.decode(encoded.boxes[image_indices, roi_indices], deltas)
        scored = ScoredBoxes(boxes, scores[indices], class_indices, image_indices)
        return Candidates(scored, encoded.sizes, encoded.original_sizes, encoded.original_boxes)


class PredictorLoss(nn.Module):
    """The losses of `head`, as a module, so that `torch.func` can map it over many heads.

    As in DeFRCN, `dropout` spares the box layer. With `is_partly_labeled`, the images may hold
    objects that have no label. Each of `plugins` is an `RoILoss`.
    """

    def __init__(
        self,
        head: BoxPredictor,
        dropout: float = 0,
        is_partly_labeled: bool = False,
        plugins: nn.ModuleDict | None = None,
    ) -> None:
        super().__init__()
        self.head, self.dropout, self.is_partly_labeled = head, dropout, is_partly_labeled
        self.plugins = plugins or nn.ModuleDict()

    def forward(self, rois: LabeledRoIFeatures, step: int = 0) -> dict[str, Tensor]:
        """Return each term per image, [B], at `step`, which counts from 0."""
        head, features = self.head, rois.features.float()
        logits = head.predict_logits(apply_seeded_dropout(features, rois.seeds, self.dropout))
        labels = rois.labels
        if self.is_partly_labeled:
            labels = ignore_unlabeled_objects(labels, rois.ious, logits.detach())
        # Only the first RoIs can be foreground, so the box layer skips the others.
        deltas = head.predict_deltas(features[:, : rois.deltas.shape[1]])
        losses = compute_roi_losses(logits, deltas, labels, rois.deltas)
        for plugin in self.plugins.values():
            losses |= plugin(replace(rois, features=features, labels=labels), logits, step)
        return losses
