"""A detector as one traceable function from an image to its detections."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fsdet.structures.batch import Batch
from fsdet.structures.image_list import ImageList


class ExportModule(nn.Module):
    """Runs `model` from `min_score` on, and then applies each class's of `thresholds`."""

    def __init__(self, model: Any, min_score: float, thresholds: Sequence[float]) -> None:
        super().__init__()
        self.model, self.min_score = model, min_score
        self.thresholds = nn.Buffer(torch.tensor(thresholds))

    def forward(self, image: Tensor, original_sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Map the resized `image` [H, W, 3] and its `original_sizes` [1, 2] to detections.

        Returns boxes [N, 4], scores [N] and class indices [N].
        """
        model, config = self.model, self.model.architecture
        height, width, _ = image.shape
        sizes = torch.stack([torch.full((1,), width), torch.full((1,), height)], dim=1)
        images = ImageList(image[None], sizes, [(width, height)], is_padded=False)
        no_targets = torch.zeros(1, 0)
        features = model.extract_features(
            Batch([""], images, original_sizes, no_targets, no_targets, no_targets)
        )
        per_head = [
            head.apply_nms(head.predict_candidates(features, self.min_score), config.nms_threshold)
            for head in model.head.lineage
        ]
        merged = model.head.merge_heads(per_head, config.max_detections)
        merged = merged.select(merged.scores >= self.thresholds[merged.class_indices])
        return merged.boxes, merged.scores, merged.class_indices
