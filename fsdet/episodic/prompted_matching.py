"""Dense matching, whose scores prompt SAM 2 and then select among its masks.

The scores locate a class but not its extent. SAM 2 proposes parts, objects and groups with exact
boundaries, and the prediction is the union of those that cover the most score above the threshold.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from fsdet.engine.feature_cache import FeatureCache
from fsdet.episodic.dense_matching import FOREGROUND_THRESHOLD, LOGIT_SCALE, DenseMatching
from fsdet.episodic.methods import EpisodeImage, LabeledImage
from fsdet.modeling.segmenter import MaskProposals, Segmenter

MAX_BOXES = 3
MIN_COMPONENT_PATCHES = 3  # except for the largest component
MAX_POINTS = 4
MIN_POINT_SCORE = 0.5
POINT_SUPPRESSION_RADIUS = 2  # in patches
MIN_PATCH_COVERAGE = 0.3  # by a point's mask, for the patch and its neighbors to be suppressed
MIN_QUALITY = 0.7  # SAM 2's estimate of a mask's IoU
MAX_SELECTED_MASKS = 6


class PromptedMatching(DenseMatching):
    """The segmentation method `sam2`. In training, it is `DenseMatching`.

    `segmenter` is a frozen SAM 2, and `embeddings` the cache of its embeddings by image path.
    """

    def __init__(self, channels: int, segmenter: Segmenter, embeddings: FeatureCache[Path]) -> None:
        super().__init__(channels)
        self.propose_masks = segmenter.propose_masks  # not a submodule, so no checkpoint has it
        self.embeddings = embeddings

    def forward(self, support: Sequence[LabeledImage], query: EpisodeImage) -> Tensor:
        """Return the logits [S, S, 1 + N] of `query` at SAM 2's resolution, given `support`."""
        dense_logits = super().forward(support, query)
        if self.training:
            return dense_logits
        embedding = self.embeddings.read_batch([query.path])[0]
        class_scores = dense_logits[..., 1:].permute(2, 0, 1) / LOGIT_SCALE
        logits = torch.stack([self._segment_class(scores, embedding) for scores in class_scores])
        # Where the masks of several classes overlap, the highest score decides.
        is_inside = logits > 0
        inside_scores = _resize(class_scores, logits.shape[1]).where(is_inside, -torch.inf)
        is_outscored = is_inside & (inside_scores < inside_scores.amax(dim=0))
        logits = torch.where(is_outscored, -logits, logits)
        return functional.pad(logits.permute(1, 2, 0), (1, 0))

    def _segment_class(self, scores: Tensor, embedding: Tensor) -> Tensor:
        """Return the logits [S, S], positive inside, of the class with `scores` [G, G]."""
        proposals = [self.propose_masks(embedding, boxes=find_component_boxes(scores))]
        proposals += self._prompt_peaks(scores, embedding)
        logits, qualities = (
            torch.cat(field).flatten(0, 1) for field in zip(*proposals, strict=True)
        )
        logits = logits[qualities >= qualities.max().clamp(max=MIN_QUALITY)]
        margins = _resize(scores[None], logits.shape[1])[0] - FOREGROUND_THRESHOLD
        selected = select_masks(logits > 0, margins)
        return logits[selected].amax(dim=0) if selected else LOGIT_SCALE * margins

    def _prompt_peaks(self, scores: Tensor, embedding: Tensor) -> list[MaskProposals]:
        """Prompt at the maximum of `scores` [G, G], and again at each that no mask has covered."""
        remaining, grid_size = scores.clone(), len(scores)
        proposals: list[MaskProposals] = []
        while len(proposals) < MAX_POINTS and remaining.max() >= MIN_POINT_SCORE:
            row, column = divmod(int(remaining.argmax()), grid_size)
            point = (torch.tensor([[column, row]]) + 0.5) / grid_size
            logits, qualities = proposal = self.propose_masks(embedding, points=point)
            proposals.append(proposal)
            best_mask = logits[:, qualities.argmax()] > 0
            coverage = functional.adaptive_avg_pool2d(best_mask.float(), grid_size)
            remaining[functional.max_pool2d(coverage, 3, 1, 1)[0] > MIN_PATCH_COVERAGE] = 0
            radius = POINT_SUPPRESSION_RADIUS
            top, left = max(row - radius, 0), max(column - radius, 0)
            remaining[top : row + radius + 1, left : column + radius + 1] = 0
        return proposals


def find_component_boxes(scores: Tensor) -> Tensor:
    """Return the boxes [P, 4], in [0, 1], of the largest foreground components of `scores` [G, G].

    Without any foreground, the maximum is the one component.
    """
    is_foreground = (scores > FOREGROUND_THRESHOLD) | (scores == scores.max())
    labels, _ = ndimage.label(is_foreground.cpu().numpy())
    areas = np.bincount(labels.ravel())[1:]
    slices = ndimage.find_objects(labels)
    boxes: list[list[int]] = []
    for index in np.argsort(-areas, kind="stable")[:MAX_BOXES]:
        if not boxes or areas[index] >= MIN_COMPONENT_PATCHES:
            rows, columns = slices[index]
            boxes.append([columns.start, rows.start, columns.stop, rows.stop])
    return torch.tensor(boxes) / len(scores)


def select_masks(masks: Tensor, margins: Tensor) -> list[int]:
    """Return the indices of `masks` [P, S, S] whose union greedily maximizes `margins` [S, S]."""
    flat_masks, uncovered_margins = masks.flatten(1).float(), margins.flatten()
    selected = []
    for _ in range(MAX_SELECTED_MASKS):
        gain, index = (flat_masks @ uncovered_margins).max(dim=0)
        if gain <= 0:
            break
        selected.append(int(index))
        uncovered_margins = uncovered_margins * (1 - flat_masks[index])
    return selected


def _resize(scores: Tensor, side: int) -> Tensor:
    """Map `scores` [N, G, G] to [N, `side`, `side`]."""
    return functional.interpolate(scores[None], side, mode="bilinear")[0]
