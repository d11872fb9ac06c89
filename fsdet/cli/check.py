"""The `fsdet check` command."""

import json
from argparse import ArgumentParser, Namespace
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from fsdet.cli.options import add_label_orientation, add_overwrite
from fsdet.data.benchmarks.coco import check_few_shot_coco
from fsdet.data.checks import check_dataset
from fsdet.report.tables import build_table
from fsdet.utils.logging import stdout_console


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fsdet check` to `parser`."""
    parser.add_argument("data", type=Path, help="a directory of images and labels")
    parser.add_argument("--split", help="such as train or test; default: every label")
    parser.add_argument(
        "--draw", type=Path, metavar="DIR", help="draw the parsed labels into this directory"
    )
    add_overwrite(parser)
    add_label_orientation(parser)
    parser.add_argument("--json", action="store_true", help="print only JSON")


def run(arguments: Namespace) -> int:
    """Check the data set and print its problems. Return the exit code: 1 if one is an error."""
    request = arguments.data, arguments.split, arguments.label_orientation
    dataset = check_few_shot_coco(*request) or check_dataset(*request)
    if arguments.draw:
        from fsdet.visualization.files import draw_labels

        draw_labels(dataset.samples, arguments.draw, arguments.data, arguments.overwrite)

    label_counts = Counter(label for sample in dataset.samples for label in sample.labels)
    box_counts = dict(sorted(label_counts.items()))
    error_count = sum(problem.severity == "error" for problem in dataset.problems)
    negative_count = sum(not sample.labels for sample in dataset.samples)
    if arguments.json:
        summary = {
            "images": len(dataset.samples),
            "negative_images": negative_count,
            "boxes": box_counts,
            "problems": [asdict(problem) for problem in dataset.problems],
        }
        print(json.dumps(summary))
    else:
        stdout_console.print(build_table(["Class", "Boxes"], box_counts.items()))
        for problem in dataset.problems:
            stdout_console.print(
                f"{problem.severity}: {problem.file}: {problem.message}", soft_wrap=True
            )
        warning_count = len(dataset.problems) - error_count
        stdout_console.print(
            f"Images: {len(dataset.samples)}. Negative images: {negative_count}. "
            f"Errors: {error_count}. Warnings: {warning_count}."
        )
    return 1 if error_count else 0
