"""Writing samples of public data as COCO labels and linked images, for the benchmarks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fsdet.structures.samples import Sample
from fsdet.utils.io import compute_json_digest, write_json

UODD_NAMES = {"0B": "seacucumber", "1B": "seaurchin", "2B": "scallop"}


def shuffle_samples(samples: Sequence[Sample], salt: str = "") -> list[Sample]:
    """Return `samples` sorted by a hash of `salt` and their file names."""
    return sorted(samples, key=lambda sample: compute_json_digest([salt, sample.name]))


def rename_classes(samples: Sequence[Sample], names: Mapping[str, str]) -> list[Sample]:
    """Return `samples` with each label replaced by its entry in `names`."""
    return [replace(sample, labels=tuple(names[n] for n in sample.labels)) for sample in samples]


def write_coco_json(path: Path, samples: Sequence[Sample], classes: Sequence[str]) -> None:
    """Write the labels of `samples` to `path`, with `classes` as the categories."""
    images, annotations = [], list[dict[str, object]]()
    for image_id, sample in enumerate(samples, 1):
        size = {"width": sample.width, "height": sample.height}
        images.append({"id": image_id, "file_name": sample.name, **size})
        for label, (x1, y1, x2, y2) in zip(sample.labels, sample.boxes.tolist(), strict=True):
            annotation = {"id": len(annotations) + 1, "image_id": image_id, "iscrowd": 0}
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
            annotations.append({**annotation, **box, "category_id": classes.index(label) + 1})
    categories = [{"id": index, "name": name} for index, name in enumerate(classes, 1)]
    write_json(path, {"images": images, "annotations": annotations, "categories": categories}, None)


def link_images(directory: Path, samples: Sequence[Sample]) -> None:
    """Create a symbolic link in `directory` to the image of each of `samples`."""
    directory.mkdir(parents=True, exist_ok=True)
    for sample in samples:
        link = directory / sample.name
        link.unlink(missing_ok=True)
        link.symlink_to(sample.path.resolve())


def write_dataset(directory: Path, samples: Sequence[Sample], classes: Sequence[str]) -> None:
    """Write `samples` of `classes` to `directory`, as a data set that `fit` reads."""
    link_images(directory, samples)
    write_coco_json(directory / "labels.json", samples, classes)
