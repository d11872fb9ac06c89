"""Compare `fsdet fit` and `fit --quick` with another checkout's `fit`, through their commands.

    python benchmarks/fit_accuracy.py DATA [DATA ...] --baseline CHECKOUT --out CSV [--seeds 0,1]

Each DATA is a directory that `fit_sets.py` wrote. Rows that the CSV has are not run again. The
times include each command's start, and need an idle machine.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from time import perf_counter

from fsdet.data.formats.dataset import read_dataset
from fsdet.evaluation.coco import DEFAULT_MAX_DETS
from fsdet.evaluation.files import evaluate_detection_file
from fsdet.utils.layout import DETECTIONS, FIT

REPOSITORY = Path(__file__).resolve().parents[1]
SYSTEMS = ("baseline", "fit", "quick")
HEADER = "system,data,seed,images,input_size,tile,AP,AP50,fit_seconds,seconds_per_image"


def time_command(checkout: Path, *arguments: object) -> float:
    """Run the fsdet of `checkout` with `arguments`, and return the seconds that it took."""
    start_time = perf_counter()
    subprocess.run([sys.executable, "-m", "fsdet", *map(str, arguments)], cwd=checkout, check=True)
    return perf_counter() - start_time


def measure_system(checkout: Path, options: list[str], data: Path, split: str) -> list[object]:
    """Fit `data` with `options`, and return the CSV values after the seed, scored on `split`."""
    with tempfile.TemporaryDirectory() as directory:
        model, output = Path(directory, "model"), Path(directory, "output")
        fit_seconds = time_command(checkout, "fit", data, *options, "--out", model)
        predict_seconds = time_command(
            checkout, "predict", model, data / split, "--threshold", 0, "--out", output
        )
        summary, dataset = json.loads((model / FIT).read_bytes()), read_dataset(data, split)
        scores = evaluate_detection_file(dataset, output / DETECTIONS, "coco", DEFAULT_MAX_DETS)
    return [
        len(summary["pictures"]),
        summary.get("input_size", ""),
        summary["tile"] or "",
        *(f"{scores.compute_mean(key=key):.2f}" for key in ("AP", "AP50")),
        f"{fit_seconds:.1f}",
        f"{predict_seconds / len(dataset.samples):.3f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--baseline", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", default="0,1")
    parser.add_argument("--systems", default=",".join(SYSTEMS))
    parser.add_argument("--split", default="test")
    arguments = parser.parse_args()
    if not arguments.out.exists():
        arguments.out.write_text(f"{HEADER}\n", "utf-8")
    seeds, systems = arguments.seeds.split(","), arguments.systems.split(",")
    for seed, data, system in product(seeds, arguments.data, systems):
        key = [system, data.name, seed]
        if any(row[:3] == key for row in csv.reader(arguments.out.read_text("utf-8").splitlines())):
            continue
        options = ["--split", "train", "--shots", "10", "--seed", seed]
        options += ["--quick"] if system == "quick" else []
        checkout = arguments.baseline if system == "baseline" else REPOSITORY
        values = measure_system(checkout, options, data.resolve(), arguments.split)
        with arguments.out.open("a", newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerow([*key, *values])


if __name__ == "__main__":
    main()
