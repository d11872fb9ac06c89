"""A closed-form classifier of whole boxes, which tells similar classes apart.

It is a linear discriminant analysis of all the backbone's layers, where the head's prototypes see
only the last. `fit` adds it to a trained head.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdet.detectors.dinov2.grid import compute_centerness, get_grid_shape

SHRINKAGE = 0.5  # added to the covariance's diagonal, in units of the mean variance
MEDIAN_MARGIN = 5.0  # between the logits of a training box's class and of the runner-up
ABSENT_LOGIT = -(2.0**30)  # of a class without a box
MAX_EXEMPLARS = 32  # per class
FULL_CONFIDENCE_BOXES = 5  # of a class. From one box, the head's own scores are far better.


class BoxEmbeddings(NamedTuple):
    """M boxes, each as the mean of the backbone's features in it."""

    features: Tensor  # [M, L × C]
    labels: Tensor  # [M] class indices, with the background after the classes
    weights: Tensor  # [M]

    @staticmethod
    def concatenate(parts: "list[BoxEmbeddings]") -> "BoxEmbeddings":
        """Return the boxes of all `parts`, in order."""
        return BoxEmbeddings(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))


def pool_boxes(maps: Tensor, boxes: Tensor, channel_count: int) -> Tensor:
    """Pool the last `channel_count` channels of `maps` [B, H, W, C] in `boxes` [B, R, 4].

    Returns [B, R, `channel_count`] in fp32.
    """
    # Cubed, since a box's border is mostly background.
    weights = functional.normalize(compute_centerness(boxes, get_grid_shape(maps)) ** 3, p=1, dim=2)
    return weights @ maps.flatten(1, 2)[..., -channel_count:].float()


class BoxClassifier(nn.Module):
    """Classifies embeddings of `channel_count` into `class_count` classes and the background.

    It keeps up to MAX_EXEMPLARS embeddings of each class, for `fit --from` to build on.
    """

    def __init__(self, class_count: int, channel_count: int) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.zeros(class_count + 1, channel_count))
        self.bias = nn.Buffer(torch.zeros(class_count + 1))
        exemplars = torch.zeros(class_count, MAX_EXEMPLARS, channel_count, dtype=torch.float16)
        self.exemplars = nn.Buffer(exemplars)  # padded with zeros
        self.confidences = nn.Buffer(torch.zeros(class_count))  # its weight against the head

    def forward(self, embeddings: Tensor, class_scores: Tensor) -> Tensor:
        """Redistribute the head's `class_scores` [..., classes] by the `embeddings` [..., L × C].

        The scores of classes that had no box are dropped, since those only compete in the head.
        """
        foreground = (class_scores * (self.bias[:-1] > ABSENT_LOGIT)).sum(dim=-1, keepdim=True)
        probabilities = functional.linear(embeddings, self.weight, self.bias).softmax(dim=-1)
        return foreground * probabilities[..., :-1]

    def fit_boxes(self, boxes: BoxEmbeddings) -> None:
        """Set the weights from `boxes`. Each class that has a box counts equally."""
        features = boxes.features.double()
        membership = functional.one_hot(boxes.labels, len(self.bias)) * boxes.weights[:, None]
        is_present = membership.any(dim=0)
        membership = functional.normalize(membership.double(), p=1, dim=0)
        means = membership.T @ features
        residuals = features - means[boxes.labels]
        box_weights = membership.sum(dim=1, keepdim=True) / is_present.sum()
        covariance = residuals.T @ (box_weights * residuals)
        covariance.diagonal().add_(SHRINKAGE * covariance.diagonal().mean().clamp(min=1e-3))
        center = means[is_present].mean(dim=0)  # keeps the logits small enough for fp32
        weight = torch.linalg.solve(covariance, (means - center).T).T
        bias = -(weight * (means + center)).sum(dim=1) / 2

        # With far more channels than boxes, the Gaussian model's own logits are overconfident.
        logits = (features @ weight.T + bias)[:, is_present]
        best_logits = logits.topk(min(2, logits.shape[1]), dim=1).values
        margins = (best_logits[:, 0] - best_logits[:, -1])[boxes.labels < len(self.bias) - 1]
        scale = MEDIAN_MARGIN / margins.median().clamp(min=MEDIAN_MARGIN)
        self.weight.copy_(scale * weight * is_present[:, None])
        self.bias.copy_((scale * bias).where(is_present, ABSENT_LOGIT))

    def store_exemplars(self, boxes: BoxEmbeddings) -> None:
        """Keep evenly spaced ones of `boxes`, and set each class's confidence by their number."""
        for class_index, slots in enumerate(self.exemplars):
            features = boxes.features[boxes.labels == class_index]
            count = min(len(features), MAX_EXEMPLARS)
            slots[:count] = features[torch.arange(count) * len(features) // max(count, 1)]
            confidence = (count - 1) / (FULL_CONFIDENCE_BOXES - 1)
            self.confidences[class_index] = min(max(confidence, 0), 1)

    def get_exemplars(self, class_index: int) -> BoxEmbeddings:
        """Return the stored boxes of the class at `class_index`."""
        slots = self.exemplars[class_index]
        features = slots[slots.any(dim=1)].float()
        labels = torch.full((len(features),), class_index, device=features.device)
        return BoxEmbeddings(features, labels, features.new_ones(len(features)))
