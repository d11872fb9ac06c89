"""The arguments that the `fsdet video` commands share."""

import re
from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path
from typing import Any

METHOD_NAMES = (
    "protonet, strm, molo, transfer, cdfsl_v, trajectory, dinov2_prototypes, strm_dinov2 or "
    "molo_dinov2"
)


def add_video_arguments(parser: ArgumentParser, directories_help: str) -> None:
    """Add the common arguments to `parser`. `directories_help` describes the positional ones."""
    parser.argument_default = SUPPRESS  # omitted options take the Python function's defaults
    add = parser.add_argument
    add(
        "positionals",
        nargs="+",
        metavar="CLIPS",
        help=f"{directories_help}; then any settings, as key=value",
    )
    add("--class-splits", metavar="NAME|FILE", help="the train, val and test classes")
    add("--device", help="auto, cpu, cuda or cuda:N")
    add("--precision", help="auto, fp32, bf16 or fp16")


def split_arguments(arguments: Namespace) -> tuple[list[str], dict[str, Any]]:
    """Return the data set directories in `arguments`, and the rest as keyword arguments."""
    from fsdet.config.parsing import parse_overrides, parse_value, translate_config_errors

    options = dict(vars(arguments))
    directories, overrides = [], []
    for argument in options.pop("positionals"):
        if re.match(r"\w+=", argument) and not Path(argument).exists():
            overrides.append(argument)
        else:
            directories.append(argument)
    settings = {}
    with translate_config_errors("the method"):
        for key, text in parse_overrides(overrides).items():
            is_verbatim = key == "pretrained" and text != "null"
            settings[key] = text if is_verbatim else parse_value(text, False, False)
    return directories, options | {"settings": settings}
