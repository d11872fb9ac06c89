"""`fsdet episodes`: few-shot classification and segmentation on PASCAL-5i."""

import json
import sys
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from contextlib import redirect_stdout
from pathlib import Path

from fsdet.cli.options import add_plugins
from fsdet.utils.logging import stdout_console
from fsdet.utils.plugins import load_plugin_files


def parse_folds(text: str) -> list[int]:
    """Return the fold indices in the comma-separated `text`."""
    try:
        return [int(item) for item in text.split(",")]
    except ValueError as error:
        raise ArgumentTypeError(f"expected comma-separated integers, got {text!r}") from error


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.argument_default = SUPPRESS  # so that the defaults of `evaluate` apply
    add = parser.add_argument
    add("data", type=Path, help="the directory that contains VOC2012 or VOC2007")
    add("--task", help="classification (the default) or segmentation")
    add("--method", help="prototypes, dense (segmentation's default), sam2, or FILE.py:CLASS")
    add("--fold", type=parse_folds, help="0 to 3, or a list such as 0,1. Default: all")
    add("--ways", type=int, help="classes per episode. Default: 5, or 1 for segmentation")
    add("--shots", type=int, help="support examples per class. Default: 1")
    add("--queries", type=int, help="query examples per class. Default: 1")
    add("--episodes", type=int, help="episodes per fold. Default: 10000, or 1000 for segmentation")
    add("--seed", type=int, help="default: 0")
    add("--split", help="test (the default), or train to tune on the base classes")
    add("--lists", metavar="DIR", help="the published fold lists, in trn/ and val/")
    add(
        "--no-small-objects",
        dest="small_objects",
        action="store_false",
        help="exclude small objects, as the published lists do",
    )
    add("--backbone", help="a model's path, or a name such as dinov2_small (default) or r50_c4")
    add("--pretrained", metavar="PATH", help="weights that replace a named backbone's")
    add("--segmenter", help="SAM 2's name or directory, for --method sam2")
    add("--train-steps", type=int, help="training steps on base-class episodes. Default: 0")
    add("--out", metavar="DIR", help="training output directory. Default: checkpoints/episodes")
    add("--cache", metavar="DIR", help="feature cache. Default: ~/.cache/torch/hub/fsdet")
    add("--device", help="auto, cpu, cuda or cuda:N")
    add("--precision", help="auto, fp32, bf16 or fp16")
    add_plugins(parser)
    add("--json", action="store_true", default=False, help="print only JSON")


def run(arguments: Namespace) -> None:
    """Evaluate the method that `arguments` specify, and print its metrics."""
    from fsdet.episodic import evaluate
    from fsdet.episodic.tables import build_episode_table, describe_result

    options = vars(arguments)
    load_plugin_files(options.pop("plugins"))
    if options.pop("json"):
        with redirect_stdout(sys.stderr):  # a user's method may print
            result = evaluate(**options)
        print(json.dumps(result))
    else:
        result = evaluate(**options)
        stdout_console.print(build_episode_table(result))
        stdout_console.out(describe_result(result))
