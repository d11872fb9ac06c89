"""The `fsdet shots` command."""

import filecmp
import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fsdet.data.shots import write_shots
from fsdet.utils.outputs import check_replaceable, check_writable, stage_outputs

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fsdet shots` to `parser`."""
    parser.add_argument("data", help="the directory that contains VOC2007")
    parser.add_argument("--fold", type=int, default=1, help="default: %(default)s")
    parser.add_argument(
        "--shots", type=int, default=5, help="boxes per class; default: %(default)s"
    )
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--overwrite", action="store_true", help="replace a file with different content"
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="as for train, such as recipe=tfa"
    )


def run(arguments: Namespace) -> None:
    """Sample the shots of one run and write them to `arguments.out`."""
    from fsdet.config.loader import load_config
    from fsdet.config.parsing import BUNDLED
    from fsdet.experiments.shots import create_shots, describe_shots
    from fsdet.experiments.splits import load_splits

    overrides = [f"{key}={getattr(arguments, key)}" for key in ("fold", "shots", "seed")]
    overrides += [f"data.root={arguments.data}", *arguments.overrides]
    config = load_config(BUNDLED / "split1_5shot.yaml", overrides)
    path = arguments.out
    check_writable(path.parent)
    splits = load_splits(config, need_test=False)
    shots = create_shots(config, splits)
    with stage_outputs(path.parent) as staging_directory:
        write_shots(staging_directory / path.name, shots, describe_shots(config, splits))
        is_rerun = path.is_file() and filecmp.cmp(
            path, staging_directory / path.name, shallow=False
        )
        check_replaceable(path, arguments.overwrite or is_rerun)
    logger.info(f"Wrote {len(shots)} shots to {arguments.out}.")
