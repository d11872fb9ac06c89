"""Choosing a usable device, and its precision, kernels and batch sizes."""

import logging
import os
import re
import shutil
import subprocess
import warnings

import torch

from fsdet.config.schema import KERNEL_NAMES, PRECISION_NAMES
from fsdet.utils.errors import UserError

logger = logging.getLogger(__name__)

PRECISIONS = dict(zip(PRECISION_NAMES, (torch.float32, torch.bfloat16, torch.float16), strict=True))

# PyTorch's messages on a machine that has no NVIDIA GPU for it.
NO_GPU_MESSAGE = re.compile("no NVIDIA driver|No CUDA GPUs|not compiled with CUDA")
INSTALL_GUIDE = "https://pytorch.org/get-started/locally/"

MAX_BATCH_SIZE = 16
MAX_CPU_BATCH_SIZE = 4
# One large image saturates a CPU. Once a GPU is saturated, more images only add padding, because a
# training micro-batch mixes sizes.
MAX_TRAINING_PIXELS = {"cpu": 2**20, "cuda": 5 * 2**20}
# A GPU with this much free memory runs those pixels' kernels faster than the host launches them.
LARGE_GPU_BYTES = 36 * 2**30
LARGE_GPU_TRAINING_PIXELS = 9 * 2**20
ACTIVATIONS_PER_PIXEL = 500  # values at the peak of training R101-C4 from res3 on
RESERVED_GPU_BYTES = 2**30  # for weights, gradients, optimizer state and cuDNN's workspace


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    """Return the device that `name` gives `local_rank`.

    Raises UserError if PyTorch cannot use the GPU that `name` asks for, or that "auto" finds.
    """
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise UserError(f"device must be auto, cpu, cuda or cuda:N, got {name!r}.")
    if name == "cpu":
        return torch.device("cpu")
    with warnings.catch_warnings(action="ignore"):  # the errors below report the cause
        if not torch.cuda.is_available():
            _check_driver()
            if name == "auto":
                return torch.device("cpu")
        index = int(name.partition(":")[2] or 0) + local_rank
        if index >= torch.cuda.device_count():
            raise UserError(
                f"This needs CUDA GPU {index}, and PyTorch sees {torch.cuda.device_count()} GPUs. "
                "Check the driver with nvidia-smi, ask for fewer GPUs, or set device=cpu."
            )
        _check_compute_capability(index)
    return torch.device("cuda", index)


def choose_device_or_cpu(name: str) -> torch.device:
    """Return `choose_device(name)`, but let "auto" log an unusable GPU and fall back to the CPU."""
    try:
        return choose_device(name)
    except UserError as error:
        if name != "auto":
            raise
        logger.info(f"Using the CPU. {error}")
        return torch.device("cpu")


def _check_driver() -> None:
    """Given that CUDA is unavailable, raise UserError if the machine does have an NVIDIA GPU."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    try:
        torch.cuda.init()
        cause = "CUDA is unavailable"
    except (AssertionError, RuntimeError) as error:
        cause = str(error).partition(". ")[0].strip()
    gpu_description = _query_nvidia_smi()
    if not gpu_description and NO_GPU_MESSAGE.search(cause):
        return
    if torch.version.cuda is None:
        remedy = f"Install a CUDA build of PyTorch ({INSTALL_GUIDE})"
    else:
        remedy = (
            f"Install an NVIDIA driver for CUDA {torch.version.cuda} and reboot, or a PyTorch "
            f"build for your driver ({INSTALL_GUIDE})"
        )
    gpu_suffix = f" ({gpu_description})" if gpu_description else ""
    raise UserError(
        f"PyTorch {torch.__version__} cannot use this machine's GPU{gpu_suffix}: "
        f"{cause}. {remedy}, or set device=cpu."
    )


def _query_nvidia_smi() -> str:
    """Return the first GPU's name and driver version, or "" if the driver lists no GPU."""
    if not shutil.which("nvidia-smi"):
        return ""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    result = subprocess.run(command, capture_output=True, text=True)
    first_line = result.stdout.partition("\n")[0]
    return "" if result.returncode else first_line.replace(", ", ", driver ")


def _check_compute_capability(index: int) -> None:
    """Raise UserError if this PyTorch build has no kernels for the GPU at `index`."""
    major, minor = torch.cuda.get_device_capability(index)
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Machine code (sm) runs within its major version, and PTX (compute) on any later GPU.
    is_supported = any(
        (int(target_major), int(target_minor)) <= (major, minor)
        and (kind == "compute" or int(target_major) == major)
        for kind, target_major, target_minor in targets
    )
    if targets and not is_supported:
        raise UserError(
            f"GPU {index} ({torch.cuda.get_device_name(index)}) is sm_{major}{minor}, and PyTorch "
            f"{torch.__version__} has kernels for {', '.join(torch.cuda.get_arch_list())} only. "
            f"Install a build for sm_{major}{minor} ({INSTALL_GUIDE}; below sm_75, PyTorch 2.14 "
            "for CUDA 12.6), or set device=cpu."
        )


def choose_precision(name: str, device: torch.device) -> str:
    """Resolve "auto" to the fastest native precision of `device`: emulated bf16 is slow."""
    if name in PRECISIONS:
        return name
    if name != "auto":
        raise UserError(f"precision must be auto, {', '.join(PRECISIONS)}, got {name!r}.")
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    is_native = torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()
    return "bf16" if is_native else "fp32"


def choose_kernels(name: str, device: torch.device) -> str:
    """Resolve `name` to "standard" or "cpu" for `device`."""
    if name == "auto":
        return "cpu" if device.type == "cpu" else "standard"
    if name not in KERNEL_NAMES:
        raise UserError(f"kernels must be auto, {', '.join(KERNEL_NAMES)}, got {name!r}.")
    if name == "cpu" and device.type != "cpu":
        raise UserError(f"kernels=cpu cannot run on {device}. Set kernels=auto or device=cpu.")
    return name


def get_free_gpu_memory(device: torch.device) -> int:
    """Return the bytes that this process can still allocate on the GPU `device`."""
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def choose_batch_sizes(device: torch.device, dtype: torch.dtype, pixels: int) -> tuple[int, int]:
    """Return the images per training micro-batch and per inference batch, for images of `pixels`.

    On a GPU both are estimated from the free memory. An out-of-memory error halves them later.
    """
    training_limit = max(MAX_TRAINING_PIXELS[device.type] // pixels, 1)
    if device.type == "cpu":
        batch_size = min(training_limit, MAX_CPU_BATCH_SIZE)
        return batch_size, batch_size
    free_bytes = get_free_gpu_memory(device)
    if free_bytes >= LARGE_GPU_BYTES:
        training_limit = max(LARGE_GPU_TRAINING_PIXELS // pixels, 1)
    image_bytes = pixels * ACTIVATIONS_PER_PIXEL * dtype.itemsize
    memory_limit = max((free_bytes - RESERVED_GPU_BYTES) // image_bytes, 1)
    # Powers of two divide the global batch evenly.
    training_batch_size = _floor_to_power_of_two(min(training_limit, memory_limit, MAX_BATCH_SIZE))
    inference_batch_size = _floor_to_power_of_two(min(memory_limit, MAX_BATCH_SIZE))
    return training_batch_size, inference_batch_size


def _floor_to_power_of_two(value: int) -> int:
    return 1 << (value.bit_length() - 1)
