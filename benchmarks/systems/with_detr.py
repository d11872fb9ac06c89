"""DETR (Carion et al., 2020), pretrained on COCO, and fine-tuned end to end for a given time."""

from collections.abc import Sequence
from itertools import count, islice
from time import process_time
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_convert
from transformers import DetrForObjectDetection

from fsdet.config.solver import Schedule
from fsdet.data.image_io import read_image
from fsdet.data.sampler import Seeds
from fsdet.data.transforms import Augmentation, ImageTransform
from fsdet.modeling.backbones.specs import CONVENTIONS
from fsdet.structures.detections import Detections
from fsdet.structures.samples import Sample, list_class_names
from fsdet.utils.progress import track

PRETRAINED = "facebook/detr-resnet-50"
SHORT_SIDE, LONG_SIDE = 480, 800  # its smallest training size, which allows more steps
BATCH_SIZE = 2
MAX_CROP_FRACTION = 0.15
# The training time is divided into intervals, each with a constant learning rate.
INTERVAL_COUNT, WARMUP_INTERVALS = 200, 4
# By parameter name prefix: the paper's rates, and a higher one for the reinitialized classifier.
LEARNING_RATES = {"model.backbone": 1e-5, "class_labels": 1e-3, "": 1e-4}
FROZEN_PREFIXES = ("model.backbone.model.conv1", "model.backbone.model.layer1")  # as in the paper


def _read_clock() -> float:
    """Return the CPU seconds per thread, which other processes on the machine do not inflate."""
    return process_time() / torch.get_num_threads()


class DetrBaseline:
    """DETR with a new classifier for the classes of `samples`, on the CPU in `dtype`."""

    def __init__(self, samples: Sequence[Sample], seed: int, dtype: torch.dtype) -> None:
        torch.manual_seed(seed)
        self.samples = samples
        self.classes = list_class_names(samples)
        self.seeds = Seeds.derive(seed, stage=2)
        self.dtype = dtype
        self.model: Any = DetrForObjectDetection.from_pretrained(
            PRETRAINED,
            num_labels=len(self.classes),
            ignore_mismatched_sizes=True,
            auxiliary_loss=True,
        )
        self.model.to(memory_format=torch.channels_last)

    def train(self, seconds: float) -> int:
        """Train for `seconds` with a cosine decay over that time, and return the step count."""
        optimizer = self._build_optimizer()
        augmentation = Augmentation([SHORT_SIDE], LONG_SIDE, flip=True, crop=MAX_CROP_FRACTION)
        requests = (self.seeds.get_request(position, len(self.samples)) for position in count())
        schedule = Schedule(INTERVAL_COUNT, WARMUP_INTERVALS)
        start_time, step_count = _read_clock(), 0
        self.model.train()
        for interval in track(range(INTERVAL_COUNT), "Fine-tuning DETR", INTERVAL_COUNT):
            for group, rate in zip(optimizer.param_groups, LEARNING_RATES.values(), strict=True):
                group["lr"] = rate * schedule.compute_factor(interval, "cosine")
            while _read_clock() < start_time + seconds * (interval + 1) / INTERVAL_COUNT:
                for request in islice(requests, BATCH_SIZE):  # a single image needs no padding
                    sample, seed = self.samples[request.sample], request.transform_seed
                    transform = augmentation.sample_transform(sample.width, sample.height, seed)
                    targets = self._build_targets(transform.apply_sample(sample))
                    self._run_model(sample, transform, [targets]).loss.backward()
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
                step_count += 1
        return step_count

    @torch.no_grad()
    def predict(self, sample: Sample) -> Detections:
        """Return one detection per object query, in the pixel coordinates of `sample`."""
        self.model.eval()
        size = sample.width, sample.height
        transform = Augmentation([SHORT_SIDE], LONG_SIDE).sample_transform(*size, seed=0)
        output = self._run_model(sample, transform)
        scores, class_indices = output.logits[0].float().softmax(dim=1)[:, :-1].max(dim=1)
        boxes = box_convert(output.pred_boxes[0].float(), "cxcywh", "xyxy").clamp(0, 1)
        labels = [self.classes[index] for index in class_indices]
        return Detections((boxes * torch.tensor(size * 2)).numpy(), scores.numpy(), labels)

    def _build_optimizer(self) -> torch.optim.Optimizer:
        groups: dict[str, list[Tensor]] = {prefix: [] for prefix in LEARNING_RATES}
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(not name.startswith(FROZEN_PREFIXES))
            prefix = next(filter(name.startswith, LEARNING_RATES))
            groups[prefix].append(parameter)
        parameter_groups = [{"params": parameters} for parameters in groups.values()]
        return torch.optim.AdamW(parameter_groups, weight_decay=1e-4, fused=True)

    def _build_targets(self, sample: Sample) -> dict[str, Tensor]:
        boxes = torch.tensor(sample.boxes) / torch.tensor((sample.width, sample.height) * 2)
        class_indices = [self.classes.index(label) for label in sample.labels]
        return {
            "class_labels": torch.tensor(class_indices, dtype=torch.long),
            "boxes": box_convert(boxes, "xyxy", "cxcywh"),
        }

    def _run_model(self, sample: Sample, transform: ImageTransform, targets: Any = None) -> Any:
        convention = CONVENTIONS["torchvision"]
        image = torch.tensor(np.array(transform.apply_image(read_image(sample.path))))
        pixels = (image - torch.tensor(convention.mean)) / torch.tensor(convention.std)
        with torch.autocast("cpu", self.dtype, enabled=self.dtype != torch.float32):
            return self.model(pixel_values=pixels[None].permute(0, 3, 1, 2), labels=targets)
