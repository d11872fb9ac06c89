"""Tests on CUDA. They use generated scenes and seeded weights, and download nothing."""

import warnings

import pytest
import torch
import torchvision
from PIL import Image
from torch.testing import assert_close

from fsdet import Detector, fit
from fsdet.config.solver import Schedule
from fsdet.data.formats.dataset import read_dataset
from fsdet.data.loader import ImageLoader
from fsdet.data.sampler import SampleRequest, Seeds
from fsdet.data.synthetic import SCENE_CLASSES
from fsdet.detectors.faster_rcnn.config import FasterRCNNBaseConfig, FasterRCNNConfig
from fsdet.detectors.faster_rcnn.initialization import build_detector
from fsdet.detectors.faster_rcnn.recipes import FasterRCNNBaseRecipe
from fsdet.engine.events import EventWriter
from fsdet.engine.recipe import TrainData
from fsdet.engine.runtime import build_runtime
from fsdet.engine.stage import Solver
from fsdet.engine.trainer import run_steps
from fsdet.engine.updater import Updater
from fsdet.ops.nms import ProposalNMS
from fsdet.ops.roi_align import ROIPooler
from fsdet.structures.image_list import ImageList
from helpers import (
    assert_same_weights,
    build_dinov2_arguments,
    build_tiny_model,
    build_train_arguments,
    create_noise_image,
    read_results,
    start_command,
    use_tiny_start_model,
    wait_for_exit,
    write_squares,
)

pytestmark = pytest.mark.gpu

CLASSES, CUDA = list(SCENE_CLASSES), torch.device("cuda")


def load_batch(scenes, count, transform):
    images = ImageLoader(read_dataset(scenes, "test").samples, CLASSES, transform)
    return images[[SampleRequest(index, index, index) for index in range(count)]]


@pytest.mark.parametrize("changes", [{}, {"depth": 50, "affine": True}])
def test_cuda_losses_match_cpu(scenes, changes):
    model = build_tiny_model(CLASSES, **changes)
    batch = load_batch(scenes, 3, model.build_train_transform(flip=True, crop=0.1))
    expected = model.compute_losses(batch)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        losses = model.to(CUDA).compute_losses(batch.to(CUDA))
    assert_close(losses, expected, atol=2e-2, rtol=2e-2, check_device=False)


def start_training(scenes, model, micro_batch_size, precision="auto"):
    runtime = build_runtime(CUDA, precision, 1, batch_size=micro_batch_size)
    config = FasterRCNNBaseConfig(learning_rate=1e-5, weight_decay=0, frozen_through="res2")
    solver = Solver("Training", config, Schedule(3), Seeds.derive(0, 0), 16, 500)
    data = TrainData(read_dataset(scenes, "test").samples)
    (stage,) = FasterRCNNBaseRecipe(solver).build_stages(runtime.prepare(model), data, runtime)
    return run_steps(Updater(stage, runtime), runtime, EventWriter(None))


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_training_step_synchronizes_only_in_nms(scenes, precision):
    steps = start_training(scenes, build_tiny_model(CLASSES, depth=50), 4, precision)
    next(steps)
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            next(steps)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    sync_files = [
        str(warning.filename)
        for warning in caught
        if "called a synchronizing" in str(warning.message)
    ]
    # torchvision's operators report the file of PyTorch's dispatcher.
    assert 16 <= len(sync_files) <= 2 * 16 + 2 * 4, sync_files
    assert all(path.endswith(("_ops.py", "cuda/__init__.py")) for path in sync_files), sync_files


