"""Labelled images.

A box is `x1, y1, x2, y2` in continuous, 0-based coordinates of the upright image. Classes are
identified by name.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fsdet.utils.io import compute_list_digest

FloatArray = NDArray[np.floating]
BoolArray = NDArray[np.bool_]


def to_box_array(values: ArrayLike = ()) -> FloatArray:
    """Return `values` as a float32 array [N, 4]. N may be 0."""
    return np.asarray(values, dtype=np.float32).reshape(-1, 4)


def compute_box_areas(boxes: FloatArray) -> FloatArray:
    """Return the areas [N] of `boxes` [N, 4]."""
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


@dataclass(frozen=True, eq=False)
class Sample:
    """One image and its ground truth boxes."""

    path: Path
    width: int
    height: int
    boxes: FloatArray  # [N, 4]
    labels: tuple[str, ...]  # [N]
    difficult: BoolArray  # [N]
    ignored: FloatArray = field(
        default_factory=to_box_array
    )  # [M, 4], neither object nor background
    crowd: BoolArray | None = None  # [N], difficult boxes around many objects, ignored in training
    areas: FloatArray | None = None  # [N], COCO's mask areas, which decide its size ranges
    relative_path: str = ""  # from the data set's root, if another image has the same stem
    # `decode_images` sets these two.
    content: str = ""  # a digest of the pixels
    thumbnail: bytes = b""

    @property
    def name(self) -> str:
        """The file name of the image."""
        return self.path.name

    @property
    def unique_name(self) -> str:
        """The name that identifies this image in output files."""
        return self.relative_path or self.name

    @property
    def usable_classes(self) -> set[str]:
        """The classes that have a box which is not difficult."""
        pairs = zip(self.labels, self.difficult.tolist(), strict=True)
        return {label for label, is_difficult in pairs if not is_difficult}

    def ignore_crowds(self) -> Self:
        """Return the sample with its crowd boxes moved to `ignored`."""
        return self if self.crowd is None else self.filter_boxes(~self.crowd, ignore_others=True)

    def match_classes(self, classes: Collection[str]) -> BoolArray:
        """Return the mask [N] of the boxes whose label is in `classes`."""
        return np.array([label in classes for label in self.labels], dtype=bool)

    def select_classes(self, classes: Collection[str]) -> Self:
        """Return the sample with the objects of other than `classes` as background."""
        if all(label in classes for label in self.labels):
            return self
        return self.filter_boxes(self.match_classes(classes))

    def add_boxes(self, boxes: FloatArray, labels: Sequence[str]) -> Self:
        """Return the sample with further objects for training: `boxes` [M, 4] with `labels` [M]."""
        padding = (0, len(labels))
        return replace(
            self,
            boxes=to_box_array(np.concatenate([self.boxes, boxes])),
            labels=(*self.labels, *labels),
            difficult=np.pad(self.difficult, padding),
            crowd=None if self.crowd is None else np.pad(self.crowd, padding),
            areas=None,  # only evaluation reads them
        )

    def filter_boxes(self, keep_mask: BoolArray, *, ignore_others: bool = False) -> Self:
        """Return the sample with only the boxes that `keep_mask` [N] selects.

        The others become background, or with `ignore_others` move to `ignored`.
        """
        ignored = self.ignored
        if ignore_others:
            ignored = np.concatenate([ignored, self.boxes[~keep_mask]])
        return replace(
            self,
            boxes=self.boxes[keep_mask],
            labels=tuple(compress(self.labels, keep_mask)),
            difficult=self.difficult[keep_mask],
            crowd=None if self.crowd is None else self.crowd[keep_mask],
            areas=None if self.areas is None else self.areas[keep_mask],
            ignored=ignored,
        )


@dataclass(frozen=True)
class Problem:
    """A defect in a data `file`. An error stops training; a warning reports a correction."""

    file: str
    severity: Literal["error", "warning"]
    message: str


def list_class_names(samples: Iterable[Sample]) -> list[str]:
    """Return the sorted, unique labels of `samples`."""
    return sorted({label for sample in samples for label in sample.labels})


def compute_samples_digest(samples: Iterable[Sample]) -> str:
    """Return a digest of the pixels and labels of `samples`, independent of their paths."""
    return _compute_cached_digest(tuple(samples))


def compute_areas_digest(samples: Iterable[Sample]) -> str:
    """Return a digest of the `areas` of `samples`, which affect only COCO's size ranges."""
    return compute_list_digest(s.areas.tolist() for s in samples if s.areas is not None)


@lru_cache(maxsize=16)  # every run of a sweep hashes the same few large data sets
def _compute_cached_digest(samples: tuple[Sample, ...]) -> str:
    return compute_list_digest(map(_describe_sample, samples))


def _describe_sample(sample: Sample) -> list[object]:
    arrays: list[np.ndarray] = [sample.boxes, sample.difficult, sample.ignored]
    if sample.crowd is not None:
        arrays.append(sample.crowd)
    return [sample.content, sample.labels, *[array.tolist() for array in arrays]]
