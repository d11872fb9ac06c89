"""Fitting the closed-form parts of a trained head: its box classifier and its rejection."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fsdet.data.sampler import SampleRequest
from fsdet.detectors.dinov2.box_classifier import BoxEmbeddings, pool_boxes
from fsdet.detectors.dinov2.head import DINOv2Head
from fsdet.detectors.dinov2.loader import PatchLoader, Reader
from fsdet.detectors.dinov2.losses import LabeledPatches
from fsdet.detectors.dinov2.rejection import GeneralNegatives
from fsdet.engine.learner import AugmentedImages
from fsdet.ops.boxes import pairwise_iou
from fsdet.structures.samples import Sample
from fsdet.utils.progress import track

MAX_BACKGROUND_IOU = 0.1
MIN_BACKGROUND_SCORE = 0.01  # a box below it would teach nothing

# Maps an image and the unit-length features [R, C] of boxes away from its labels to the mask [R]
# of those that are known to be background.
BackgroundFilter = Callable[[Sample, Tensor], Tensor]


@torch.no_grad()
def add_rescoring(
    head: DINOv2Head,
    read: Reader,
    images: Sequence[AugmentedImages],
    exemplars: Sequence[BoxEmbeddings],
    find_sure_background: BackgroundFilter,
    general_negatives: GeneralNegatives | None,
) -> None:
    """Give `head` a box classifier, and a rejection if there are `general_negatives`.

    They fit `images`, whose features `read` returns, and an earlier head's `exemplars`.
    """
    originals, weighted, background = [], [], []
    for image in track(images, "Fitting the box classifier", len(images)):
        per_view = []
        for sample in (*image.tiles, *image.copies):
            (group,) = (
                PatchLoader(read, [sample], head.classes).load_batch([SampleRequest(0)]).groups
            )
            per_view.append(_embed_objects(head, group))
            if sample in image.tiles:
                background.append(_embed_false_alarms(head, group, sample, find_sure_background))
        originals.append(BoxEmbeddings.concatenate(per_view[: len(image.tiles)]))
        # An image's copies share its weight, so that they do not outweigh the exemplars.
        boxes = BoxEmbeddings.concatenate(per_view)
        weighted.append(boxes._replace(weights=boxes.weights * len(image.tiles) / len(per_view)))
    boxes = BoxEmbeddings.concatenate([*weighted, *exemplars])
    if not len(boxes.labels):
        return

    classifier = head.add_box_classifier()
    classifier.fit_boxes(BoxEmbeddings.concatenate([boxes, *background]))
    classifier.store_exemplars(BoxEmbeddings.concatenate([*originals, *exemplars]))
    if general_negatives is not None:
        rejection = head.add_rejection(len(general_negatives.centers))
        rejection.fit_boxes([*originals, *exemplars], head.classes, general_negatives)


def _embed_objects(head: DINOv2Head, group: LabeledPatches) -> BoxEmbeddings:
    """Return the labelled boxes of the one image of `group`, as `head` embeds them."""
    is_object = group.labels[0] >= 0
    features = pool_boxes(group.maps, group.boxes[:, is_object], head.embedding_size)[0]
    return BoxEmbeddings(features, group.labels[0, is_object], features.new_ones(len(features)))


def _embed_false_alarms(
    head: DINOv2Head, group: LabeledPatches, sample: Sample, find_sure_background: BackgroundFilter
) -> BoxEmbeddings:
    boxes, scores, _ = head.score_proposals(group.maps)
    is_false = pairwise_iou(boxes, group.boxes).amax(dim=2) < MAX_BACKGROUND_IOU
    is_false &= scores.amax(dim=2) > MIN_BACKGROUND_SCORE
    features = pool_boxes(group.maps, boxes[:, is_false[0]], head.embedding_size)
    features = features[0, find_sure_background(sample, head.embed_patches(features[None])[0])]
    labels = torch.full((len(features),), head.background, device=features.device)
    return BoxEmbeddings(features, labels, features.new_ones(len(features)))
