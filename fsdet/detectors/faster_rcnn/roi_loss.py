"""The interface of a loss on RoIs, which a config adds under `losses`."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from fsdet.config.plugin_resolver import NoSettings, build_plugin_config
from fsdet.detectors.faster_rcnn.roi_heads import LabeledRoIFeatures
from fsdet.utils.plugins import resolve_plugin


class LossContext(NamedTuple):
    in_features: int  # D, the length of an RoI's feature
    classes: Sequence[str]  # C; the background's index is C
    shot_count: int  # K, or 0 in the base stage
    step_count: int  # of the stage


class RoILoss(nn.Module):
    """More loss terms, with the settings `config`. Its parameters train and are saved."""

    config_type: ClassVar[type] = NoSettings
    # Set it if the loss compares images, or its value would follow the GPU's memory.
    micro_batch_size: int | None = None

    def __init__(self, config: Any, context: LossContext) -> None:
        super().__init__()
        self.config, self.context = config, context

    def forward(self, rois: LabeledRoIFeatures, logits: Tensor, step: int) -> dict[str, Tensor]:
        """Return terms per image, [B], or as scalars, given the `logits` [B, R, C + 1] of `rois`.

        `step` counts from 0. A term named "region_class" or "region_box" replaces the built-in one.
        """
        raise NotImplementedError


def build_roi_losses(
    settings: Mapping[str, Mapping[str, Any]], context: LossContext, seed: int
) -> nn.ModuleDict:
    """Build the losses of a config's `losses`, with their parameters drawn from `seed`."""
    losses = nn.ModuleDict()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for name, values in sorted(settings.items()):
            options = {key: value for key, value in values.items() if key != "type"}
            config = build_plugin_config("loss", values["type"], options)
            losses[name] = resolve_plugin("loss", values["type"])(config, context)
    return losses
