"""Measure what `fit`'s `--unlabeled`, `--partial-labels` and `--from` gain, at ten shots.

    python benchmarks/fit_options.py DATA [DATA ...] --models DIR --out CSV [--split test]

Each DATA is a directory that `fit_sets.py` wrote. Models that DIR has are not fitted again.
"""

import argparse
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from dataset_files import link_images, shuffle_samples, write_dataset

import fsdet
from fsdet.data.formats.dataset import read_dataset
from fsdet.evaluation.coco import DEFAULT_MAX_DETS
from fsdet.evaluation.metrics import evaluate_detections
from fsdet.fitting.dataset import read_training_samples, select_shot_images
from fsdet.structures.samples import Sample, list_class_names

SHOT_COUNT = 10
MAX_UNLABELED_IMAGES = 100
HEADER = "data,variant,images,boxes,AP,AP50"


class Variant(NamedTuple):
    labeled: Sequence[Sample]
    options: Mapping[str, Any]  # for `fsdet.fit`
    unlabeled: Sequence[Sample] = ()


def keep_first_boxes(sample: Sample) -> Sample:
    """Return `sample` with only the first box of each class."""
    indices = np.arange(len(sample.labels))
    return sample.filter_boxes(np.isin(indices, np.unique(sample.labels, return_index=True)[1]))


def list_variants(training: Sequence[Sample], model_directory: Path) -> dict[str, Variant]:
    """Return the fits on `training` by name. `from` starts from the first, in `model_directory`."""
    classes = list_class_names(training)
    first = select_shot_images(training, classes, SHOT_COUNT, seed=0)
    others = [sample for sample in training if sample not in first]
    second = select_shot_images(others, classes, SHOT_COUNT, seed=0)
    partly_labeled = [keep_first_boxes(sample) for sample in first]
    return {
        "first": Variant(first, {}),
        "unlabeled": Variant(first, {}, shuffle_samples(others)[:MAX_UNLABELED_IMAGES]),
        "from": Variant(second, {"start": model_directory / "first"}),
        "second": Variant(second, {}),
        "missing_boxes": Variant(partly_labeled, {}),
        "partial_labels": Variant(partly_labeled, {"partial_labels": True}),
    }


def fit_variant(variant: Variant, output_directory: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        labeled, unlabeled = Path(directory, "labeled"), Path(directory, "unlabeled")
        link_images(unlabeled, variant.unlabeled)
        write_dataset(labeled, variant.labeled, list_class_names(variant.labeled))
        options = dict(variant.options)
        if variant.unlabeled:
            options["unlabeled"] = unlabeled
        fsdet.fit(labeled, output_directory, **options)


def score_model(path: Path, samples: Sequence[Sample]) -> list[str]:
    """Return the AP and the AP50 of the model at `path` on `samples`."""
    detector = fsdet.Detector.load(path)
    detections = detector.predict([sample.path for sample in samples], threshold=0)
    classes = list_class_names(samples)
    scores = evaluate_detections(samples, detections, classes, "coco", DEFAULT_MAX_DETS)
    return [f"{scores.compute_mean(key=key):.2f}" for key in ("AP", "AP50")]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--split", default="test")
    arguments = parser.parse_args()
    lines = [HEADER]
    for data in arguments.data:
        training = read_training_samples(data, "train").samples
        test = read_dataset(data, arguments.split).samples
        model_directory = arguments.models / data.name
        for name, variant in list_variants(training, model_directory).items():
            if not (model_directory / name).exists():
                fit_variant(variant, model_directory / name)
            box_count = sum(len(sample.labels) for sample in variant.labeled)
            scores = score_model(model_directory / name, test)
            row = [data.name, name, len(variant.labeled), box_count, *scores]
            lines.append(",".join(map(str, row)))
            arguments.out.write_text("\n".join([*lines, ""]), "utf-8")


if __name__ == "__main__":
    main()
