"""Rejecting objects that a head was never shown, such as another animal than the user's.

A head that has seen only rhinos and grass fires on an elephant, which is more rhino than grass. So
a box must also be about as similar to its class as the class's own boxes are, and more similar to
it than to any general negative. Similarity is the cosine after whitening by the covariance of
everyday objects, which damps what many kinds of object share.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdet.data.folds import select_seen_classes
from fsdet.detectors.dinov2.box_classifier import BoxEmbeddings
from fsdet.detectors.dinov2.projection import l2_normalize

SHRINKAGE = 3.0  # added to the covariance's diagonal, in units of the mean variance
CLUSTERS_PER_CLASS, BACKGROUND_CLUSTERS, KMEANS_ITERATIONS = 8, 48, 20
DEVIATION_COUNT = 2.0  # from a class's mean held-out similarity down to its minimum
MIN_DEVIATION = 0.05
MATCHING_FRACTION = 0.7  # of a box's similarity to its class, from which a negative matches it
SINGLE_IMAGE_SIMILARITY = 0.6  # assumed where none can be held out
TRANSITION_WIDTH = 0.03  # of the similarity
REJECTED_FACTOR = 0.25  # of a rejected box's score, which still ranks it for AP


class GeneralNegatives(NamedTuple):
    """Everyday objects and backgrounds, as G cluster centers of the last layer's C channels."""

    mean: Tensor  # [C]
    whitening: Tensor  # [C, C]
    centers: Tensor  # [G, C] whitened, of unit length
    labels: Tensor  # [G] an index into `classes`, or their number for the background
    classes: Sequence[str]


def compute_general_negatives(boxes: BoxEmbeddings, classes: Sequence[str]) -> GeneralNegatives:
    """Summarize `boxes` of `classes` and of the background, which hold the last layer alone."""
    mean = boxes.features.mean(dim=0)
    variances, axes = torch.linalg.eigh(l2_normalize(boxes.features - mean).T.cov())
    whitening = axes * (variances.clamp(min=0) + SHRINKAGE * variances.mean()).rsqrt()
    whitened = _whiten_features(boxes.features, mean, whitening)
    centers, labels = [], []
    for label in boxes.labels.unique().tolist():
        count = CLUSTERS_PER_CLASS if label < len(classes) else BACKGROUND_CLUSTERS
        centers.append(_cluster_vectors(whitened[boxes.labels == label], count))
        labels += [label] * len(centers[-1])
    return GeneralNegatives(mean, whitening, torch.cat(centers), torch.tensor(labels), classes)


def _whiten_features(features: Tensor, mean: Tensor, whitening: Tensor) -> Tensor:
    """Map the last C channels of `features` [..., D] to unit vectors [..., C]."""
    return l2_normalize((features[..., -len(mean) :] - mean) @ whitening)


def _cluster_vectors(vectors: Tensor, count: int) -> Tensor:
    """Return up to `count` centers of the unit `vectors` [M, C], by spherical k-means."""
    centers = vectors[:: max(len(vectors) // count, 1)][:count]
    for _ in range(KMEANS_ITERATIONS):
        assignment = functional.one_hot((vectors @ centers.T).argmax(dim=1), len(centers))
        centers = l2_normalize(assignment.T.float() @ vectors)
    return centers


class Rejection(nn.Module):
    """Lowers the scores of `class_count` classes, given `negative_count` general negatives."""

    def __init__(self, class_count: int, channel_count: int, negative_count: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(channel_count))
        self.whitening = nn.Buffer(torch.zeros(channel_count, channel_count))
        self.negatives = nn.Buffer(torch.zeros(negative_count, channel_count))  # 0 if left out
        self.prototypes = nn.Buffer(torch.zeros(class_count, channel_count))
        self.min_similarities = nn.Buffer(torch.zeros(class_count))

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map `embeddings` [..., L × C] to a factor [..., classes] for each class's score."""
        whitened = _whiten_features(embeddings, self.mean, self.whitening)
        best_negative = (whitened @ self.negatives.T).amax(dim=-1, keepdim=True)
        margins = whitened @ self.prototypes.T - torch.maximum(self.min_similarities, best_negative)
        return REJECTED_FACTOR + (1 - REJECTED_FACTOR) * (margins / TRANSITION_WIDTH).sigmoid()

    def fit_boxes(
        self, per_image: Sequence[BoxEmbeddings], classes: Sequence[str], general: GeneralNegatives
    ) -> None:
        """Set the limits from each image's boxes of `classes`, and keep the `general` negatives.

        A general class is left out if it has the name of one of `classes`, or resembles its boxes.
        """
        self.mean.copy_(general.mean)
        self.whitening.copy_(general.whitening)
        self.negatives.copy_(general.centers)
        boxes = BoxEmbeddings.concatenate(list(per_image))
        image_indices = torch.cat(
            [torch.full_like(part.labels, index) for index, part in enumerate(per_image)]
        )
        whitened = _whiten_features(boxes.features, self.mean, self.whitening)
        is_matching = torch.zeros_like(self.negatives[:, 0], dtype=torch.bool)
        for class_index in boxes.labels.unique().tolist():
            is_member = boxes.labels == class_index
            vectors = whitened[is_member]
            self.prototypes[class_index] = l2_normalize(vectors.sum(dim=0))
            similarities = _compute_held_out_similarities(vectors, image_indices[is_member])
            if similarities is not None:
                deviation = similarities.std().clamp(min=MIN_DEVIATION)
                self.min_similarities[class_index] = (
                    similarities.mean() - DEVIATION_COUNT * deviation
                )
                bounds = MATCHING_FRACTION * similarities[:, None].clamp(min=similarities.mean())
            else:
                bounds = MATCHING_FRACTION * vectors.new_tensor(SINGLE_IMAGE_SIMILARITY)
            is_matching |= (vectors @ self.negatives.T > bounds).any(dim=0)

        labels = general.labels.to(is_matching.device)
        named = select_seen_classes(general.classes, classes)
        for label, name in enumerate(general.classes):
            if name in named or is_matching[labels == label].any():
                is_matching |= labels == label
        self.negatives[is_matching] = 0


def _compute_held_out_similarities(vectors: Tensor, image_indices: Tensor) -> Tensor | None:
    """Return the cosine [M] of each of `vectors` [M, C] with the mean of the other images' ones.

    Returns None if all `image_indices` [M] are equal.
    """
    images, indices = image_indices.unique(return_inverse=True)
    if len(images) < 2:
        return None
    image_sums = vectors.new_zeros(len(images), vectors.shape[1]).index_add_(0, indices, vectors)
    return (vectors * l2_normalize(vectors.sum(dim=0) - image_sums)[indices]).sum(dim=1)
