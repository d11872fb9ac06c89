"""The distribution of the base classes' and the background's RoI features, to replace images.

Each class is a mixture of Gaussians that share one low-rank plus diagonal covariance.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fsdet.data.loader import ImageLoader
from fsdet.data.sampler import SampleRequest
from fsdet.detectors.faster_rcnn.model import FasterRCNN
from fsdet.engine.micro_batches import map_micro_batches
from fsdet.engine.runtime import Runtime
from fsdet.ops.conv_bn import cache_fused_weights
from fsdet.structures.batch import IGNORED
from fsdet.structures.samples import Sample
from fsdet.utils.io import compute_json_digest
from fsdet.utils.progress import track

MAX_IMAGES = 600  # divided evenly among the classes
ROIS_PER_IMAGE = 64
CLASS_COMPONENTS = 8
BACKGROUND_COMPONENTS = 128
COVARIANCE_RANK = 48
KMEANS_ITERATIONS = 10


@dataclass(frozen=True)
class FeatureStatistics:
    """K components over C base classes and the background. The field names are stored keys."""

    rows: Tensor  # [K] each component's class index
    counts: Tensor  # [K]
    means: Tensor  # [K, D]
    directions: Tensor  # [C + 1, COVARIANCE_RANK, D], each scaled by its standard deviation
    deviations: Tensor  # [C + 1, D] standard deviations of the diagonal term

    @property
    def background(self) -> int:
        """The class index of the background, C."""
        return len(self.deviations) - 1

    def sample_features(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return `count` synthetic features [count, D] and their class indices [count]."""
        components = torch.multinomial(self.counts, count, replacement=True, generator=generator)
        labels = self.rows[components]
        features = self.means[components]
        features += torch.randn(features.shape, generator=generator) * self.deviations[labels]
        coefficients = torch.randn(count, self.directions.shape[1], generator=generator)
        for class_index, directions in enumerate(self.directions):
            is_class = labels == class_index
            features[is_class] += coefficients[is_class] @ directions
        return features, labels


@torch.no_grad()
def collect_features(
    model: FasterRCNN, samples: Sequence[Sample], runtime: Runtime, title: str
) -> tuple[Tensor, Tensor]:
    """Return the features [N, D] and class indices [N] of RoIs of `samples`, on the host.

    The RoIs are sampled as in training. `title` labels the progress bar.
    """
    images = ImageLoader(samples, model.classes, model.test_transform)
    requests = runtime.get_shard(
        [SampleRequest(index, sampling_seed=index) for index in range(len(samples))]
    )
    sorted_requests = sorted(requests, key=images.compute_sort_key)
    num_samples = min(ROIS_PER_IMAGE, model.architecture.sampled_regions)

    def process(
        batches: Sequence[Sequence[SampleRequest]],
    ) -> Iterator[list[tuple[Tensor, Tensor]]]:
        for batch in images.load(batches, runtime.device, runtime.workers):
            rois = model.extract_labeled_features(batch, num_samples)
            yield [
                (features[labels != IGNORED], labels[labels != IGNORED])
                for features, labels in zip(rois.features.cpu(), rois.labels.cpu(), strict=True)
            ]

    with cache_fused_weights(model.eval(), model.precision):
        outputs = map_micro_batches(process, sorted_requests, runtime.inference_batch_size)
        outputs_by_request = dict(
            zip(sorted_requests, track(outputs, title, len(requests)), strict=True)
        )
    per_image = runtime.gather([outputs_by_request[request] for request in requests])
    features, labels = zip(*per_image, strict=True)
    return torch.cat(features).float(), torch.cat(labels)


def measure_statistics(
    model: FasterRCNN, samples: Sequence[Sample], runtime: Runtime, max_images: int = MAX_IMAGES
) -> FeatureStatistics:
    """Return the statistics of `model` on about `max_images` of `samples`, balanced by class."""
    samples_by_class = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: compute_json_digest(sample.path.stem)):
        for name in set(sample.labels):
            samples_by_class[name].append(sample)
    images_per_class = max(min(max_images, MAX_IMAGES) // len(model.classes), 2)
    selected = []
    for name in model.classes:
        selected += samples_by_class[name][:images_per_class]
    unique_samples = list(dict.fromkeys(selected))
    features, labels = collect_features(model, unique_samples, runtime, "Measuring base features")
    return runtime.run_on_main(lambda: fit_statistics(features, labels, model.head.background))


def fit_statistics(features: Tensor, labels: Tensor, background: int) -> FeatureStatistics:
    """Fit `features` [N, D] with class indices `labels` [N], of which `background` is the last."""
    generator = torch.Generator().manual_seed(0)
    channels = features.shape[1]
    rank = min(COVARIANCE_RANK, channels)
    directions = torch.zeros(background + 1, rank, channels)
    deviations = torch.zeros(background + 1, channels)
    components = []
    for class_index in labels.unique().tolist():
        class_features = features[labels == class_index]
        max_components = BACKGROUND_COMPONENTS if class_index == background else CLASS_COMPONENTS
        component_count = max(min(max_components, len(class_features) // 16), 1)
        means, assignments = _run_kmeans(class_features, component_count, generator)
        counts = assignments.bincount(minlength=len(means)).float()
        components.append((torch.full((len(means),), class_index), counts, means))

        residuals = (class_features - means[assignments]).double()
        axes = _compute_principal_axes(residuals)[-rank:]
        directions[class_index, : len(axes)] = axes
        remaining_variance = residuals.square().mean(dim=0) - axes.square().sum(dim=0)
        deviations[class_index] = remaining_variance.clamp(min=0).sqrt()
    class_indices, counts, means = (torch.cat(parts) for parts in zip(*components, strict=True))
    return FeatureStatistics(class_indices, counts, means, directions, deviations)


def _compute_principal_axes(residuals: Tensor) -> Tensor:
    """Return the axes [N or D, D] of `residuals` [N, D], scaled by ascending standard deviation."""
    count, channels = residuals.shape
    if 2 * count < channels:  # as with a ResNet-101, where N × N is far faster than D × D
        eigenvectors: Tensor = torch.linalg.eigh(residuals @ residuals.T).eigenvectors
        return eigenvectors.T @ residuals / math.sqrt(count)
    variances, axes = torch.linalg.eigh(residuals.T @ residuals / count)
    scaled: Tensor = axes * variances.clamp(min=0).sqrt()
    return scaled.T


def _run_kmeans(features: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return `count` means [count, D] of `features` [N, D], and the cluster indices [N]."""
    means = features[torch.randperm(len(features), generator=generator)[:count]]
    for _ in range(KMEANS_ITERATIONS):
        assignments = torch.cdist(features, means).argmin(dim=1)
        sizes = assignments.bincount(minlength=count).clamp(min=1)
        means = torch.zeros_like(means).index_add_(0, assignments, features) / sizes[:, None]
    return means, assignments
