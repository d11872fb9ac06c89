"""The built-in methods on PASCAL-5i, over the four folds.

    python benchmarks/episodes.py DATA --out CSV

The `seconds` column is the wall time of `evaluate` with a warm feature cache.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from fsdet.episodic import evaluate
from fsdet.report.formats import format_csv
from fsdet.utils.io import write_text
from fsdet.utils.logging import stdout_console

SEGMENTATION = {"task": "segmentation", "episodes": 250}
CONFIGURATIONS: list[dict[str, Any]] = [
    {"shots": 1},
    {"shots": 5},
    {"shots": 1, "train_steps": 200},
    {"shots": 5, "backbone": "r34_c4"},
    {"task": "segmentation"},
    SEGMENTATION | {"shots": 5},
    SEGMENTATION | {"method": "prototypes"},
    SEGMENTATION | {"backbone": "r34_c4"},
    SEGMENTATION | {"method": "sam2"},
    SEGMENTATION,
    SEGMENTATION | {"method": "sam2", "shots": 5, "episodes": 125},
    SEGMENTATION | {"shots": 5, "episodes": 125},
]
PROTOCOL_KEYS = ["task", "method", "backbone", "ways", "shots", "train_steps", "seed", "pictures"]
PROTOCOL_KEYS += ["hardware", "precision"]
RESULT_KEYS = ["episodes", "accuracy", "mIoU", "interval", "FB-IoU", "FB-IoU interval"]


def run_benchmark(data_directory: Path, options: dict[str, Any]) -> dict[str, Any]:
    """Time `evaluate` with `options` on `data_directory`, and return its CSV row."""
    backbone = options.get("backbone", "dinov2_small")
    evaluate(data_directory, episodes=1, backbone=backbone)  # fills the feature cache
    with tempfile.TemporaryDirectory() as output_directory:
        start_time = perf_counter()
        result = evaluate(data_directory, out=output_directory, **options)
        seconds = perf_counter() - start_time
    row = {key: result["protocol"][key] for key in PROTOCOL_KEYS}
    row |= {key: result.get(key) for key in RESULT_KEYS}
    for fold, metrics in result["per_fold"].items():
        row[f"fold {fold}"] = metrics.get("accuracy", metrics.get("mIoU"))
    row["seconds"] = seconds
    return {
        key: round(value, 2) if isinstance(value, float) else value for key, value in row.items()
    }


def main() -> None:
    """Run all CONFIGURATIONS, and write one CSV row for each."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="a CSV file")
    arguments = parser.parse_args()
    rows = []
    for options in CONFIGURATIONS:
        rows.append(run_benchmark(arguments.data, options))
        stdout_console.out(rows[-1])
    write_text(arguments.out, format_csv(rows))


if __name__ == "__main__":
    main()
