"""Collating transformed images and their labels into a `Batch`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fsdet.structures.batch import IGNORED, PADDING, Batch
from fsdet.structures.image_list import ImageList
from fsdet.structures.samples import Sample


@dataclass(frozen=True)
class Example:
    """One transformed image. `sample` is in the coordinates of `image`."""

    image: Image.Image
    sample: Sample
    original_size: tuple[int, int]  # width and height before the transform
    seed: int = 0  # for sampling anchors and RoIs


def pad_targets(samples: Sequence[Sample], classes: Sequence[str]) -> tuple[Tensor, Tensor]:
    """Return the padded boxes [B, M, 4] of `samples`, and their indices [B, M] into `classes`."""
    class_indices = {name: index for index, name in enumerate(classes)}
    samples = [sample.ignore_crowds() for sample in samples]
    max_box_count = max(1, *(len(sample.boxes) + len(sample.ignored) for sample in samples))
    boxes = np.zeros((len(samples), max_box_count, 4), dtype=np.float32)
    labels = np.full((len(samples), max_box_count), PADDING, dtype=np.int64)
    for index, sample in enumerate(samples):
        image_labels = [class_indices[name] for name in sample.labels]
        image_labels += [IGNORED] * len(sample.ignored)
        boxes[index, : len(image_labels)] = np.concatenate([sample.boxes, sample.ignored])
        labels[index, : len(image_labels)] = image_labels
    return torch.from_numpy(boxes), torch.from_numpy(labels)


def collate(examples: Sequence[Example], classes: Sequence[str]) -> Batch:
    """Pad the images and the targets of `examples`, whose labels must be among `classes`."""
    boxes, labels = pad_targets([example.sample for example in examples], classes)
    return Batch(
        names=[example.sample.name for example in examples],
        images=ImageList.from_images([example.image for example in examples]),
        original_sizes=torch.tensor([example.original_size for example in examples]),
        boxes=boxes,
        labels=labels,
        seeds=torch.tensor([example.seed for example in examples]),
    )
