"""DeFRCN's prototypical calibration block, PCB (Qiao et al., 2021, arXiv 2108.09017).

An ImageNet classifier embeds each novel detection, and the cosine similarity to its class's
prototype is averaged into the score.
"""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from fsdet.data.transforms import shrink_image
from fsdet.modeling.backbones.resnet import RES4_STRIDE, ResNet, ResNetStage
from fsdet.modeling.backbones.specs import ResNetConfig
from fsdet.modeling.interfaces import ScoreCalibration
from fsdet.ops.roi_align import ROIPooler
from fsdet.structures.detections import Detections
from fsdet.structures.image_list import ImageList
from fsdet.structures.samples import FloatArray

DETECTOR_WEIGHT = 0.5
MIN_SCORE = 0.05
MAX_IMAGE_SIZE = 1333  # images keep their size up to this, which bounds the cost of a large photo


class PrototypicalCalibration(ScoreCalibration):
    """Calibrates `classes` with a torchvision ResNet of `depth` and `width`, with `outputs`."""

    def __init__(self, classes: Sequence[str], depth: int, width: int, outputs: int) -> None:
        super().__init__()
        self.classes = list(classes)
        self.description = {
            "classes": self.classes,
            "depth": depth,
            "width": width,
            "outputs": outputs,
        }
        resnet = ResNetConfig(depth, width, "torchvision")
        self.backbone, self.res5 = ResNet(resnet), ResNetStage(resnet, 5)
        self.pooler = ROIPooler(output_size=1, stride=2 * RES4_STRIDE)
        self.fc = nn.Linear(resnet.get_out_channels(5), outputs)
        self.register_buffer("prototypes", torch.zeros(len(classes), outputs))

    @torch.no_grad()
    def embed_boxes(self, image: Image.Image, boxes: FloatArray, dtype: torch.dtype) -> Tensor:
        """Return the ImageNet logits [N, outputs] of `boxes` [N, 4], convolving in `dtype`."""
        if max(image.size) > MAX_IMAGE_SIZE:
            original_size = image.size
            image = shrink_image(image, MAX_IMAGE_SIZE, Image.Resampling.BILINEAR)
            boxes = boxes * np.tile(np.divide(image.size, original_size), 2)
        device = self.prototypes.device
        images = ImageList.from_images([image]).to(device)
        res4 = self.backbone(images, dtype)["res4"]
        mask = images.compute_valid_mask(res4, RES4_STRIDE)
        rois = torch.tensor(boxes, dtype=torch.float32, device=device)[None]
        pooled = self.pooler(self.res5(res4, mask).float(), rois, images)
        logits: Tensor = self.fc(pooled.flatten(1))
        return logits

    def forward(
        self, image: Image.Image, detections_per_model: Sequence[Detections], dtype: torch.dtype
    ) -> list[Detections]:
        """Rescore and sort several models' detections on `image`, in one pass of the network."""
        masks = [
            np.isin(detections.labels, self.classes) & (detections.scores > MIN_SCORE)
            for detections in detections_per_model
        ]
        selected = [
            detections[mask] for detections, mask in zip(detections_per_model, masks, strict=True)
        ]
        counts = [len(detections) for detections in selected]
        if not any(counts):
            return list(detections_per_model)
        boxes = np.concatenate([detections.boxes for detections in selected])
        labels = [label for detections in selected for label in detections.labels]
        prototypes = self.prototypes[[self.classes.index(label) for label in labels]]
        similarities = functional.cosine_similarity(
            self.embed_boxes(image, boxes, dtype), prototypes
        ).cpu()
        calibrated = []
        for detections, mask, similarity in zip(
            detections_per_model, masks, similarities.split(counts), strict=True
        ):
            scores = detections.scores.copy()
            scores[mask] *= DETECTOR_WEIGHT
            scores[mask] += (1 - DETECTOR_WEIGHT) * similarity.numpy()
            rescored = Detections(detections.boxes, scores, detections.labels)
            calibrated.append(Detections.concatenate([rescored]))
        return calibrated
