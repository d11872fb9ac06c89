"""The label-free rule of `finetune.other_objects=unknown`."""

import pytest
import torch

from fsdet.detectors.faster_rcnn.losses import ignore_unlabeled_objects
from fsdet.structures.batch import IGNORED

CAT, DOG, BACKGROUND = range(3)


@pytest.mark.parametrize(
    ("label", "iou", "probabilities", "expected"),
    [
        (BACKGROUND, 0.0, [0.2, 0.1, 0.7], IGNORED),
        (BACKGROUND, 0.4, [0.2, 0.1, 0.7], BACKGROUND),  # a badly placed box on the shot
        (BACKGROUND, 0.0, [0.1, 0.05, 0.85], BACKGROUND),
        (BACKGROUND, 0.0, [0.2, 0.7, 0.1], BACKGROUND),  # the image has no shot of a dog
        (CAT, 0.6, [0.8, 0.1, 0.1], CAT),
    ],
)
def test_only_distant_rois_of_a_labeled_class_are_ignored(label, iou, probabilities, expected):
    labels = torch.tensor([[label, CAT, IGNORED], [DOG, DOG, DOG]])
    ious = torch.tensor([[iou, 1, 0], [1, 1, 1]])
    logits = torch.tensor(probabilities).log().expand(2, 3, 3)
    result = ignore_unlabeled_objects(labels, ious, logits)
    assert result.tolist() == [[expected, CAT, IGNORED], [DOG, DOG, DOG]]
