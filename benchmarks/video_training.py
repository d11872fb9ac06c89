"""Training episodes per second of a video method, with and without the caches.

    python benchmarks/video_training.py CLIPS --out CSV [key=value ...]

Filling a cache is timed separately, since it happens once. `loading` times the loader alone, which
bounds the rate on a GPU. Each class contributes its first `--clips-per-class` clips.
"""

import argparse
import sys
import tempfile
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from fsdet.config.parsing import parse_overrides, parse_value
from fsdet.engine.environment import describe_runtime
from fsdet.engine.events import EventWriter
from fsdet.engine.trainer import request_micro_batches, run_steps
from fsdet.engine.updater import Updater
from fsdet.report.formats import format_csv
from fsdet.utils.io import write_text
from fsdet.utils.logging import stdout_console
from fsdet.video.data.clips import Clip
from fsdet.video.data.dataset import ClipDataset, ClipVerifier, list_classes
from fsdet.video.data.train_splits import TrainSplits
from fsdet.video.methods.method import Method, Settings
from fsdet.video.models import build_model, build_settings, get_method_class, open_video_runtime
from fsdet.video.stage_runner import StageRunner

# The cache's size in gigabytes, and `freeze_at`, by name. The first is the baseline.
VARIANTS = {"no cache": (0, 0), "frames": (20, 0), "frames and features": (20, 4)}


def select_clips(directory: Path, clips_per_class: int) -> TrainSplits:
    """Return the first `clips_per_class` clips of each training class in `directory`."""
    all_clips = ClipDataset(directory).require_clips("train")
    clips: list[Clip] = []
    for label in list_classes(all_clips):
        clips += islice((clip for clip in all_clips if clip.label == label), clips_per_class)
    verifier = ClipVerifier(decode_all_images=False)
    return TrainSplits([directory.name], [verifier.verify(clips)], [], verifier.verify([]), [], [])


def time_training(
    method_class: type[Method], settings: Settings, splits: TrainSplits, cache_gigabytes: float
) -> dict[str, Any]:
    """Return the seconds to fill the caches, and per episode to load it and to train on it."""
    with (
        tempfile.TemporaryDirectory() as directory,
        open_video_runtime("auto", "auto", Path(directory), cache_gigabytes) as runtime,
    ):
        model = build_model(method_class, settings, runtime)
        runner = StageRunner(model, splits, [], runtime)
        (spec,) = model.build_stages(runner.dataset)
        start = perf_counter()
        stage = runner.build_train_stage(spec, 1)
        filling_seconds = perf_counter() - start

        steps = range(spec.step_count)
        requests = [request_micro_batches(stage, step, runtime, 1)[0] for step in steps]
        load_times = [perf_counter() for _ in stage.loader.load(requests)]
        updates = run_steps(Updater(stage, runtime), runtime, EventWriter(None))
        step_times = [perf_counter() for _ in updates]
        environment = describe_runtime(runtime)
    # The first step is the warm-up. The last one reads the losses, and so waits for a GPU.
    return {
        "filling_seconds": filling_seconds,
        "loading_seconds": (load_times[-1] - load_times[0]) / (len(steps) - 1),
        "episode_seconds": (step_times[-1] - step_times[0]) / (len(steps) - 1),
        "hardware": environment["hardware"],
        "precision": environment["precision"],
    }


def main() -> None:
    """Time each of VARIANTS, and write one CSV row for each."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("clips", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="the method's settings")
    parser.add_argument("--method", default="strm", help="protonet, strm or molo")
    parser.add_argument("--clips-per-class", type=int, default=10)
    parser.add_argument("--out", type=Path, required=True, help="a CSV file")
    arguments = parser.parse_intermixed_args()
    method_class = get_method_class(arguments.method)
    overrides = {"episodes": 4, "episodes_per_step": 1}
    for key, text in parse_overrides(arguments.overrides).items():
        overrides[key] = parse_value(text, False, False)
    splits = select_clips(arguments.clips, arguments.clips_per_class)
    rows: list[dict[str, Any]] = []
    for name, (cache_gigabytes, freeze_at) in VARIANTS.items():
        settings = build_settings(method_class, overrides | {"freeze_at": freeze_at})
        row = {"method": method_class.name, "cache": name, "clips": len(splits.training[0].clips)}
        row |= {"settings": " ".join(arguments.overrides), "freeze_at": freeze_at}
        rows.append(row | time_training(method_class, settings, splits, cache_gigabytes))
        for part in ("loading", "episode"):
            rows[-1][f"{part}_ratio"] = rows[0][f"{part}_seconds"] / rows[-1][f"{part}_seconds"]
        stdout_console.out(rows[-1])
    rounded_rows = [
        {key: round(value, 3) if isinstance(value, float) else value for key, value in row.items()}
        for row in rows
    ]
    write_text(arguments.out, format_csv(rounded_rows))


if __name__ == "__main__":
    main()
