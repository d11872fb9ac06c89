import numpy as np
from hypothesis import given, strategies

from fsdet.evaluation.operating_point import OperatingPoint
from helpers import draw_box_lists, make_detections, make_sample


def test_each_kind_of_error_has_its_cell():
    boxes = [[20 * index, 0, 20 * index + 10, 10] for index in range(5)]
    samples = [make_sample("p", "aabb", boxes[:4], [0, 0, 0, 1]), make_sample("negative", "")]
    detections = make_detections(
        ("a", 0.9, boxes[0]),
        ("a", 0.8, boxes[0]),  # a duplicate
        ("b", 0.7, boxes[1]),  # of the wrong class
        ("b", 0.6, boxes[3]),  # of a difficult object
    )
    point = OperatingPoint(samples, [detections, make_detections(("b", 0.5, boxes[4]))], "ab")
    summary = point.summarize()
    assert summary["confusion_matrix"] == [[1, 1, 0], [0, 0, 1], [1, 1, 0]]
    assert summary["per_class"]["a"] == {
        "precision": 50, "recall": 50, "false_alarms": 1, "false_alarms_per_image": 0.5, "misses": 1
    }  # fmt: skip
    assert (summary["precision"], summary["misses"], point.rank_images()) == (25, 2, [0, 1])


@given(draw_box_lists(extent=12), draw_box_lists(extent=12), strategies.integers(0, 99))
def test_matrix_counts_each_object_and_detection_once(object_boxes, boxes, seed):
    generator = np.random.default_rng(seed)
    sample = make_sample("p", generator.choice(["a", "b"], len(object_boxes)), object_boxes)
    detections = make_detections(
        *((generator.choice(["a", "b"]), generator.random(), box) for box in boxes + object_boxes)
    )
    point = OperatingPoint([sample], [detections], "ab")
    matrix = point.compute_confusion_matrix()
    assert matrix.sum(axis=1)[:2].tolist() == [sample.labels.count(name) for name in "ab"]
    assert matrix.sum(axis=0)[:2].tolist() == [detections.labels.count(name) for name in "ab"]
    assert point.summarize()["misses"] == point.is_missed.sum()
