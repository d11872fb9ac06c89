"""The detection head on patch features. A box is classified by the similar patches inside it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdet.detectors.dinov2.box_classifier import BoxClassifier, pool_boxes
from fsdet.detectors.dinov2.box_head import BoxHead, DenseBoxes
from fsdet.detectors.dinov2.config import DINOv2Config
from fsdet.detectors.dinov2.grid import (
    GridShape,
    build_grid_size,
    compute_centerness,
    get_grid_shape,
)
from fsdet.detectors.dinov2.projection import l2_normalize
from fsdet.detectors.dinov2.rejection import Rejection
from fsdet.modeling.detection_head import DetectionHead
from fsdet.ops.boxes import clip_boxes, gather_rows, pairwise_iou
from fsdet.ops.nms import ProposalNMS
from fsdet.structures.candidates import Candidates, ScoredBoxes

COSINE_SCALE = 20.0
INITIAL_THRESHOLD = 0.3  # the cosine with its prototype above which a class beats the background
POOLING_SHARPNESS = 4.0
PROPOSAL_IOU = 0.7
VOTING_IOU = 0.6
QUALITY_POWER = 1.5


@dataclass(frozen=True)
class Patches:
    """The backbone's output for B images: L layers of C channels on grids of H × W patches."""

    # [b, H, W, L × C] for each run of images of one shape, in the precision of the head.
    groups: Sequence[Tensor]
    original_sizes: Tensor  # [B, 2]


class PatchPredictions(NamedTuple):
    """The head's dense outputs, for each of N = H × W patches."""

    shape: GridShape
    features: Tensor  # [B, N, C] of unit length
    logits: Tensor  # [B, N, classes + 1]
    dense: DenseBoxes


def _apply_box_voting(
    proposals: Tensor, boxes: Tensor, quality: Tensor, shape: GridShape
) -> tuple[Tensor, Tensor]:
    """Return `proposals` [B, R, 4] refined by box voting, and their agreement [B, R].

    The patches' `boxes` [B, N, 4] vote, weighted by their `quality` [B, N]. The agreement is the
    mean IoU of a proposal with the boxes of the patches inside it. It is low for a part of an
    object, and for a group of objects.
    """
    ious = pairwise_iou(proposals, boxes)
    vote_weights = quality[:, None].square() * (ious > VOTING_IOU)
    vote_weights = functional.normalize(vote_weights, p=1, dim=2)
    patch_weights = quality[:, None] * compute_centerness(proposals, shape)
    patch_weights = functional.normalize(patch_weights, p=1, dim=2)
    return vote_weights @ boxes, (patch_weights * ious).sum(dim=2)


