"""`fsdet video evaluate`: N-way K-shot accuracy on a novel set."""

import json
from argparse import ArgumentParser, Namespace

from fsdet.cli.video import METHOD_NAMES, add_video_arguments, split_arguments
from fsdet.utils.errors import UserError
from fsdet.utils.logging import stdout_console


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_video_arguments(parser, "the novel set")
    add = parser.add_argument
    add("--method", help=f"{METHOD_NAMES}. Default: the model's, or protonet")
    add("--model", help="output of `fsdet video train`. Default: no base training")
    add("--ways", type=int, help="default: 5")
    add("--shots", type=int, help="default: 5")
    add("--queries", type=int, help="queries per class. Default: 1")
    add("--episodes", type=int, help="default: 10000")
    add("--seed", type=int, help="seed of the episode sampler. Default: 0")
    add("--split", help="test (the default), val, train or all")
    add("--episode-file", metavar="FILE", help="episodes to read, or to write if it is missing")
    add(
        "--mix-sources",
        dest="sources_apart",
        action="store_false",
        help="allow support and query clips from the same video, as in published results",
    )
    add("--json", action="store_true", default=False, help="print only JSON")


def run(arguments: Namespace) -> None:
    """Run the evaluation that `arguments` specify, and print its scores."""
    from fsdet.video import evaluate
    from fsdet.video.tables import build_class_table, describe_scores

    directories, options = split_arguments(arguments)
    if len(directories) != 1:
        raise UserError(f"Expected one directory of clips, got {len(directories)}.")
    del options["json"]
    scores = evaluate(directories[0], **options)
    if arguments.json:
        print(json.dumps(scores))
    else:
        stdout_console.print(build_class_table(scores))
        stdout_console.out(describe_scores(scores))
