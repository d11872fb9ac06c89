"""Profile the base stage's steps: kernels per step, the GPU's busy time and the slowest kernels.

    python benchmarks/step_profile.py [--warmup N] [--rounds N] [key=value ...]

On a CPU it lists operators instead of kernels.
"""

import sys
from collections import Counter
from itertools import islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from torch.autograd import DeviceType  # type: ignore[attr-defined]
from torch.profiler import ProfilerActivity, profile

from fsdet.engine.updater import Updater
from systems.preparation import build_parser, open_workload
from systems.with_fsdet import build_base_stage, iterate_steps, load_faster_rcnn
from systems.workload import time_iterations

KERNEL_COUNT = 25


def main() -> None:
    parser = build_parser(__doc__)
    parser.set_defaults(warmup=10, rounds=5)
    with open_workload(parser.parse_intermixed_args()) as (workload, runtime):
        is_cuda = runtime.device.type == "cuda"
        model = load_faster_rcnn(workload, runtime)
        stage = build_base_stage(workload, model, runtime, workload.total_iterations)
        steps = iterate_steps(Updater(stage, runtime))
        time_iterations(islice(steps, workload.warmup_iterations), workload.device, warmup=0)
        step_count = workload.timed_iterations
        activity = ProfilerActivity.CUDA if is_cuda else ProfilerActivity.CPU
        with profile(activities=[activity]) as profiler:
            per_step = time_iterations(islice(steps, step_count), workload.device, warmup=0)

    milliseconds: dict[str, float] = {}
    calls: Counter[str] = Counter()
    for event in profiler.key_averages():
        if event.device_type == (DeviceType.CUDA if is_cuda else DeviceType.CPU):
            microseconds = event.self_device_time_total if is_cuda else event.self_cpu_time_total
            milliseconds[event.key] = microseconds / 1000 / step_count
            calls[event.key] = event.count
    print(
        f"Per step of {workload.batch_size} images in micro-batches of {runtime.micro_batch_size}: "
        f"{calls.total() / step_count:.0f} kernels, busy for {sum(milliseconds.values()):.1f} "
        f"of {per_step.value * 1000:.1f} ms under the profiler."
    )
    for name in sorted(milliseconds, key=milliseconds.__getitem__, reverse=True)[:KERNEL_COUNT]:
        label = name.replace("void ", "").replace("at::native::", "")[:130]
        print(f"{milliseconds[name]:7.2f} ms {calls[name] / step_count:5.0f} calls  {label}")


if __name__ == "__main__":
    main()
