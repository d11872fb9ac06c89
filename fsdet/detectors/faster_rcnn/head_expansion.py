"""Building the box predictor that fine-tuning starts from."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fsdet.detectors.faster_rcnn.box_predictor import BoxPredictor


def build_new_predictor(
    base: BoxPredictor, classes: Sequence[str], seed: int, *, cosine: bool
) -> BoxPredictor:
    """Return a predictor of `classes` with the input size of `base`, initialized from `seed`."""
    head = BoxPredictor(base.cls_score.in_features, classes, cosine=cosine)
    head.initialize_weights(torch.Generator().manual_seed(seed))
    return head


@torch.no_grad()
def expand_predictor(
    base: BoxPredictor, novel_classes: Sequence[str], seed: int, *, cosine: bool, convert_base: bool
) -> BoxPredictor:
    """Return a copy of `base` with `novel_classes` added, initialized from N(0, 0.01) as in TFA.

    `cosine` is whether the novel classes use a cosine classifier. With `convert_base`, it applies
    to the base classes and the background too.
    """
    expanded = BoxPredictor(
        base.cls_score.in_features, (*base.classes, *novel_classes), cosine=cosine
    )
    generator = torch.Generator().manual_seed(seed)
    for layer in (expanded.cls_score, expanded.bbox_pred):
        layer.weight.normal_(std=0.01, generator=generator)
        layer.bias.zero_()

    def copy_base_classes(target: Tensor, source: Tensor) -> None:
        target[: base.background] = source[:-1]
        target[-1] = source[-1]  # the background

    if not convert_base:
        expanded.normalize_weights()  # before the copy, which then stays exact
        copy_base_classes(expanded.cosine, base.cosine)
    copy_base_classes(expanded.cls_score.weight, base.cls_score.weight)
    copy_base_classes(expanded.cls_score.bias, base.cls_score.bias)
    expanded.bbox_pred.weight[: 4 * base.background] = base.bbox_pred.weight
    expanded.bbox_pred.bias[: 4 * base.background] = base.bbox_pred.bias
    if convert_base:
        expanded.normalize_weights()
    return expanded


@torch.no_grad()
def copy_class_weights(source: BoxPredictor, target: BoxPredictor) -> None:
    """Copy the weights of each class of `source`, but not its background's, into `target`."""
    indices = [target.classes.index(name) for name in source.classes]
    for name in ("weight", "bias"):
        getattr(target.cls_score, name)[indices] = getattr(source.cls_score, name)[:-1]
        box_weights = getattr(target.bbox_pred, name).unflatten(0, (-1, 4))
        box_weights[indices] = getattr(source.bbox_pred, name).unflatten(0, (-1, 4))
    target.normalize_weights()
