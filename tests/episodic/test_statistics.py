import numpy as np
import pytest
from hypothesis import given, strategies
from scipy import stats

from fsdet.episodic.statistics import EpisodeCounts, MetricValue, average_metrics


@given(strategies.lists(strategies.integers(0, 4), min_size=2, max_size=50))
def test_accuracy_interval_is_student_t_interval(correct_counts):
    episode_count = len(correct_counts)
    numerators = np.array(correct_counts, float)[:, None]
    counts = EpisodeCounts(numerators, np.full((episode_count, 1), 4.0))
    accuracies = 25.0 * np.array(correct_counts)
    expected_interval = stats.t.ppf(0.975, episode_count - 1) * stats.sem(accuracies)
    assert counts.compute_micro_average() == pytest.approx(
        (accuracies.mean(), expected_interval), abs=1e-9
    )


def simulate_iou_counts(seed, episode_count):
    generator = np.random.default_rng(seed)
    class_indices = generator.integers(3, size=(episode_count, 1))
    unions = generator.gamma(2, size=(episode_count, 1))
    intersections = unions * generator.beta(1 + class_indices, 2)
    episode_classes = [["abc"[index]] for index in class_indices[:, 0]]
    return EpisodeCounts.from_episodes("abc", episode_classes, intersections, unions)


def test_miou_interval_has_95_percent_coverage():
    true_miou = 100 * np.mean([1 / 3, 2 / 4, 3 / 5])
    metrics = [simulate_iou_counts(seed, 200).compute_macro_average() for seed in range(600)]
    coverage = np.mean([abs(value - true_miou) < interval for value, interval in metrics])
    assert 0.92 < coverage < 0.98


def test_miou_sums_pixels_per_class_before_averaging():
    episode_classes = [["a"], ["a"], ["b"]]
    intersections = np.array([[1], [9], [1]])
    unions = [[10], [10], [4]]
    counts = EpisodeCounts.from_episodes("abc", episode_classes, intersections, unions)
    assert counts.compute_macro_average() == (37.5, None)
    assert [metric.value for metric in counts.compute_per_class("abc").values()] == [50, 25, None]


def test_average_metrics_combines_values_and_intervals():
    assert average_metrics([MetricValue(10, 3), MetricValue(20, 4)]) == (15, 2.5)
    assert average_metrics([MetricValue(10, None), MetricValue(20, 4)]) == (15, None)
