"""The `fsdet demo` command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fsdet.data.synthetic import write_scenes

TRAINVAL_IMAGE_COUNT = 1500
TEST_IMAGE_COUNT = 300


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fsdet demo` to `parser`."""
    parser.add_argument(
        "--out", type=Path, default=Path("checkpoints/demo"), help="default: %(default)s"
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value")


def run(arguments: Namespace) -> None:
    """Generate the synthetic data set if it is missing, and run the demo config on it."""
    from fsdet.config.loader import load_config
    from fsdet.config.parsing import BUNDLED
    from fsdet.experiments.run import run_experiment

    data_root = arguments.out / "scenes"
    path_overrides = [f"data.root={data_root}", f"output_dir={arguments.out}"]
    config = load_config(BUNDLED / "demo.yaml", [*path_overrides, *arguments.overrides])
    if not (data_root / "ImageSets/Main/test.txt").exists():
        write_scenes(data_root, TRAINVAL_IMAGE_COUNT, TEST_IMAGE_COUNT)
    run_experiment(config)
