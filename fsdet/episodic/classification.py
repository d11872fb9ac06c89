"""Batched classification of episodes, from precomputed embeddings.

Shapes: E episodes, N ways, K shots, and M queries per episode.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from math import ceil
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fsdet.episodic.sampling import Episode
from fsdet.episodic.statistics import EpisodeCounts
from fsdet.utils.errors import UserError
from fsdet.utils.progress import track

ELEMENTS_PER_BATCH = 2**22

# Maps the support [E, N, K, ...] and the query [E, M, ...] to logits [E, M, N].
ClassifierFunction = Callable[[Tensor, Tensor], Tensor]


class Episodes(Protocol):
    """A sized, re-iterable collection of episodes, such as a list or an `EpisodeSampler`."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Episode]: ...


def classify_episodes(
    method: ClassifierFunction, embeddings: Tensor, episodes: Sequence[Episode]
) -> Tensor:
    """Return the logits [E, M, N] of `method` on `episodes`, which index into `embeddings`."""
    ways = len(episodes[0].classes)
    support = embeddings[torch.tensor([episode.support for episode in episodes])]
    query = embeddings[torch.tensor([episode.query for episode in episodes])]
    logits = method(support.unflatten(1, (ways, -1)), query)
    return validate_logits(method, logits, (*query.shape[:2], ways))


def build_query_targets(logits: Tensor) -> Tensor:
    """Return the class indices [E, M] for `logits` [E, M, N]. Queries are sorted by class."""
    episode_count, query_count, ways = logits.shape
    query_indices = torch.arange(query_count, device=logits.device).expand(episode_count, -1)
    return query_indices * ways // query_count


def compute_episode_losses(logits: Tensor) -> Tensor:
    """Return each episode's mean cross-entropy [E], given `logits` [E, M, N]."""
    targets = build_query_targets(logits)
    return functional.cross_entropy(logits.mT, targets, reduction="none").mean(dim=1)


@torch.no_grad()
def count_correct_queries(
    method: ClassifierFunction,
    embeddings: Tensor,
    episodes: Episodes,
    classes: Sequence[str],
    title: str,
) -> EpisodeCounts:
    """Count the queries that `method` classifies correctly, for each episode and each of `classes`.

    `episodes` index into `embeddings`, and `title` labels the progress bar.
    """
    first_episode = next(iter(episodes))
    ways = len(first_episode.classes)
    queries_per_class = len(first_episode.query) // ways
    examples_per_episode = len(first_episode.support) + len(first_episode.query)
    batch_size = ceil(ELEMENTS_PER_BATCH / (examples_per_episode * embeddings[0].numel()))
    batches = batched(episodes, batch_size)
    correct_counts, episode_classes = [], []
    for batch in track(batches, title, ceil(len(episodes) / batch_size)):
        logits = classify_episodes(method, embeddings, batch)
        is_correct = logits.argmax(dim=2) == build_query_targets(logits)
        correct_counts += is_correct.view(len(batch), ways, -1).sum(dim=2).tolist()
        episode_classes += [episode.classes for episode in batch]
    return EpisodeCounts.from_episodes(
        classes, episode_classes, np.array(correct_counts), queries_per_class
    )


def validate_logits(method: object, logits: Tensor, expected_shape: Sequence[int | None]) -> Tensor:
    """Return `logits` in fp32. Raises UserError, which names `method`, for NaN or a wrong shape.

    None in `expected_shape` matches any size.
    """
    name = type(method).__name__
    has_expected_shape = logits.ndim == len(expected_shape) and all(
        expected in (None, actual)
        for expected, actual in zip(expected_shape, logits.shape, strict=True)
    )
    if not has_expected_shape:
        sizes = ", ".join("any" if size is None else str(size) for size in expected_shape)
        raise UserError(f"{name} returned logits of shape {[*logits.shape]}, expected [{sizes}].")
    if logits.isnan().any():
        raise UserError(f"{name} returned NaN logits. Check for a division by zero.")
    return logits.float()
