"""GPUs and drivers are simulated by patching PyTorch's queries."""

import pytest
import torch

from fsdet import Detector
from fsdet.engine import device
from fsdet.engine.device import (
    choose_batch_sizes,
    choose_device,
    choose_kernels,
    choose_precision,
)
from fsdet.utils.errors import UserError
from helpers import build_train_arguments, read_results

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
PYPI_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
OLD_DRIVER = RuntimeError("The NVIDIA driver on your system is too old (found version 12020). See")
NO_DRIVER = RuntimeError("Found no NVIDIA driver on your system. Please check")
CPU_BUILD = AssertionError("Torch not compiled with CUDA enabled")


def simulate_gpu(monkeypatch, capability, architectures=PYPI_ARCHITECTURES):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Test GPU")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)


def simulate_no_cuda(monkeypatch, error, listed_gpu):
    def raise_error():
        raise error

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", raise_error)
    monkeypatch.setattr(torch.version, "cuda", None if error is CPU_BUILD else "13.2")
    monkeypatch.setattr(device, "_query_nvidia_smi", lambda: listed_gpu)


@pytest.mark.parametrize("name", ["auto", "cuda"])
@pytest.mark.parametrize("capability", [(6, 1), (7, 0), (13, 0)])
def test_unsupported_compute_capability_raises_with_remedy(monkeypatch, name, capability):
    simulate_gpu(monkeypatch, capability)
    with pytest.raises(UserError, match=r"Test GPU\) is sm_\d+, .* sm_75, .*Install.*device=cpu"):
        choose_device(name)


@pytest.mark.parametrize(
    ("capability", "architectures"),
    [
        ((7, 5), PYPI_ARCHITECTURES),
        ((8, 9), PYPI_ARCHITECTURES),
        ((12, 0), ["sm_90a", "compute_90"]),
    ],
)
def test_supported_compute_capability_selects_gpu(monkeypatch, capability, architectures):
    simulate_gpu(monkeypatch, capability, architectures)
    assert choose_device("auto") == CUDA


@pytest.mark.parametrize(
    ("error", "listed_gpu", "expected"),
    [
        (OLD_DRIVER, "RTX 3090, driver 535.1", ["535.1", "too old", "driver for CUDA 13.2"]),
        (RuntimeError("Error 804: forward compatibility"), "", ["Error 804", "reboot"]),
        (CPU_BUILD, "RTX 3090, driver 580.1", ["RTX 3090", "CUDA build of PyTorch"]),
    ],
)
def test_unusable_gpu_fails_training_before_any_output(
    monkeypatch, fsdet, scenes, tmp_path, error, listed_gpu, expected
):
    simulate_no_cuda(monkeypatch, error, listed_gpu)
    message = fsdet(*build_train_arguments(scenes, tmp_path, "device=auto"), code=1).err
    assert all(part in message for part in [*expected, "device=cpu"]), message
    assert not list(tmp_path.iterdir())


def test_unusable_gpu_makes_prediction_fall_back_to_cpu(monkeypatch, finished, capsys):
    simulate_no_cuda(monkeypatch, OLD_DRIVER, "")
    assert Detector.load(read_results(finished)[1]).model.device == CPU
    assert "too old" in capsys.readouterr().err


@pytest.mark.parametrize("error", [NO_DRIVER, CPU_BUILD])
def test_auto_device_is_cpu_without_gpu(monkeypatch, error):
    simulate_no_cuda(monkeypatch, error, "")
    assert choose_device("auto") == CPU


def test_auto_device_is_cpu_with_empty_visible_devices(monkeypatch):
    simulate_no_cuda(monkeypatch, RuntimeError("No CUDA GPUs are available"), "RTX 3090")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("auto") == CPU


@pytest.mark.parametrize(("major", "expected"), [(6, "fp32"), (7, "fp16"), (8, "bf16")])
def test_auto_precision_depends_on_compute_capability(monkeypatch, major, expected):
    simulate_gpu(monkeypatch, (major, 5))
    assert choose_precision("auto", CUDA) == expected


def test_auto_precision_avoids_emulated_bf16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert choose_precision("auto", CPU) == "fp32"


def test_kernels_depend_on_device():
    assert [choose_kernels("auto", target) for target in (CPU, CUDA)] == ["cpu", "standard"]
    assert choose_kernels("standard", CPU) == "standard"
    with pytest.raises(UserError, match="kernels=auto"):
        choose_kernels("cpu", CUDA)


@pytest.mark.parametrize(
    ("free_gigabytes", "dtype", "expected"),
    [
        (0.5, torch.float16, (1, 1)),
        (7, torch.float16, (4, 4)),
        (7, torch.float32, (2, 2)),
        (23, torch.bfloat16, (4, 16)),
        (78, torch.bfloat16, (8, 16)),
    ],
)
def test_batch_sizes_depend_on_free_memory(monkeypatch, free_gigabytes, dtype, expected):
    monkeypatch.setattr(device, "get_free_gpu_memory", lambda _: int(free_gigabytes * 2**30))
    assert choose_batch_sizes(CUDA, dtype, 800 * 1333) == expected
