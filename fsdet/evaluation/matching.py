"""Matching of detections to ground-truth objects by PASCAL VOC's rules, vectorized over images.

VOC's IoU adds 1 to the sides of 1-based inclusive boxes. On continuous boxes that is plain IoU.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fsdet.structures.detections import Detections
from fsdet.structures.samples import BoolArray, FloatArray, Sample, compute_box_areas, to_box_array

IOU_THRESHOLD = 0.5


@dataclass(frozen=True)
class BoxTable:
    """The N boxes of many images, concatenated."""

    boxes: FloatArray  # [N, 4]
    class_indices: np.ndarray  # [N] the class count for a class that is not evaluated
    image_indices: np.ndarray  # [N]

    def __getitem__(self, index: np.ndarray) -> "BoxTable":
        return BoxTable(self.boxes[index], self.class_indices[index], self.image_indices[index])

    def compute_groups(self, class_count: int) -> np.ndarray:
        """Return an id [N] of each box's (image, class) pair, which increases with the image."""
        groups: np.ndarray = self.image_indices * (class_count + 1) + self.class_indices
        return groups


@dataclass(frozen=True)
class Matches:
    """M ground-truth objects, and N detections sorted by class and then by descending score.

    Ignored detections, those of a difficult object or of a class not evaluated, are excluded.
    """

    objects: BoxTable
    is_difficult: BoolArray  # [M]
    object_counts: np.ndarray  # [classes] without the difficult objects
    detections: BoxTable
    scores: FloatArray  # [N]
    is_true_positive: BoolArray  # [N]
    best_objects: np.ndarray  # [N] the index of the same-class object with the highest IoU, or -1
    best_ious: FloatArray  # [N] the IoU with that object

    @property
    def class_offsets(self) -> np.ndarray:
        """[classes + 1] The index of each class's first detection, followed by N."""
        class_count = len(self.object_counts)
        return np.searchsorted(self.detections.class_indices, np.arange(class_count + 1))

    def find_missed_objects(self) -> BoolArray:
        """Return the mask [M] of the objects that are not difficult and have no true positive."""
        is_missed: BoolArray = ~self.is_difficult
        is_missed[self.best_objects[self.is_true_positive]] = False
        return is_missed


def match_detections(
    samples: Sequence[Sample], detections: Sequence[Detections], classes: Sequence[str]
) -> Matches:
    """Match the boxes of `classes` in `detections[i]` to the objects of `samples[i]`."""
    class_count = len(classes)
    objects = build_box_table(samples, classes)
    is_difficult = np.concatenate([np.zeros(0, bool), *(sample.difficult for sample in samples)])
    object_counts = np.bincount(objects.class_indices[~is_difficult], minlength=class_count)

    predictions = build_box_table(detections, classes)
    scores = np.concatenate([np.zeros(0), *(instances.scores for instances in detections)])
    order = np.lexsort((-scores, predictions.class_indices))
    predictions, scores = predictions[order], scores[order]
    prediction_groups = predictions.compute_groups(class_count)
    object_groups = objects.compute_groups(class_count)
    best_objects, best_ious = find_best_overlaps(
        predictions.boxes, objects.boxes, prediction_groups, object_groups
    )

    # An object's top-scoring detection is a true positive. A difficult object's are ignored.
    matched_objects = np.where(best_ious > IOU_THRESHOLD, best_objects, -1)
    _, first_matches = np.unique(matched_objects, return_index=True)
    is_true_positive: BoolArray = np.zeros(len(matched_objects), bool)
    is_true_positive[first_matches] = True
    is_true_positive &= matched_objects >= 0
    matches_difficult = np.append(is_difficult, False)[matched_objects]
    keep_mask = ~matches_difficult & (predictions.class_indices < class_count)
    return Matches(
        objects=objects,
        is_difficult=is_difficult,
        object_counts=object_counts[:class_count],
        detections=predictions[keep_mask],
        scores=scores[keep_mask],
        is_true_positive=is_true_positive[keep_mask],
        best_objects=best_objects[keep_mask],
        best_ious=best_ious[keep_mask],
    )


def build_box_table(images: Sequence[Sample | Detections], classes: Sequence[str]) -> BoxTable:
    """Concatenate the boxes of `images` in float64, with their labels as indices of `classes`."""
    class_to_index = {name: index for index, name in enumerate(classes)}
    labels = [label for instances in images for label in instances.labels]
    class_indices = [class_to_index.get(label, len(classes)) for label in labels]
    box_counts = [len(instances.labels) for instances in images]
    boxes_by_image = [instances.boxes for instances in images]
    return BoxTable(
        boxes=np.concatenate([to_box_array(), *boxes_by_image], dtype=np.float64),
        class_indices=np.array(class_indices, np.int64),
        image_indices=np.repeat(np.arange(len(images)), box_counts),
    )


def find_best_overlaps(
    boxes: FloatArray, object_boxes: FloatArray, groups: np.ndarray, object_groups: np.ndarray
) -> tuple[np.ndarray, FloatArray]:
    """Return, for each of `boxes` [N, 4], the index of its best object or -1, and their IoU.

    That is the one of `object_boxes` [M, 4] with the highest IoU among those in the same group.
    `groups` [N] and `object_groups` [M] are the group ids.
    """
    order = np.argsort(object_groups, kind="stable")
    sorted_groups = object_groups[order]
    group_starts = np.searchsorted(sorted_groups, groups, "left")
    group_ends = np.searchsorted(sorted_groups, groups, "right")
    best_objects = np.full(len(boxes), -1)
    best_ious = np.zeros(len(boxes))
    # One iteration per offset within a group keeps memory linear, even for a crowded image.
    active = np.flatnonzero(group_starts < group_ends)
    offset = 0
    while len(active):
        object_indices = order[group_starts[active] + offset]
        ious = compute_paired_ious(boxes[active], object_boxes[object_indices])
        is_better = ious > best_ious[active]
        best_objects[active[is_better]] = object_indices[is_better]
        best_ious[active[is_better]] = ious[is_better]
        offset += 1
        active = active[group_starts[active] + offset < group_ends[active]]
    return best_objects, best_ious


def compute_paired_ious(
    boxes1: FloatArray, boxes2: FloatArray, is_crowd: BoolArray | bool = False
) -> FloatArray:
    """Return the IoU [N] of `boxes1[i]` and `boxes2[i]`, both [N, 4].

    Where `is_crowd` [N] is set, the union is the area of `boxes1[i]` alone, as in COCO.
    """
    # mypy takes a minute to check these as one expression.
    top_left = np.maximum(boxes1[:, :2], boxes2[:, :2])
    bottom_right = np.minimum(boxes1[:, 2:], boxes2[:, 2:])
    intersections = (bottom_right - top_left).clip(min=0).prod(axis=1)
    areas1 = compute_box_areas(boxes1)
    unions = np.where(is_crowd, areas1, areas1 + compute_box_areas(boxes2) - intersections)
    ious: FloatArray = intersections / np.maximum(unions, 1e-12)
    return ious
