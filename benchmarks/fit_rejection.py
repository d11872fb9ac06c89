"""How often a model of one class fires on images of the others.

    python benchmarks/fit_rejection.py DATA --out CSV [--split test] [--images 10] [--negatives 0]

For each class of DATA, it fits on training images of that class alone, and predicts on the split
at the stored threshold. `--negatives` adds that many training images of the other classes.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

from dataset_files import link_images, shuffle_samples, write_dataset

import fsdet
from fsdet.data.formats.dataset import read_dataset
from fsdet.evaluation.matching import match_detections
from fsdet.structures.samples import Sample, list_class_names


def measure_class(
    name: str, training: Sequence[Sample], negatives: Sequence[Sample], test: Sequence[Sample]
) -> list[object]:
    """Fit the class `name` on `training` and `negatives`, and return its CSV values on `test`."""
    with tempfile.TemporaryDirectory() as directory:
        labeled_directory = Path(directory, "data")
        negative_directory = Path(directory, "negatives")
        link_images(negative_directory, negatives)
        write_dataset(labeled_directory, training, [name])
        detector = fsdet.fit(labeled_directory, negatives=negative_directory if negatives else None)
    detections = detector.predict([sample.path for sample in test])
    matches = match_detections(test, detections, [name])
    pairs = zip(test, detections, strict=True)
    has_fired = [len(boxes) > 0 for sample, boxes in pairs if name not in sample.labels]
    return [
        name,
        len(negatives),
        detector.get_thresholds(None)[name],
        matches.object_counts[0],
        matches.is_true_positive.sum(),
        len(has_fired),
        sum(has_fired),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--split", default="test")
    parser.add_argument("--images", type=int, default=10)
    parser.add_argument("--negatives", type=int, default=0)
    arguments = parser.parse_args()
    training = shuffle_samples(read_dataset(arguments.data, "train").samples)
    test = read_dataset(arguments.data, arguments.split).samples
    lines = ["class,negatives,threshold,objects,detected,other_images,other_images_with_detections"]
    for name in list_class_names(training):
        samples = [sample for sample in training if set(sample.labels) == {name}]
        others = [sample for sample in training if name not in sample.labels]
        row = measure_class(name, samples[: arguments.images], others[: arguments.negatives], test)
        lines.append(",".join(map(str, row)))
        arguments.out.write_text("\n".join([*lines, ""]), "utf-8")


if __name__ == "__main__":
    main()
