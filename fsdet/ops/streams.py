"""Concurrent execution of operators that each use a small part of a device and then wait for it."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

STREAM_COUNT = 8  # CUDA's default number of hardware queues


@cache
def _get_stream(device: torch.device, index: int) -> Any:
    """Streams are reused, because the allocator keeps a separate memory pool for each."""
    return torch.get_device_module(device).Stream(device)


def run_on_streams[Item](
    function: Callable[[Item], object], items: Sequence[Item], device: torch.device
) -> None:
    """Call `function` on each of `items`, on concurrent streams of `device`, and wait for them.

    `function` may block the host, so each stream has a thread. It must write its result into a
    tensor that exists already: one that it allocates belongs to its stream.
    """
    if len(items) == 1:
        function(items[0])
        return
    backend = torch.get_device_module(device)
    is_inference_mode = torch.is_inference_mode_enabled()  # it is local to a thread

    def run_item(index: int) -> None:
        stream = _get_stream(device, index % STREAM_COUNT)
        with backend.stream(stream), torch.inference_mode(is_inference_mode), torch.no_grad():
            function(items[index])

    backend.synchronize(device)
    try:
        with ThreadPoolExecutor(STREAM_COUNT) as pool:
            list(pool.map(run_item, range(len(items))))
    finally:
        backend.synchronize(device)
