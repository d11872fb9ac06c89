"""Sampling of N-way K-shot episodes from any labeled examples."""

import random
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from fsdet.utils.errors import UserError

MAX_ATTEMPTS = 1000
MAX_EPISODES = 10_000_000


class Episode(NamedTuple):
    """N class names, and the example indices of the support and query sets, sorted by class."""

    classes: list[str]  # [N]
    support: list[int]  # [N × K]
    query: list[int]  # [N × Q]


class EpisodeSampler:
    """Samples classes, and then their examples, uniformly. It can be a DataLoader's `sampler`.

    It yields `episodes` episodes of `ways` classes, each with `shots` support examples and
    `queries` query examples. An episode depends only on `seed` and its index. Example i has the
    class `labels[i]` and the group `groups[i]`, such as an image or a source video. No group is in
    both the support set and the query set.
    """

    def __init__(
        self,
        labels: Sequence[str],
        groups: Sequence[Hashable] | None = None,
        *,
        ways: int,
        shots: int,
        queries: int = 1,
        episodes: int,
        seed: int = 0,
    ) -> None:
        counts = {"ways": ways, "shots": shots, "queries": queries, "episodes": episodes}
        for name, count in counts.items():
            if count < 1:
                raise UserError(f"{name} must be at least 1, got {count}.")
        if seed < 0:
            raise UserError(f"seed must be at least 0, got {seed}.")
        if episodes > MAX_EPISODES:
            raise UserError(f"episodes must be at most {MAX_EPISODES:,}, got {episodes:,}.")
        self.ways, self.shots, self.queries = ways, shots, queries
        self.episodes, self.seed = episodes, seed
        self.groups = range(len(labels)) if groups is None else groups
        self.indices_by_class = defaultdict(list)
        for index, label in enumerate(labels):
            self.indices_by_class[label].append(index)
        self.classes = sorted(self.indices_by_class)
        if ways > len(self.classes):
            raise UserError(f"ways is {ways}, but the data has only {len(self.classes)} classes.")
        self._check_class_sizes()

    def __len__(self) -> int:
        return self.episodes

    def __iter__(self) -> Iterator[Episode]:
        return map(self.sample_episode, range(self.episodes))

    def sample_episode(self, episode_index: int) -> Episode:
        """Return the episode at `episode_index`."""
        # The first class name gives each fold a different random stream.
        generator = random.Random(f"{self.seed} {self.classes[0]} {episode_index}")
        classes = generator.sample(self.classes, self.ways)
        pools = [self.indices_by_class[name] for name in classes]
        for _ in range(MAX_ATTEMPTS):
            query = _sample_from_pools(generator, pools, self.queries)
            query_groups = {self.groups[index] for index in query}
            support_pools = [
                [index for index in pool if self.groups[index] not in query_groups]
                for pool in pools
            ]
            if min(map(len, support_pools)) >= self.shots:
                support = _sample_from_pools(generator, support_pools, self.shots)
                return Episode(classes, support, query)
        raise UserError(
            f"The examples of {', '.join(classes)} come from too few sources for disjoint support "
            f"and query sets. Reduce shots ({self.shots}) or queries ({self.queries})."
        )

    def _check_class_sizes(self) -> None:
        min_size = self.shots + self.queries
        sizes = {name: len(self.indices_by_class[name]) for name in self.classes}
        too_small = [f"{name} has {size}" for name, size in sizes.items() if size < min_size]
        if too_small:
            raise UserError(
                f"Each class needs {min_size} examples, but {', '.join(too_small)}. "
                f"Reduce shots ({self.shots}) or queries ({self.queries})."
            )


def _sample_from_pools(generator: random.Random, pools: list[list[int]], count: int) -> list[int]:
    """Return `count` distinct indices from each of `pools`, concatenated."""
    return [index for pool in pools for index in generator.sample(pool, count)]
