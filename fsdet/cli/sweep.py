"""The `fsdet sweep` command."""

from argparse import ArgumentParser, Namespace

from fsdet.cli.jobs import add_job_arguments, build_executor
from fsdet.cli.options import add_overrides, collect_overrides


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fsdet sweep` to `parser`."""
    parser.add_argument(
        "--config-file", required=True, help="a YAML file, or a bundled name such as split1_5shot"
    )
    add_job_arguments(parser)
    add_overrides(parser, "key=a,b,c", "as for train; 0..9 is a range")


def run(arguments: Namespace) -> None:
    """Run each combination of the overrides on the config `arguments.config_file`."""
    from fsdet.experiments.sweep import run_sweep

    run_sweep(arguments.config_file, collect_overrides(arguments), build_executor(arguments))
