"""The speed benchmark runs, and its systems are equivalent. No test asserts on a duration."""

import csv
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import speed
import torch
from torch.testing import assert_close

from fsdet.config.loader import load_config
from fsdet.data.loader import ImageLoader
from fsdet.data.sampler import SampleRequest
from fsdet.engine.runtime import Runtime
from fsdet.modeling.loading import load_model
from systems import with_torchvision
from systems.preparation import build_workload
from systems.workload import Measurement, run_task

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory in /proc")

SMALL = ["model.depth=50", "model.train_sizes=[48,64]", "model.test_size=64", "shots=1"]
SMALL += ["model.train_proposals=4", "model.test_proposals=4", "model.sampled_regions=4"]
SMALL += ["model.sampled_anchors=8", "finetune.steps=2", "batch_size=2"]


@pytest.fixture(scope="module")
def workload(scenes, tmp_path_factory):
    config = load_config("split1_5shot", ["recipe=tfa", f"data.root={scenes}", *SMALL])
    directory = tmp_path_factory.mktemp("speed")
    return build_workload(config, Runtime(torch.device("cpu")), directory, with_detections=True)


@pytest.mark.parametrize("task", ["predict", "predict_all", "train", "finetune"])
@pytest.mark.parametrize("system", ["fsdet", "torchvision"])
def test_task_runs_without_detectron2(workload, system, task):
    assert min(run_task(system, task, workload)) > 0


def test_dinov2_detector_is_timed(workload):
    workload = replace(workload, warmup_iterations=0, timed_iterations=1)
    assert min(run_task("fsdet", "dinov2", workload)) > 0


def test_fsdet_evaluation_is_timed(workload):
    assert min(run_task("fsdet", "evaluate", workload)) > 0


@pytest.mark.detectron2
@pytest.mark.parametrize(
    "task", ["predict", "predict_all", "train", "finetune", "evaluate", "evaluate_ap50"]
)
def test_task_runs_on_detectron2(detectron2, workload, task):
    from detectron2.data import DatasetCatalog

    DatasetCatalog.pop("benchmark", None)
    assert min(run_task("detectron2", task, workload)) > 0


@pytest.mark.detectron2
@pytest.mark.parametrize("system", ["fsdet", "detectron2"])
def test_multiply_add_count_includes_backbone(detectron2, workload, system):
    backbone_count = 3.3e9 * (64 * 80) / 224**2  # ResNet-50's published 4.1e9, without res5
    assert backbone_count < run_task(system, "count", workload).value < 6 * backbone_count


@torch.no_grad()
def test_torchvision_baseline_computes_same_features(workload):
    model = load_model(workload.model_directory)[0]
    baseline = with_torchvision.build_model(workload)
    loader = ImageLoader(workload.test_samples, workload.classes, model.test_transform)
    images = loader[[SampleRequest(0)]].images
    pixels = baseline.transform.normalize(images.unpad_images()[0].flip(-1).permute(2, 0, 1) / 255)
    (res4,) = images.unpad_features(model.backbone(images, torch.float32)["res4"], 16)
    assert_close(baseline.backbone(pixels[None]), res4, atol=1e-4, rtol=1e-4)
    res5 = model.regions.res5(res4)
    assert_close(baseline.roi_heads.box_head.res5(res4), res5, atol=1e-4, rtol=1e-4)


def test_script_writes_ratio_of_baseline_to_fsdet(scenes, tmp_path, monkeypatch):
    # The GPU check's dry run covers the worker processes, which take long to start.
    monkeypatch.setattr(speed, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    measurements = {"fsdet": Measurement(2, 300 << 20), "torchvision": Measurement(5, 400 << 20)}
    monkeypatch.setattr(speed, "_run_task_in_worker", lambda system, *_: measurements[system])
    arguments = ["--baseline", "torchvision", "--only", "predict", "--out", f"{tmp_path}/speed.csv"]
    arguments += ["precision=fp32", "device=cpu", f"data.root={scenes}", *SMALL]
    monkeypatch.setattr(sys, "argv", ["speed", *arguments])
    speed.main()
    (row,) = csv.DictReader((tmp_path / "speed.csv").read_text().splitlines())
    assert (row["ratio"], row["MiB"], row["memory"]) == ("2.50", "300 / 400", "0.75")
