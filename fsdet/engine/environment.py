"""The hardware and versions that a result was measured with."""

import platform
from typing import Any

import torch
import torchvision

from fsdet import __version__
from fsdet.engine.runtime import Runtime


def describe_cpu() -> str:
    """Return the CPU's architecture and the number of threads in use."""
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def describe_runtime(runtime: Runtime) -> dict[str, Any]:
    """Return what a stored result says about `runtime`."""
    is_cuda = runtime.device.type == "cuda"
    return {
        "hardware": torch.cuda.get_device_name(runtime.device) if is_cuda else describe_cpu(),
        "ranks": runtime.world_size,
        "precision": runtime.precision,
        "kernels": runtime.kernels,
        "versions": {
            "fsdet": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "torchvision": str(torchvision.__version__),
        },
    }
