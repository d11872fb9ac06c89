"""A feature extractor that detectron2 builds, with the interface of fsdet's native one.

The networks, anchors, proposals and pooling are detectron2's. Sampling, the losses and the head are
fsdet's, so seeds, ignored objects and the feature cache behave the same. Images are processed one
at a time, so no result depends on the batch. Tensor names match those of the native modules.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from fsdet.config.parsing import unflatten
from fsdet.detectors.faster_rcnn.config import FasterRCNNConfig
from fsdet.detectors.faster_rcnn.detectron2.settings import build_detectron2_settings
from fsdet.detectors.faster_rcnn.extractor import FeatureExtractor, Features
from fsdet.detectors.faster_rcnn.losses import compute_rpn_losses, sample_anchors
from fsdet.detectors.faster_rcnn.rpn import Proposals
from fsdet.ops.boxes import gather_rows, has_area
from fsdet.structures.batch import Batch
from fsdet.structures.image_list import ImageList
from fsdet.utils.errors import UserError

ROIS_PER_CHUNK = 512


def build_detectron2_config(config: FasterRCNNConfig, class_count: int) -> Any:
    """Return the CfgNode for `config` with `class_count` classes, on the CPU and unfrozen."""
    try:
        from detectron2.config import CfgNode, get_cfg

        import fsdet.detectors.faster_rcnn.detectron2.layers  # noqa: F401 - registers its layers
    except ImportError as error:
        raise UserError(
            f"This model is built by detectron2, which cannot be imported ({error}). Use the "
            "environment of environment.yml or Docker's VARIANT=cuda, or choose "
            "model=r101_c4."
        ) from error
    settings = build_detectron2_settings(config, class_count)
    settings |= {"MODEL.DEVICE": "cpu", "MODEL.BACKBONE.FREEZE_AT": 0}
    detectron2_config = get_cfg()
    detectron2_config.merge_from_other_cfg(CfgNode(unflatten(settings)))
    return detectron2_config


def build_detectron2_extractor(config: FasterRCNNConfig) -> FeatureExtractor:
    """Build the backbone, the RPN and the RoI head that `config` describes, in detectron2."""
    detectron2_config = build_detectron2_config(config, class_count=1)
    from detectron2.modeling import build_model

    model = build_model(detectron2_config)
    rpn = model.proposal_generator
    return FeatureExtractor(
        _Backbone(model, is_bgr=detectron2_config.INPUT.FORMAT == "BGR"),
        _RPN(rpn),
        _ROIHead(model.roi_heads),
        rpn.rpn_head.conv.in_channels,
        model.roi_heads.box_predictor.cls_score.in_features,
    )


def _autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled)


def _get_levels(features: Features, image_index: int, level_names: Sequence[str]) -> list[Tensor]:
    return [features[f"{image_index}/{name}"] for name in level_names]


class _Wrapper(nn.Module):
    """Registers the children of `wrapped` directly, so that their names get no prefix."""

    def __init__(self, wrapped: Any) -> None:
        super().__init__()
        for name, child in wrapped.named_children():
            self.add_module(name, child)
        self.wrapped_forward = wrapped.forward


class _Backbone(_Wrapper):
    def __init__(self, model: Any, *, is_bgr: bool) -> None:
        super().__init__(model.backbone)
        self.is_bgr = is_bgr
        self.size_divisibility = max(model.backbone.size_divisibility, 1)
        self.pixel_mean = nn.Buffer(model.pixel_mean, persistent=False)
        self.pixel_std = nn.Buffer(model.pixel_std, persistent=False)

    def forward(self, images: ImageList, dtype: torch.dtype) -> Features:
        """Return one feature map [1, C, h, w] per image and level, under the key "INDEX/LEVEL"."""
        features: Features = {}
        for index, image in enumerate(images.unpad_images()):
            pixels = (image.flip(-1) if self.is_bgr else image).permute(2, 0, 1).contiguous()
            bottom, right = (-length % self.size_divisibility for length in image.shape[:2])
            normalized = (pixels - self.pixel_mean) / self.pixel_std
            inputs = functional.pad(normalized, (0, right, 0, bottom))
            with _autocast(image.device, dtype):
                levels = self.wrapped_forward(inputs[None])
            features |= {f"{index}/{name}": level.to(dtype) for name, level in levels.items()}
        return features


class _RPN(_Wrapper):
    def __init__(self, rpn: Any) -> None:
        super().__init__(rpn.rpn_head)
        self.anchor_generator = rpn.anchor_generator
        self.unregistered_rpn = (rpn.eval(),)  # the tuple avoids registering its layers twice

    def forward(
        self,
        features: Features,
        images: ImageList,
        pre_nms_topk: int,
        post_nms_topk: int,
        targets: Batch | None = None,
    ) -> Proposals:
        """Return `post_nms_topk` padded proposals per image, and the losses if given `targets`."""
        (rpn,) = self.unregistered_rpn
        # The RPN is in eval mode, and these are indexed by `training`.
        rpn.pre_nms_topk[False] = pre_nms_topk
        rpn.post_nms_topk[False] = post_nms_topk
        all_boxes, all_anchors, all_logits, all_deltas = [], [], [], []
        for index, (width, height) in enumerate(images.host_sizes):
            levels = _get_levels(features, index, rpn.in_features)
            with _autocast(levels[0].device, levels[0].dtype):
                logits, deltas = self.wrapped_forward(levels)
            logits = [level.permute(0, 2, 3, 1).reshape(1, -1).float() for level in logits]
            deltas = [level.permute(0, 2, 3, 1).reshape(1, -1, 4).float() for level in deltas]
            anchors = self.anchor_generator(levels)
            (instances,) = rpn.predict_proposals(anchors, logits, deltas, [(height, width)])
            padding = (0, 0, 0, post_nms_topk - len(instances))
            all_boxes.append(functional.pad(instances.proposal_boxes.tensor, padding))
            all_anchors.append(torch.cat([level.tensor for level in anchors]))
            all_logits.append(torch.cat(logits, dim=1)[0])
            all_deltas.append(torch.cat(deltas, dim=1)[0])
        boxes = torch.stack(all_boxes)
        if targets is None:
            return Proposals(boxes, has_area(boxes), {})
        anchors = pad_sequence(all_anchors, batch_first=True)
        logits = pad_sequence(all_logits, batch_first=True)
        deltas = pad_sequence(all_deltas, batch_first=True)
        sampled = sample_anchors(anchors, has_area(anchors), targets, rpn.batch_size_per_image)
        logits, deltas = logits.gather(1, sampled.indices), gather_rows(deltas, sampled.indices)
        losses = compute_rpn_losses(logits, deltas, sampled, rpn.batch_size_per_image)
        return Proposals(boxes, has_area(boxes), losses)


class _ROIHead(nn.Module):
    def __init__(self, heads: Any) -> None:
        super().__init__()
        is_c4 = hasattr(heads, "res5")
        self.head_name = "res5" if is_c4 else "box_head"
        self.add_module(self.head_name, getattr(heads, self.head_name))
        self.pooler = heads.pooler if is_c4 else heads.box_pooler
        self.level_names = heads.in_features if is_c4 else heads.box_in_features

    def forward(self, features: Features, boxes: Tensor, images: ImageList) -> Tensor:
        """Map `boxes` [B, R, 4] to [B, R, D] in the dtype of `features`."""
        from detectron2.structures import Boxes

        dtype = next(iter(features.values())).dtype
        outputs = []
        for index, image_boxes in enumerate(boxes):
            levels = [level.float() for level in _get_levels(features, index, self.level_names)]
            for chunk in image_boxes.split(ROIS_PER_CHUNK):
                pooled = self.pooler(levels, [Boxes(chunk)])
                with _autocast(boxes.device, dtype):
                    output = self.get_submodule(self.head_name)(pooled)
                outputs.append(output.mean(dim=(2, 3)) if output.ndim == 4 else output)
        return torch.cat(outputs).view(*boxes.shape[:2], -1).to(dtype)
