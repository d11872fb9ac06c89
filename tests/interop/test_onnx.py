"""Comparing an ONNX export in onnxruntime with fsdet, on seeded weights."""

import json
import os
import sys
from functools import partial

import numpy as np
import pytest
import torch

from fsdet import Detector
from fsdet.modeling.interfaces import Usage
from fsdet.modeling.serialization import save_model
from helpers import REFINED, REPOSITORY, build_tiny_dinov2, build_tiny_model, create_noise_image

CLASSES = ["café", "b", "c"]
SIZES = [(60, 40), (333, 500), (1000, 90), (5, 3)]


def build_fitted_model(build_model):
    model = build_model(CLASSES)
    if getattr(model.architecture, "refinement", False):  # as `fit` leaves it
        generator = torch.Generator().manual_seed(0)
        for module in (model.head.add_box_classifier(), model.head.add_rejection(5)):
            for tensor in module.buffers():
                tensor.uniform_(-0.05, 0.05, generator=generator)
        model.head.box_classifier.confidences.fill_(0.5)
    else:  # heads merge alike in every detector, and a second two-stage head is slow to trace
        model.head.earlier = build_model(CLASSES[:2]).head
        model.head.retrained = [0]
    return model


def assert_same_detections(outputs, expected, classes, tolerance):
    boxes, scores, labels = outputs
    assert len(scores) == len(expected) > 0
    assert scores == pytest.approx(expected.scores, abs=2e-3)
    # Detections of nearly equal scores may swap their order.
    distances = np.abs(boxes[:, None] - expected.boxes).max(axis=2)
    distances[np.array(classes)[labels][:, None] != np.array(expected.labels)] = np.inf
    assert distances.min(axis=0).max() < tolerance


@pytest.fixture
def export_and_load(fsdet, onnxruntime):
    def export(model, directory):
        save_model(directory / "model.safetensors", model, {})
        path = directory / "out.onnx"
        fsdet("export", directory, "--to", "onnx", "--out", path)
        return onnxruntime.InferenceSession(path), Detector.load(directory, "cpu", "fp32")

    return export


@pytest.mark.parametrize(
    "build_model", [build_tiny_model, build_tiny_dinov2, partial(build_tiny_dinov2, **REFINED)]
)
def test_export_gives_same_detections_at_any_size(fsdet, export_and_load, tmp_path, build_model):
    model = build_fitted_model(build_model)
    model.architecture.score_threshold = 0.01
    model.usage = {"c": Usage(0.3 if build_model is build_tiny_model else 0.03)}
    session, detector = export_and_load(model, tmp_path)
    content = (tmp_path / "out.onnx").read_bytes()
    assert os.fsencode(REPOSITORY) not in content and os.fsencode(sys.prefix) not in content
    classes = json.loads(session.get_modelmeta().custom_metadata_map["fsdet"])["classes"]
    for size in SIZES:
        image = create_noise_image(1, size)
        boxes, scores, labels = session.run(None, {"picture": np.asarray(image)})
        expected = detector.predict(image)
        assert_same_detections((boxes, scores, labels), expected, classes, 0.002 * max(size))
    argv = ["export", tmp_path, "--to", "onnx", "--out", tmp_path / "out.onnx"]
    assert "exists" in fsdet(*argv, code=1).err


@pytest.mark.parametrize("build_model", [build_tiny_model, build_tiny_dinov2])
def test_export_runs_with_no_detection_at_all(export_and_load, tmp_path, build_model):
    model = build_model(CLASSES)
    model.architecture.score_threshold = 0.9999
    model.usage = {"c": Usage(0.9999, tile=32)}
    session, _ = export_and_load(model, tmp_path)
    outputs = session.run(None, {"picture": np.asarray(create_noise_image())})
    assert [output.shape for output in outputs] == [(0, 4), (0,), (0,)]


def test_export_tiles_each_class_as_stored(export_and_load, tmp_path):
    model = build_tiny_dinov2(CLASSES, proposed_boxes=8)
    model.architecture.score_threshold = 0.005
    # At the model's input size, a tile needs no resizing, which rounds differently in ONNX.
    model.usage = {"café": Usage(0.005, tile=112), "c": Usage(0.005, tile=140)}
    session, detector = export_and_load(model, tmp_path)
    for size in [(112, 112), (169, 112), (530, 200)]:
        image = create_noise_image(1, size)
        outputs = session.run(None, {"picture": np.asarray(image)})
        assert_same_detections(outputs, detector.predict(image), CLASSES, 0.5)
    assert len(outputs[0]) > len(detector.predict(image, tile=0))
