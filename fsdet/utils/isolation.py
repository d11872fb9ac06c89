"""Keeping the Python API independent of the calling program's PyTorch state, and vice versa."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def use_default_numerics() -> Iterator[None]:
    """Suspend the caller's autocast and default dtype: fsdet chooses each dtype by itself."""
    with ExitStack() as stack:
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_dtype() != torch.float32:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        yield


@contextmanager
def isolate_torch_state() -> Iterator[None]:
    """`use_default_numerics` for code that builds or trains modules with random numbers."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with use_default_numerics(), torch.random.fork_rng(gpus), torch.enable_grad():
        yield


@contextmanager
def use_gpu(device: torch.device, allow_tf32: bool) -> Iterator[None]:
    """Make `device` the current GPU and set cuDNN's `allow_tf32`, and restore both afterwards."""
    previous = torch.backends.cudnn.allow_tf32
    with torch.cuda.device(device):
        torch.backends.cudnn.allow_tf32 = allow_tf32
        try:
            yield
        finally:
            torch.backends.cudnn.allow_tf32 = previous
