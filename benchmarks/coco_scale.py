"""Measure the start of `fsdet train`, and its loader workers, on generated data of COCO's size.

    python benchmarks/coco_scale.py DIRECTORY [--scale 0.1] [--only NAME ...] [KEY=VALUE ...]

The data and the run's cache stay in DIRECTORY, so `--only second_start` can be repeated. The images
are tiny, so a first start on the real ones takes longer. A second start opens no image. Linux only.
"""

import argparse
import json
import multiprocessing
import os
import resource
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from fsdet.data.folds import COCO_CLASSES
from fsdet.utils.logging import stdout_console

IMAGE_COUNTS = {"train2017": 118_000, "val2017": 5000}
BOXES_PER_IMAGE = 860_000 / 118_000
PERSON_FRACTION, CROWD_FRACTION = 0.3, 0.01
IMAGE_SIZE = (64, 48)
POLYGON_POINTS = 28
WORKER_COUNT, BATCH_SIZE = 2, 64


class FirstStepReached(BaseException):
    """Ends the run. The command handles no such exception."""


def write_split(coco: Path, split: str, image_count: int) -> None:
    """Write the images and the instances file of `split` into the directory `coco`."""
    generator = np.random.default_rng(list(split.encode()))
    (coco / split).mkdir(parents=True, exist_ok=True)
    images = []
    annotations: list[str] = []  # as JSON, which takes less memory
    for image_id in range(image_count):
        name = f"{image_id + 500_000 * (split == 'val2017'):012}.jpg"
        pixels = generator.integers(0, 256, (4, 4, 3), np.uint8)
        Image.fromarray(pixels).resize(IMAGE_SIZE).save(coco / split / name)
        width, height = IMAGE_SIZE
        images.append({"id": image_id, "file_name": name, "width": width, "height": height})
        for _ in range(generator.poisson(BOXES_PER_IMAGE)):
            annotation = {"id": len(annotations), "image_id": image_id}
            annotations.append(json.dumps(annotation | _generate_object(generator)))
    categories = [{"id": index, "name": name} for index, name in enumerate(COCO_CLASSES)]
    header = json.dumps({"images": images, "categories": categories}).removesuffix("}")
    (coco / "annotations").mkdir(exist_ok=True)
    with (coco / "annotations" / f"instances_{split}.json").open("w") as file:
        file.writelines([header, ', "annotations": [', ", ".join(annotations), "]}"])


def _generate_object(generator: np.random.Generator) -> dict[str, Any]:
    values = generator.random(7 + 2 * POLYGON_POINTS)
    box = (values[:4] * (32, 24, 28, 20) + (0, 0, 4, 4)).round(2).tolist()
    return {
        "category_id": 0 if values[4] < PERSON_FRACTION else int(values[5] * len(COCO_CLASSES)),
        "iscrowd": int(values[6] < CROWD_FRACTION),
        "bbox": box,
        "area": box[2] * box[3] * 0.6,
        "segmentation": [(values[7:] * 640).round(2).tolist()],  # as many digits as COCO's
    }


def measure_start(overrides: list[str]) -> dict[str, float]:
    """Run `fsdet train` with `overrides` until its first step. Return this process's usage."""
    from fsdet.cli.main import main
    from fsdet.engine.updater import Updater

    with patch.object(Updater, "accumulate", side_effect=FirstStepReached):
        try:
            main(["train", "--config-file", "coco_10shot", *overrides])
        except FirstStepReached:
            peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
            return {"cpu_seconds": round(time.process_time(), 1), "peak_MiB": peak_mib}
    raise SystemExit("The run ended before its first step.")


def measure_workers(overrides: list[str]) -> dict[str, float]:
    """Load one epoch of the training split. Return the largest private memory of a worker."""
    import torch

    from fsdet.config.loader import load_config
    from fsdet.data.loader import ImageLoader
    from fsdet.data.sampler import Seeds
    from fsdet.data.transforms import Augmentation
    from fsdet.experiments.splits import load_splits

    splits = load_splits(load_config("coco_10shot", overrides))
    loader = ImageLoader(splits.training, splits.fold.classes, Augmentation([32], 64))
    seeds, sample_count = Seeds.derive(0, 0), len(splits.training)
    micro_batches = (
        sorted(
            (seeds.get_request(start + offset, sample_count) for offset in range(BATCH_SIZE)),
            key=loader.compute_sort_key,
        )
        for start in range(0, sample_count, BATCH_SIZE)
    )
    private_mib = [
        max(_read_private_mib(worker.pid) for worker in multiprocessing.active_children())
        for index, _ in enumerate(loader.load(micro_batches, torch.device("cpu"), WORKER_COUNT))
        if index % 20 == WORKER_COUNT
    ]
    return {"first_private_MiB": private_mib[0], "last_private_MiB": private_mib[-1]}


def _read_private_mib(process_id: int | None) -> int:
    lines = Path(f"/proc/{process_id}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_")) >> 10


def run_in_new_process[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` in a new interpreter, whose time includes the imports."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


MEASUREMENTS = {
    "first_start": measure_start,
    "second_start": measure_start,
    "workers": measure_workers,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("overrides", nargs="*", help="of the config coco_10shot")
    parser.add_argument("--scale", type=float, default=1, help="a fraction of COCO's size")
    parser.add_argument("--only", nargs="*", choices=MEASUREMENTS, default=list(MEASUREMENTS))
    arguments = parser.parse_intermixed_args()
    root = arguments.directory / f"data_{arguments.scale:g}"
    output = arguments.directory / f"output_{arguments.scale:g}"
    if not (root / "coco").exists():
        for split, count in IMAGE_COUNTS.items():
            run_in_new_process(write_split, root / "partial", split, round(count * arguments.scale))
        os.rename(root / "partial", root / "coco")
    overrides = [f"data.root={root}", f"output_dir={output}", "device=cpu"]
    overrides += arguments.overrides or ["model=r18_c4", "model.pretrained=null"]
    for name in arguments.only:
        if name == "first_start":
            shutil.rmtree(output, ignore_errors=True)
        start_time = time.perf_counter()
        figures = run_in_new_process(MEASUREMENTS[name], overrides)
        stdout_console.out(name, {"seconds": round(time.perf_counter() - start_time, 1), **figures})


if __name__ == "__main__":
    main()
