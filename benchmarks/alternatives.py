"""Time a training step with each alternative to the standard path, on the same loaded batches.

python benchmarks/alternatives.py [--only NAMES] [--rounds N] [key=value ...]
"""

import gc
import sys
import time
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from torch import Tensor

from fsdet.data.sampler import SampleRequest
from fsdet.detectors.faster_rcnn.model import FasterRCNN
from fsdet.engine.runtime import Runtime
from fsdet.engine.updater import Updater
from fsdet.ops.conv_bn import ConvBN
from fsdet.ops.cpu.spectral_convolution import apply_to_grids
from fsdet.ops.nms import ProposalNMS
from fsdet.ops.roi_align import ROIPooler
from systems.preparation import build_parser, open_workload
from systems.with_fsdet import build_base_stage, iterate_steps, load_faster_rcnn
from systems.workload import Workload, time_iterations

VARIANTS = (
    "standard",
    "torchvision_roi_align",
    "serial_nms",
    "fourier_res5",
    "half_micro_batch",
    "double_micro_batch",
    "compiled",
)


class SamplingROIPooler(ROIPooler):
    """torchvision's RoIAlign, for a feature map of any size."""

    forward = ROIPooler.pool_by_sampling


class SerialProposalNMS(ProposalNMS):
    """One image's NMS after the other's, on one stream."""

    def compute_keep_mask(self, boxes: Tensor, valid: Tensor, topk: int) -> Tensor:
        compute_mask = super().compute_keep_mask
        pairs = zip(boxes.split(1), valid.split(1), strict=True)
        return torch.cat([compute_mask(*pair, topk) for pair in pairs])


class FourierConvBN(ConvBN):
    """A 3×3 convolution of each RoI as a product in Fourier space, as the CPU kernels do it."""

    def forward(self, features: Tensor, stride: int | None = None) -> Tensor:
        grids = apply_to_grids(self, features.permute(2, 3, 0, 1))
        return grids.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def apply_variant(name: str, model: FasterRCNN, workload: Workload, runtime: Runtime) -> Runtime:
    """Change `model` in place as the variant `name` says, and return the runtime for it."""
    if name == "serial_nms":
        model.proposals.nms.__class__ = SerialProposalNMS
    for module in model.regions.modules():
        if name == "torchvision_roi_align" and isinstance(module, ROIPooler):
            module.__class__ = SamplingROIPooler
        if name == "fourier_res5" and isinstance(module, ConvBN) and module.kernel_size == 3:
            module.__class__ = FourierConvBN
    micro_batch_size = {
        "half_micro_batch": max(runtime.micro_batch_size // 2, 1),
        "double_micro_batch": runtime.micro_batch_size * 2,
    }.get(name, runtime.micro_batch_size)
    return replace(runtime, micro_batch_size=micro_batch_size, compile=name == "compiled")


def time_variant(name: str, workload: Workload, runtime: Runtime) -> str:
    """Run the same steps twice, and describe the second run: the first autotunes and compiles."""
    model = load_faster_rcnn(workload, runtime)
    runtime = apply_variant(name, model, workload, runtime)
    stage = build_base_stage(workload, model, runtime, workload.timed_iterations)
    batches: list[Any] = []

    def load_once(micro_batches: Iterable[Sequence[SampleRequest]]) -> Iterator[Any]:
        if not batches:
            batches.extend(stage.loader.load(micro_batches))
        return iter(batches)

    updater = Updater(replace(stage, loader=replace(stage.loader, load=load_once)), runtime)
    start_time = time.perf_counter()
    time_iterations(iterate_steps(updater), workload.device, warmup=0)
    first_run_seconds = time.perf_counter() - start_time
    if workload.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    per_step = time_iterations(iterate_steps(updater), workload.device, warmup=0)
    return (
        f"{per_step.value * 1000:8.1f} ms a step {per_step.peak_bytes >> 20:6} MiB  "
        f"micro-batch {runtime.micro_batch_size:2}  first run {first_run_seconds:.0f} s"
    )


def main() -> int:
    parser = build_parser(__doc__)
    parser.add_argument("--only", default=",".join(VARIANTS), help="default: %(default)s")
    parser.set_defaults(rounds=12)
    arguments = parser.parse_intermixed_args()
    names = arguments.only.split(",")
    if not set(names) <= set(VARIANTS):
        parser.error(f"--only must be among {', '.join(VARIANTS)}, got {arguments.only}")
    failure_count = 0
    with open_workload(arguments) as (workload, runtime):
        for name in names:
            try:
                print(f"{name:24}{time_variant(name, workload, runtime)}", flush=True)
            except Exception:
                print(f"{name:24}failed\n{traceback.format_exc(limit=-3)}", flush=True)
                failure_count += 1
            gc.collect()
    return int(failure_count > 0)


if __name__ == "__main__":
    raise SystemExit(main())
