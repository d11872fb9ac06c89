"""A closed-form linear discriminant of each class against the background of its own domain.

Whitening by the background's covariance damps what a class shares with its surroundings, which a
mean prototype keeps. Unlabelled objects are few among the background's patches, so partial labels
hardly move the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fsdet.detectors.dinov2.grid import compute_centerness, get_grid_shape
from fsdet.detectors.dinov2.head import DINOv2Head
from fsdet.detectors.dinov2.loader import PatchLoader, Reader
from fsdet.detectors.dinov2.projection import l2_normalize
from fsdet.structures.samples import Sample

SHRINKAGE = 3.0  # added to the covariance's diagonal, in units of the mean variance
INSIDE_WEIGHT = 1e-4  # of a patch in a box, as background; it counts where boxes fill all images
MIN_MARGIN = 0.01  # between a class's score and the background's


@dataclass(frozen=True)
class Discriminant:
    """A unit direction for each of K classes, and the mean scores along it."""

    directions: Tensor  # [K, C], zero for a class without a box
    background_scores: Tensor  # [K]
    margins: Tensor  # [K] the mean score of the class's boxes, less the background's

    def compute_similarities(self, features: Tensor) -> Tensor:
        """Map `features` [..., C] to [..., K], where the background is at 0 and the class at 1."""
        return (features.float() @ self.directions.T - self.background_scores) / self.margins

    @torch.no_grad()
    def initialize_classifier(self, head: DINOv2Head, first_index: int = 0) -> None:
        """Set the prototypes of `head` from `first_index` on, with thresholds halfway to them."""
        has_boxes = self.directions.any(dim=1)
        midpoints = self.background_scores + self.margins / 2
        head.rows[first_index:] = self.directions[first_index:]
        head.thresholds[first_index:] = midpoints.where(has_boxes, 1.0)[first_index:, None]


@torch.no_grad()
def fit_discriminant(head: DINOv2Head, read: Reader, samples: Sequence[Sample]) -> Discriminant:
    """Fit the classes of `head` to the patches of `samples`, whose features `read` returns."""
    loader = PatchLoader(read, samples, head.classes)
    class_count, channels = head.rows.shape
    class_indices = torch.arange(class_count, device=head.rows.device)
    class_sums, box_counts = torch.zeros_like(head.rows), head.rows.new_zeros(class_count)
    second_moment = head.rows.new_zeros(channels, channels)
    background_sum, total_weight = head.rows.new_zeros(channels), head.rows.new_zeros(())
    for batch in loader.iterate_images("Fitting the classifier"):
        features = head.embed_patches(batch.maps)[0].float()  # [N, C]
        centerness = compute_centerness(batch.boxes[0], get_grid_shape(batch.maps))  # [M, N]
        is_class = (class_indices[:, None] == batch.labels).float()  # [K, M]
        # Cubed, since a box's border is mostly background.
        class_sums += is_class @ functional.normalize(centerness**3, p=1, dim=1) @ features
        box_counts += is_class.sum(dim=1)
        weights = torch.where((centerness == 0).all(dim=0), 1.0, INSIDE_WEIGHT)
        second_moment += features.T @ (weights[:, None] * features)
        background_sum += weights @ features
        total_weight += weights.sum()

    background_mean = background_sum / total_weight
    covariance = second_moment / total_weight - torch.outer(background_mean, background_mean)
    covariance.diagonal().add_(SHRINKAGE * covariance.diagonal().mean().clamp(min=1e-6))
    differences = class_sums / box_counts.clamp(min=1)[:, None] - background_mean
    differences *= (box_counts > 0)[:, None]
    directions = l2_normalize(torch.linalg.solve(covariance, differences.T).T)
    margins = (directions * differences).sum(dim=1).clamp(min=MIN_MARGIN)
    return Discriminant(directions, directions @ background_mean, margins)
