"""Measure each command's time and peak memory on generated input, at 1× and 10× a typical size.

    python benchmarks/scale.py --out CSV [--only NAME ...]

The models are tiny, so the measurements show the cost of everything but the network. Only `fit
--quick` runs a real one, DINOv2-small.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scale_inputs import EPISODE_COUNT, MASK_COUNT, SCALES, TINY_VIDEO_SETTINGS, write_inputs

from fsdet.report.formats import format_csv
from fsdet.utils.io import write_text
from fsdet.utils.logging import stdout_console

REPOSITORY = Path(__file__).resolve().parents[1]
TINY_RESNET = [f"{key}={json.dumps(value)}" for key, value in TINY_VIDEO_SETTINGS.items()]


def list_commands(scale: float) -> Iterator[tuple[str, list[str]]]:
    """Yield each command's name and arguments. A later one may need an earlier one's output."""
    run = ["--config-file", "demo", "data.root=data", "novel_classes=0,1,2", "shots=2"]
    run += ["base.steps=10", "finetune.steps=10", "model.test_size=48"]
    yield "check", ["check", "data"]
    yield "evaluate", ["evaluate", "data", "detections.json"]
    yield "evaluate coco", ["evaluate", "data", "detections.json", "--metric", "coco"]
    yield "shots", ["shots", "data", "--out", "shots.json", "novel_classes=0,1,2"]
    yield "train", ["train", *run, "output_dir=runs"]
    yield "report", ["report", "runs"]
    yield "sweep", ["sweep", *run, "output_dir=runs", "seed=0,1,2"]
    yield "fit", ["fit", "photos", "--from", "MODEL", "--out", "fitted"]
    yield "fit quick", ["fit", "photos", "--quick", "--out", "fitted_quickly"]
    yield "export", ["export", "MODEL", "--to", "onnx", "--out", "model.onnx"]
    yield "predict photo", ["predict", "MODEL", "photo.jpg", "--out", "from_photo"]
    directory = ["data/images/test", "--labels", "coco"]
    yield "predict directory", ["predict", "MODEL", *directory, "--out", "from_directory"]
    yield "predict video", ["predict", "MODEL", "video.mp4", "--out", "from_video"]
    yield "evaluate model", ["evaluate", "data", "MODEL", "--out", "errors"]
    segmentation = ["--task", "segmentation", "--episodes", str(round(MASK_COUNT * scale / 4))]
    yield "episodes", ["episodes", "voc", *segmentation, "--backbone", "MODEL", "--cache", "cache"]
    training = ["--method", "protonet", "--out", "video_model", "episodes=20", "shots=1"]
    yield "video train", ["video", "train", "clips", *training, *TINY_RESNET]
    episodes = ["--episodes", str(round(EPISODE_COUNT * scale))]
    yield "video evaluate", ["video", "evaluate", "clips", *episodes, *TINY_RESNET]
    yield "video distance", ["video", "distance", "clips", "clips", *TINY_RESNET]


def measure_command(argv: list[str], root: Path) -> tuple[float, int]:
    """Run fsdet with `argv` in `root`, and return its seconds and its peak MiB.

    The argument MODEL stands for the first finished run under `root`.
    """
    model_directory = min(root.glob("runs/*/results.json"), default=root).parent
    argv = [str(model_directory) if argument == "MODEL" else argument for argument in argv]
    variables = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    start_time = perf_counter()
    with (root / "log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "fsdet", *argv], cwd=root, env=variables, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit((root / "log").read_text()[-2000:])
    return round(perf_counter() - start_time, 1), usage.ru_maxrss >> 10


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="a CSV file")
    parser.add_argument("--only", nargs="+", help="values of the column `command`")
    arguments = parser.parse_args()
    rows: dict[str, dict[str, Any]] = {}
    for prefix, scale in SCALES.items():
        with tempfile.TemporaryDirectory() as directory:
            # In a separate process, since a child's peak memory starts from its parent's.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write_inputs, Path(directory), scale).result()
            for name, argv in list_commands(scale):
                if not arguments.only or name in arguments.only:
                    seconds, peak_mib = measure_command(argv, Path(directory))
                    rows.setdefault(name, {"command": name})
                    rows[name] |= {f"{prefix}_seconds": seconds, f"{prefix}_MiB": peak_mib}
                    stdout_console.out(rows[name])
    write_text(arguments.out, format_csv(rows.values()))


if __name__ == "__main__":
    main()
