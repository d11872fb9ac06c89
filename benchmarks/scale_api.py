"""Time the Python API's calls on generated input, at 1× and 10× a typical size.

    python benchmarks/scale_api.py --out CSV [--only NAME ...]

The detector and the video model are tiny. `fit`, the episodes and the masks run the real
DINOv2-small and SAM 2, on fewer images. The times exclude imports and `Detector.load`.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import scale_inputs as inputs

from fsdet import Detections, Detector, episodic, fit, video
from fsdet.config.loader import load_config
from fsdet.data.folds import VOC_CLASSES
from fsdet.detectors.faster_rcnn.config import FasterRCNNConfig
from fsdet.detectors.faster_rcnn.initialization import build_seeded_detector
from fsdet.modeling.serialization import save_model
from fsdet.report.formats import format_csv
from fsdet.utils.io import write_text
from fsdet.utils.layout import MODEL_FILE
from fsdet.utils.logging import silence_console

# The input at a scale of 1.
IMAGE_COUNT = 100
DETECTION_COUNT = 10_000
UNLABELED_IMAGE_COUNT = 20
SAM2_EPISODE_COUNT = 4
# The same at every scale.
FIT_IMAGE_SIZE = (640, 480)
TILE_SIZE = 640

type Calls = Iterator[tuple[str, Callable[[], object]]]


def list_prediction_calls(root: Path, scale: float, generator: np.random.Generator) -> Calls:
    """Yield the name and the function of each call of `Detector`."""
    config = load_config("demo").model
    assert isinstance(config, FasterRCNNConfig)
    model = build_seeded_detector(config, VOC_CLASSES, cosine=True, seed=0)
    save_model(root / MODEL_FILE, model, {})
    detector, mask_detector = Detector.load(root), Detector.load(root, masks=True)
    paths = [root / f"images/{index}.jpg" for index in range(round(IMAGE_COUNT * scale))]
    for path in paths:
        inputs.write_noise_image(path, inputs.IMAGE_SIZE, generator)
    encoded_images = [path.read_bytes() for path in paths]
    batch = torch.from_numpy(generator.random((len(paths), 3, *inputs.IMAGE_SIZE), np.float32))
    photo = np.array(inputs.create_noise_image(inputs.compute_photo_size(scale), generator))
    yield "predict bytes", lambda: detector.predict(encoded_images)
    yield "predict tensor", lambda: detector.predict(batch)
    yield "predict_video", lambda: list(detector.predict_video(iter(batch)))
    yield "predict_all", lambda: detector.predict_all(root / "images")
    yield "predict tiles", lambda: detector.predict(photo, tile=TILE_SIZE)
    yield "predict masks", lambda: mask_detector.predict(photo, threshold=0)


def list_detections_calls(root: Path, scale: float, generator: np.random.Generator) -> Calls:
    """Yield the name and the function of each call of `Detections`."""
    count = round(DETECTION_COUNT * scale)
    classes = tuple(f"class {index}" for index in range(round(inputs.CLASS_COUNT * scale)))
    boxes, scores = generator.random((count, 4), np.float32), generator.random(count, np.float32)
    detections = Detections(boxes, scores, generator.choice(classes, count).tolist(), None, classes)
    yield "Detections iterate", lambda: list(detections)
    yield "Detections filter", lambda: detections.select_classes(classes[::2]).filter_by_score(0.5)
    yield "Detections JSON", lambda: Detections.from_json(detections.to_json())
    yield "Detections to_supervision", detections.to_supervision


def list_training_calls(root: Path, scale: float, generator: np.random.Generator) -> Calls:
    """Yield the name and the function of each call of `fit`, `episodic` and `video`."""
    photos, unlabeled = root / "photos", root / "unlabeled"
    inputs.write_labeled_photos(photos, FIT_IMAGE_SIZE, generator)
    for index in range(round(UNLABELED_IMAGE_COUNT * scale)):
        inputs.write_noise_image(unlabeled / f"{index}.jpg", FIT_IMAGE_SIZE, generator)
    yield "fit unlabeled", lambda: fit(photos, unlabeled=unlabeled, quick=True)

    inputs.write_segmentation_dataset(root / "voc/VOC2007", scale, generator)
    options = {"fold": 0, "episodes": round(SAM2_EPISODE_COUNT * scale), "cache": root / "cache"}
    yield "episodic.evaluate sam2", lambda: episodic.evaluate(root / "voc", "sam2", **options)

    clips, settings = root / "clips", inputs.TINY_VIDEO_SETTINGS
    inputs.write_clips(clips, scale, generator)
    training = settings | {"episodes": 20, "shots": 1}
    episodes = round(inputs.EPISODE_COUNT * scale)
    yield "video.train", lambda: video.train(clips, "protonet", root / "model", settings=training)
    yield "video.evaluate", lambda: video.evaluate(clips, settings=settings, episodes=episodes)
    yield "video.distance", lambda: video.distance(clips, clips, settings=settings)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="a CSV file")
    parser.add_argument("--only", nargs="+", help="values of the column `call`")
    arguments = parser.parse_args()
    silence_console()
    Detections().to_supervision()  # imports it
    rows: dict[str, dict[str, Any]] = {}
    for prefix, scale in inputs.SCALES.items():
        for list_calls in (list_prediction_calls, list_detections_calls, list_training_calls):
            with tempfile.TemporaryDirectory() as directory:
                for name, call in list_calls(Path(directory), scale, np.random.default_rng(0)):
                    if arguments.only and name not in arguments.only:
                        continue
                    start_time = perf_counter()
                    call()
                    row = rows.setdefault(name, {"call": name})
                    row[f"{prefix}_seconds"] = round(perf_counter() - start_time, 3)
                    print(row, flush=True)
    write_text(arguments.out, format_csv(rows.values()))


if __name__ == "__main__":
    main()
