import copy
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from torch.nn import functional
from torch.testing import assert_close
from torchvision.ops import roi_align

from fsdet.data.formats.dataset import read_dataset
from fsdet.data.loader import ImageLoader
from fsdet.data.sampler import SampleRequest
from fsdet.data.synthetic import SCENE_CLASSES
from fsdet.detectors.faster_rcnn.box_predictor import BoxPredictor
from fsdet.detectors.faster_rcnn.config import FasterRCNNConfig
from fsdet.detectors.faster_rcnn.roi_heads import RoIFeatures
from fsdet.modeling.backbones.resnet import compile_blocks
from fsdet.ops.kernels import select_kernels
from fsdet.structures.image_list import ImageList
from helpers import REPOSITORY, build_tiny_model, create_noise_image
from reference import perturb_weights

CLASSES = list(SCENE_CLASSES)
each_kernels = pytest.mark.parametrize("kernels", ["standard", "cpu"])
each_block_type = pytest.mark.parametrize(
    ("depth", "convention"), [(18, "msra"), (50, "msra"), (50, "torchvision")]
)


def build_model(kernels, **changes):
    model = perturb_weights(build_tiny_model(CLASSES, **changes))
    select_kernels(model, kernels)
    return model


def load_training_batch(scenes, model):
    transform = model.build_train_transform(flip=True, crop=0.2)
    images = ImageLoader(read_dataset(scenes, "test").samples, CLASSES, transform)
    return images[[SampleRequest(index, index, index) for index in range(3)]]


def compute_gradients(model, batch):
    losses = model.compute_losses(batch)
    return losses, torch.autograd.grad(sum(losses.values()).sum(), list(model.parameters()))


