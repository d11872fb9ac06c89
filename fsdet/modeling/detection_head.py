"""The base class of heads, which turns their candidates into detections."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fsdet.config.schema import ModelConfig
from fsdet.ops.boxes import clip_boxes, has_area
from fsdet.ops.nms import compute_nms_mask
from fsdet.structures.candidates import Candidates, ScoredBoxes
from fsdet.structures.detections import Detections

NMS_PREFIX_FACTOR = 4  # candidates per detection that NMS gets at first, and their growth per round


class DetectionHead(nn.Module, ABC):
    """Turns extracted features into detections of `classes`. The background's index follows them.

    Where classes were added to a model, the `earlier` head goes on detecting its classes. They are
    this head's first classes too, but here they only compete with the new ones, unless they are
    `retrained`: this head detects those instead.
    """

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__()
        self.classes = tuple(classes)
        self.background = len(classes)
        self.earlier: DetectionHead | None = None
        self.retrained: list[int] = []  # class indices
        # Proposals and detections per image, where crowded images need more than the config's.
        self.capacity = 0

    @abstractmethod
    def predict_candidates(self, features: Any, min_score: float) -> Candidates:
        """Return the boxes that score above `min_score`, given `extract_features`' output."""

    def describe_options(self) -> dict[str, Any]:
        """Return as JSON what `fit` has set on this head, other than its weights and capacity."""
        return {"retrained": self.retrained} if self.retrained else {}

    def load_options(self, options: Mapping[str, Any]) -> None:
        """Restore the `options` of `describe_options`, before the weights are loaded."""
        self.retrained = [int(index) for index in options.get("retrained", ())]

    @property
    def lineage(self) -> list["DetectionHead"]:
        """The first head, and each later one up to this."""
        return [*(self.earlier.lineage if self.earlier else ()), self]

    def find_detecting_head(self, class_index: int) -> Any:
        """Return the head in `lineage` that detects the class at `class_index`."""
        earlier = self.earlier
        if earlier is None or class_index >= earlier.background or class_index in self.retrained:
            return self
        return earlier.find_detecting_head(class_index)

    def get_detection_limit(self, max_detections: int) -> int:
        """Return this head's detections per image, given the config's `max_detections`."""
        return max(max_detections, self.capacity)

    def apply_nms(self, candidates: Candidates, iou_threshold: float) -> ScoredBoxes:
        """Return the `candidates` after NMS, best first, on the images at their original size."""
        scored, sizes, original_sizes, _ = candidates
        boxes = clip_boxes(scored.boxes, sizes[scored.image_indices])
        groups = scored.image_indices * self.background + scored.class_indices
        keep_mask = compute_nms_mask(boxes, scored.scores, groups, iou_threshold)
        if self.earlier:
            is_detected = scored.class_indices >= self.earlier.background
            if self.retrained:
                is_detected = is_detected | scored.match_classes(self.retrained)
            keep_mask = keep_mask & is_detected
        scales = (original_sizes / sizes).repeat(1, 2)[scored.image_indices]
        boxes = clip_boxes(boxes * scales, original_sizes[scored.image_indices])
        return scored._replace(boxes=boxes).select(keep_mask).sort_by_score()

    def _apply_nms_until_limit(self, candidates: Candidates, config: ModelConfig) -> ScoredBoxes:
        """Return `apply_nms` on the host, complete up to each image's limit of detections.

        No box depends on one with a lower score, so the best candidates usually suffice.
        """
        limit = self.get_detection_limit(config.max_detections)
        scored, image_count = candidates.scored, len(candidates.sizes)
        prefix_length = NMS_PREFIX_FACTOR * limit
        if len(scored.scores) > prefix_length > 0:
            ranks = scored.rank_within_images()
            candidate_counts = scored.image_indices.bincount(minlength=image_count).cpu()
            while prefix_length < candidate_counts.max():
                best = candidates._replace(scored=scored.select(ranks < prefix_length))
                kept = self.apply_nms(best, config.nms_threshold).to_host()
                has_enough = kept.image_indices.bincount(minlength=image_count) >= limit
                if (has_enough | (candidate_counts <= prefix_length)).all():
                    return kept
                prefix_length *= NMS_PREFIX_FACTOR
        return self.apply_nms(candidates, config.nms_threshold).to_host()

    def merge_heads(self, per_head: Sequence[ScoredBoxes], max_detections: int) -> ScoredBoxes:
        """Join one image's sorted boxes of each head in `lineage`, each within its own limit."""
        limited: list[ScoredBoxes] = []
        for scored, head in zip(per_head, self.lineage, strict=True):
            if head.retrained:
                limited = [part.select(~part.match_classes(head.retrained)) for part in limited]
            limited.append(scored.select(slice(head.get_detection_limit(max_detections))))
        merged = ScoredBoxes.concatenate(limited)
        return merged.select(has_area(merged.boxes)).sort_by_score()

    @torch.no_grad()
    def postprocess_detections(
        self, features: Any, config: ModelConfig
    ) -> tuple[list[Detections], Tensor]:
        """Return each image's detections, best first, and the proposals [B, R, 4] behind them.

        Both lie on the images at their original size. `config` has the thresholds.
        """
        per_head = []
        for head in self.lineage:
            candidates = head.predict_candidates(features, config.score_threshold)
            per_head.append(head._apply_nms_until_limit(candidates, config))
        detections = []
        for image_index in range(len(candidates.sizes)):
            on_image = [scored.select(scored.image_indices == image_index) for scored in per_head]
            merged = self.merge_heads(on_image, config.max_detections)
            labels = [self.classes[index] for index in merged.class_indices.tolist()]
            detections.append(Detections(merged.boxes.numpy(), merged.scores.numpy(), labels))
        return detections, candidates.proposals
