from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, strategies

from coco_evaluation import CLASSES, build_coco_document, generate_image, run_pycocotools
from fsdet.data.folds import Fold
from fsdet.evaluation.metrics import evaluate_detections
from fsdet.experiments.results import summarize_scores
from fsdet.structures.detections import Detections
from fsdet.structures.samples import to_box_array
from helpers import make_detections, make_sample


def assert_equal_to_pycocotools(samples, detections, classes, max_dets):
    documents = [build_coco_document(images, classes) for images in (samples, detections)]
    reference = run_pycocotools(*documents, max_dets).eval
    actual = evaluate_detections(samples, detections, classes, "coco", max_dets).per_class
    for class_index, name in enumerate(classes):
        precision = reference["precision"][:, :, class_index, :, -1]  # [IoU, recall, area range]
        values = {
            "AP": precision[:, :, 0],
            "AP50": precision[0, :, 0],
            "AP75": precision[5, :, 0],
            "APs": precision[:, :, 1],
            "APm": precision[:, :, 2],
            "APl": precision[:, :, 3],
            "AR": reference["recall"][:, class_index, 0, -1],
        }
        expected = {
            key: None if value.min() < 0 else 100 * value.mean() for key, value in values.items()
        }
        assert actual[name] == pytest.approx(expected, abs=1e-9)


def generate_grid_boxes(generator, count):
    """On this grid, IoUs equal each other and the thresholds, and areas equal the ranges' ends."""
    corners = generator.choice([0, 16, 32], (count, 2))
    sizes = generator.choice([16, 32, 64, 96, 128], (count, 1)) + generator.choice(
        [0, 0, 16], (count, 2)
    )
    return to_box_array(np.hstack([corners, corners + sizes]))


@given(strategies.integers(0, 10_000), strategies.sampled_from([1, 5, 100, 500]))
def test_metrics_match_pycocotools_with_ties_crowds_and_empty_images(seed, max_dets):
    generator = np.random.default_rng(seed)
    classes, weights = ["common", "rare", "absent"], [0.9, 0.1, 0]
    samples, detections = [], []
    for _ in range(4):
        count = generator.choice([0, 1, 3, 12])
        labels = generator.choice(classes, count, p=weights).tolist()
        is_crowd = generator.random(count) < 0.15
        sample = make_sample("a", labels, generate_grid_boxes(generator, count), is_crowd)
        areas = generator.choice([9.0, 32**2, 2000, 96**2, 20_000], count) if seed % 2 else None
        samples.append(replace(sample, crowd=is_crowd, areas=areas))
        count = generator.choice([0, 3, 20, 130])
        labels = generator.choice(classes, count, p=[0.85, 0.1, 0.05]).tolist()
        scores = generator.integers(1, 5, count) / 4
        detections.append(Detections(generate_grid_boxes(generator, count), scores, labels))
    assert_equal_to_pycocotools(samples, detections, classes, max_dets)


def test_metrics_match_pycocotools_on_benchmark_data():
    generator = np.random.default_rng(0)
    samples, detections = zip(*(generate_image(generator) for _ in range(8)), strict=True)
    assert_equal_to_pycocotools(samples, detections, CLASSES, 100)


def test_summary_has_all_means_and_no_base_mean_without_base_classes():
    box = [0, 0, 10, 10]
    samples = [make_sample("a", ["cat", "unevaluated"], [box, box])]
    detections = [make_detections(("cat", 0.9, [50, 50, 60, 60]), ("cat", 0.8, box))]
    fold = Fold(base=(), novel=("cat",))
    summary = summarize_scores(samples, detections, ["cat"], fold, "coco")
    expected = {"AP": 50, "AP50": 50, "AP75": 50, "APs": 50, "APm": None, "APl": None, "AR": 100}
    for key, value in expected.items():
        assert (summary[key], summary[f"n{key}"], summary[f"b{key}"]) == (value, value, None)
    assert summarize_scores(samples, detections, ["cat"], fold, "coco", max_dets=1)["nAR"] == 0