@each_block_type
def test_padding_does_not_change_features(depth, convention):
    backbone = build_tiny_model(CLASSES, depth=depth, convention=convention).backbone
    for name, buffer in backbone.named_buffers():
        if name.endswith("norm.bias"):
            buffer.fill_(0.2)  # which would fill the padding
    images = ImageList.from_images(
        [create_noise_image(0, size) for size in ((70, 33), (49, 96), (64, 64))]
    )
    features = images.unpad_features(backbone(images, torch.float32)["res4"], 16)
    for image, size, padded in zip(images.unpad_images(), images.host_sizes, features, strict=True):
        unpadded = ImageList(image[None], torch.tensor([size]), [size], is_padded=False)
        assert_close(padded, backbone(unpadded, torch.float32)["res4"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("depth", "convention"), [(34, "msra"), (50, "msra"), (50, "torchvision")])
@pytest.mark.parametrize("height", [200, 203, 209])
def test_strip_inference_matches_whole_image(monkeypatch, depth, convention, height):
    backbone = build_model("standard", depth=depth, convention=convention).backbone.double()
    images = ImageList.from_images([create_noise_image(0, (40, height))])
    expected = images.unpad_features(backbone(images, torch.float64)["res4"], 16)[0]
    monkeypatch.setattr("fsdet.ops.cpu.strip_inference.STRIP_BYTES", 20_000)
    select_kernels(backbone, "cpu")
    assert_close(backbone(images, torch.float64)["res4"], expected, atol=1e-12, rtol=0)


@each_kernels
def test_losses_are_batch_independent_and_finite_without_objects(scenes, kernels):
    model, samples = build_model(kernels, affine=True), read_dataset(scenes, "test").samples[:3]
    samples[1] = samples[1].filter_boxes(samples[1].match_classes(()))
    transform = replace(model.build_train_transform(flip=True, crop=0.2), short_sides=[50, 90, 130])
    images = ImageLoader(samples, CLASSES, transform)
    requests = [SampleRequest(index, index, index) for index in range(3)]
    assert len({images[[request]].images.tensor.shape for request in requests}) > 1
    batched = model.compute_losses(images[requests])
    single = [model.compute_losses(images[[request]]) for request in requests]
    assert_close(
        batched, {term: torch.cat([losses[term] for losses in single]) for term in batched}
    )
    assert batched["region_box"][1] == 0 < batched["region_class"][1]
    sum(single[1].values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@each_block_type
def test_cpu_kernels_match_standard_kernels(scenes, depth, convention):
    standard = build_model("standard", depth=depth, convention=convention, affine=True)
    cpu = copy.deepcopy(standard)
    select_kernels(cpu, "cpu")
    batch = load_training_batch(scenes, standard)
    assert_close(
        compute_gradients(cpu, batch), compute_gradients(standard, batch), atol=1e-3, rtol=1e-3
    )
    boxes = [[image.boxes for image in model.eval().detect(batch)] for model in (cpu, standard)]
    assert_close(*boxes, atol=1e-3, rtol=1e-4)


def test_selecting_kernels_is_reversible_and_keeps_the_tensors():
    model = build_tiny_model(CLASSES)
    classes, tensors = [*map(type, model.modules())], model.state_dict(keep_vars=True)
    select_kernels(model, "cpu")
    for standard_class, module in zip(classes, model.modules(), strict=True):
        assert (type(module) is not standard_class) == ("cpu_class" in vars(standard_class))
    assert [*map(type, model.modules())] != classes
    assert list(model.state_dict(keep_vars=True).items()) == list(tensors.items())
    select_kernels(model, "standard")
    assert [*map(type, model.modules())] == classes


def test_standard_path_has_no_device_branch():
    for package in ("detectors", "modeling", "ops", "structures"):
        for path in (REPOSITORY / "fsdet" / package).rglob("*.py"):
            # torch.autocast takes the device type as an argument, which is not a branch.
            source = re.sub(r"torch\.autocast\([\w.]+", "", path.read_text("utf-8"))
            assert not re.search(r"is_cuda|is_cpu|device\.type", source), path


def test_compiled_blocks_match_eager_without_recompiling(scenes):
    model = build_model("standard", depth=50)
    batch = load_training_batch(scenes, model)
    expected = compute_gradients(model, batch)
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph.forward

    compile_blocks(model)
    with torch.compiler.set_stance(force_backend=record_graph):
        assert_close(compute_gradients(model, batch), expected)
        graph_count = len(graphs)
        images = ImageList.from_images(
            [create_noise_image(0, size) for size in ((300, 170), (250, 190))]
        )
        model.backbone(images, torch.float32)
    assert 0 < graph_count == len(graphs) <= 8  # the first block of each stage, and its others


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_the_fp32_detections_near_3500_pixels(dtype):
    head = BoxPredictor(8, ["a", "b"], cosine=True)
    head.initialize_weights(torch.Generator().manual_seed(0))
    features = torch.rand(1, 30, 8, generator=torch.Generator().manual_seed(0)).to(dtype)
    boxes = torch.tensor([3400.0, 3400, 3409, 3409]) + torch.arange(30.0)[None, :, None]
    sizes = torch.tensor([[3600, 3600]])
    rois = RoIFeatures(features, boxes, torch.ones(1, 30, dtype=torch.bool), sizes, sizes, 30)
    (half,), (full,) = (
        head.postprocess_detections(replace(rois, features=inputs), FasterRCNNConfig())[0]
        for inputs in (features, features.float())
    )
    assert 5 < len(half) < 60 and half.boxes.dtype == np.float32
    assert np.array_equal(half.boxes, full.boxes)


@given(strategies.integers(0, 2**32), strategies.integers(1, 6), strategies.integers(1, 60))
def test_early_stopping_nms_gives_the_detections_of_full_nms(seed, max_detections, extent):
    generator = torch.Generator().manual_seed(seed)
    head = BoxPredictor(2, ["a", "b", "c"], cosine=True)
    head.initialize_weights(generator)
    features = torch.randint(-2, 3, (3, 40, 2), generator=generator).float()  # gives equal scores
    corners = torch.rand(3, 40, 2, generator=generator) * extent
    valid = torch.rand(3, 40, generator=generator) < torch.tensor([[1], [0.1], [0.6]])
    sizes = torch.full((3, 2), 100)
    rois = RoIFeatures(features, torch.cat([corners, corners + 20], 2), valid, sizes, sizes, 40)
    config = FasterRCNNConfig(score_threshold=0, max_detections=max_detections)
    limited, _ = head.postprocess_detections(rois, config)
    unlimited, _ = head.postprocess_detections(rois, replace(config, max_detections=1000))
    for actual, expected in zip(limited, unlimited, strict=True):
        assert actual.to_json() == expected[:max_detections].to_json()


@each_kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_applies_only_to_convolutions(scenes, kernels, dtype):
    model = build_model(kernels)
    batch = load_training_batch(scenes, model)
    model.precision = dtype
    rois = model.extract_features(batch)
    assert (rois.features.dtype, rois.boxes.dtype) == (dtype, torch.float32)
    assert {loss.dtype for loss in model.compute_losses(batch).values()} == {torch.float32}


@each_kernels
@each_block_type
@pytest.mark.parametrize("size", [6, 7, 14])
def test_roi_head_matches_roi_align_and_res5(kernels, depth, convention, size):
    model = build_model(kernels, depth=depth, convention=convention, pooled_size=size)
    channels = model.proposals.conv.in_channels
    features = torch.rand(1, channels, 8, 12, generator=torch.Generator().manual_seed(0))
    features.requires_grad_()
    boxes = torch.tensor([[0, 0, 192, 128], [3.5, 40, 20, 47], [100, 10, 143, 90]])
    images = ImageList.from_images([create_noise_image(0, (192, 128))])
    outputs = model.regions({"res4": features}, boxes[None], images)[0]
    expected = model.regions.res5(roi_align(features, [boxes], size, 1 / 16, aligned=True))
    expected = expected.mean(dim=(2, 3))
    assert_close(outputs, expected, atol=1e-4, rtol=1e-4)
    inputs = [features, *model.regions.parameters()]
    gradients = [torch.autograd.grad(out.square().mean(), inputs) for out in (outputs, expected)]
    assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_cosine_weights_pass_no_gradient_through_their_norm():
    head = BoxPredictor(8, ["a"], cosine=True)
    head.initialize_weights(torch.Generator().manual_seed(0))
    feature = torch.arange(8.0)
    logits = head.predict_logits(feature)
    cosines = functional.cosine_similarity(head.cls_score.weight, feature[None])
    assert_close(logits, 20 * cosines, atol=1e-2, rtol=0)
    logits[0].backward()
    assert_close(head.cls_score.weight.grad[0], 20 * feature / feature.norm())
    assert not head.cls_score.bias.grad.any()
