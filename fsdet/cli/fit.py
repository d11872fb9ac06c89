"""The `fsdet fit` command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import fsdet
from fsdet.cli.options import add_label_orientation, add_plugins


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fsdet fit` to `parser`."""
    parser.add_argument("data", type=Path, help="a directory of images and labels")
    parser.add_argument(
        "--out", type=Path, required=True, help="the directory for the model and its report"
    )
    parser.add_argument("--split", help="default: the training split, or else every label")
    parser.add_argument(
        "--shots", type=int, metavar="K", help="sample whole images until each class has K boxes"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--from", dest="start", metavar="MODEL", help="add the classes to this model, or improve it"
    )
    parser.add_argument(
        "--retrain",
        action="store_true",
        help="with --from and new classes, also improve the model's classes that have boxes",
    )
    parser.add_argument("--negatives", metavar="DIR", help="images with none of the classes")
    parser.add_argument("--unlabeled", metavar="DIR", help="images to self-train on")
    parser.add_argument("--partial-labels", action="store_true", help="not every object has a box")
    parser.add_argument(
        "--tile", type=int, metavar="PIXELS", help="0 disables tiling. Default: from the data"
    )
    parser.add_argument(
        "--quick", action="store_true", help="train briefly, without cross-validation"
    )
    parser.add_argument(
        "--pretrained",
        metavar="PATH",
        help="a local copy of facebook/dinov2-small, instead of a download",
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--precision", default="auto", help="auto, fp32, bf16 or fp16")
    parser.add_argument("--overwrite", action="store_true", help="replace a model in --out")
    add_label_orientation(parser)
    add_plugins(parser)


def run(arguments: Namespace) -> None:
    """Call `fsdet.fit` with `arguments` as its keyword arguments."""
    fsdet.fit(**vars(arguments))
