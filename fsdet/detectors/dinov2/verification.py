"""Verifying pseudo-labels against the shots, after Kaul et al. (2022, arXiv 2112.05749).

With one shot, the head confuses similar classes such as cow and horse. The backbone's class token
of a box's crop is independent evidence, at a resolution that does not depend on the box's size.
"""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fsdet.data.image_io import read_image
from fsdet.detectors.dinov2.model import DINOv2Detector
from fsdet.detectors.dinov2.projection import l2_normalize
from fsdet.engine.runtime import Runtime
from fsdet.modeling.backbones.specs import PATCH_SIZE
from fsdet.structures.samples import Sample
from fsdet.utils.progress import track

CROP_SIZE = 10 * PATCH_SIZE


def verify_pseudo_labels(
    model: DINOv2Detector,
    samples: Sequence[Sample],
    support: Sequence[Sample],
    novel_classes: Sequence[str],
    runtime: Runtime,
) -> list[Sample]:
    """Keep the novel boxes of `samples` whose nearest shot in `support` has the same class.

    The others become ignored. Returns only the samples that keep a box of `novel_classes`.
    """
    if not samples:
        return []
    shots = [sample.select_classes(novel_classes) for sample in support]
    shots = [sample for sample in shots if sample.labels]
    shot_labels = np.array([label for sample in shots for label in sample.labels])
    shot_embeddings = torch.cat(_embed_boxes(model, shots, runtime, "Embedding shots"))
    candidates = [sample.select_classes(novel_classes) for sample in samples]
    embeddings = _embed_boxes(model, candidates, runtime, "Verifying pseudo-labels")
    verified = []
    for sample, candidate, embedding in zip(samples, candidates, embeddings, strict=True):
        nearest_indices = (embedding @ shot_embeddings.T).argmax(dim=1).numpy()
        is_confirmed = shot_labels[nearest_indices] == np.array(candidate.labels)
        if is_confirmed.any():
            keep_mask = ~sample.match_classes(novel_classes)
            keep_mask[~keep_mask] = is_confirmed
            verified.append(sample.filter_boxes(keep_mask, ignore_others=True))
    return verified


@torch.no_grad()
def _embed_boxes(
    model: DINOv2Detector, samples: Sequence[Sample], runtime: Runtime, title: str
) -> list[Tensor]:
    """Return a unit vector for each box of each of `samples`, [M, C] on the host."""
    shard, embeddings = runtime.get_shard(samples), []
    for sample in track(shard, title, len(shard)):
        image = read_image(sample.path)
        boxes = sample.boxes.clip(0, image.size * 2).tolist()
        crops = [image.resize((CROP_SIZE,) * 2, Image.Resampling.BILINEAR, box) for box in boxes]
        pixels = torch.from_numpy(np.stack(crops)).to(runtime.device)
        class_tokens = model.trunk.compute_tokens(pixels, model.precision)[:, 0]
        last_layer = class_tokens[:, -model.architecture.channels :]
        embeddings.append(l2_normalize(last_layer.float()).cpu())
    return runtime.gather(embeddings)
