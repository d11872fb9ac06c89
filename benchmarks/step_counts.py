"""Count what would leave a GPU idle in the base stage. It needs no GPU.

    python benchmarks/step_counts.py [key=value ...]

It runs the standard kernels in bf16 on the CPU. Operators are counted on a narrow model and small
images, since their count depends on neither.
"""

import math
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fsdet.data.loader import ImageLoader
from fsdet.engine.runtime import Runtime
from fsdet.engine.trainer import request_micro_batches
from fsdet.engine.updater import Updater
from fsdet.structures.image_list import compute_padded_size
from systems.preparation import build_parser, open_workload
from systems.with_fsdet import build_base_stage, iterate_steps, load_faster_rcnn
from systems.workload import Workload

SHAPE_STEP_COUNT = 1000
SMALL_INPUTS: dict[str, Any] = {
    "train_sizes": [72, 80],
    "train_candidates": 100,
    "sampled_regions": 8,
}
# On CUDA, these wait for the device: they return a value, or their output's shape depends on data.
SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
HOST_COPIES = {Tensor.cpu, Tensor.numpy, Tensor.tolist}


@dataclass
class StepCounts:
    """The operators that one step dispatches, by name."""

    operators: Counter[str] = field(default_factory=Counter)  # without views
    synchronizations: Counter[str] = field(default_factory=Counter)  # without NMS
    nms_box_counts: list[int] = field(default_factory=list)  # per call


class _OperatorCounter(TorchDispatchMode):
    def __init__(self, counts: StepCounts) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name = str(function.overloadpacket)
        if not function.is_view:
            self.counts.operators[name] += 1
        if name == "torchvision.nms":
            self.counts.nms_box_counts.append(len(arguments[0]))
        elif name.startswith("aten.index") and isinstance(arguments[1], list):
            if any(index is not None and index.dtype == torch.bool for index in arguments[1]):
                self.counts.synchronizations[name] += 1
        elif SYNCHRONIZING_TAGS.intersection(function.tags):
            self.counts.synchronizations[name] += 1
        return function(*arguments, **(keywords or {}))


class _HostCopyCounter(TorchFunctionMode):
    """Counts the blocking copies to and from the device, for which a CPU dispatches nothing."""

    def __init__(self, counts: StepCounts) -> None:
        super().__init__()
        self.counts = counts

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        values = (*arguments, *keywords.values())
        has_device = any(isinstance(value, torch.device) for value in values)
        is_upload = function in (torch.tensor, Tensor.to) and has_device
        if function in HOST_COPIES or (is_upload and not keywords.get("non_blocking")):
            self.counts.synchronizations[function.__name__] += 1
        return function(*arguments, **keywords)


def count_operators(run: Callable[[], object]) -> StepCounts:
    """Return what `run` dispatches, in its forward and backward passes."""
    counts = StepCounts()
    # The counters are local to this thread, so NMS must run in it.
    in_this_thread = patch.object(ThreadPoolExecutor, "map", staticmethod(map))
    with _HostCopyCounter(counts), _OperatorCounter(counts), in_this_thread:
        run()
    return counts


def count_step(workload: Workload, micro_batch_size: int) -> StepCounts:
    """Count a step of the config's global batch that is not the first, and does not log."""
    workload = replace(workload, batch_size=workload.config.batch_size)
    runtime = _build_runtime(micro_batch_size)
    model = load_faster_rcnn(workload, runtime)
    model.architecture = replace(model.architecture, **SMALL_INPUTS)
    stage = build_base_stage(workload, model, runtime, step_count=3)
    steps = iterate_steps(Updater(stage, runtime))
    next(steps)
    return count_operators(lambda: next(steps))


def count_shapes(workload: Workload, micro_batch_size: int) -> tuple[int, float]:
    """Return the distinct input shapes and the padded pixels per image pixel in 1,000 steps."""
    workload = replace(workload, batch_size=workload.config.batch_size)
    runtime = _build_runtime(micro_batch_size)
    model = load_faster_rcnn(workload, runtime)
    stage = build_base_stage(workload, model, runtime, SHAPE_STEP_COUNT)
    augmentation = model.build_train_transform(stage.solver.config.flip, stage.solver.config.crop)
    images = ImageLoader(workload.train_samples, workload.classes, augmentation)
    shapes, image_pixels = [], 0
    for step in range(SHAPE_STEP_COUNT):
        for requests in request_micro_batches(stage, step, runtime, micro_batch_size):
            sizes = [images.get_image_size(request) for request in requests]
            shapes.append((len(sizes), *compute_padded_size(sizes)))
            image_pixels += sum(map(math.prod, sizes))
    padded_pixels = sum(map(math.prod, shapes))
    return len(set(shapes)), padded_pixels / image_pixels


def _build_runtime(micro_batch_size: int) -> Runtime:
    return Runtime(torch.device("cpu"), "bf16", "standard", micro_batch_size)


def main() -> None:
    arguments = build_parser(__doc__).parse_intermixed_args()
    arguments.overrides += ["device=cpu", "kernels=standard", "model.width=2"]
    with open_workload(arguments) as (workload, _):
        batch_size = workload.config.batch_size
        for micro_batch_size in dict.fromkeys([max(batch_size // 4, 1), batch_size]):
            counts = count_step(workload, micro_batch_size)
            shape_count, padding = count_shapes(workload, micro_batch_size)
            print(
                f"A step of {batch_size} images in micro-batches of {micro_batch_size}:\n"
                f"  operators, without views: {counts.operators.total()}\n"
                f"  host synchronizations, without NMS: {counts.synchronizations.total()}\n"
                f"  proposal NMS: {len(counts.nms_box_counts)} calls, each on the candidates of "
                f"{max(counts.nms_box_counts) / SMALL_INPUTS['train_candidates']:g} image\n"
                f"  distinct input shapes in {SHAPE_STEP_COUNT} steps: {shape_count}\n"
                f"  padded pixels per image pixel: {padding:.3f}"
            )


if __name__ == "__main__":
    main()
