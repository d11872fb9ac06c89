from collections import Counter

import pytest
from hypothesis import given, strategies
from scipy.stats import chisquare

from fsdet.episodic import EpisodeSampler
from fsdet.utils.errors import UserError

LABELS = [name for name in "abcdef" for _ in range(8)]


@given(
    strategies.permutations(range(len(LABELS))),
    strategies.integers(1, 4),
    strategies.integers(1, 3),
    strategies.integers(1, 2),
    strategies.integers(0, 2**40),
)
def test_episode_has_requested_shape_and_disjoint_groups(order, ways, shots, queries, seed):
    groups = [index // 2 for index in order]
    sampler = EpisodeSampler(
        LABELS, groups, ways=ways, shots=shots, queries=queries, episodes=5, seed=seed
    )
    for classes, support, query in sampler:
        assert len(set(classes)) == ways
        for indices, count in ((support, shots), (query, queries)):
            expected_labels = [name for name in classes for _ in range(count)]
            assert [LABELS[index] for index in indices] == expected_labels
        assert len({*support, *query}) == ways * (shots + queries)
        assert not {groups[index] for index in support} & {groups[index] for index in query}


def test_episode_depends_only_on_seed_and_index():
    def sample_episodes(count, seed):
        return list(EpisodeSampler(LABELS, ways=2, shots=2, episodes=count, seed=seed))

    assert sample_episodes(20, 3)[:5] == sample_episodes(5, 3) != sample_episodes(5, 4)


def test_sampling_is_uniform_with_imbalanced_classes():
    labels = [*LABELS, *"a" * 200]
    episodes = list(EpisodeSampler(labels, ways=2, shots=1, episodes=3000))
    class_counts = Counter(name for episode in episodes for name in episode.classes)
    query_indices = [index for episode in episodes for index in episode.query]
    example_counts = Counter(index for index in query_indices if labels[index] == "b")
    assert (len(class_counts), len(example_counts)) == (6, 8)
    for counts in (class_counts, example_counts):
        assert chisquare([*counts.values()]).pvalue > 0.01


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"ways": 7}, "6 classes"),
        ({"shots": 8}, "a has 8"),
        ({"episodes": 0}, "episodes must be at least 1"),
        ({"episodes": 10**9}, "at most"),
        ({"groups": LABELS}, "too few sources"),
    ],
)
def test_infeasible_options_are_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        list(EpisodeSampler(LABELS, **{"ways": 2, "shots": 1, "episodes": 1} | overrides))
