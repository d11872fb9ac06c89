"""The episodic tasks, which run a method on episodes to compute its losses or its metrics."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fsdet.episodic.classification import (
    classify_episodes,
    compute_episode_losses,
    count_correct_queries,
    validate_logits,
)
from fsdet.episodic.masks import IGNORE_INDEX, read_mask, remap_mask
from fsdet.episodic.methods import EpisodeImage, FeatureExtractor, LabeledImage
from fsdet.episodic.pascal import Example
from fsdet.episodic.sampling import Episode, EpisodeSampler
from fsdet.episodic.statistics import EpisodeCounts, MetricValue
from fsdet.utils.progress import track

Metrics = dict[str, MetricValue]


class TaskResult(NamedTuple):
    """The metrics of one fold."""

    metrics: Metrics  # by metric name
    per_class: Metrics  # the primary metric, by class name


class Task(ABC):
    """Runs `method` on episodes that index into `examples`, with `extract_features` as backbone."""

    primary_metric: str
    min_ways: int
    default_ways: int
    default_episode_count: int

    def __init__(
        self, method: Any, examples: Sequence[Example], extract_features: FeatureExtractor
    ) -> None:
        self.method = method
        self.examples = examples
        self.extract_features = extract_features

    @abstractmethod
    def compute_losses(self, episodes: Sequence[Episode]) -> Tensor:
        """Return the loss of each of the E `episodes`, [E]."""

    @abstractmethod
    def evaluate_episodes(self, sampler: EpisodeSampler, title: str) -> TaskResult:
        """Return the metrics over the episodes of `sampler`. `title` labels the progress bar."""

    def _load_labeled_image(self, index: int, classes: list[str]) -> LabeledImage:
        example = self.examples[index]
        mask = remap_mask(read_mask(example.mask_path), classes)
        return LabeledImage(example.image_path, self.extract_features, mask, len(classes))


class Classification(Task):
    """Few-shot classification. The constructor embeds each example once."""

    primary_metric = "accuracy"
    min_ways = 2
    default_ways = 5
    default_episode_count = 10_000

    @torch.no_grad()
    def __init__(
        self, method: Any, examples: Sequence[Example], extract_features: FeatureExtractor
    ) -> None:
        super().__init__(method.eval(), examples, extract_features)
        embeddings = []
        for index in track(range(len(examples)), "Embedding", len(examples)):
            image = self._load_labeled_image(index, [examples[index].label])
            embeddings.append(method.embed(image))
        self.embeddings = torch.stack(embeddings)

    def compute_losses(self, episodes: Sequence[Episode]) -> Tensor:
        """Return the mean cross-entropy over the queries of each of `episodes`, [E]."""
        return compute_episode_losses(classify_episodes(self.method, self.embeddings, episodes))

    def evaluate_episodes(self, sampler: EpisodeSampler, title: str) -> TaskResult:
        """Return the accuracy over the episodes of `sampler`."""
        counts = count_correct_queries(
            self.method, self.embeddings, sampler, sampler.classes, title
        )
        metrics = {self.primary_metric: counts.compute_micro_average()}
        return TaskResult(metrics, counts.compute_per_class(sampler.classes))


class Segmentation(Task):
    """Few-shot segmentation of all the episode's classes, at each query's original resolution."""

    primary_metric = "mIoU"
    min_ways = 1
    default_ways = 1
    default_episode_count = 1000

    def compute_losses(self, episodes: Sequence[Episode]) -> Tensor:
        """Return the mean per-pixel cross-entropy over the queries of each of `episodes`, [E]."""
        episode_losses = []
        for episode in episodes:
            query_losses = [
                functional.cross_entropy(logits[None], mask[None].long(), ignore_index=IGNORE_INDEX)
                for logits, mask in self._segment_queries(episode)
            ]
            episode_losses.append(torch.stack(query_losses).mean())
        return torch.stack(episode_losses)

    def evaluate_episodes(self, sampler: EpisodeSampler, title: str) -> TaskResult:
        """Return the mIoU and the FB-IoU over the episodes of `sampler`."""
        episode_classes, episode_matrices = [], []
        for episode in track(sampler, title, len(sampler)):
            query_matrices = [
                _compute_confusion_matrix(logits.max(dim=0).indices, mask, 1 + sampler.ways)
                for logits, mask in self._segment_queries(episode)
            ]
            episode_classes.append(episode.classes)
            episode_matrices.append(sum(query_matrices))
        confusion = np.stack(episode_matrices)  # [E, 1 + N, 1 + N]
        intersections, unions = _compute_iou_terms(confusion)
        class_counts = EpisodeCounts.from_episodes(
            sampler.classes, episode_classes, intersections[:, 1:], unions[:, 1:]
        )
        # FB-IoU merges all classes into one foreground class.
        merged_rows = np.add.reduceat(confusion, [0, 1], axis=1)
        binary_confusion = np.add.reduceat(merged_rows, [0, 1], axis=2)
        binary_counts = EpisodeCounts(*_compute_iou_terms(binary_confusion))
        metrics = {
            self.primary_metric: class_counts.compute_macro_average(),
            "FB-IoU": binary_counts.compute_macro_average(),
        }
        return TaskResult(metrics, class_counts.compute_per_class(sampler.classes))

    def _segment_queries(self, episode: Episode) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the logits [1 + N, H, W] and the ground-truth mask [H, W] of each query."""
        support = [self._load_labeled_image(index, episode.classes) for index in episode.support]
        for index in episode.query:
            query = self._load_labeled_image(index, episode.classes)
            logits = self.method(support, EpisodeImage(query.path, self.extract_features))
            logits = validate_logits(self.method, logits, (None, None, 1 + query.ways))
            channels_first = logits.permute(2, 0, 1)[None].contiguous()
            resized = functional.interpolate(channels_first, query.mask.shape, mode="bilinear")
            yield resized[0], query.mask.to(resized.device)


def _compute_confusion_matrix(prediction: Tensor, target: Tensor, class_count: int) -> np.ndarray:
    """Return the pixel counts [target class, predicted class] of two masks [H, W].

    Pixels where `target` is IGNORE_INDEX fall outside the matrix and are dropped.
    """
    entry_count = class_count * class_count
    flat_indices = prediction.add(target, alpha=class_count).flatten()
    pixel_counts = flat_indices.bincount(minlength=entry_count)[:entry_count]
    return pixel_counts.view(class_count, class_count).cpu().numpy()


def _compute_iou_terms(confusion: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the intersections and the unions, each [E, C], of `confusion` [E, C, C]."""
    intersections = confusion.diagonal(axis1=1, axis2=2)
    unions = confusion.sum(axis=1) + confusion.sum(axis=2) - intersections
    return intersections, unions
