import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from pycocotools import mask as coco_mask

from fsdet import Detector
from fsdet.inference.segmentation import segment_detections
from fsdet.modeling.segmenter import Segments
from fsdet.modeling.serialization import save_model
from fsdet.structures.detections import Detections
from fsdet.structures.masks import Mask
from helpers import build_tiny_dinov2, create_noise_image, make_detections

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


def decode_with_pycocotools(encoding):
    return coco_mask.decode(coco_mask.frPyObjects(encoding, *encoding["size"])).astype(bool)


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=6)))
def test_run_length_encoding_matches_pycocotools(pixels):
    mask = Mask.from_array(pixels)
    assert np.array_equal(mask.to_array(), pixels)
    assert np.array_equal(decode_with_pycocotools(mask.to_json()), pixels)


def test_masks_follow_their_boxes_through_sorting_and_filtering():
    mask = Mask.from_array(np.ones((2, 2), bool))
    first, second = (make_detections(("a", score, [0, 0, 1, 1])) for score in (0.2, 0.9))
    joined = Detections.concatenate([Detections(first.boxes, first.scores, ["a"], [mask]), second])
    assert joined.masks == [None, mask]
    assert joined.filter_by_score(0.5).masks == [None]


class BrightPixelSegmenter:
    """Segments the white pixels of a square image, whatever the prompt."""

    def __init__(self):
        self.sizes = []

    def embed_image(self, image, dtype):
        self.sizes.append(image.size)
        return torch.tensor(np.array(image.convert("L"))) - 128.0

    def segment_boxes(self, embedding, boxes, size):
        return Segments(embedding.expand(len(boxes), -1, -1), size)


def test_box_is_segmented_in_its_smallest_window():
    image, segmenter = Image.new("RGB", (200, 200)), BrightPixelSegmenter()
    image.paste("white", (120, 110, 140, 150))
    detections = make_detections(("a", 0.9, [116, 110, 140, 158]), ("a", 0.1, [0, 0, 150, 150]))
    windows = [(0, 0, 100, 100), (100, 100, 200, 200), (0, 0, 200, 200)]
    segmented = segment_detections(
        segmenter, image, detections, np.array([True, False]), windows, torch.float32
    )
    assert segmenter.sizes == [(100, 100)]
    assert segmented.boxes.tolist() == [[118, 110, 140, 154], [0, 0, 150, 150]]
    assert np.array_equal(segmented.masks[0].to_array(), np.array(image)[..., 0] > 0)
    assert segmented.masks[1] is None


@pytest.mark.transformers
def test_command_and_api_give_the_same_masks(fsdet, tiny_sam2, tmp_path):
    save_model(tmp_path / "model.safetensors", build_tiny_dinov2("ab"), {})
    path = tmp_path / "image.png"
    create_noise_image(1, (90, 70)).save(path)
    plain = Detector.load(tmp_path).predict(path, threshold=0)
    threshold = float(plain.scores[3:5].mean())
    detections = Detector.load(tmp_path, masks=True, segmenter=tiny_sam2).predict(path, threshold)
    assert plain.masks is None and np.array_equal(detections.scores, plain.scores[:4])

    options = ["--threshold", threshold, "--masks", "--segmenter", tiny_sam2]
    fsdet("predict", tmp_path, path, "--out", tmp_path / "out", *options)
    entries = json.loads((tmp_path / "out/detections.json").read_bytes())
    assert [entry["box"] for entry in entries] == detections.boxes.tolist()
    for entry, mask in zip(entries, detections.masks, strict=True):
        assert np.array_equal(decode_with_pycocotools(entry["segmentation"]), mask.to_array())
    assert any(mask.to_array().any() for mask in detections.masks)
