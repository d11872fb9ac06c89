"""The backbone against Hugging Face's implementation, on the published weights."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fsdet.data.image_io import read_image
from fsdet.detectors.dinov2.config import DINOv2Config
from fsdet.detectors.dinov2.grid import unpack_features
from fsdet.detectors.dinov2.initialization import build_dinov2_detector
from fsdet.ops.kernels import select_kernels
from fsdet.structures.image_list import ImageList
from fsdet.utils.errors import UserError

pytestmark = pytest.mark.transformers

NAME = "facebook/dinov2-small"


@pytest.mark.parametrize(("grid", "keep_aspect_ratio"), [(12, False), (37, False), (16, True)])
def test_features_match_transformers(shared, grid, keep_aspect_ratio):
    from transformers import AutoImageProcessor, Dinov2Model

    config = DINOv2Config(grid=grid, keep_aspect_ratio=keep_aspect_ratio, extents=False)
    model = build_dinov2_detector(config, ["a"], NAME, seed=0)
    image = read_image(min((shared / "voc-sample").rglob("*.jpg")))
    shape = model.compute_grid_shape(*image.size)
    assert (shape.width != shape.height) == keep_aspect_ratio
    image = model.test_transform.sample_transform(*image.size, seed=0).apply_image(image)
    preprocess = AutoImageProcessor.from_pretrained(NAME, do_resize=False, do_center_crop=False)
    reference = Dinov2Model.from_pretrained(NAME).requires_grad_(False)
    hidden = reference(
        **preprocess(np.array(image), return_tensors="pt"), output_hidden_states=True
    )
    layers = [reference.layernorm(hidden.hidden_states[index]) for index in (4, 8)]
    layers.append(hidden.last_hidden_state)
    images = ImageList.from_images([image])
    expected = torch.cat(layers, dim=2)[0, 1:].view(*shape, -1)
    features = unpack_features(model.encode_images(images)[0], shape).float()
    assert_close(features, expected, atol=3e-3, rtol=1e-3)

    if grid < 20:  # slow where bf16 is emulated
        select_kernels(model, "cpu")
        model.precision = torch.bfloat16
        features = unpack_features(model.encode_images(images)[0], shape).float()
        assert torch.cosine_similarity(features, expected, dim=2).mean() > 0.998


def test_weights_of_another_size_are_rejected(shared):
    with pytest.raises(UserError, match="is not a DINOv2 with 10 layers of 384 channels"):
        build_dinov2_detector(DINOv2Config(layers=10, read_layers=[10]), ["a"], NAME, seed=0)
