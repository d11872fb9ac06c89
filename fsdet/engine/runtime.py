"""The device, precision and process group that a run computes with."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn

from fsdet.config.schema import Config
from fsdet.engine.device import (
    PRECISIONS,
    choose_batch_sizes,
    choose_device,
    choose_kernels,
    choose_precision,
    get_free_gpu_memory,
)
from fsdet.modeling.interfaces import DetectionModel
from fsdet.ops.kernels import select_kernels
from fsdet.utils.errors import UserError
from fsdet.utils.isolation import use_gpu
from fsdet.utils.logging import silence_console
from fsdet.utils.memory import fit_shared_memory
from fsdet.utils.parallel import count_usable_cores

# Must cover any work of the main rank alone, such as waiting for another run's base stage.
HOST_GROUP_TIMEOUT = timedelta(days=7)
RENDEZVOUS_VARIABLE = "FSDET_RENDEZVOUS"  # the path of a file store
MAX_WORKERS = 8
CPU_FEATURE_BUDGET = 2**30  # bytes; replaces a GPU's budget with kernels=standard


@dataclass(frozen=True)
class Runtime:
    """The resolved execution settings of one rank, and its collective operations."""

    device: torch.device
    precision: str = "fp32"
    kernels: str = "standard"  # or "cpu"
    micro_batch_size: int = 4  # in training, until the GPU runs out of memory
    inference_batch_size: int = 4
    workers: int = 0
    rank: int = 0
    world_size: int = 1
    host_group: Any = None  # a gloo process group for Python objects, also used with NCCL
    cache: Path = Path("cache")  # for patch features
    cache_bytes: int = 0
    compile: bool = False  # the ResNet's blocks, in training

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which writes the files."""
        return self.rank == 0

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of `precision`."""
        return PRECISIONS[self.precision]

    @property
    def reproducible_batch_size(self) -> int:
        """The images per batch in `predict` and when filling a cache.

        The CPU kernels gain nothing from batching, and a batch of 1 is bit-reproducible.
        """
        return 1 if self.kernels == "cpu" else self.inference_batch_size

    def get_feature_budget(self) -> int:
        """Return the bytes of device memory that cached features may use."""
        if self.device.type == "cuda":
            return get_free_gpu_memory(self.device) // 2
        return 0 if self.kernels == "cpu" else CPU_FEATURE_BUDGET

    def prepare[Module: nn.Module](self, module: Module) -> Module:
        """Move `module` to the device, set its kernels and a model's precision, and return it."""
        select_kernels(module.to(self.device), self.kernels)
        if isinstance(module, DetectionModel):
            module.precision = self.dtype
        return module

    def get_shard[Value](self, items: Sequence[Value]) -> Sequence[Value]:
        """Return the contiguous slice of `items` assigned to this rank."""
        return items[self._get_shard_slice(len(items), self.rank)]

    def gather[Value](self, values: list[Value]) -> list[Value]:
        """Return the `values` of all ranks, concatenated in rank order."""
        if self.world_size == 1:
            return values
        gathered: list[Any] = [None] * self.world_size
        distributed.all_gather_object(gathered, values, group=self.host_group)
        return [value for rank_values in gathered for value in rank_values]

    def broadcast_shards(self, *tensors: torch.Tensor) -> None:
        """Broadcast each rank's shard of `tensors`, along dimension 0, to all ranks in place."""
        if self.world_size == 1:
            return
        for tensor in tensors:
            for rank in range(self.world_size):
                shard = tensor[self._get_shard_slice(len(tensor), rank)]
                if len(shard):
                    distributed.broadcast(shard, rank)

    def _get_shard_slice(self, count: int, rank: int) -> slice:
        return slice(count * rank // self.world_size, count * (rank + 1) // self.world_size)

    def run_on_main[Value](self, function: Callable[[], Value]) -> Value:
        """Call `function` on rank 0. Every rank returns its result or raises its `UserError`."""
        outcome: list[Value | UserError] = []
        if self.is_main:
            try:
                outcome.append(function())
            except UserError as error:
                outcome.append(error)
        (result,) = self.gather(outcome)
        if isinstance(result, UserError):
            raise result
        return result


@contextmanager
def translate_out_of_memory() -> Iterator[None]:
    """Re-raise a GPU out-of-memory error as a UserError that names the remedies."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The GPU is out of memory, and a smaller batch cannot help. Stop other programs on it, "
            "or lower model.max_size or finetune.cache_megabytes, and run the command again."
        ) from error


def build_runtime(
    device: torch.device,
    precision: str,
    pixels: int,
    kernels: str = "auto",
    batch_size: int | None = None,
) -> Runtime:
    """Resolve the settings of one process on `device`, for images of up to `pixels`.

    `batch_size` overrides the images per batch, in training and at inference.
    """
    precision = choose_precision(precision, device)
    batch_sizes = choose_batch_sizes(device, PRECISIONS[precision], pixels)
    if batch_size is not None:
        batch_sizes = batch_size, batch_size
    return Runtime(device, precision, choose_kernels(kernels, device), *batch_sizes)


@contextmanager
def open_runtime(
    device_name: str,
    precision: str,
    batch_size: int | None,
    workers: int | None,
    pixels: int,
    kernels: str = "auto",
) -> Iterator[Runtime]:
    """Yield `build_runtime` with loader `workers`, in the process group of torchrun's variables."""
    device = choose_device(device_name, int(os.environ.get("LOCAL_RANK", 0)))
    with use_gpu(device, precision != "fp32") if device.type == "cuda" else nullcontext():
        runtime = build_runtime(device, precision, pixels, kernels, batch_size)
        with _open_process_group(runtime, workers, pixels) as distributed_runtime:
            yield distributed_runtime


@contextmanager
def open_run_runtime(config: Config) -> Iterator[Runtime]:
    """Yield `open_runtime` with the settings of a run's `config`."""
    with open_runtime(
        config.device,
        config.precision,
        config.pictures_per_pass,
        config.workers,
        config.model.max_pixels,
        config.kernels,
    ) as runtime:
        cache, cache_bytes = config.cache_directory, int(config.cache_gigabytes * 2**30)
        yield replace(runtime, cache=cache, cache_bytes=cache_bytes, compile=config.compile)


@contextmanager
def _open_process_group(runtime: Runtime, workers: int | None, pixels: int) -> Iterator[Runtime]:
    rank = int(os.environ.get("RANK", 0))
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    is_cuda = runtime.device.type == "cuda"
    if workers is None:
        spare_cores = max(count_usable_cores() // local_world_size - 1, 0)
        # On a CPU, workers would only take cores from the model.
        workers = min(spare_cores, MAX_WORKERS) if is_cuda else 0
    batch_sizes = runtime.micro_batch_size, runtime.inference_batch_size
    uses_nccl = is_cuda and local_world_size > 1
    inference_batch_size = fit_shared_memory(
        local_world_size, workers, pixels * 3, *batch_sizes, nccl=uses_nccl
    )
    runtime = replace(runtime, workers=workers, inference_batch_size=inference_batch_size)
    if world_size == 1:
        with translate_out_of_memory():
            yield runtime
        return
    if rank != 0:
        silence_console()
    # Not a file:// URI: PyTorch does not decode the escapes of a space or a non-ASCII letter.
    store_path = os.environ.get(RENDEZVOUS_VARIABLE)
    store = distributed.FileStore(store_path, world_size) if store_path else None  # type: ignore[attr-defined]
    backend = "nccl" if is_cuda else "gloo"
    distributed.init_process_group(backend, store=store, world_size=world_size, rank=rank)
    group: Any = distributed.new_group(backend="gloo", timeout=HOST_GROUP_TIMEOUT)
    with translate_out_of_memory():
        yield replace(runtime, rank=rank, world_size=world_size, host_group=group)
    # Not after a failure: the launcher then kills the other ranks, so the barrier would hang.
    distributed.barrier(group)
    distributed.destroy_process_group()
