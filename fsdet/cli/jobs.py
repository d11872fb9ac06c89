"""The options of commands that run multiple jobs."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from fsdet.utils.errors import UserError

if TYPE_CHECKING:
    from fsdet.engine.executors.jobs import Executor


def add_job_arguments(parser: ArgumentParser) -> None:
    """Add --num-gpus, --cluster and --cluster-option to `parser`."""
    parser.add_argument(
        "--num-gpus",
        type=int,
        help="default: all. With device=cpu, the number of processes; "
        "with --cluster, the GPUs of a base stage",
    )
    parser.add_argument(
        "--cluster", choices=["slurm", "local"], help="submit the jobs with submitit"
    )
    parser.add_argument(
        "--cluster-option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a submitit parameter, such as slurm_partition=gpu; may be repeated",
    )


def build_executor(arguments: Namespace) -> "Executor":
    """Return the executor that the options of `add_job_arguments` in `arguments` select."""
    import yaml

    from fsdet.config.parsing import parse_overrides
    from fsdet.engine.executors.local import LocalExecutor

    if arguments.num_gpus is not None and arguments.num_gpus < 1:
        raise UserError(
            f"--num-gpus must be at least 1, got {arguments.num_gpus}. For the CPU, set device=cpu."
        )
    executor: Executor = LocalExecutor(arguments.num_gpus)
    if arguments.cluster:
        from fsdet.engine.executors.cluster import ClusterExecutor

        option_texts = parse_overrides(arguments.cluster_option)
        try:
            options = {key: yaml.safe_load(text) for key, text in option_texts.items()}
        except yaml.YAMLError as error:
            raise UserError(f"--cluster-option has an invalid YAML value: {error}") from error
        executor = ClusterExecutor(arguments.cluster, arguments.num_gpus or 1, options)
    elif arguments.cluster_option:
        raise UserError("--cluster-option requires --cluster slurm.")
    return executor
