"""Stale or corrupted files are detected and rebuilt."""

import shutil

import pytest
import torch

from fsdet import Detector
from fsdet.data.checks import decode_images
from fsdet.data.formats.dataset import read_dataset
from fsdet.engine.checkpoint import Checkpointer
from fsdet.engine.feature_cache import open_model_cache
from fsdet.engine.feature_store import FeatureStore
from fsdet.engine.runtime import Runtime
from fsdet.utils.errors import UserError
from helpers import (
    assert_same_weights,
    build_tiny_dinov2,
    build_train_arguments,
    create_noise_image,
    read_results,
    write_squares,
)


def zero_last_quarter(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) * 3 // 4].ljust(len(content), b"\0"))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-9])


def remove_file(path):
    path.unlink()


def test_zeroed_bytes_are_detected_in_models_checkpoints_and_features(finished, tmp_path):
    model_path = shutil.copy(read_results(finished)[1] / "model.safetensors", tmp_path / "model")
    zero_last_quarter(model_path)
    with pytest.raises(UserError, match="checksum"):
        Detector.load(model_path)
    checkpointer = Checkpointer(tmp_path, "head", {})
    values = torch.ones(999, dtype=torch.bfloat16)
    for step in (1, 2):
        checkpointer.save(step, {}, weights={"weight": values, "scalar": values[0].clone()})
    zero_last_quarter(checkpointer.get_path(2))
    assert checkpointer.find_resume_step() == 1
    store = FeatureStore(tmp_path / "cache", 2**20)
    store.write("key", values)
    assert store.load("key").equal(values)
    zero_last_quarter(*(tmp_path / "cache").iterdir())
    assert store.load("key") is None


def test_image_modified_during_run_is_not_cached(tmp_path):
    (sample,) = decode_images(read_dataset(write_squares(tmp_path / "data", count=1))).samples
    create_noise_image(1, (sample.width, sample.height)).save(sample.path)
    runtime = Runtime(torch.device("cpu"), cache=tmp_path / "cache", cache_bytes=2**30)
    with pytest.raises(UserError, match=r"0\.png changed"):
        open_model_cache(build_tiny_dinov2("a"), runtime).read(sample)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("corrupt_file", [remove_file, truncate_file, zero_last_quarter])
def test_run_rebuilds_corrupted_model(fsdet, scenes, finished, tmp_path, corrupt_file):
    output = shutil.copytree(finished, tmp_path / "output")
    corrupt_file(read_results(output)[1] / "model.safetensors")
    assert "Already complete" not in fsdet(*build_train_arguments(scenes, output)).out
    assert Detector.load(read_results(output)[1]).classes
    assert_same_weights(finished, output)


def test_sweep_rebuilds_corrupted_base_model(fsdet, scenes, finished, tmp_path):
    shutil.copytree(finished / "base", tmp_path / "base")
    arguments = ["sweep", *build_train_arguments(scenes, tmp_path)[1:]]
    fsdet(*arguments)
    for corrupt_file in (remove_file, truncate_file):
        corrupt_file(*tmp_path.glob("base/*/model.safetensors"))
        stdout = fsdet(*arguments).out
        assert "0 are already complete" in stdout and "1 of 1 runs" in stdout
        assert Detector.load(read_results(tmp_path)[1]).classes
