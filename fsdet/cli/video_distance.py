"""`fsdet video distance`: the domain distance from base sets to a novel set."""

import json
from argparse import ArgumentParser, Namespace

from fsdet.cli.video import add_video_arguments, split_arguments
from fsdet.utils.errors import UserError
from fsdet.utils.logging import stdout_console


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_video_arguments(parser, "one or more base sets to rank, then the novel set")
    add = parser.add_argument
    add("--kernel", action="store_true", help="use the squared MMD, not the distance of the means")
    add("--json", action="store_true", default=False, help="print only JSON")


def run(arguments: Namespace) -> None:
    """Measure the distances that `arguments` specify, and print their ranking."""
    from fsdet.video import distance
    from fsdet.video.tables import build_ranking_table

    directories, options = split_arguments(arguments)
    if len(directories) < 2:
        raise UserError("Expected at least two directories: the base sets, then the novel set.")
    del options["json"]
    result = distance(directories[:-1], directories[-1], **options)
    if arguments.json:
        print(json.dumps(result))
    else:
        stdout_console.print(build_ranking_table(result))
