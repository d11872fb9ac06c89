"""The `fsdet convert` command."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fsdet.cli.options import add_overwrite
from fsdet.data.names import normalize_class_name

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fsdet convert` to `parser`."""
    parser.add_argument("weights", type=Path, help="a .pth or .pkl file")
    parser.add_argument("--config", type=Path, required=True, help="the checkpoint's YAML config")
    parser.add_argument(
        "--classes", required=True, help="a,b,c in the checkpoint's order, without the background"
    )
    parser.add_argument(
        "--out", type=Path, required=True, help="a directory, or a .safetensors file"
    )
    add_overwrite(parser)


def run(arguments: Namespace) -> None:
    """Convert the checkpoint `arguments.weights` into a model at `arguments.out`."""
    from fsdet.interop.detectron2.conversion import convert_checkpoint

    classes = [normalize_class_name(name) for name in arguments.classes.split(",")]
    path = convert_checkpoint(
        arguments.weights, arguments.config, classes, arguments.out, arguments.overwrite
    )
    logger.info(f"Wrote {path}.")
