"""Compare the time of a whole `fsdet sweep` and of one `fsdet train`, without the base stage.

    python benchmarks/sweep_cost.py --config-file cpu [--grid GRID] [--out CSV] [key=value ...]

The base stage is trained in output_dir, or reused. Each command then gets a new subdirectory.
"""

import argparse
import csv
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from fsdet.config.loader import load_config
from fsdet.engine.environment import describe_runtime
from fsdet.engine.runtime import open_run_runtime
from fsdet.experiments.base_model import obtain_base_model
from fsdet.experiments.splits import load_splits
from fsdet.utils.logging import stdout_console


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--config-file", required=True)
    parser.add_argument("--grid", default="shots=1,2,3,5,10 seed=0,1,2", help="%(default)s")
    parser.add_argument("--out", type=Path, help="a CSV file")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_intermixed_args()
    config = load_config(arguments.config_file, arguments.overrides)
    with open_run_runtime(config) as runtime:
        base_model = obtain_base_model(config, load_splits(config), runtime, resume=False)
        base_directory = base_model.path.parent
        del base_model  # the timed commands need its memory
        environment = describe_runtime(runtime)

    command_arguments = {"sweep": ["--num-gpus=1", *arguments.grid.split()], "train": []}
    seconds = {}
    config.output.mkdir(parents=True, exist_ok=True)
    for command, extra_arguments in command_arguments.items():
        directory = Path(tempfile.mkdtemp(prefix=f"timed_{command}_", dir=config.output))
        if not config.base.weights:
            shutil.copytree(base_directory, directory / "base" / base_directory.name)
        argv = [sys.executable, "-m", "fsdet", command, "--config-file", arguments.config_file]
        argv += [*arguments.overrides, *extra_arguments, f"output_dir={directory}"]
        start_time = perf_counter()
        subprocess.run(argv, check=True)
        seconds[command] = perf_counter() - start_time

    row = {
        "grid": arguments.grid,
        "cell": f"shots={config.shots} seed={config.seed}",  # the run of `fsdet train`
        "hardware": environment["hardware"],
        "precision": environment["precision"],
        "sweep_seconds": f"{seconds['sweep']:.0f}",
        "train_seconds": f"{seconds['train']:.0f}",
        "ratio": f"{seconds['sweep'] / seconds['train']:.2f}",
    }
    stdout_console.out(row)
    if arguments.out:
        with arguments.out.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerows([row.keys(), row.values()])


if __name__ == "__main__":
    main()
