"""Compare the CPU time and the scores of fsdet's COCO metric with plain pycocotools'.

    python benchmarks/coco_evaluation.py [--images 5000] [--out CSV]

The data is generated: 80 classes, about 7 objects and 100 detections per image. fsdet's time
includes reading its `Sample` and `Detections`. pycocotools' excludes building its annotations.
"""

import argparse
import contextlib
import csv
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from fsdet.evaluation.metrics import evaluate_detections
from fsdet.structures.detections import Detections
from fsdet.structures.samples import FloatArray, Sample, compute_box_areas, to_box_array

CLASSES = [f"class{index}" for index in range(80)]
DETECTION_COUNT = 100  # per image
# Each metric's index in `COCOeval.stats`.
STATS_INDICES = {"AP": 0, "AP50": 1, "AP75": 2, "APs": 3, "APm": 4, "APl": 5, "AR": 8}


def generate_boxes(generator: np.random.Generator, count: int) -> FloatArray:
    """Return `count` boxes [count, 4] of all three size ranges."""
    corners = generator.uniform(0, 400, (count, 2))
    sizes = np.exp(generator.uniform(2, 5.5, (count, 1))) * generator.uniform(0.7, 1.4, (count, 2))
    return to_box_array(np.hstack([corners, corners + sizes]))


def generate_image(generator: np.random.Generator) -> tuple[Sample, Detections]:
    """Return one image's objects, 1% of them crowds, and detections, 40% of them near an object."""
    class_weights = 1 / np.arange(1, len(CLASSES) + 1)  # as in COCO, a few classes dominate
    class_weights /= class_weights.sum()
    object_count = generator.geometric(1 / 7)
    object_boxes = generate_boxes(generator, object_count)
    image_classes = generator.choice(CLASSES, 4, p=class_weights)
    object_labels = generator.choice(image_classes, object_count)
    is_crowd = generator.random(object_count) < 0.01
    areas = compute_box_areas(object_boxes) * generator.uniform(0.4, 0.9, object_count)
    labels = tuple(object_labels.tolist())
    sample = Sample(Path(), 640, 640, object_boxes, labels, is_crowd, crowd=is_crowd, areas=areas)

    sources = generator.integers(object_count, size=DETECTION_COUNT)
    sizes = np.tile(object_boxes[sources, 2:] - object_boxes[sources, :2], 2)
    offsets = generator.uniform(-0.2, 0.2, (DETECTION_COUNT, 4))
    is_near = generator.random(DETECTION_COUNT) < 0.4
    random_boxes = generate_boxes(generator, DETECTION_COUNT)
    random_labels = generator.choice(CLASSES, DETECTION_COUNT, p=class_weights)
    return sample, Detections(
        to_box_array(
            np.where(is_near[:, None], object_boxes[sources] + offsets * sizes, random_boxes)
        ),
        (generator.random(DETECTION_COUNT) * np.where(is_near, 1, 0.6)).astype(np.float32),
        np.where(is_near, object_labels[sources], random_labels).tolist(),
    )


def build_coco_document(
    images: Sequence[Sample | Detections], classes: Sequence[str]
) -> dict[str, Any]:
    """Return the boxes of `images` in COCO's format, with indices as image and category ids."""
    category_ids = {name: index for index, name in enumerate(classes)}
    annotations: list[dict[str, Any]] = []
    for image_id, instances in enumerate(images):
        for index, (x1, y1, x2, y2) in enumerate(instances.boxes.tolist()):
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": category_ids[instances.labels[index]],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": (x2 - x1) * (y2 - y1),
                "iscrowd": 0,
            }
            if isinstance(instances, Detections):
                annotation["score"] = instances.scores.item(index)
            else:
                if instances.areas is not None:
                    annotation["area"] = instances.areas.item(index)
                if instances.crowd is not None:
                    annotation["iscrowd"] = int(instances.crowd[index])
            annotations.append(annotation)
    return {
        "images": [{"id": image_id} for image_id in range(len(images))],
        "categories": [{"id": category_id} for category_id in category_ids.values()],
        "annotations": annotations,
    }


def run_pycocotools(
    objects: dict[str, Any], detections: dict[str, Any], max_dets: int = 100
) -> COCOeval:
    """Evaluate and accumulate two results of `build_coco_document`."""
    ground_truth, predictions = COCO(), COCO()
    ground_truth.dataset, predictions.dataset = objects, detections
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth.createIndex()
        predictions.createIndex()
        evaluator = COCOeval(ground_truth, predictions, "bbox")
        evaluator.params.maxDets = [1, min(10, max_dets), max_dets]
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return evaluator


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--images", type=int, default=5000, help="default: %(default)s")
    parser.add_argument("--out", type=Path, help="a CSV file")
    arguments = parser.parse_args()
    generator = np.random.default_rng(0)
    images = [generate_image(generator) for _ in range(arguments.images)]
    samples, detections = zip(*images, strict=True)

    start_time = process_time()
    scores = evaluate_detections(samples, detections, CLASSES, "coco")
    fsdet_seconds = process_time() - start_time

    documents = build_coco_document(samples, CLASSES), build_coco_document(detections, CLASSES)
    start_time = process_time()
    stats = run_pycocotools(*documents).stats
    pycocotools_seconds = process_time() - start_time

    means = np.array([scores.compute_mean(key=key) for key in STATS_INDICES], dtype=float)
    differences = np.abs(means - 100 * stats[list(STATS_INDICES.values())])
    row = {
        "images": len(samples),
        "objects": sum(len(sample.labels) for sample in samples),
        "detections": sum(map(len, detections)),
        "fsdet_cpu_seconds": round(fsdet_seconds, 2),
        "pycocotools_cpu_seconds": round(pycocotools_seconds, 2),
        "speedup": round(pycocotools_seconds / fsdet_seconds, 1),
        "max_difference": f"{differences.max():.1e}",
    }
    for key, value in row.items():
        print(f"{key}: {value}")
    if arguments.out:
        with arguments.out.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([row.keys(), row.values()])


if __name__ == "__main__":
    main()
