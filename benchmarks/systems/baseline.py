"""The plain PyTorch loop around either baseline: padded batches, SGD and optional autocast."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fsdet.data.sampler import SampleRequest
from fsdet.data.transforms import Augmentation, ImageTransform
from fsdet.structures.samples import Sample
from systems.workload import LEARNING_RATE, Measurement, Workload, time_iterations

LossFunction = Callable[[list[Any]], dict[str, Tensor]]
# Reads a sample and transforms it into one input of the baseline's model.
SampleMapper = Callable[[Workload, Sample, ImageTransform], Any]


def autocast(workload: Workload) -> torch.autocast:
    """Return the autocast context for the precision of `workload`. It is disabled in fp32."""
    enabled = workload.precision != "fp32"
    return torch.autocast(workload.device.type, workload.dtype if enabled else None, enabled)


def build_test_augmentation(workload: Workload) -> Augmentation:
    """Return the resizing that the model of `workload` applies at inference."""
    return Augmentation([workload.model_config.test_size], workload.model_config.max_size)


class _BatchDataset(torch.utils.data.Dataset[list[Any]]):
    def __init__(
        self,
        workload: Workload,
        samples: Sequence[Sample],
        augmentation: Augmentation,
        mapper: SampleMapper,
    ) -> None:
        self.workload = workload
        self.samples = samples
        self.augmentation = augmentation
        self.mapper = mapper

    def __getitem__(self, requests: Sequence[SampleRequest]) -> list[Any]:
        batch = []
        for request in requests:
            sample, seed = self.samples[request.sample], request.transform_seed
            transform = self.augmentation.sample_transform(sample.width, sample.height, seed)
            batch.append(self.mapper(self.workload, sample, transform))
        return batch


def _build_loader(dataset: _BatchDataset, requests: Iterable[SampleRequest]) -> Iterable[list[Any]]:
    """Group `requests` by orientation, as both baselines' training scripts do, and prefetch."""
    workload, batches = dataset.workload, []
    buckets: dict[bool, list[SampleRequest]] = defaultdict(list)
    for request in requests:
        sample = dataset.samples[request.sample]
        is_landscape = sample.width > sample.height
        buckets[is_landscape].append(request)
        if len(buckets[is_landscape]) == workload.batch_size:
            batches.append(buckets.pop(is_landscape))
            if len(batches) == workload.total_iterations:
                break
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=batches,
        num_workers=workload.workers,
        collate_fn=list,
        pin_memory=workload.device.type == "cuda",
        multiprocessing_context="fork" if workload.workers else None,
    )


@torch.no_grad()
def time_batched_prediction(
    workload: Workload, detect: Callable[[list[Any]], object], mapper: SampleMapper
) -> Measurement:
    """Time `detect`, which must copy a batch's detections to the host, per image."""
    samples = workload.select_test_samples((workload.total_iterations + 1) * workload.batch_size)
    dataset = _BatchDataset(workload, samples, build_test_augmentation(workload), mapper)
    loader = _build_loader(dataset, map(SampleRequest, range(len(samples))))
    with autocast(workload):
        per_batch = time_iterations(
            map(detect, loader), workload.device, workload.warmup_iterations
        )
    return per_batch._replace(value=per_batch.value / workload.batch_size)


def time_training(
    workload: Workload, model: nn.Module, compute_losses: LossFunction, mapper: SampleMapper
) -> Measurement:
    """Time an SGD step of `model` on the sum of `compute_losses`, loading included."""
    trainable = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trainable, LEARNING_RATE, momentum=0.9, weight_decay=1e-4)
    scaler = torch.GradScaler(workload.device.type, enabled=workload.precision == "fp16")
    # The same images, sizes and flips as fsdet's.
    samples, model_config = workload.train_samples, workload.model_config
    augmentation = Augmentation(model_config.train_sizes, model_config.max_size, flip=True)
    requests = (workload.seeds.get_request(position, len(samples)) for position in count())
    loader = _build_loader(_BatchDataset(workload, samples, augmentation, mapper), requests)

    def run_steps() -> Iterator[None]:
        for batch in loader:
            with autocast(workload):
                loss = torch.stack(list(compute_losses(batch).values())).sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            yield

    return time_iterations(run_steps(), workload.device, workload.warmup_iterations)


def time_finetuning(
    workload: Workload, model: nn.Module, compute_losses: LossFunction, mapper: SampleMapper
) -> Measurement:
    """Extrapolate the whole stage from the time per image of a predictor-only step."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("box_predictor" in name)
    config = workload.config
    image_count = config.batch_size * config.finetune.get_schedule(config.shots).steps
    per_step = time_training(workload, model, compute_losses, mapper)
    return per_step._replace(value=per_step.value / workload.batch_size * image_count)