@torch.inference_mode()
def test_concurrent_nms_matches_cpu():
    generator = torch.Generator().manual_seed(0)
    for _ in range(5):
        # Integer coordinates make each IoU's comparison exact on both devices.
        corners = torch.randint(200, (16, 3000, 2), generator=generator)
        sizes = torch.randint(20, 100, (16, 3000, 2), generator=generator)
        boxes = torch.cat([corners, corners + sizes], dim=2).float()
        valid = torch.ones(16, 3000, dtype=torch.bool)
        proposals = ProposalNMS(0.70001)(boxes.cuda(), valid.cuda(), 1000)
        assert_close(proposals, ProposalNMS(0.70001)(boxes, valid, 1000), check_device=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_pooling_matches_torchvision(dtype):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(1, 64, 52, 68, generator=generator).relu().to(CUDA)
    boxes = (torch.rand(1, 500, 2, 2, generator=generator) * 832).sort(dim=2).values
    boxes = boxes.flatten(2).to(CUDA)
    images = ImageList.from_images([Image.new("RGB", (68 * 16, 52 * 16))]).to(CUDA)
    pooled = ROIPooler(7, 16, bin_step=2)(features.to(dtype), boxes, images)
    expected = torchvision.ops.roi_align(features, list(boxes), 7, 1 / 16, aligned=True)
    expected = expected[..., ::2, ::2]
    assert (pooled - expected).norm() / expected.norm() < torch.finfo(dtype).eps


@pytest.mark.parametrize(("micro_batch_size", "is_halved"), [(4, False), (16, True)])
def test_r101_trains_within_the_memory_of_an_8_gb_gpu(scenes, capsys, micro_batch_size, is_halved):
    config = FasterRCNNConfig(train_sizes=[928])  # as many pixels as 800 × 1333
    model = build_detector(config, CLASSES, None, cosine=True, seed=0)
    torch.cuda.empty_cache()
    total_bytes = torch.cuda.get_device_properties(CUDA).total_memory
    torch.cuda.set_per_process_memory_fraction(min(6.5 * 2**30 / total_bytes, 1.0))
    try:
        assert list(start_training(scenes, model, micro_batch_size, "fp16")) == [1, 2, 3]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.empty_cache()
    assert ("ran out of memory" in capsys.readouterr().err) == is_halved


def test_batched_prediction_matches_single_images(finished, scenes):
    detector = Detector.load(read_results(finished)[1], "cuda", "fp32")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for name, batched in list(detector.predict_all(scenes, threshold=0).items())[:8]:
            single = detector.predict(scenes / name, threshold=0)
            assert_close(batched.scores[:5], single.scores[:5], atol=1e-3, rtol=0)


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_demo_learns_on_cuda(fsdet, tmp_path, precision):
    fsdet("demo", "--out", tmp_path, "device=cuda", f"precision={precision}")
    assert read_results(tmp_path)[0]["selected"]["nAP50"] >= 50


def test_sweep_runs_on_all_gpus(fsdet, scenes, tmp_path):
    overrides = [
        "device=cuda",
        "precision=auto",
        "recipe=novel,tfa",
        "seed=0,1",
        "finetune.steps=40",
    ]
    output = fsdet("sweep", *build_train_arguments(scenes, tmp_path, *overrides)[1:]).out
    assert "4 of 4" in output
    for path in tmp_path.rglob("results.json"):
        assert len(Detector.load(path.parent, "cuda").predict(create_noise_image(), threshold=0))


def test_defrcn_trains_and_calibrates_on_cuda(fsdet, scenes, tmp_path):
    torch.save(torchvision.models.resnet18().state_dict(), tmp_path / "resnet.pth")
    overrides = ["device=cuda", "precision=auto", f"finetune.calibration={tmp_path / 'resnet.pth'}"]
    fsdet(*build_train_arguments(scenes, tmp_path, "recipe=defrcn_fsod", *overrides))
    predictions = Detector.load(read_results(tmp_path)[1], "cuda").predict_all(scenes)
    best_score = max(image.scores.max(initial=0) for image in predictions.values())
    assert best_score > 0.4  # half of a cosine near 1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_two_gpu_weights_match_single_gpu(scenes, tmp_path):
    for count in (1, 2):
        options = ["device=cuda", "--num-gpus", count]
        wait_for_exit(start_command(build_train_arguments(scenes, tmp_path / str(count), *options)))
    assert_same_weights(tmp_path / "1", tmp_path / "2", tolerance=2e-2)


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("config", ["dinov2_laptop", "dinov2"])
def test_dinov2_detector_trains_on_cuda(fsdet, scenes, tmp_path, precision, config):
    overrides = ["device=cuda", f"precision={precision}"]
    fsdet(*build_dinov2_arguments(scenes, tmp_path, *overrides, config=config))
    _, directory = read_results(tmp_path)
    image = create_noise_image()
    on_cuda = Detector.load(directory, "cuda", "fp32").predict(image, threshold=0)
    on_cpu = Detector.load(directory, "cpu", "fp32").predict(image, threshold=0)
    assert on_cuda.scores[0] == pytest.approx(on_cpu.scores[0], abs=0.01)


def test_fit_learns_and_adds_classes_on_cuda(finished, tmp_path, monkeypatch):
    use_tiny_start_model(monkeypatch, 200)
    data = write_squares(tmp_path / "data", count=9)
    assert fit(data, device="cuda").summary["AP50"] > 30
    extended = fit(data, start=read_results(finished)[1], device="cuda")
    assert "café" in extended.predict(data / "0.png", threshold=0).labels
