"""torchvision's Faster R-CNN with the same architecture, for a machine without detectron2.

It loads the same weights. Its anchors are rounded and in another order, so its boxes differ.
"""

import re
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import models, ops
from torchvision.models import detection
from torchvision.transforms.functional import pil_to_tensor

from fsdet.data.image_io import read_image
from fsdet.data.transforms import ImageTransform
from fsdet.modeling.backbones.resnet import RES4_STRIDE
from fsdet.modeling.backbones.specs import BLOCKS_PER_STAGE, CONVENTIONS
from fsdet.modeling.serialization import read_stored
from fsdet.structures.image_list import SIZE_DIVISIBILITY
from fsdet.structures.samples import Sample
from fsdet.utils.layout import MODEL_FILE
from systems import baseline
from systems.workload import Measurement, Workload, time_iterations

# From fsdet's tensor names to torchvision's, applied in order.
NAME_SUBSTITUTIONS = {
    r"^backbone\.stem\.conv1\.norm": "backbone.bn1",
    r"^backbone\.stem": "backbone",
    r"^regions": "roi_heads.box_head",
    r"^head": "roi_heads.box_predictor",
    r"^proposals\.conv": "rpn.head.conv.0.0",
    r"^proposals\.objectness_logits": "rpn.head.cls_logits",
    r"^proposals\.anchor_deltas": "rpn.head.bbox_pred",
    r"conv(\d)\.norm": r"bn\1",
    r"shortcut\.norm": "downsample.1",
    r"shortcut": "downsample.0",
}


@torch.no_grad()
def time_prediction(workload: Workload) -> Measurement:
    """Time inference per image, decoding included."""
    model = build_model(workload).eval()
    augmentation = baseline.build_test_augmentation(workload)
    samples = workload.select_prediction_samples()

    def predict_boxes() -> Iterator[Tensor]:
        for sample in samples:
            transform = augmentation.sample_transform(sample.width, sample.height, seed=0)
            image, _ = _map_sample(workload, sample, transform)
            (output,) = model([_prepare_image(image, workload.device)])
            yield output["boxes"].cpu()

    with baseline.autocast(workload):
        return time_iterations(predict_boxes(), workload.device, workload.warmup_iterations)


def time_batched_prediction(workload: Workload) -> Measurement:
    """Time inference on padded batches, per image."""
    model = build_model(workload).eval()

    def detect(batch: list[Any]) -> object:
        outputs = model([_prepare_image(image, workload.device) for image, _ in batch])
        return [{key: value.cpu() for key, value in output.items()} for output in outputs]

    return baseline.time_batched_prediction(workload, detect, _map_sample)


def time_training(workload: Workload) -> Measurement:
    """Time a step of the base stage."""
    model = build_model(workload)
    compute_losses = partial(_compute_losses, model, workload.device)
    return baseline.time_training(workload, model, compute_losses, _map_sample)


def time_finetuning(workload: Workload) -> Measurement:
    """Extrapolate the time of the whole fine-tuning stage."""
    model = build_model(workload)
    compute_losses = partial(_compute_losses, model, workload.device)
    return baseline.time_finetuning(workload, model, compute_losses, _map_sample)


def build_model(workload: Workload) -> nn.Module:
    """Return the model of `workload` as torchvision's, frozen through res3 and on the device."""
    config = workload.model_config
    convention = CONVENTIONS[config.convention]
    block = models.resnet.Bottleneck if config.depth >= 50 else models.resnet.BasicBlock
    resnet = models.ResNet(block, BLOCKS_PER_STAGE[config.depth], norm_layer=ops.FrozenBatchNorm2d)
    if convention.stride_in_1x1 and config.depth >= 50:
        for stage in (resnet.layer2, resnet.layer3, resnet.layer4):
            stage[0].conv1.stride, stage[0].conv2.stride = (2, 2), (1, 1)
    stem = {name: getattr(resnet, name) for name in ("conv1", "bn1", "relu", "maxpool")}
    stages = {"res2": resnet.layer1, "res3": resnet.layer2, "res4": resnet.layer3}
    backbone: Any = nn.Sequential(OrderedDict(stem | stages))
    backbone[:-1].requires_grad_(False)
    backbone.out_channels = resnet.fc.in_features // 2
    model: Any = detection.FasterRCNN(
        backbone,
        image_mean=[value / 255 for value in convention.mean],
        image_std=[value / 255 for value in convention.std],
        rpn_anchor_generator=detection.rpn.AnchorGenerator(
            (config.anchor_sizes,), (config.anchor_ratios,)
        ),
        rpn_pre_nms_top_n_train=config.train_candidates,
        rpn_post_nms_top_n_train=config.train_proposals,
        rpn_pre_nms_top_n_test=config.test_candidates,
        rpn_post_nms_top_n_test=config.test_proposals,
        rpn_batch_size_per_image=config.sampled_anchors,
        box_batch_size_per_image=config.sampled_regions,
        box_roi_pool=ops.MultiScaleRoIAlign(["0"], config.pooled_size, sampling_ratio=0),
        box_head=nn.Sequential(OrderedDict(res5=resnet.layer4, mean=resnet.avgpool)),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(
            resnet.fc.in_features, len(workload.classes) + 1
        ),
        # Padding is slow on a CPU, and each new input shape is slow on a GPU.
        size_divisible=SIZE_DIVISIBILITY if workload.device.type == "cuda" else RES4_STRIDE,
    )
    model.transform.resize = lambda image, target: (image, target)  # the loader resizes
    model.load_state_dict(_convert_weights(workload))
    on_device: nn.Module = model.to(workload.device)
    return on_device


def _convert_weights(workload: Workload) -> dict[str, Tensor]:
    stored = read_stored(workload.model_directory / MODEL_FILE, "model")
    weights = {}
    for name, tensor in stored.groups["weights"].items():
        # In torchvision, the background is class 0 and has box regression weights.
        if "cls_score" in name:
            tensor = tensor.roll(1, 0)
        elif "bbox_pred" in name:
            tensor = torch.cat([tensor[:4] * 0, tensor])
        for pattern, replacement in NAME_SUBSTITUTIONS.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    del weights["roi_heads.box_predictor.cosine"]
    return weights


def _map_sample(
    workload: Workload, sample: Sample, transform: ImageTransform
) -> tuple[Tensor, dict[str, Tensor]]:
    labels = torch.tensor([workload.classes.index(label) + 1 for label in sample.labels])
    target = {"boxes": torch.tensor(transform.apply_sample(sample).boxes), "labels": labels}
    return pil_to_tensor(transform.apply_image(read_image(sample.path))), target


def _prepare_image(image: Tensor, device: torch.device) -> Tensor:
    return image.to(device, non_blocking=True) / 255


def _compute_losses(model: nn.Module, device: torch.device, batch: list[Any]) -> dict[str, Tensor]:
    images = [_prepare_image(image, device) for image, _ in batch]
    targets = [
        {key: value.to(device, non_blocking=True) for key, value in target.items()}
        for _, target in batch
    ]
    losses: dict[str, Tensor] = model(images, targets)
    return losses
