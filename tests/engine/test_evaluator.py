import pytest
import torch
from torchvision.ops import box_iou

from fsdet.data.formats.dataset import read_dataset
from fsdet.data.loader import ImageLoader
from fsdet.data.sampler import SampleRequest
from fsdet.data.synthetic import SCENE_CLASSES
from fsdet.engine.evaluator import detect_all
from fsdet.engine.runtime import Runtime
from helpers import build_tiny_model

CLASSES = list(SCENE_CLASSES)
RUNTIME = Runtime(torch.device("cpu"), kernels="cpu")


def test_proposal_ious_use_original_image_coordinates(scenes):
    (sample,) = read_dataset(scenes, "test").samples[:1]
    model = build_tiny_model(CLASSES, test_size=64)
    (result,) = detect_all(model, [model.head], [sample], RUNTIME, "Testing")
    rois = model.extract_features(
        ImageLoader([sample], CLASSES, model.test_transform)[[SampleRequest(0)]]
    )
    ious = box_iou(torch.from_numpy(sample.boxes), 2 * rois.boxes[rois.valid])
    assert result.proposal_ious[0].tolist() == pytest.approx(ious.amax(dim=1).tolist())
    assert ious.max() > 0.1