class DINOv2Head(DetectionHead):
    """A cosine classifier with one prototype for each of `classes`, and a box head."""

    def __init__(self, architecture: DINOv2Config, classes: Sequence[str]) -> None:
        super().__init__(classes)
        self.min_patch_count = architecture.min_patch_count
        self.proposal_count = architecture.proposed_boxes
        # The attributes' names are tensor names in saved models. `rows` holds the prototypes.
        self.rows = nn.Parameter(l2_normalize(torch.randn(len(classes), architecture.channels)))
        # Column 0 is for single patches, and column 1 for boxes.
        self.thresholds = nn.Parameter(torch.full((len(classes), 2), INITIAL_THRESHOLD))
        self.boxes = BoxHead(architecture)
        self.nms = ProposalNMS(PROPOSAL_IOU)
        self.embedding_size = architecture.channels * len(architecture.read_layers)  # of a box
        self.box_classifier: BoxClassifier | None = None
        self.rejection: Rejection | None = None

    def add_box_classifier(self) -> BoxClassifier:
        """Add a box classifier, whose weights are yet to be set, and return it."""
        self.box_classifier = BoxClassifier(self.background, self.embedding_size)
        return self.box_classifier.to(self.rows.device)

    def add_rejection(self, negative_count: int) -> Rejection:
        """Add a rejection with `negative_count` negatives, yet to be set, and return it."""
        self.rejection = Rejection(self.background, self.rows.shape[1], negative_count)
        return self.rejection.to(self.rows.device)

    def describe_options(self) -> dict[str, Any]:
        options = super().describe_options()
        if self.box_classifier is not None:
            options["box_classifier"] = True
        if self.rejection is not None:
            options["negative_count"] = len(self.rejection.negatives)
        return options

    def load_options(self, options: Mapping[str, Any]) -> None:
        super().load_options(options)
        if options.get("box_classifier"):
            self.add_box_classifier()
        if "negative_count" in options:
            self.add_rejection(options["negative_count"])

    def embed_patches(self, maps: Tensor) -> Tensor:
        """Return the last layer of `maps` [B, H, W, L × C] as centered unit vectors [B, N, C]."""
        mean = self.boxes.reading.means[-1].to(maps.dtype)
        return l2_normalize(maps.flatten(1, 2)[..., -len(mean) :] - mean)

    def classify_patches(self, features: Tensor) -> Tensor:
        """Map the `features` [B, N, C] of `embed_patches` to logits [B, N, classes + 1]."""
        return self._compute_logits(features, self.thresholds[:, 0])

    def predict_patches(self, maps: Tensor) -> PatchPredictions:
        """Return the class logits and the box of each patch of `maps` [B, H, W, L × C]."""
        features = self.embed_patches(maps)
        logits = self.classify_patches(features)
        class_scores = logits.detach().softmax(dim=2)[..., :-1]
        dense = self.boxes(maps, class_scores)
        return PatchPredictions(get_grid_shape(maps), features, logits, dense)

    def classify_boxes(self, predictions: PatchPredictions, patch_indices: Tensor) -> Tensor:
        """Return logits [B, R, classes + 1] for the boxes at `patch_indices` [B, R].

        A box pools the patches inside it, weighted by their similarity to its source patch.
        """
        features = predictions.features
        boxes = gather_rows(predictions.dense.boxes.detach(), patch_indices)
        similarity = (gather_rows(features, patch_indices) @ features.mT).float()
        centerness = compute_centerness(boxes, predictions.shape)
        weights = centerness * (POOLING_SHARPNESS * (similarity - 1)).exp()
        weights = weights / weights.sum(dim=2, keepdim=True).clamp(min=1e-12)
        pooled = l2_normalize(weights.to(features.dtype) @ features)
        return self._compute_logits(pooled, self.thresholds[:, 1])

    def _compute_logits(self, features: Tensor, thresholds: Tensor) -> Tensor:
        """The background is too diverse for one prototype, so its logit is the constant 0."""
        cosines = features.float() @ l2_normalize(self.rows).T
        return functional.pad(COSINE_SCALE * (cosines - thresholds), (0, 1))

    def predict_candidates(self, encoded: Patches, min_score: float) -> Candidates:
        """Return the boxes of `encoded` that score above `min_score`, before per-class NMS."""
        per_group = [self.score_proposals(maps) for maps in encoded.groups]
        boxes, scores, grid_sizes = (torch.cat(parts) for parts in zip(*per_group, strict=True))
        image_indices, box_indices, class_indices = (scores > min_score).nonzero(as_tuple=True)
        scored_boxes = ScoredBoxes(
            boxes[image_indices, box_indices],
            scores[image_indices, box_indices, class_indices],
            class_indices,
            image_indices,
        )
        sizes = encoded.original_sizes
        proposals = boxes * (sizes / grid_sizes).repeat(1, 2)[:, None]
        return Candidates(scored_boxes, grid_sizes, sizes, proposals)

    def score_proposals(self, maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Map `maps` to boxes [B, R, 4], their scores [B, R, classes] and grid sizes [B, 2]."""
        predictions = self.predict_patches(maps)
        shape, dense = predictions.shape, predictions.dense
        grid_size = build_grid_size(shape, maps.device)
        patch_boxes = clip_boxes(dense.boxes, grid_size)
        quality = dense.quality.sigmoid()

        order = quality.argsort(dim=1, descending=True, stable=True)
        valid = torch.ones_like(order, dtype=torch.bool)
        proposal_count = min(max(self.proposal_count, self.capacity), self.min_patch_count)
        keep_indices, valid = self.nms(gather_rows(patch_boxes, order), valid, proposal_count)
        patch_indices = order.gather(1, keep_indices)
        boxes = gather_rows(patch_boxes, patch_indices)
        boxes, agreement = _apply_box_voting(boxes, patch_boxes, quality, shape)
        source_quality = quality.gather(1, patch_indices)
        if self.boxes.refinement is None:
            objectness = valid * agreement * source_quality**QUALITY_POWER
        else:
            refined, iou_logits = self.boxes.refine_boxes(dense, boxes, patch_indices)
            boxes = clip_boxes(refined, grid_size)
            objectness = valid * agreement.sqrt() * source_quality * iou_logits.sigmoid().square()

        class_scores = self.classify_boxes(predictions, patch_indices).softmax(dim=2)[..., :-1]
        if self.box_classifier is not None:
            embeddings = pool_boxes(maps, boxes, self.embedding_size)
            rescored = self.box_classifier(embeddings, class_scores)
            if self.rejection is not None:
                rescored = rescored * self.rejection(embeddings).square()
            confidences = self.box_classifier.confidences
            class_scores = confidences * rescored + (1 - confidences) * class_scores
        scores = (class_scores * objectness[..., None]).sqrt()
        return boxes, scores, grid_size.expand(len(maps), 2)
