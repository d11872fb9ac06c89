from dataclasses import replace

import numpy as np
import torch
from hypothesis import given, strategies
from PIL import Image

from fsdet.detectors.dinov2.pseudo_labels import select_pseudo_labels
from fsdet.detectors.dinov2.verification import verify_pseudo_labels
from fsdet.engine.runtime import Runtime
from helpers import build_tiny_dinov2, draw_box_lists, make_detections, make_sample

PERSON = [0, 0, 20, 20]


def make_box(index):
    return [30 * index, 50, 30 * index + 20, 70]


def label_images(*per_image, max_per_class=2):
    """Pseudo-label "cow" in images of one person, given each image's (label, score, box) list."""
    samples = [make_sample(str(index), ["person"], [PERSON]) for index in range(len(per_image))]
    detections = [make_detections(*entries) for entries in per_image]
    return select_pseudo_labels(samples, detections, ["cow"], max_per_class)


def test_top_detections_become_labels_and_confident_others_are_ignored():
    first, second = label_images(
        [("cow", 0.9, make_box(0)), ("cow", 0.7, make_box(1)), ("cow", 0.1, make_box(2))],
        [("cow", 0.75, make_box(0))],
        [("cow", 0.8, make_box(3)), ("person", 0.7, make_box(4))],
    )
    assert (first.name, second.name) == ("0.jpg", "2.jpg")
    assert first.labels == second.labels == ("person", "cow")
    assert first.boxes.tolist() == [PERSON, make_box(0)]
    assert first.ignored.tolist() == [make_box(1)] and not len(second.ignored)


def test_detections_below_relative_score_are_dropped():
    assert len(label_images([("cow", 0.9, make_box(0))], [("cow", 0.5, make_box(0))])) == 1


def test_labeled_and_suppressed_detections_are_dropped():
    assert not label_images(
        [("cow", 0.9, PERSON)], [("person", 0.9, make_box(0)), ("cow", 0.8, make_box(0))], []
    )


@given(strategies.lists(draw_box_lists(), max_size=4), strategies.integers(1, 5))
def test_base_labels_are_kept_and_limit_is_respected(boxes, max_per_class):
    per_image = [
        [("cow", 0.9 - 0.01 * rank, corners) for rank, corners in enumerate(image_boxes)]
        for image_boxes in boxes
    ]
    samples = label_images(*per_image, max_per_class=max_per_class)
    assert sum(sample.labels.count("cow") for sample in samples) <= max_per_class
    for sample in samples:
        assert sample.labels[0] == "person" and np.array_equal(sample.boxes[0], PERSON)
        assert 1 < len(sample.boxes) == len(sample.labels) == len(sample.difficult)


def test_verification_ignores_boxes_that_look_like_another_class(tmp_path):
    image = Image.new("RGB", (200, 200), "red")
    image.paste("blue", (100, 0, 200, 200))
    image.save(tmp_path / "image.png")
    red, blue = [10, 10, 60, 60], [120, 10, 190, 60]

    def build_sample(labels, boxes):
        return replace(make_sample("a", labels, boxes), path=tmp_path / "image.png")

    support = [build_sample(["cow", "horse"], [red, blue]), build_sample(["person"], [red])]
    samples = [
        build_sample(["person", "cow", "cow"], [blue, blue, red]),
        build_sample(["horse"], [red]),
    ]
    model, runtime = build_tiny_dinov2("a"), Runtime(torch.device("cpu"))
    (verified,) = verify_pseudo_labels(model, samples, support, ["cow", "horse"], runtime)
    assert verified.labels == ("person", "cow")
    assert verified.boxes.tolist() == [blue, red] and verified.ignored.tolist() == [blue]
