"""Sampling and storing shots, and building support images from them. A shot is one box."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fsdet.data.names import get_image_stem
from fsdet.structures.samples import BoolArray, FloatArray, Sample, to_box_array
from fsdet.utils.errors import UserError
from fsdet.utils.formats import add_header, read_document
from fsdet.utils.io import compute_json_digest, write_json

COCO_2014_PREFIX = re.compile("^COCO_(train|val)2014_")  # 2017 has the same images without it


class ShotEntry(NamedTuple):
    """A shot as a file describes it."""

    image: str
    label: str
    box: FloatArray  # [4]


@dataclass(frozen=True)
class Shot:
    """The box at `index` of `sample`."""

    sample: Sample
    index: int

    @property
    def label(self) -> str:
        """The class name."""
        return self.sample.labels[self.index]

    @property
    def box(self) -> list[float]:
        """The coordinates x1, y1, x2, y2."""
        return [float(value) for value in self.sample.boxes[self.index]]

    def to_json(self) -> dict[str, Any]:
        """Return the entry of this shot in a shot file."""
        return {"image": self.sample.unique_name, "label": self.label, "box": self.box}


def shuffle_shots(shots: Sequence[Shot], seed: int) -> list[Shot]:
    """Return `shots` sorted by a hash of `seed`, which is stable across library versions."""
    keys = [compute_json_digest([seed, shot.label, index]) for index, shot in enumerate(shots)]
    return [shots[index] for index in sorted(range(len(shots)), key=keys.__getitem__)]


def sample_shots(
    samples: Sequence[Sample], classes: Sequence[str], count: int, seed: int, min_size: int = 0
) -> list[Shot]:
    """Sample exactly `count` non-difficult boxes of `samples` for each of `classes`.

    Images are sampled uniformly, and give one box each until all are used, so that a crowded
    image does not dominate. For one `seed`, a smaller `count` gives a prefix of a class's shots,
    and those do not depend on the other classes. A box with a side below `min_size` is skipped.
    """
    ordered = sorted(samples, key=lambda sample: sample.name)
    unique_samples = {sample.content or sample: sample for sample in ordered}.values()
    candidates = defaultdict(list)
    for sample in unique_samples:
        for name in set(compress(sample.labels, _find_eligible_boxes(sample, min_size))):
            candidates[name].append(sample)

    shots = []
    for name in classes:
        image_keys = {s: compute_json_digest([seed, name, s.path.stem]) for s in candidates[name]}
        sort_keys = {}
        for sample in heapq.nsmallest(count, image_keys, key=image_keys.__getitem__):
            is_eligible = sample.match_classes([name]) & _find_eligible_boxes(sample, min_size)
            indices = np.flatnonzero(is_eligible).tolist()
            for rank, shot in enumerate(shuffle_shots([Shot(sample, i) for i in indices], seed)):
                sort_keys[shot] = (rank, image_keys[sample])
        if len(sort_keys) < count:
            raise UserError(
                f"{name} has {len(sort_keys)} usable boxes, fewer than the {count} shots. "
                "Difficult boxes, those below min_shot_size and validation images do not count. "
                "Lower shots, or label more."
            )
        shots += sorted(sort_keys, key=sort_keys.__getitem__)[:count]
    return shots


def _find_eligible_boxes(sample: Sample, min_size: int) -> BoolArray:
    if not min_size:  # COCO has 860,000 boxes
        return ~sample.difficult
    sides = sample.boxes[:, 2:] - sample.boxes[:, :2]
    return ~sample.difficult & (sides >= min_size).all(axis=1)


def write_shots(path: Path, shots: Sequence[Shot], protocol: Mapping[str, Any]) -> None:
    """Write `shots` and the entries of `protocol` to the JSON file at `path`."""
    write_json(path, add_header("shots", {**protocol, "shots": [shot.to_json() for shot in shots]}))


def read_shots(
    path: Path, samples: Sequence[Sample], classes: Sequence[str], count: int
) -> list[Shot]:
    """Return the shots of `classes` in the file at `path`, matched to the boxes of `samples`.

    Raises UserError if a shot has no matching box, or a class does not have `count` shots.
    """
    try:
        entries = [
            ShotEntry(str(entry["image"]), entry["label"], to_box_array(entry["box"]).reshape(4))
            for entry in read_document("shots", path)["shots"]
        ]
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise UserError(
            f"Each shot in {path} needs an image, a label and a box of 4 coordinates."
        ) from error
    return match_shots(path, entries, samples, classes, count)


def match_shots(
    source: object,
    entries: Sequence[ShotEntry],
    samples: Sequence[Sample],
    classes: Sequence[str],
    count: int,
) -> list[Shot]:
    """Return the boxes of `samples` that the `entries` of `classes` describe, `count` per class.

    `source` names the origin of `entries` in errors.
    """
    samples_by_stem = defaultdict(list)  # two directories may each have a 1.jpg
    for sample in samples:
        samples_by_stem[_get_image_key(sample.name)].append(sample)
    shots = []
    for name, label, box in entries:
        if label not in classes:
            continue
        stem = _get_image_key(name)
        if stem not in samples_by_stem:
            raise UserError(f"{source} names {stem}, which is not in trainval. Resample the shots.")
        exact_matches = [sample for sample in samples_by_stem[stem] if sample.unique_name == name]
        distances = {}
        for sample in exact_matches or samples_by_stem[stem]:
            clipped_box = box.clip(0, (sample.width, sample.height) * 2)
            for index in np.flatnonzero(sample.match_classes([label])).tolist():
                distances[Shot(sample, index)] = abs(sample.boxes[index] - clipped_box).max()
        if not min(distances.values(), default=np.inf) <= 1:  # also rejects NaN
            raise UserError(
                f"{source}: {stem} has no {label} at {box.tolist()}. Resample the shots."
            )
        shots.append(min(distances, key=distances.__getitem__))
    counts = Counter(shot.label for shot in shots)
    mismatches = [f"{counts[name]} of {name}" for name in classes if counts[name] != count]
    if mismatches:
        raise UserError(
            f"{source} must contain {count} shots of each class, but has {', '.join(mismatches)}."
        )
    return shots


def _get_image_key(name: str) -> str:
    return COCO_2014_PREFIX.sub("", get_image_stem(name))


def build_support_samples(shots: Sequence[Shot], grouping: str, other_objects: str) -> list[Sample]:
    """Return the support images of `shots`: one per box if `grouping` is "box", else per image.

    Objects that are not among a support image's shots are removed, unless `other_objects` is
    "ignore" or "keep". Each repetition of a shot gets another support image.
    """
    groups: dict[object, list[Shot]] = defaultdict(list)
    occurrences: Counter[Shot] = Counter()
    for index, shot in enumerate(shots):
        key = index if grouping == "box" else (shot.sample, occurrences[shot])
        groups[key].append(shot)
        occurrences[shot] += 1
    support_samples = []
    for group in groups.values():
        sample = group[0].sample
        if other_objects != "keep":
            shot_mask = np.isin(np.arange(len(sample.labels)), [shot.index for shot in group])
            sample = sample.filter_boxes(shot_mask, ignore_others=other_objects == "ignore")
        support_samples.append(sample)
    return support_samples
