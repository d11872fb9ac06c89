import numpy as np
import pytest
from hypothesis import given, strategies
from scipy.stats import binomtest

from fsdet.evaluation.held_out import compute_weighted_ap, evaluate_held_out
from fsdet.evaluation.matching import match_detections
from fsdet.evaluation.metrics import evaluate_detections
from fsdet.evaluation.thresholds import find_best_f1_gap
from helpers import make_detections, make_sample

OBJECT_BOX = [0, 0, 8, 8]
BACKGROUND_BOX = [50, 50, 60, 60]


def simulate_detections(seed, image_count):
    generator = np.random.default_rng(seed)
    samples = [
        make_sample(f"p{index}", generator.choice(["a", "b"], 1)) for index in range(image_count)
    ]
    detections = []
    for _ in samples:
        entries = [
            (generator.choice(["a", "b"]), generator.random(), box)
            for box in (OBJECT_BOX, BACKGROUND_BOX)
        ]
        detections.append(make_detections(*entries))
    return samples, detections


@given(
    strategies.integers(0, 999), strategies.lists(strategies.integers(0, 3), min_size=1, max_size=9)
)
def test_weighted_ap_equals_ap_of_repeated_images(seed, weights):
    samples, detections = simulate_detections(seed, len(weights))
    indices = np.repeat(np.arange(len(weights)), weights)
    repeated_samples = [samples[index] for index in indices]
    repeated_detections = [detections[index] for index in indices]
    per_class = evaluate_detections(repeated_samples, repeated_detections, "ab").per_class
    class_aps = [per_class[name]["AP50"] for name in "ab"]
    expected = [np.nan if ap is None else ap for ap in class_aps]
    actual = compute_weighted_ap(match_detections(samples, detections, "ab"), np.array(weights))
    assert actual == pytest.approx(expected, nan_ok=True)


def test_interval_contains_ap_and_narrows_with_more_images():
    widths = []
    for image_count in (12, 192):
        samples, detections = simulate_detections(0, image_count)
        result = evaluate_held_out(samples, detections, "ab", 0.3)
        assert result["AP50"] == pytest.approx(
            evaluate_detections(samples, detections, "ab").compute_mean()
        )
        low, high = result["interval"]
        assert low < result["AP50"] < high
        widths.append(high - low)
    assert widths[1] < widths[0] / 2


@pytest.mark.parametrize(("box", "true_positive_count"), [(OBJECT_BOX, 10), (BACKGROUND_BOX, 0)])
def test_degenerate_bootstrap_gives_clopper_pearson_interval(box, true_positive_count):
    samples = [make_sample(str(index), "a") for index in range(10)]
    result = evaluate_held_out(samples, [make_detections(("a", 0.8, box))] * 10, "a", 0.3)
    expected = 100 * np.array(binomtest(true_positive_count, 10).proportion_ci())
    assert result["interval"] == pytest.approx(expected)


def test_best_f1_threshold_separates_true_and_false_positives():
    scores = np.array([0.45, 0.9, 0.6, 0.1])
    is_true_positive = np.array([False, True, True, False])
    assert find_best_f1_gap(scores, is_true_positive, 2) == pytest.approx((0.45, 0.6, True))
    assert find_best_f1_gap(scores, np.zeros(4, bool), 2) is None


def test_class_without_objects_has_no_metrics_and_global_threshold():
    detections = make_detections(("a", 0.8, OBJECT_BOX), ("a", 0.4, BACKGROUND_BOX))
    result = evaluate_held_out([make_sample("p", "a")], [detections], "ab", 0.3)
    assert result["AP50"] == 100
    undefined_metrics = dict.fromkeys(["AP50", "interval", "precision", "recall"])
    assert result["classes"]["b"] == undefined_metrics | {"threshold": 0.6}


@given(strategies.floats(0.05, 0.7), strategies.floats(0.75, 1), strategies.floats(0.06, 0.2))
def test_threshold_lies_between_true_and_false_scores(false_score, true_score, other_score):
    """The many low scores of another class must not pull it out of the gap."""
    samples = [make_sample("p", "a"), *(make_sample(str(index), "b") for index in range(9))]
    detections = [
        make_detections(("a", true_score, OBJECT_BOX), ("a", false_score, BACKGROUND_BOX))
    ]
    detections += [make_detections(("b", other_score, OBJECT_BOX))] * 9
    metrics = evaluate_held_out(samples, detections, "ab", 0.3)["classes"]["a"]
    assert max(false_score, true_score / 2) < metrics["threshold"] < true_score
    assert metrics["precision"] == metrics["recall"] == 100


def test_unboxed_objects_do_not_raise_threshold_of_partial_labels():
    samples = [make_sample(str(index), "a") for index in range(4)]
    unboxed = [("a", 0.7, np.add(BACKGROUND_BOX, 20 * index)) for index in range(5)]
    detections = [
        make_detections(("a", score, OBJECT_BOX), *unboxed) for score in (0.9, 0.8, 0.6, 0.6)
    ]
    full, partial = (
        evaluate_held_out(samples, detections, "a", 0.3, is_partly_labeled=[flag] * 4)
        for flag in (False, True)
    )
    assert partial["classes"]["a"]["threshold"] < 0.6 < 0.7 < full["classes"]["a"]["threshold"]


def test_false_alarms_are_counted_on_negative_images():
    samples = [make_sample("p", "a"), make_sample("n1", ""), make_sample("n2", "")]
    detections = [make_detections(("a", score, OBJECT_BOX)) for score in (0.8, 0.9, 0.1)]
    result = evaluate_held_out(samples, detections, "a", 0.3)
    assert (result["negative_images"], result["negative_images_with_detections"]) == (2, 1)
