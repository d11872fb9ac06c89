"""The `fsdet evaluate` command."""

import json
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import fsdet
from fsdet.cli.options import add_label_orientation, add_overwrite, add_plugins
from fsdet.data.formats.dataset import LabelSource
from fsdet.evaluation.coco import DEFAULT_MAX_DETS
from fsdet.evaluation.files import evaluate_detection_file, join_classes, read_test_set
from fsdet.evaluation.metrics import METRICS, Scores, evaluate_detections
from fsdet.report.error_tables import build_confusion_table, build_rate_table
from fsdet.report.tables import build_table, format_percentage
from fsdet.utils.errors import UserError
from fsdet.utils.layout import MODEL_FILE
from fsdet.utils.logging import stdout_console
from fsdet.utils.outputs import Manifest, check_writable


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fsdet evaluate` to `parser`."""
    parser.add_argument("data", type=Path, help="a directory of labels, or one label file")
    parser.add_argument(
        "detections",
        type=Path,
        metavar="detections_or_model",
        help="a model, detections.json, COCO results, or a directory of comp4 files",
    )
    parser.add_argument("--split", help="default: test if there is one, else every label")
    parser.add_argument("--metric", choices=METRICS, default="voc07", help="default: %(default)s")
    parser.add_argument(
        "--max-dets",
        type=int,
        default=DEFAULT_MAX_DETS,
        metavar="N",
        help="with --metric coco, the detections per class and image (default: %(default)s)",
    )
    add_label_orientation(parser)
    parser.add_argument(
        "--out",
        type=Path,
        help="the directory for drawings of a model's worst errors; default: a temporary one",
    )
    add_overwrite(parser)
    add_plugins(parser)
    parser.add_argument("--json", action="store_true", help="print only JSON")


def run(arguments: Namespace) -> None:
    """Print the scores of `arguments.detections`, a file or a model, on `arguments.data`."""
    if arguments.max_dets < 1:
        raise UserError(f"--max-dets must be at least 1, got {arguments.max_dets}.")
    if arguments.max_dets != DEFAULT_MAX_DETS and arguments.metric != "coco":
        raise UserError(f"--max-dets requires --metric coco, got --metric {arguments.metric}.")
    path = arguments.detections
    labels = LabelSource(arguments.data, arguments.label_orientation)
    if path.suffix == ".safetensors" or (path / MODEL_FILE).is_file():
        _evaluate_model(arguments, labels)
        return
    if arguments.out:
        raise UserError(f"--out draws a model's errors, and {path} is not a model. Omit --out.")
    dataset = read_test_set(labels, arguments.split, arguments.metric, require_images=False)
    scores = evaluate_detection_file(dataset, path, arguments.metric, arguments.max_dets)
    _print_scores(scores, arguments.json, {})


def _evaluate_model(arguments: Namespace, labels: LabelSource) -> None:
    from fsdet.inference.model_evaluation import evaluate_model  # it imports PyTorch

    if arguments.out:
        check_writable(arguments.out)
    dataset = read_test_set(labels, arguments.split, arguments.metric, require_images=True)
    detector = fsdet.Detector.load(arguments.detections, plugins=arguments.plugins)
    classes = join_classes(dataset, detector.classes, arguments.detections)
    result = evaluate_model(detector, dataset.samples, classes)
    scores = evaluate_detections(
        dataset.samples, result.detections, classes, arguments.metric, arguments.max_dets
    )
    summary = result.operating_point.summarize()
    at_thresholds = {"thresholds": result.thresholds, **summary}
    _print_scores(scores, arguments.json, {"at_thresholds": at_thresholds})
    if not arguments.json:
        stdout_console.print("", build_rate_table(summary, result.thresholds))
        stdout_console.print("", build_confusion_table(summary))
    if arguments.out or (not arguments.json and result.operating_point.rank_images()):
        directory = arguments.out or Path(tempfile.mkdtemp(prefix="fsdet-errors-"))
        command = ["evaluate", str(arguments.data.resolve())]
        result.draw_worst_images(Manifest(directory, command), arguments.overwrite)


def _print_scores(scores: Scores, as_json: bool, further_json: dict[str, Any]) -> None:
    means = {key: scores.compute_mean(key=key) for key in scores.metric_names}
    if as_json:
        print(json.dumps(means | {"per_class": scores.per_class} | further_json))
        return
    class_rows = [
        (name, *map(format_percentage, metrics.values()))
        for name, metrics in scores.per_class.items()
    ]
    mean_row = ("Mean", *map(format_percentage, means.values()))
    stdout_console.print(build_table(["Class", *means], class_rows, [mean_row]))
