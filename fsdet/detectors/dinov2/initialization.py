"""Building a detector from DINOv2's Hugging Face weights, or from a seed."""

from collections.abc import Sequence

import torch

from fsdet.detectors.dinov2.config import DINOv2Config
from fsdet.detectors.dinov2.model import DINOv2Detector


def build_dinov2_detector(
    architecture: DINOv2Config, classes: Sequence[str], pretrained: str | None, seed: int
) -> DINOv2Detector:
    """Return a detector of `classes` from `seed`, with the backbone `pretrained` if given."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = DINOv2Detector(architecture, classes)
    if pretrained is not None:
        model.load_pretrained(pretrained)
    return model
