import numpy as np
import pytest
from hypothesis import given, strategies

from fsdet.evaluation.metrics import METRICS, evaluate_detections
from fsdet.structures.detections import Detections
from helpers import draw_box_lists, make_detections, make_sample

BOX_A, BOX_B, BOX_C = [0, 0, 10, 10], [20, 0, 30, 10], [50, 50, 60, 60]


def compute_ap50(samples, detections, metric="voc07"):
    return evaluate_detections(samples, detections, ["cat"], metric).compute_mean()


@pytest.mark.parametrize(
    ("metric", "expected"),
    [("voc07", (6 + 5 * 0.5) / 11), ("voc12", 0.75), ("coco", (51 + 50 * 0.5) / 101)],
)
def test_ap_matches_closed_form_value(metric, expected):
    detections = make_detections(
        ("cat", 0.9, BOX_A), ("cat", 0.8, BOX_A), ("cat", 0.7, BOX_C), ("cat", 0.6, BOX_B)
    )
    sample = make_sample("a", ["cat"] * 2, [BOX_A, BOX_B])
    assert compute_ap50([sample], [detections], metric) == pytest.approx(100 * expected)


@pytest.mark.parametrize("metric", METRICS)
def test_difficult_objects_are_ignored(metric):
    sample = make_sample("a", ["cat"] * 3, [BOX_A, BOX_B, BOX_C], difficult=[False, True, True])
    detections = make_detections(("cat", 0.9, BOX_B), ("cat", 0.8, BOX_A))
    assert compute_ap50([sample], [detections], metric) == pytest.approx(100)


@pytest.mark.parametrize("metric", METRICS)
def test_undetected_class_scores_zero_and_class_without_objects_is_excluded(metric):
    samples = [make_sample("a", ["cat"], [BOX_A])]
    scores = evaluate_detections(samples, [Detections()], ["cat", "dog"], metric)
    assert (scores.compute_mean(), scores.per_class["dog"]["AP50"]) == (0, None)
    detections = make_detections(("cat", 0.5, BOX_A), ("dog", 0.9, BOX_B))
    assert evaluate_detections(
        samples, [detections], ["cat", "dog"], metric
    ).compute_mean() == pytest.approx(100)


@pytest.mark.parametrize("metric", METRICS)
def test_detection_on_negative_image_is_false_positive(metric):
    samples = [make_sample("a", ["cat"], [BOX_A]), make_sample("b", [])]
    detections = [make_detections(("cat", 0.5, BOX_A)), make_detections(("cat", 0.9, BOX_A))]
    assert compute_ap50(samples, detections, metric) == pytest.approx(50)


def test_iou_equal_to_threshold_is_false_positive():
    detections = make_detections(("cat", 1, [0, 0, 10, 5]))
    assert compute_ap50([make_sample("a", ["cat"], [BOX_A])], [detections]) == 0


def test_recall_of_three_tenths_is_below_fourth_voc07_threshold():
    sample = make_sample("a", ["cat"] * 10)
    detections = make_detections(*(("cat", 1, box) for box in sample.boxes[:3]))
    assert compute_ap50([sample], [detections]) == pytest.approx(300 / 11)


@given(
    strategies.lists(draw_box_lists(1), min_size=1, max_size=3), strategies.sampled_from(METRICS)
)
def test_perfect_detections_score_100(images, metric):
    images = [np.unique(boxes, axis=0) for boxes in images]
    samples = [make_sample("a", ["cat"] * len(boxes), boxes) for boxes in images]
    detections = [make_detections(*(("cat", 1, box) for box in boxes)) for boxes in images]
    assert compute_ap50(samples, detections, metric) == pytest.approx(100)


def compute_reference_voc07_ap(samples, detections):
    """Apply the VOC protocol to one detection at a time, on 1-based inclusive boxes."""

    def compute_area(x1, y1, x2, y2):
        return max(x2 - x1 + 1, 0) * max(y2 - y1 + 1, 0)

    def compute_iou(box1, box2):
        box1, box2 = np.add(box1, [1, 1, 0, 0]), np.add(box2, [1, 1, 0, 0])
        intersection = compute_area(*np.maximum(box1, box2)[:2], *np.minimum(box1, box2)[2:])
        return intersection / (compute_area(*box1) + compute_area(*box2) - intersection)

    entries = [
        (-confidence, image_index, tuple(box))
        for image_index, instances in enumerate(detections)
        for confidence, box in zip(instances.scores, instances.boxes, strict=True)
    ]
    object_count = sum((~sample.difficult).sum() for sample in samples)
    matched_objects, curve = set(), []
    for _, image_index, box in sorted(entries):
        ious = [compute_iou(box, object_box) for object_box in samples[image_index].boxes]
        if max(ious, default=0) > 0.5:
            if samples[image_index].difficult[np.argmax(ious)]:
                continue
            matched_objects.add((image_index, np.argmax(ious)))
        curve.append((len(matched_objects) / object_count, len(matched_objects) / (len(curve) + 1)))
    precisions = [
        max((precision for recall, precision in curve if recall >= threshold), default=0)
        for threshold in np.arange(0, 1.1, 0.1)
    ]
    return 100 * np.mean(precisions)


@given(
    strategies.lists(
        strategies.tuples(draw_box_lists(extent=6), draw_box_lists(extent=6)), max_size=4
    )
)
def test_voc07_matches_reference_implementation(images):
    generator = np.random.default_rng(0)
    samples, detections = [make_sample("a", ["cat"], [BOX_A])], [Detections()]
    for object_boxes, boxes in images:
        difficult = generator.random(len(object_boxes)) < 0.3
        samples.append(make_sample("a", ["cat"] * len(object_boxes), object_boxes, difficult))
        detections.append(make_detections(*(("cat", generator.random(), box) for box in boxes)))
    assert compute_ap50(samples, detections) == pytest.approx(
        compute_reference_voc07_ap(samples, detections)
    )
