"""Compare the time and peak memory of fsdet and detectron2 on the same weights, config and images.

    python benchmarks/speed.py [--only predict,train] [--out FILE.csv] [key=value ...]

Without VOC2007 under data.root it generates scenes, and without detectron2 the baseline is
torchvision's Faster R-CNN. Each measurement runs in a new process. Linux only.
"""

import csv
import importlib.util
import logging
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from fsdet.utils.process import configure_process
from systems.workload import Measurement, Workload, run_task

logger = logging.getLogger("fsdet.benchmarks.speed")

TASKS = ("predict", "predict_all", "dinov2", "train", "finetune", "evaluate", "count")
MEMORY_TASKS = ("predict", "predict_all", "train")  # their peak memory is reported


class Comparison(NamedTuple):
    """One row of the result table. `title` is its key in the CSV file."""

    title: str
    task: str
    fsdet_precision: str
    baseline_precision: str
    baseline_task: str | None = None  # by default, `task`


def list_comparisons(default_precision: str, baseline: str, is_cuda: bool) -> list[Comparison]:
    """Return all comparisons with `baseline`, given fsdet's `default_precision` on the device.

    On a CPU, they include the baseline at its default precision, fp32.
    """
    precision_pairs = [] if is_cuda else [("fp32", "fp32"), (default_precision, "fp32")]
    precision_pairs.append((default_precision, default_precision))
    precision_pairs = list(dict.fromkeys(precision_pairs))

    comparisons = [
        Comparison("Prediction, s a picture", "predict", *pair) for pair in precision_pairs
    ]
    title = "Batched prediction, s an image"
    comparisons.append(Comparison(title, "predict_all", default_precision, default_precision))
    title = "Prediction by the DINOv2 detector, s a picture"
    for precision in dict.fromkeys(["fp32", default_precision]):
        comparisons.append(Comparison(title, "dinov2", precision, "fp32", "predict"))
    for pair in precision_pairs:
        comparisons.append(Comparison("Base training, s a step", "train", *pair))
    comparisons.append(Comparison("Whole tfa fine-tune, s", "finetune", default_precision, "fp32"))
    if baseline == "detectron2":
        comparisons += [
            Comparison("VOC evaluation, s", "evaluate", "fp32", "fp32"),
            Comparison(
                "VOC evaluation at IoU 0.5 alone, s", "evaluate", "fp32", "fp32", "evaluate_ap50"
            ),
            Comparison("Prediction, 10⁹ multiply-adds", "count", "fp32", "fp32"),
        ]
    return comparisons


def _run_task_in_worker(system: str, task: str, workload: Workload) -> Measurement:
    warnings.simplefilter("ignore")
    if system == "fsdet":
        configure_process()  # as its commands do
    return run_task(system, task, workload)


def run_comparisons(
    workload: Workload, comparisons: list[Comparison], baseline: str
) -> list[dict[str, str]]:
    """Measure `workload` with fsdet and with `baseline`, and return a CSV row per comparison."""
    from fsdet.utils.progress import track

    @cache
    def measure_task(system: str, task: str, precision: str) -> Measurement:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            task_workload = replace(workload, precision=precision)
            result = pool.submit(_run_task_in_worker, system, task, task_workload).result()
        logger.info(
            f"{system}, {task}, {precision}: {result.value:.4g}, {result.peak_bytes >> 20} MiB"
        )
        return result

    rows = []
    for comparison in track(comparisons, "Comparing", len(comparisons)):
        baseline_task = comparison.baseline_task or comparison.task
        fsdet_result = measure_task("fsdet", comparison.task, comparison.fsdet_precision)
        baseline_result = measure_task(baseline, baseline_task, comparison.baseline_precision)
        unit = 1e9 if comparison.task == "count" else 1
        row = {
            "work": comparison.title,
            "precisions": f"{comparison.fsdet_precision} / {comparison.baseline_precision}",
            "fsdet": f"{fsdet_result.value / unit:.4g}",
            baseline: f"{baseline_result.value / unit:.6g}",
            "ratio": f"{baseline_result.value / fsdet_result.value:.2f}",
            "MiB": "",
            "memory": "",
        }
        if comparison.task in MEMORY_TASKS:
            row["MiB"] = f"{fsdet_result.peak_bytes >> 20} / {baseline_result.peak_bytes >> 20}"
            row["memory"] = f"{fsdet_result.peak_bytes / baseline_result.peak_bytes:.2f}"
        rows.append(row)
    return rows


def main() -> None:
    # Imported here, so that they add no memory to the measured processes, which import this file.
    from fsdet.report.tables import build_table
    from fsdet.utils.logging import stdout_console
    from systems.preparation import build_parser, open_workload

    parser = build_parser(__doc__)
    installed = "detectron2" if importlib.util.find_spec("detectron2") else "torchvision"
    parser.add_argument("--baseline", choices=("detectron2", "torchvision"), default=installed)
    parser.add_argument("--only", default=",".join(TASKS), help="default: %(default)s")
    parser.add_argument("--out", type=Path, help="a CSV file")
    arguments = parser.parse_intermixed_args()
    tasks = arguments.only.split(",")
    if not set(tasks) <= set(TASKS):
        parser.error(f"--only must be among {', '.join(TASKS)}, got {arguments.only}")

    with_detections = "evaluate" in tasks and arguments.baseline == "detectron2"
    with open_workload(arguments, with_detections=with_detections) as (workload, runtime):
        is_cuda = runtime.device.type == "cuda"
        comparisons = list_comparisons(runtime.precision, arguments.baseline, is_cuda)
        comparisons = [comparison for comparison in comparisons if comparison.task in tasks]
        if not comparisons:
            parser.error(f"--only {arguments.only} needs --baseline detectron2")
        if runtime.device.type == "cpu":
            # Over so few steps both systems need equal batches, and baselines group by orientation.
            samples = workload.train_samples
            landscape_samples = [sample for sample in samples if sample.width > sample.height]
            workload = replace(workload, train_samples=landscape_samples[:400])
        rows = run_comparisons(workload, comparisons, arguments.baseline)
    columns = list(rows[0])
    stdout_console.print(
        build_table(columns, [list(row.values()) for row in rows], text_column_count=2)
    )
    if arguments.out:
        with arguments.out.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main()
