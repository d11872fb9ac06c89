"""A detector plugin: each location of one feature map predicts a class and a box.

It is FCOS (Tian et al., 2019) on one level, with a focal loss near the centers of objects.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import generalized_box_iou_loss, sigmoid_focal_loss

from fsdet import plugins

STRIDE = 16
Features = tuple[Tensor, plugins.Batch]  # [B, C, h, w], and the batch for its sizes


@dataclass
class DenseConfig(plugins.ModelConfig):
    backbone: str = "timm/resnet18.a1_in1k"
    channels: int = 128
    image_size: int = 352
    center_radius: float = 1.5  # in strides; locations within it learn the object


class DenseHead(plugins.DetectionHead):
    def __init__(self, channels: int, classes: Sequence[str]) -> None:
        super().__init__(classes)
        self.classifier, self.regressor = nn.Linear(channels, len(classes)), nn.Linear(channels, 4)
        nn.init.constant_(self.classifier.bias, -4)  # most locations are background

    def forward(self, feature_map: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Map [B, C, h, w] to logits [B, N, classes], boxes [B, N, 4] and locations [N, 2]."""
        rows, columns = (torch.arange(n, device=feature_map.device) for n in feature_map.shape[2:])
        locations = (torch.cartesian_prod(rows, columns).flip(1) + 0.5) * STRIDE
        vectors = feature_map.flatten(2).mT
        before, after = (2 * STRIDE * self.regressor(vectors).clamp(max=4).exp()).chunk(2, dim=2)
        boxes = torch.cat([locations - before, locations + after], dim=2)
        return self.classifier(vectors), boxes, locations

    def predict_candidates(self, features: Features, min_score: float) -> plugins.Candidates:
        feature_map, batch = features
        logits, boxes, locations = self(feature_map)
        sizes, original_sizes = batch.images.sizes, batch.original_sizes
        is_inside = (locations < sizes[:, None]).all(dim=2, keepdim=True)  # and not on the padding
        scores = logits.sigmoid() * is_inside
        images, indices, classes = (scores > min_score).nonzero(as_tuple=True)
        scored = plugins.ScoredBoxes(
            boxes[images, indices], scores[images, indices, classes], classes, images
        )
        proposals = boxes * (original_sizes / sizes).repeat(1, 2)[:, None]
        return plugins.Candidates(scored, sizes, original_sizes, proposals)


class DenseDetector(plugins.DetectionModel):
    config_type = DenseConfig

    def __init__(self, config: DenseConfig, classes: Sequence[str]) -> None:
        super().__init__(config)
        self.backbone = plugins.BackboneAdapter(plugins.build_backbone(config.backbone))
        self.neck = nn.Linear(self.backbone.out_channels, config.channels)
        self.head = self.build_head(classes)

    @property
    def test_transform(self) -> plugins.Augmentation:
        size = self.architecture.image_size
        return plugins.Augmentation([size], 3 * size // 2)

    def load_pretrained(self, name: str) -> None:
        self.backbone.body.load_pretrained(name)

    def freeze_through(self, stage: str) -> None:
        self.backbone.body.freeze_through(stage)

    def extract_features(self, batch: plugins.Batch) -> Features:
        res4 = self.backbone(batch.images, self.precision)["res4"].float().movedim(1, 3)
        hidden = functional.layer_norm(self.neck(res4), [self.architecture.channels])
        return hidden.relu().movedim(3, 1), batch

    def build_head(self, classes: Sequence[str]) -> DenseHead:
        return DenseHead(self.architecture.channels, classes)

    @torch.no_grad()
    def expand_head(self, novel_classes: Sequence[str], seed: int) -> DenseHead:
        head = self.build_head((*self.classes, *novel_classes))
        head.regressor = copy.deepcopy(self.head.regressor)
        head.classifier.weight[: len(self.classes)] = self.head.classifier.weight
        head.classifier.bias[: len(self.classes)] = self.head.classifier.bias
        return head

    def compute_losses(self, batch: plugins.Batch) -> dict[str, Tensor]:
        logits, boxes, locations = self.head(self.extract_features(batch)[0])
        # Each location belongs to the object with the nearest center.
        centers = (batch.boxes[..., :2] + batch.boxes[..., 2:]) / 2  # [B, M, 2]
        distances = (locations[:, None] - centers[:, None]).abs().amax(dim=3)  # [B, N, M]
        is_padding = batch.labels[:, None] == plugins.PADDING
        distances, nearest = distances.masked_fill(is_padding, torch.inf).min(dim=2)
        labels = batch.labels.gather(1, nearest)
        is_near = distances < self.architecture.center_radius * STRIDE
        is_inside = (locations < batch.images.sizes[:, None]).all(dim=2)
        is_counted = is_inside & ~(is_near & (labels == plugins.IGNORED))
        is_object = is_counted & is_near
        object_counts = is_object.sum(dim=1).clamp(min=1)

        targets = functional.one_hot(labels.clamp(min=0), logits.shape[2]) * is_object[..., None]
        focal = sigmoid_focal_loss(logits, targets.float()).sum(dim=2)
        target_boxes = batch.boxes.gather(1, nearest[..., None].expand(-1, -1, 4))
        giou = generalized_box_iou_loss(boxes, target_boxes)
        return {
            "class": (focal * is_counted).sum(dim=1) / object_counts,
            "box": (giou * is_object).sum(dim=1) / object_counts,
        }
