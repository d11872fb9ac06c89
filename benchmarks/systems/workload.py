"""The workload that every system runs, and how it is measured."""

import importlib
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from fsdet.config.schema import Config
from fsdet.data.sampler import Seeds
from fsdet.detectors.faster_rcnn.config import FasterRCNNConfig
from fsdet.engine.device import PRECISIONS
from fsdet.structures.detections import Detections
from fsdet.structures.samples import Sample

LEARNING_RATE = 2e-5  # that of the first warm-up step
# Each task's function in the modules `with_SYSTEM`. It maps a `Workload` to a `Measurement`.
TASK_FUNCTIONS = {
    "predict": "time_prediction",
    "predict_all": "time_batched_prediction",
    "dinov2": "time_dinov2_prediction",
    "train": "time_training",
    "finetune": "time_finetuning",
    "evaluate": "time_evaluation",
    "evaluate_ap50": "time_ap50_evaluation",
    "count": "count_prediction_multiply_adds",
}


@dataclass(frozen=True)
class Workload:
    """The model, data and settings of a benchmark."""

    config: Config  # with recipe=tfa
    model_config: FasterRCNNConfig  # `config.model`, narrowed
    model_directory: Path  # holds the model, and its export for detectron2
    data_directory: Path  # in the layout of VOC2007
    classes: list[str]
    test_samples: list[Sample]
    train_samples: list[Sample]
    support_samples: list[Sample]
    detections: dict[str, Detections]  # by the stem of each test image
    device: torch.device
    workers: int
    batch_size: int  # of a training step, and of batched prediction
    warmup_iterations: int
    timed_iterations: int
    precision: str = "fp32"

    @property
    def seeds(self) -> Seeds:
        return Seeds.derive(self.config.seed, stage=0)

    @property
    def dtype(self) -> torch.dtype:
        return PRECISIONS[self.precision]

    @property
    def total_iterations(self) -> int:
        return self.warmup_iterations + self.timed_iterations

    def select_test_samples(self, count: int) -> list[Sample]:
        """Return the first `count` of a seeded sequence of test samples, which may repeat."""
        indices = np.random.default_rng(self.config.seed).choice(len(self.test_samples), count)
        return [self.test_samples[index] for index in indices]

    def select_prediction_samples(self) -> list[Sample]:
        """Return the samples for unbatched prediction: the warm-up's, and 4 per timed iteration."""
        return self.select_test_samples(self.warmup_iterations + 4 * self.timed_iterations)


class Measurement(NamedTuple):
    value: float  # seconds, or multiply-adds
    peak_bytes: int = 0


def run_task(system: str, task: str, workload: Workload) -> Measurement:
    """Measure `task` on `workload` with `system`: "fsdet", "detectron2" or "torchvision"."""
    module = importlib.import_module(f"systems.with_{system}")
    measurement: Measurement = getattr(module, TASK_FUNCTIONS[task])(workload)
    return measurement


def time_iterations(iterations: Iterable[object], device: torch.device, warmup: int) -> Measurement:
    """Return the mean time per item of lazy `iterations` after `warmup` items, and peak memory."""

    def read_clock() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    iterator = iter(iterations)
    for _ in islice(iterator, warmup):
        pass
    start_time = read_clock()
    iteration_count = sum(1 for _ in iterator)
    seconds = read_clock() - start_time
    return Measurement(seconds / iteration_count, _read_peak_bytes(device))


def _read_peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    # `getrusage` would count the parent process's memory too.
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


@torch.no_grad()
def count_multiply_adds(module: torch.nn.Module, *inputs: object) -> Measurement:
    """Return the multiply-adds of `module` on `inputs`, as fvcore counts them."""
    from fvcore.nn import FlopCountAnalysis

    analysis = FlopCountAnalysis(module.eval(), inputs)
    analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
    return Measurement(analysis.total())
