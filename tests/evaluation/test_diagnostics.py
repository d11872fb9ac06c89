import numpy as np
import pytest
from hypothesis import given, strategies

from fsdet.evaluation.diagnostics import DETECTION_KINDS, Diagnosis
from fsdet.evaluation.estimates import Estimate
from helpers import draw_box_lists, make_detections, make_sample


def make_box(index, shift=0):
    return [20 * index + shift, 0, 20 * index + 10 + shift, 10]


def test_diagnosis_classifies_each_error_kind():
    labels = ["cow"] * 6 + ["horse", "cow"]
    sample = make_sample("a", labels, [*map(make_box, range(8))], [False] * 7 + [True])
    detections = make_detections(
        ("cow", 0.99, make_box(7)),  # on a difficult object, so it is ignored
        ("cow", 0.9, make_box(0)),
        ("cow", 0.8, make_box(0, 1)),  # a duplicate
        ("cow", 0.7, make_box(6)),  # on the horse
        ("cow", 0.6, make_box(1, 6)),  # IoU 0.25
        ("cow", 0.5, make_box(9)),  # background
        ("cow", 0.4, make_box(2)),
        ("cow", 0.3, make_box(3)),  # correct, but not in the top six
        ("horse", 0.2, make_box(4)),
    )
    proposal_ious = [np.array([0.9, 0.6, 0.6, 0.6, 0.6, 0.5, 0.9, 0.9])]
    diagnosis = Diagnosis([sample], [detections], proposal_ious, ["cow", "horse", "cat"])
    summaries = diagnosis.summarize_classes()
    precisions = summaries["cow"].pop("precisions")
    assert (precisions[0], precisions[-1]) == (100, 43)
    assert summaries["cow"] == {
        "objects": 6,
        "proposed": 5,
        "highest_recall": 50,
        "true": 2,
        "wrong_class": 1,
        "poor_box": 2,
        "background": 1,
        "miss": 2,
        "fires_on": {"horse": 1},
    }
    assert summaries["horse"]["fires_on"] == {"cow": 1} and "cat" not in summaries
    examples = diagnosis.select_examples(["cow", "horse"], 3)
    assert [example.score for example in examples["best"]] == [0.9, 0.4]
    assert [(example.score, example.object_label) for example in examples["worst"]] == [
        (0.8, "cow"),
        (0.2, "cow"),
        (0.7, "horse"),
    ]
    assert [(example.kind, example.object_box) for example in examples["missed"]] == [
        ("miss", make_box(3)),
        ("unproposed", make_box(5)),
    ]


@given(
    strategies.lists(
        strategies.tuples(draw_box_lists(extent=20), draw_box_lists(extent=20)), max_size=4
    )
)
def test_kind_counts_are_consistent_and_perfect_detections_have_no_errors(images):
    samples, detections, perfect_detections = [], [], []
    for image_index, (object_boxes, detected_boxes) in enumerate(images):
        # Shift the objects so that they do not overlap.
        object_boxes = [
            [coordinate + 50 * index for coordinate in box]
            for index, box in enumerate(object_boxes)
        ]
        labels = ["ab"[index % 2] for index in range(len(object_boxes))]
        samples.append(make_sample(str(image_index), labels, object_boxes))
        entries = [
            ("ab"[index % 2], 1 / (index + 1), box) for index, box in enumerate(detected_boxes)
        ]
        detections.append(make_detections(*entries))
        entries = [(label, 1, box) for label, box in zip(labels, object_boxes, strict=True)]
        perfect_detections.append(make_detections(*entries))
    proposal_ious = [np.ones(len(sample.labels)) for sample in samples]

    diagnosis = Diagnosis(samples, detections, proposal_ious, "ab")
    detected_labels = [label for instances in detections for label in instances.labels]
    for name, summary in diagnosis.summarize_classes().items():
        expected_count = min(detected_labels.count(name), summary["objects"])
        assert sum(summary[kind] for kind in DETECTION_KINDS) == expected_count
        assert summary["true"] + summary["miss"] <= summary["objects"]

    diagnosis = Diagnosis(samples, perfect_detections, proposal_ious, "ab")
    for summary in diagnosis.summarize_classes().values():
        assert (summary["true"], summary["miss"]) == (summary["objects"], 0)
        assert min(summary["precisions"]) == 100


def test_interval_matches_t_test_on_sleep_data():
    """R's t.test gives 0.7001142 to 2.4598858."""
    estimate = Estimate([1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4], 10)
    assert (estimate.mean, estimate.interval) == pytest.approx((1.58, 0.8798858))
    assert Estimate([1.0], 3).interval is None and Estimate([], 3).mean is None
