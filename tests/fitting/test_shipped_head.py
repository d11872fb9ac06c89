"""The shipped head, on the published DINOv2 backbone."""

import pytest
import torch

from fsdet import Detector
from fsdet.data.formats.dataset import read_dataset
from fsdet.detectors.dinov2.model import DINOv2Detector
from fsdet.detectors.dinov2.shipped_head import SHIPPED_HEAD_PATH, load_shipped_model
from fsdet.engine.runtime import Runtime
from fsdet.evaluation.metrics import evaluate_detections
from fsdet.structures.samples import list_class_names
from fsdet.utils.errors import UserError

pytestmark = pytest.mark.transformers  # it downloads the backbone


def test_shipped_head_is_small_and_detects_objects(shared):
    assert SHIPPED_HEAD_PATH.stat().st_size < 10**7
    samples = read_dataset(shared / "voc-sample", "val").samples[:6]
    detector = Detector(load_shipped_model(None).eval(), Runtime(torch.device("cpu")))
    detections = [detector.predict(sample.path, threshold=0) for sample in samples]
    assert evaluate_detections(samples, detections, list_class_names(samples)).compute_mean() > 60


def test_different_backbone_weights_are_rejected(shared, monkeypatch):
    monkeypatch.setattr(DINOv2Detector, "compute_backbone_digest", lambda _: "other")
    with pytest.raises(UserError, match="other weights"):
        load_shipped_model(None)
