"""The standard kernels, which CUDA uses, compared with the CPU kernels end to end on the CPU."""

import pytest
import torch
from torch.testing import assert_close

from fsdet import Detector
from fsdet.data.formats.dataset import read_dataset
from fsdet.data.image_io import read_image
from fsdet.data.synthetic import SCENE_CLASSES
from fsdet.detectors.faster_rcnn import stacking
from fsdet.modeling.backbones.resnet import ResNet
from fsdet.modeling.serialization import save_model
from helpers import (
    assert_same_weights,
    build_dinov2_arguments,
    build_tiny_dinov2,
    build_tiny_model,
    build_train_arguments,
    read_results,
    start_command,
    wait_for_exit,
)

CLASSES = list(SCENE_CLASSES)


def test_two_ranks_with_standard_kernels_match_cpu_kernels(scenes, finished, tmp_path):
    # PyTorch would not find a rendezvous file in this directory by its URI.
    temporary_directory = tmp_path / "临时 dir #1"
    temporary_directory.mkdir()
    arguments = build_train_arguments(scenes, tmp_path / "run", "kernels=standard", "--num-gpus", 2)
    wait_for_exit(start_command(arguments, TMPDIR=str(temporary_directory)))
    results, directory = read_results(tmp_path)
    _, expected_directory = read_results(finished)
    assert (results["protocol"]["kernels"], results["protocol"]["ranks"]) == ("standard", 2)
    assert directory.name == expected_directory.name
    assert_same_weights(finished, tmp_path, tolerance=1e-4)


def test_dinov2_weights_match_across_kernels(fsdet, scenes, tmp_path):
    for kernels in ("standard", "cpu"):
        overrides = [f"kernels={kernels}", "finetune.mine_below=0"]
        fsdet(*build_dinov2_arguments(scenes, tmp_path / kernels, *overrides))
    assert_same_weights(tmp_path / "standard", tmp_path / "cpu", tolerance=5e-3)


@pytest.mark.parametrize(("recipe", "expected_sizes"), [("novel", [6]), ("tfa", [3, 3])])
def test_stacked_heads_match_separately_trained_heads(
    fsdet, scenes, finished, tmp_path, monkeypatch, recipe, expected_sizes
):
    (base,) = finished.glob("base/*/model.safetensors")
    grid = ["seed=0,1,2", "shots=1,2", f"recipe={recipe}", f"base.weights={base}"]
    grid += ["finetune.steps=24", "checkpoint_every=12", "kernels=standard"]
    stack_sizes = []
    train_stacked_heads = stacking.train_stacked_heads

    def capture_stack_size(jobs, *arguments):
        stack_sizes.append(len(jobs))
        return train_stacked_heads(jobs, *arguments)

    monkeypatch.setattr(stacking, "train_stacked_heads", capture_stack_size)
    stderr = fsdet("sweep", *build_train_arguments(scenes, tmp_path / "stacked", *grid)[1:]).err
    assert stack_sizes == expected_sizes and "going on from" not in stderr.lower()
    monkeypatch.setattr(stacking, "MAX_STACKED_HEADS", 1)
    fsdet("sweep", *build_train_arguments(scenes, tmp_path / "separate", *grid)[1:])
    run_names = [path.parent.name for path in (tmp_path / "separate").glob("*/results.json")]
    assert len(run_names) == 6 and stack_sizes == expected_sizes
    for name in run_names:
        assert_same_weights(tmp_path / "stacked" / name, tmp_path / "separate" / name, 1e-5)


def test_diverging_stack_reports_failure_per_run(fsdet, scenes, finished, tmp_path):
    (base,) = finished.glob("base/*/model.safetensors")
    grid = ["seed=0,1", "finetune.learning_rate=1e38", "kernels=standard", f"base.weights={base}"]
    message = fsdet("sweep", *build_train_arguments(scenes, tmp_path, *grid)[1:], code=1).err
    assert "one at a time" in message and message.count(".jpg") >= 2


@pytest.mark.parametrize("build_model", [build_tiny_model, build_tiny_dinov2])
@pytest.mark.parametrize("tile", [None, 64])
def test_batched_prediction_matches_single_images(scenes, tmp_path, build_model, tile):
    save_model(tmp_path / "model.safetensors", build_model(CLASSES), {})
    directory = tmp_path / "images"
    directory.mkdir()
    for index, sample in enumerate(read_dataset(scenes, "test").samples[:6]):
        image = read_image(sample.path).crop((0, 0, 160 - 17 * index, 80 + 9 * index))
        image.save(directory / f"{index}.png")
    (directory / "3a.png").write_bytes(b"no image")
    batched = Detector.load(tmp_path, "cpu", "fp32", "standard")
    single = Detector.load(tmp_path, "cpu", "fp32", "cpu")
    predictions = batched.predict_all(directory, out=tmp_path / "out", threshold=0.01, tile=tile)
    assert list(predictions) == [f"{index}.png" for index in range(6)]
    assert list(predictions.unreadable) == [directory / "3a.png"]
    assert len(list((tmp_path / "out/drawn").iterdir())) == 6
    for name, detections in predictions.items():
        expected = single.predict(directory / name, 0.01, tile)
        assert len(detections) > 5
        assert_close(detections.scores[:5], expected.scores[:5], atol=1e-3, rtol=0)
        assert_close(detections.boxes[0], expected.boxes[0], atol=0.1, rtol=0)


def test_run_recovers_from_out_of_memory_in_each_stage(fsdet, scenes, finished, tmp_path):
    def limit_memory(module, arguments):
        if isinstance(module, ResNet) and len(arguments[0]) > 2:
            raise torch.OutOfMemoryError

    with torch.nn.modules.module.register_module_forward_pre_hook(limit_memory):
        fsdet(*build_train_arguments(scenes, tmp_path, "kernels=standard"))
    assert_same_weights(finished, tmp_path, tolerance=1e-4)
