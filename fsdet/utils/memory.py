"""Host memory: the allocator, the garbage collector, and the data loaders' shared memory."""

import ctypes
import gc
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fsdet.utils.errors import UserError

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3  # mallopt's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD
SHARED_MEMORY = Path("/dev/shm")
BATCHES_PER_WORKER = 3  # two prefetched, and one in use
BYTES_PER_RANK = 64 * 2**20  # NCCL's buffers


def keep_freed_memory() -> None:
    """Stop glibc from returning freed memory to the OS, which causes page faults at each step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(MMAP_THRESHOLD, 32 * 2**20)  # the maximum that glibc accepts
        libc.mallopt(TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Return glibc's free pages to the OS, including those between live allocations."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def pause_garbage_collector() -> Iterator[None]:
    """Disable the cyclic collector, which would repeatedly scan millions of live small objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def fit_shared_memory(
    ranks: int, workers: int, image_bytes: int, min_images: int, max_images: int, *, nccl: bool
) -> int:
    """Return the images per batch, up to `max_images`, that fit into the free shared memory.

    Each of `ranks` processes has `workers` loader workers and, with `nccl`, NCCL's buffers. An
    image takes `image_bytes`. Raises UserError if fewer than `min_images` fit, since a worker
    could then crash with SIGBUS at any step.
    """
    if not SHARED_MEMORY.is_dir():
        return max_images
    free_bytes = shutil.disk_usage(SHARED_MEMORY).free
    for image_count in range(max_images, min_images - 1, -1):
        loader_bytes = workers * BATCHES_PER_WORKER * image_count * image_bytes
        required_bytes = ranks * (loader_bytes + nccl * BYTES_PER_RANK)
        if required_bytes <= free_bytes:
            return image_count
    raise UserError(
        f"{SHARED_MEMORY} has {free_bytes >> 20} MiB free, and this run needs "
        f"{(required_bytes >> 20) + 1} MiB. "
        "Give `docker run` the option --shm-size=4g, or on one GPU set workers=0."
    )
