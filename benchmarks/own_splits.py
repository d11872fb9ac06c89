"""Writes our own splits of public data in the layouts of MS-COCO and CD-FSOD.

python benchmarks/own_splits.py coco IMAGES BOXES --out DIR
python benchmarks/own_splits.py cdfsod NEU_DET UODD DEEPFISH --out DIR

docs/results.md names the sources. The images are linked, not copied.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from dataset_files import UODD_NAMES, link_images, rename_classes, shuffle_samples, write_coco_json

from fsdet.data.folds import COCO_CLASSES
from fsdet.data.formats.dataset import read_dataset
from fsdet.data.image_io import read_header
from fsdet.structures.samples import Sample, list_class_names, to_box_array
from fsdet.utils.io import read_lines, write_text
from fsdet.utils.layout import DATA_NOTE

COCO_TEST_IMAGES = 800
NEU_DET_TEST_FRACTION = 0.2
SHOT_COUNTS = (1, 5, 10)


def write_coco_subset(image_directory: Path, box_file: Path, root: Path) -> None:
    """Split the images in `image_directory`. Lines of `box_file` are `PATH x1,y1,x2,y2,class`."""
    paths = {path.name: path for path in image_directory.rglob("*.jpg")}
    samples = []
    for line in read_lines(box_file):
        name, *objects = line.split()
        path = paths.get(Path(name).name)
        if path is None:
            continue
        values = np.array([entry.split(",") for entry in objects], int)
        labels = tuple(COCO_CLASSES[index] for index in values[:, 4])
        header, difficult = read_header(path), np.zeros(len(labels), bool)
        boxes = to_box_array(values[:, :4])
        samples.append(Sample(path, header.width, header.height, boxes, labels, difficult))
    samples = shuffle_samples(samples)
    splits = {"val2017": samples[:COCO_TEST_IMAGES], "train2017": samples[COCO_TEST_IMAGES:]}
    for split, members in splits.items():
        link_images(root / split, members)
        write_coco_json(root / "annotations" / f"instances_{split}.json", members, COCO_CLASSES)
    note = f"fsdet's own split of {len(samples):,} val2017 images, not the published one\n"
    write_text(root / DATA_NOTE, note)


def select_first_boxes(samples: Sequence[Sample], shot_count: int) -> list[Sample]:
    """Take `shot_count` images for each class, and its first box in each, as CD-FSOD does."""
    keep_masks: dict[Sample, np.ndarray] = {}
    for name in list_class_names(samples):
        class_samples = shuffle_samples([s for s in samples if name in s.labels], name)
        for sample in class_samples[:shot_count]:
            keep_mask = keep_masks.setdefault(sample, np.zeros(len(sample.labels), bool))
            keep_mask[sample.labels.index(name)] = True
    return [sample.filter_boxes(keep_mask) for sample, keep_mask in keep_masks.items()]


def write_target_set(directory: Path, training: Sequence[Sample], test: Sequence[Sample]) -> None:
    """Write `training`, its K-shot files and `test` to `directory`."""
    classes = list_class_names(training)
    for split, samples in {"train": training, "test": test}.items():
        link_images(directory / split, samples)
        write_coco_json(directory / "annotations" / f"{split}.json", samples, classes)
    for shot_count in SHOT_COUNTS:
        path = directory / "annotations" / f"{shot_count}_shot.json"
        write_coco_json(path, select_first_boxes(training, shot_count), classes)


def write_cross_domain_sets(neu_det: Path, uodd: Path, deepfish: Path, root: Path) -> None:
    """Convert the three source directories. Only NEU-DET has no test split of its own."""
    samples = shuffle_samples(read_dataset(neu_det).samples)
    test_count = round(NEU_DET_TEST_FRACTION * len(samples))
    write_target_set(root / "NEUDET", samples[test_count:], samples[:test_count])

    splits = [read_dataset(uodd, split).samples for split in ("train", "test")]
    write_target_set(root / "UODD", *(rename_classes(split, UODD_NAMES) for split in splits))

    splits = [read_dataset(deepfish, split).samples for split in ("train", "val")]
    names = dict.fromkeys(list_class_names(splits[0]), "fish")
    write_target_set(root / "FISH", *(rename_classes(split, names) for split in splits))
    write_text(root / DATA_NOTE, "fsdet's own split and shots, not the published ones\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layout", choices=["coco", "cdfsod"])
    parser.add_argument("sources", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    if arguments.layout == "coco":
        image_directory, box_file = arguments.sources
        write_coco_subset(image_directory, box_file, arguments.out)
    else:
        neu_det, uodd, deepfish = arguments.sources
        write_cross_domain_sets(neu_det, uodd, deepfish, arguments.out)


if __name__ == "__main__":
    main()
