"""The example plugins, copied out of the checkout, through the commands."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from fsdet import Detector, UserError
from fsdet.cli.main import main
from fsdet.config.loader import load_config
from fsdet.modeling.serialization import read_stored
from fsdet.utils import plugins
from helpers import (
    NOVEL_SHAPES,
    QUICK,
    REPOSITORY,
    assert_same_weights,
    create_noise_image,
    read_results,
)

TINY_INPUT = ["model.train_sizes=[96]", "model.test_size=96", "model.sampled_regions=16"]
TINY_INPUT += ["model.train_proposals=32", "model.test_proposals=16", "model.anchor_sizes=[32,64]"]
TINY_SETTINGS = {
    "loss": [*TINY_INPUT, "model.depth=10", "model.width=8", "finetune.calibration=null"],
    "backbone": [*TINY_INPUT, "model.backbone_settings.width=4", "model.roi_channels=32"],
    "detector": ["model.backbone=timm/test_resnet", "model.image_size=96"],
}


def copy_example(kind, directory):
    return Path(shutil.copytree(REPOSITORY / "examples" / kind, directory / kind))


def build_arguments(example, scenes, output, *overrides):
    paths = [f"data.root={scenes}", f"output_dir={output}", f"novel_classes={NOVEL_SHAPES}"]
    settings = [*QUICK, *TINY_SETTINGS[example.name], "model.pretrained=null", *overrides]
    return ["--config-file", str(example / "config.yaml"), *paths, *settings]


def forget_plugin_files(monkeypatch):
    monkeypatch.setattr(plugins, "_loaded_files", {})
    for name in [name for name in sys.modules if name.startswith("fsdet_plugin_")]:
        monkeypatch.delitem(sys.modules, name)


@pytest.fixture(scope="module")
def loss_run(scenes, tmp_path_factory):
    root = tmp_path_factory.mktemp("loss")
    example = copy_example("loss", root)
    assert main(["train", *build_arguments(example, scenes, root / "out")]) == 0
    return example, root / "out"


def test_loss_parameters_train_and_are_saved(loss_run):
    results, directory = read_results(loss_run[1])
    stored = read_stored(directory / results["last"]["model"], "model")
    earlier = read_stored(directory / "step_0000004.safetensors", "model")
    centers = [file.groups["auxiliary"]["center.centers"] for file in (earlier, stored)]
    assert centers[0].shape == (20, 64) and not torch.equal(*centers)
    assert "plugin.py:CenterLoss@" in (directory / "report.html").read_text("utf-8")


def test_model_trained_with_a_loss_plugin_loads_without_it(loss_run, monkeypatch):
    forget_plugin_files(monkeypatch)
    assert len(Detector.load(read_results(loss_run[1])[1]).classes) == 20


def test_loss_source_and_settings_name_the_run_but_not_the_base(fsdet, loss_run, scenes, tmp_path):
    example = copy_example("loss", tmp_path)
    output = shutil.copytree(loss_run[1], tmp_path / "out")
    arguments = build_arguments(example, scenes, output)
    assert "Already complete" in fsdet("train", *arguments).out
    with (example / "plugin.py").open("a") as file:
        file.write("# edited\n")
    printed = fsdet("sweep", *arguments, "finetune.losses.center.weight=0.5,2")
    assert "of which 0 are already complete" in printed.out
    assert len([*output.glob("*/results.json")]) == 3 and len([*output.glob("base/*/")]) == 1


def test_loss_reaches_a_cluster_job_and_every_rank(fsdet, loss_run, scenes, tmp_path):
    example, expected = loss_run
    (base,) = expected.glob("base/*/")
    arguments = build_arguments(example, scenes, tmp_path / "job", f"base.weights={base}")
    fsdet("sweep", *arguments, "--cluster", "local")
    detectors = [
        Detector.load(directory / results["last"]["model"], "cpu", "fp32")
        for results, directory in map(read_results, (expected, tmp_path / "job"))
    ]
    torch.testing.assert_close(*(detector.model.head.state_dict() for detector in detectors))
    arguments = build_arguments(example, scenes, tmp_path / "ranks", f"base.weights={base}")
    fsdet("train", *arguments, "--num-gpus", 2)
    assert_same_weights(expected, tmp_path / "ranks", tolerance=1e-4)


@pytest.mark.parametrize("kind", ["backbone", "detector"])
def test_model_plugin_trains_and_loads_only_when_named(fsdet, scenes, tmp_path, monkeypatch, kind):
    example = copy_example(kind, tmp_path)
    fsdet("train", *build_arguments(example, scenes, tmp_path / "out"))
    results, directory = read_results(tmp_path / "out")
    assert results["protocol"]["model"] == {"backbone": "PlainNet"}.get(kind, "DenseDetector")

    forget_plugin_files(monkeypatch)
    monkeypatch.chdir(example)
    with pytest.raises(UserError, match="--plugin"):
        Detector.load(directory)
    assert not plugins._loaded_files
    create_noise_image().save(tmp_path / "a.jpg")
    arguments = [directory, tmp_path / "a.jpg", "--out", tmp_path / "detected", "--threshold", 0]
    fsdet("predict", *arguments, "--plugin", "plugin.py")
    assert json.loads((tmp_path / "detected/detections.json").read_bytes())


@pytest.mark.parametrize(
    ("kind", "override", "message"),
    [
        ("loss", "finetune.losses.center.wieght=1", "Did you mean finetune.losses.center.weight"),
        ("loss", "finetune.losses.center.weight=much", "finetune.losses.center.weight"),
        ("loss", "finetune.losses.center.type=plugin.py:Other", "defines no Other"),
        ("loss", "finetune.losses.center.type=other.py:Other", "does not exist"),
        ("loss", "finetune.losses.center.type=center", "Available: dcfs, fsce"),
        ("loss", "finetune.losses.center.type=plugin.py:CenterLossConfig", "is no loss class"),
        ("detector", "model.chanels=3", "Did you mean model.channels"),
    ],
)
def test_mistake_in_plugin_settings_is_named(kind, override, message):
    with pytest.raises(UserError, match=message):
        load_config(REPOSITORY / "examples" / kind / "config.yaml", [override])
