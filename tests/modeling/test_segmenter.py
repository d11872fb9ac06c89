"""SAM 2 against transformers' processor on the published weights, and the boxes of its masks."""

import shutil
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from torchvision.ops import masks_to_boxes

from fsdet.data.formats.dataset import read_dataset
from fsdet.data.image_io import read_image
from fsdet.modeling.backbones.specs import DEFAULT_SEGMENTER
from fsdet.modeling.segmenter import Segments, correct_boxes, load_segmenter
from fsdet.ops.boxes import pairwise_iou
from fsdet.utils.errors import UserError


@pytest.mark.transformers
def test_masks_match_transformers_and_fit_true_boxes(shared):
    from transformers import Sam2Processor

    sample = read_dataset(shared / "voc-sample", "test").samples[0]
    image, boxes = read_image(sample.path), torch.from_numpy(sample.boxes)
    segmenter = load_segmenter(DEFAULT_SEGMENTER)
    segments = segmenter.segment_boxes(
        segmenter.embed_image(image, torch.float32), boxes, image.size
    )
    assert pairwise_iou(segments.compute_boxes(), boxes).diagonal().mean() > 0.8

    preprocess = Sam2Processor.from_pretrained(DEFAULT_SEGMENTER)
    inputs = preprocess(images=image, input_boxes=[boxes.tolist()], return_tensors="pt")
    outputs = segmenter.network(**inputs, multimask_output=False)
    (expected,) = preprocess.post_process_masks(outputs.pred_masks, inputs["original_sizes"])
    for mask, expected_mask in zip(segments.iterate_masks(), expected[:, 0].numpy(), strict=True):
        assert (mask & expected_mask).sum() / (mask | expected_mask).sum() > 0.98


@given(strategies.integers(0, 1000))
def test_mask_boxes_match_torchvision(seed):
    logits = torch.randn(3, 12, 12, generator=torch.Generator().manual_seed(seed)) - 2
    logits[:, 5, 7] = 1
    expected = masks_to_boxes(logits > 0) + torch.tensor([0, 0, 1, 1])
    boxes = Segments(logits, (120, 36)).compute_boxes()
    assert_close(boxes, expected * torch.tensor([10, 3, 10, 3]))


@given(strategies.integers(0, 1000), strategies.integers(1, 60), strategies.integers(1, 60))
def test_masks_match_bilinear_interpolation(seed, width, height):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(4, 12, 12, generator=generator) - torch.tensor([0, 2, 3, 9])[:, None, None]
    expected = torch.nn.functional.interpolate(logits[None], (height, width), mode="bilinear")[0]
    masks = torch.from_numpy(np.stack(list(Segments(logits, (width, height)).iterate_masks())))
    assert ((masks == (expected > 0)) | (expected.abs() < 1e-4)).all()


def test_correction_averages_boxes_and_skips_an_empty_mask():
    logits = -torch.ones(2, 10, 10)
    logits[0, 2:6, 4:8] = 1
    boxes = torch.tensor([[30.0, 10, 90, 60]]).repeat(2, 1)
    corrected = correct_boxes(boxes, Segments(logits, (100, 100)), 0.5)
    assert corrected.tolist() == [[35, 15, 85, 60], [30, 10, 90, 60]]


@pytest.mark.transformers
def test_mask_stays_near_its_prompt(tiny_sam2):
    segmenter = load_segmenter(str(tiny_sam2))
    embedding = torch.randn(sum(int(np.prod(shape)) for shape in segmenter.level_shapes))
    prompts = torch.tensor([[80.0, 40, 120, 60]]).repeat(9, 1)
    boxes = segmenter.segment_boxes(embedding, prompts, (200, 100)).compute_boxes()
    assert len(boxes) == 9
    assert (boxes[:, :2] >= torch.tensor([60, 30])).all()
    assert (boxes[:, 2:] <= torch.tensor([140, 70])).all()


@pytest.mark.transformers
def test_incomplete_or_missing_weights_are_rejected(tiny_sam2, tmp_path):
    with pytest.raises(UserError, match="could not be loaded as SAM 2"):
        load_segmenter(str(tmp_path))
    path = shutil.copytree(tiny_sam2, tmp_path / "copy") / "model.safetensors"
    tensors = load_file(path)
    del tensors["no_memory_embedding"]
    save_file(tensors, path, {"format": "pt"})
    with pytest.raises(UserError, match="lacks no_memory_embedding"):
        load_segmenter(str(path.parent))


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r"fsdet\[sam2\]"):
        load_segmenter(DEFAULT_SEGMENTER)
