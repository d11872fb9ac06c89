"""Compare `fsdet fit` with DETR, which is fine-tuned on the same images for ten times as long.

    python benchmarks/own_classes.py DATA [DATA ...] --out CSV [--shots K] [--seeds 0,1,2]

Each DATA needs a train split, and a test or else a val split. Rows that the CSV has are not run
again. Needs an idle machine, and for DETR `pip install transformers timm`.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from time import perf_counter

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from fsdet.data.checks import get_split_roles
from fsdet.data.formats.dataset import LabelSource
from fsdet.engine.device import PRECISIONS, choose_precision
from fsdet.engine.environment import describe_cpu
from fsdet.evaluation.metrics import evaluate_detections
from fsdet.fitting.dataset import read_training_samples, select_shot_images
from fsdet.inference.detector import Detector
from fsdet.structures.detections import Detections
from fsdet.structures.samples import Sample, list_class_names
from fsdet.utils.layout import FIT
from fsdet.utils.logging import stdout_console
from fsdet.utils.memory import keep_freed_memory
from fsdet.utils.progress import track

KEY_COLUMNS = ["system", "data", "shots", "seed"]
COLUMNS = [*KEY_COLUMNS, "split", "pictures", "training_seconds", "steps", "seconds_per_picture"]
COLUMNS += ["AP", "AP50", "AP50_voc07", "estimate_voc07", "hardware", "precision"]

Predictor = Callable[[Sample], Detections]
Row = dict[str, object]


def fit_fsdet(data: Path, shot_count: int, seed: int, precision: str) -> tuple[Predictor, Row]:
    """Run `fsdet fit` on the train split of `data`, and return its predictor and CSV values."""
    with tempfile.TemporaryDirectory() as directory:
        argv = [sys.executable, "-m", "fsdet", "fit", str(data), "--split", "train"]
        argv += ["--shots", str(shot_count), "--seed", str(seed), "--out", directory]
        argv += ["--device", "cpu", "--precision", precision]
        start_time = perf_counter()
        subprocess.run(argv, check=True)
        seconds = perf_counter() - start_time
        summary = json.loads(Path(directory, FIT).read_text("utf-8"))
        detector = Detector.load(directory, "cpu", precision)
    row: Row = {"training_seconds": seconds, "estimate_voc07": summary["AP50"]}
    return lambda sample: detector.predict(sample.path, threshold=0), row


def finetune_detr(
    samples: Sequence[Sample], seed: int, precision: str, seconds: float
) -> tuple[Predictor, Row]:
    """Train DETR on `samples` for `seconds`, and return its predictor and CSV values."""
    from systems.with_detr import DetrBaseline

    detr = DetrBaseline(samples, seed, PRECISIONS[precision])
    step_count = detr.train(seconds)
    return detr.predict, {"training_seconds": seconds, "steps": step_count}


def evaluate_predictor(predict: Predictor, samples: Sequence[Sample]) -> Row:
    """Return the metrics of `predict` on `samples` and its time per image, by CSV column."""
    start_time = perf_counter()
    detections = [predict(sample) for sample in track(samples, "Testing", len(samples))]
    seconds_per_image = (perf_counter() - start_time) / len(samples)
    classes = list_class_names(samples)
    coco_scores = evaluate_detections(samples, detections, classes, "coco")
    voc_scores = evaluate_detections(samples, detections, classes, "voc07")
    return {
        "AP": coco_scores.compute_mean(key="AP"),
        "AP50": coco_scores.compute_mean(key="AP50"),
        "AP50_voc07": voc_scores.compute_mean(),
        "seconds_per_picture": seconds_per_image,
    }


def read_rows(path: Path) -> dict[tuple[str, ...], dict[str, str]]:
    """Return the rows of the CSV file at `path`, by their values in `KEY_COLUMNS`."""
    rows = csv.DictReader(path.read_text("utf-8").splitlines())
    return {tuple(row[column] for column in KEY_COLUMNS): row for row in rows}


def append_row(path: Path, row: Row) -> None:
    """Round the floats of `row`, print it, and append it to the CSV file at `path`."""
    rounded = {
        column: round(value, 2) if isinstance(value, float) else value
        for column, value in row.items()
    }
    stdout_console.out(rounded)
    with path.open("a", newline="", encoding="utf-8") as file:
        csv.DictWriter(file, COLUMNS, lineterminator="\n").writerow(rounded)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True, help="a CSV file")
    parser.add_argument("--shots", type=int, default=10)
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument(
        "--longer",
        type=float,
        default=10,
        help="DETR's training time as a multiple of fsdet's; 0 skips DETR",
    )
    arguments = parser.parse_args()
    keep_freed_memory()
    output_path, shot_count = arguments.out, arguments.shots
    precision = choose_precision("auto", torch.device("cpu"))
    if not output_path.exists():
        output_path.write_text(",".join(COLUMNS) + "\n")

    systems = ["fsdet", "detr"] if arguments.longer else ["fsdet"]
    for system, seed, data in product(systems, arguments.seeds.split(","), arguments.data):
        existing_rows = read_rows(output_path)
        run_key = data.resolve().name, str(shot_count), seed
        if (system, *run_key) in existing_rows:
            continue
        train_samples = read_training_samples(data, "train")[0]
        test_split = get_split_roles(LabelSource(data))[1]
        if test_split is None:
            parser.error(f"{data} has no test or val split")
        classes = list_class_names(train_samples)
        support_samples = select_shot_images(train_samples, classes, shot_count, int(seed))
        if system == "fsdet":
            predict, row = fit_fsdet(data, shot_count, int(seed), precision)
        else:
            seconds = arguments.longer * float(existing_rows["fsdet", *run_key]["training_seconds"])
            predict, row = finetune_detr(support_samples, int(seed), precision, seconds)
        row |= evaluate_predictor(predict, read_training_samples(data, test_split)[0])
        row |= dict(zip(KEY_COLUMNS, (system, *run_key), strict=True))
        row |= {"split": test_split, "pictures": len(support_samples)}
        row |= {"hardware": describe_cpu(), "precision": precision}
        append_row(output_path, row)


if __name__ == "__main__":
    main()
