"""The `fsdet report` command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fsdet.utils.layout import STUDY


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fsdet report` to `parser`."""
    parser.add_argument(
        "directory", type=Path, help="a run, a sweep, a fit, a study or several runs"
    )


def run(arguments: Namespace) -> None:
    """Rebuild the report from the results in `arguments.directory`."""
    directory = arguments.directory
    if (directory / STUDY).is_file():
        from fsdet.video.study.report import report_study

        return report_study(directory)
    from fsdet.experiments.reporting import report_directory

    return report_directory(directory)
