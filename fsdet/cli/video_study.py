"""`fsdet video study`: a grid of base sets, novel sets and methods."""

from argparse import ArgumentParser, Namespace

from fsdet.cli.jobs import add_job_arguments, build_executor


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument(
        "--config-file", default="study", help="a YAML file, study (the default) or reduced"
    )
    add_job_arguments(parser)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as root=videos")


def run(arguments: Namespace) -> None:
    """Run the study that `arguments` specify."""
    from fsdet.video.study.runner import run_study

    run_study(arguments.config_file, arguments.overrides, build_executor(arguments))
