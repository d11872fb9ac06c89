"""`fsdet video train`: base training of one method."""

from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

from fsdet.cli.video import METHOD_NAMES, add_video_arguments, split_arguments
from fsdet.utils.logging import stdout_console


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_video_arguments(parser, "one or more base sets")
    parser.add_argument("--method", required=True, help=METHOD_NAMES)
    parser.add_argument("--out", required=True, metavar="MODEL", help="the output directory")
    parser.add_argument(
        "--novel", metavar="CLIPS", help="exclude this set's test classes from training"
    )
    parser.add_argument(
        "--num-gpus", type=int, default=1, help="with --device cpu, the number of processes"
    )
    parser.add_argument(
        "--cache-dir", metavar="DIR", help="keep the cached frames and features here, for reuse"
    )
    parser.add_argument("--cache-gigabytes", type=float, help="0 disables the cache. Default: 20")


def run(arguments: Namespace) -> None:
    """Train the model that `arguments` specify, and print its path."""
    from fsdet.engine.launch import launch

    directories, options = split_arguments(arguments)
    process_count = options.pop("num_gpus")
    launch(partial(_train_rank, directories, options), process_count, options.get("device", "auto"))


def _train_rank(directories: list[str], options: dict[str, Any]) -> None:
    from fsdet.video import train

    model_file = train(directories, **options)
    stdout_console.out(f"Model: {model_file}")
