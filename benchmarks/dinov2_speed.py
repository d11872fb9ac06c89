"""Compare the prediction time of `configs/dinov2.yaml` with that of `dinov2_laptop`, in one run.

    python benchmarks/dinov2_speed.py IMAGES [--count N]

Both have seeded weights. They take turns on each image, so that other load affects both alike.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from time import perf_counter

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from fsdet import Detector
from fsdet.config.loader import load_config
from fsdet.data.folds import VOC_CLASSES
from fsdet.detectors.dinov2.config import DINOv2Config
from fsdet.detectors.dinov2.initialization import build_dinov2_detector
from fsdet.inference.sources import find_inputs
from fsdet.modeling.serialization import save_model
from fsdet.utils.layout import MODEL_FILE
from fsdet.utils.logging import stdout_console
from fsdet.utils.process import configure_process
from fsdet.utils.progress import track

CONFIG_NAMES = ("dinov2_laptop", "dinov2")


def load_seeded_detector(config_name: str) -> Detector:
    """Return the model of `config_name` as `Detector.load` gives it."""
    model_config = load_config(config_name).model
    assert isinstance(model_config, DINOv2Config)
    model = build_dinov2_detector(model_config, VOC_CLASSES, None, seed=0)
    with tempfile.TemporaryDirectory() as directory:
        save_model(Path(directory, MODEL_FILE), model, {})
        return Detector.load(directory)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("images", type=Path, help="a directory")
    parser.add_argument("--count", type=int, default=16, help="after one warm-up image")
    arguments = parser.parse_args()
    configure_process()
    paths = list(find_inputs([arguments.images], include_videos=False).values())[
        : 1 + arguments.count
    ]
    detectors = {name: load_seeded_detector(name) for name in CONFIG_NAMES}
    seconds: dict[str, list[float]] = {name: [] for name in CONFIG_NAMES}
    for path in track(paths, "Predicting", len(paths)):
        for name, detector in detectors.items():
            start_time = perf_counter()
            detector.predict(path)
            seconds[name].append(perf_counter() - start_time)
    means = {name: fmean(values[1:]) for name, values in seconds.items()}
    for name, mean in means.items():
        stdout_console.out(f"{name}: {mean:.2f} s an image, {mean / means[CONFIG_NAMES[0]]:.2f}×")


if __name__ == "__main__":
    main()
