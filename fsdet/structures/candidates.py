"""A head's scored boxes for a whole batch, as tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class ScoredBoxes(NamedTuple):
    boxes: Tensor  # [N, 4]
    scores: Tensor  # [N]
    class_indices: Tensor  # [N]
    image_indices: Tensor  # [N]

    @staticmethod
    def concatenate(parts: Sequence["ScoredBoxes"]) -> "ScoredBoxes":
        """Return the boxes of all `parts`, in order."""
        return ScoredBoxes(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))

    def select(self, index: Tensor | slice) -> "ScoredBoxes":
        """Return the boxes at `index`: a mask [N], indices or a slice."""
        if isinstance(index, Tensor) and index.dtype == torch.bool:
            index = index.nonzero().squeeze(1)  # once, since it waits for the GPU
        return ScoredBoxes(*(tensor[index] for tensor in self))

    def match_classes(self, class_indices: Sequence[int]) -> Tensor:
        """Return the mask [N] of the boxes of any of `class_indices`."""
        indices = self.class_indices.new_tensor(class_indices)
        return (self.class_indices[:, None] == indices).any(dim=1)

    def sort_by_score(self) -> "ScoredBoxes":
        """Return the boxes by descending score, with equal ones in their order."""
        return self.select(self.scores.argsort(descending=True, stable=True))

    def rank_within_images(self) -> Tensor:
        """Return each box's rank [N] by descending score in its image, from 0. Ties keep order."""
        by_score = self.scores.argsort(descending=True, stable=True)
        image_indices, by_image = self.image_indices[by_score].sort(stable=True)
        positions = torch.arange(len(by_score), device=by_score.device)
        ranks = positions - torch.searchsorted(image_indices, image_indices)
        return torch.empty_like(ranks).scatter_(0, by_score[by_image], ranks)

    def to_host(self) -> "ScoredBoxes":
        """Return the boxes on the CPU."""
        return ScoredBoxes(*(tensor.cpu() for tensor in self))


class Candidates(NamedTuple):
    """A head's output before NMS."""

    scored: ScoredBoxes
    sizes: Tensor  # [B, 2] width and height, in the units of the boxes
    original_sizes: Tensor  # [B, 2] in pixels
    proposals: Tensor  # [B, R, 4] at the original size, for the report's proposal recall
