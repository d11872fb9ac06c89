"""The `fsdet train` command."""

from argparse import ArgumentParser, Namespace
from functools import partial

from fsdet.cli.options import add_overrides, collect_overrides


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fsdet train` to `parser`."""
    parser.add_argument(
        "--config-file", required=True, help="a YAML file, or a bundled name such as split1_5shot"
    )
    parser.add_argument(
        "--num-gpus", type=int, default=1, help="with device=cpu, the number of processes"
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="fail if an unfinished run has different settings, instead of starting a new run",
    )
    parser.add_argument(
        "--eval-only", action="store_true", help="evaluate a finished run, or weights=FILE"
    )
    add_overrides(parser, "key=value", "or as in detectron2, KEY VALUE")


def run(arguments: Namespace) -> None:
    """Run the config `arguments.config_file` in `arguments.num_gpus` processes."""
    from fsdet.config.loader import load_config
    from fsdet.engine.launch import launch
    from fsdet.experiments.run import run_experiment

    config = load_config(arguments.config_file, collect_overrides(arguments), arguments.eval_only)
    experiment = partial(
        run_experiment, config, resume=arguments.resume, eval_only=arguments.eval_only
    )
    launch(experiment, arguments.num_gpus, config.device)
