"""Writes the data sets on which `fsdet fit` is measured, as COCO labels and linked images.

python benchmarks/fit_sets.py bccd=DIR aquarium=DIR uodd=DIR nwpu=DIR thermal=DIR deeppcb=DIR \
    potholes=DIR wildlife=DIR chess=DIR --out DIR

docs/results.md names the sources. Each split is a fixed sample, so that two cores can score it.
"""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from dataset_files import UODD_NAMES, rename_classes, shuffle_samples, write_dataset

from fsdet.data.checks import decode_images
from fsdet.data.duplicates import find_leaks
from fsdet.data.formats.dataset import Dataset, LabelSource, read_dataset
from fsdet.structures.samples import Sample, list_class_names, to_box_array
from fsdet.utils.io import read_lines

MAX_IMAGE_COUNTS = {"train": 300, "val": 30, "test": 60}
MAX_VALIDATION_FRACTION = 0.3  # of the training images, where the source has no such split
DEEP_PCB_CLASSES = ("open", "short", "mousebite", "spur", "copper", "pin-hole")
DEEP_PCB_SIDE = 640
CHESS_CLASSES = tuple(
    f"{color}-{piece}"
    for color in ("white", "black")
    for piece in ("rook", "knight", "bishop", "king", "queen", "pawn")
)
CHESS_TEST_COUNT = 27  # a third; the source has no splits

Splits = Mapping[str, Sequence[Sample]]


def read_deep_pcb(list_path: Path) -> list[Sample]:
    """Each line of `list_path` names an image, and a file with lines of `x1 y1 x2 y2 class`."""
    samples = []
    for line in read_lines(list_path):
        image_name, label_name = line.split()
        rows = np.loadtxt(list_path.parent / label_name, int, ndmin=2)
        labels = tuple(DEEP_PCB_CLASSES[number - 1] for number in rows[:, 4])
        path = list_path.parent / image_name.replace(".jpg", "_test.jpg")
        boxes, difficult = to_box_array(rows[:, :4]), np.zeros(len(rows), bool)
        samples.append(Sample(path, DEEP_PCB_SIDE, DEEP_PCB_SIDE, boxes, labels, difficult))
    return samples


def read_source_splits(name: str, directory: Path) -> Splits:
    """Return `train`, `test` and any `val` of the set `name` in `directory`."""
    if name == "deeppcb":
        return {
            "train": read_deep_pcb(directory / "trainval.txt"),
            "test": read_deep_pcb(directory / "test.txt"),
        }
    if name == "chess":
        names = {str(index): label for index, label in enumerate(CHESS_CLASSES)}
        samples = shuffle_samples(rename_classes(read_dataset(directory).samples, names), "test")
        return {"train": samples[CHESS_TEST_COUNT:], "test": samples[:CHESS_TEST_COUNT]}
    has_test = LabelSource(directory).find_split("test")
    sources = {"train": "train", "val": "val", "test": "test"}
    if not has_test:
        sources = {"train": "train", "test": "val"}
    splits = {split: read_dataset(directory, source).samples for split, source in sources.items()}
    if name == "uodd":
        return {split: rename_classes(samples, UODD_NAMES) for split, samples in splits.items()}
    return splits


def write_set(directory: Path, source_splits: Splits) -> None:
    """Write a sample of each of `source_splits` to `directory`, without duplicates across them."""
    splits = {split: shuffle_samples(samples) for split, samples in source_splits.items()}
    if "val" not in splits:
        training = splits["train"]
        count = min(MAX_IMAGE_COUNTS["val"], int(MAX_VALIDATION_FRACTION * len(training)))
        splits |= {"val": training[:count], "train": training[count:]}
    classes = list_class_names(splits["train"])
    splits = {split: splits[split][:count] for split, count in MAX_IMAGE_COUNTS.items()}
    training = decode_images(Dataset(splits["train"])).samples
    leaks = find_leaks(training, decode_images(Dataset(splits["val"] + splits["test"])).samples)
    splits["train"] = [sample for sample in training if sample not in leaks]
    for split, samples in splits.items():
        write_dataset(directory / split, samples, classes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", metavar="NAME=DIR")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    for source in arguments.sources:
        name, _, directory = source.partition("=")
        write_set(arguments.out / name, read_source_splits(name, Path(directory)))


if __name__ == "__main__":
    main()
