"""The Python API neither changes the calling program nor depends on its PyTorch state."""

import pytest
import torch
from torch.testing import assert_close

from fsdet import Detector, fit
from fsdet.modeling.serialization import save_model
from helpers import (
    SQUARES,
    build_tiny_dinov2,
    build_tiny_model,
    create_noise_image,
    start_command,
    use_tiny_start_model,
    wait_for_exit,
    write_squares,
)


@pytest.fixture(params=[build_tiny_model, build_tiny_dinov2])
def model(request, tmp_path):
    save_model(tmp_path / "model.safetensors", request.param(SQUARES), {})
    return tmp_path / "model.safetensors"


def test_import_does_not_change_pillow_warning_filter():
    program = "import warnings, fsdet.data.image_io; print(warnings.filters)"
    assert "DecompressionBomb" not in wait_for_exit(start_command([program], before=["-c"]))


def test_rng_state_and_allocator_are_unchanged(model, tmp_path, monkeypatch):
    use_tiny_start_model(monkeypatch, 2)
    data = write_squares(tmp_path / "data", ["lime"], count=3)
    rng_state = torch.get_rng_state()
    monkeypatch.setattr("fsdet.utils.memory.ctypes", None)
    Detector.load(model).predict(create_noise_image())
    fit(data, start=model)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_autocast_and_float64_default_do_not_change_detections(model):
    expected = Detector.load(model, "cpu", "fp32").predict(create_noise_image(), threshold=0)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            detections = Detector.load(model, "cpu", "fp32").predict(
                create_noise_image(), threshold=0
            )
            assert torch.is_autocast_enabled("cpu") and torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(detections.boxes, expected.boxes, atol=0, rtol=0)


def test_tilde_expands_to_home_directory(model, tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    create_noise_image().save(tmp_path / "home/a.jpg")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    Detector.load(model).predict_all("~/a.jpg", out="~/out")
    assert (tmp_path / "home/out/detections.json").exists() and not (tmp_path / "~").exists()
