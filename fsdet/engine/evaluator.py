"""Inference and validation, with one pass of the feature extractor for any number of heads."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from fsdet.data.loader import ImageLoader
from fsdet.data.sampler import SampleRequest
from fsdet.engine.checkpoint import Checkpointer, select_best_step
from fsdet.engine.events import EventWriter
from fsdet.engine.feature_cache import open_model_cache
from fsdet.engine.micro_batches import map_micro_batches
from fsdet.engine.runtime import Runtime
from fsdet.evaluation.metrics import evaluate_detections
from fsdet.modeling.detection_head import DetectionHead
from fsdet.modeling.interfaces import DetectionModel, FrozenBackboneModel
from fsdet.ops.boxes import pairwise_iou
from fsdet.ops.conv_bn import cache_fused_weights
from fsdet.structures.detections import Detections
from fsdet.structures.samples import FloatArray, Sample
from fsdet.utils.memory import release_freed_memory
from fsdet.utils.progress import track

logger = logging.getLogger(__name__)

# The small results that accumulate fragment the heap between the freed tensors.
BATCHES_PER_RELEASE = 100


@dataclass(frozen=True)
class TestResult:
    """One model's outputs, with one entry per image in each list."""

    detections: list[Detections]
    proposal_ious: list[FloatArray]  # for each object, the IoU of the best proposal

    def select_images(self, keep_mask: Sequence[bool]) -> "TestResult":
        """Return the outputs of the images that `keep_mask` selects."""
        return TestResult(
            list(compress(self.detections, keep_mask)),
            list(compress(self.proposal_ious, keep_mask)),
        )


@torch.no_grad()
def detect_all(
    model: DetectionModel,
    heads: Sequence[DetectionHead],
    samples: Sequence[Sample],
    runtime: Runtime,
    title: str,
) -> list[TestResult]:
    """Return one result for each of `heads`, on the features that `model` extracts from `samples`.

    The features stay in memory for one batch only. `title` labels the progress bar.
    """
    if not heads:
        return []
    shard = runtime.get_shard(samples)
    images = ImageLoader.create_unlabeled(shard, model.test_transform)
    requests = sorted(map(SampleRequest, range(len(shard))), key=images.compute_sort_key)

    def process(batches: Sequence[Sequence[SampleRequest]]) -> Iterator[Iterable[Any]]:
        features = _extract_features(model, images, batches, runtime)
        for count, (batch, encoded) in enumerate(zip(batches, features, strict=True), 1):
            yield _run_heads(model, heads, encoded, [shard[request.sample] for request in batch])
            if count % BATCHES_PER_RELEASE == 0:
                release_freed_memory()

    with cache_fused_weights(model.eval(), model.precision):
        outputs = map_micro_batches(process, requests, runtime.inference_batch_size)
        outputs_by_request = dict(zip(requests, track(outputs, title, len(requests)), strict=True))
    per_image = runtime.gather([outputs_by_request[request] for request in sorted(requests)])
    results = [TestResult([], []) for _ in heads]
    for image_outputs in per_image:
        for result, (detections, proposal_ious) in zip(results, image_outputs, strict=True):
            result.detections.append(detections)
            result.proposal_ious.append(proposal_ious)
    return results


def _extract_features(
    model: DetectionModel,
    images: ImageLoader,
    batches: Sequence[Sequence[SampleRequest]],
    runtime: Runtime,
) -> Iterator[Any]:
    if isinstance(model, FrozenBackboneModel):
        cache = open_model_cache(model, runtime)
        for requests in batches:
            samples = [images.samples[request.sample] for request in requests]
            sizes = [(sample.width, sample.height) for sample in samples]
            original_sizes = torch.tensor(sizes, device=runtime.device)
            yield model.wrap_features(cache.read_batch(samples), original_sizes)
    else:
        for batch in images.load(batches, runtime.device, runtime.workers):
            yield model.extract_features(batch)


def _run_heads(
    model: DetectionModel, heads: Sequence[DetectionHead], encoded: Any, samples: Sequence[Sample]
) -> list[tuple[tuple[Detections, FloatArray], ...]]:
    """Return, per image and head, the detections and each object's best proposal IoU."""
    proposal_ious: dict[Tensor, list[FloatArray]] = {}  # heads may share their proposals
    per_head = []
    for head in heads:
        detections, proposals = head.postprocess_detections(encoded, model.architecture)
        if proposals not in proposal_ious:
            proposal_ious[proposals] = [*map(compute_proposal_ious, samples, proposals.cpu())]
        per_head.append(zip(detections, proposal_ious[proposals], strict=True))
    return list(zip(*per_head, strict=True))


def compute_proposal_ious(sample: Sample, boxes: Tensor) -> FloatArray:
    """Return the best IoU [M] among `boxes` [R, 4] for each of the M objects of `sample`."""
    ious = pairwise_iou(torch.from_numpy(sample.boxes), boxes).numpy()
    best_ious: FloatArray = ious.max(axis=1, initial=0)
    return best_ious


def detect_with_models(
    models: Sequence[DetectionModel], samples: Sequence[Sample], runtime: Runtime
) -> list[TestResult]:
    """Return the uncalibrated result of each of `models` on `samples`.

    Models with the same feature extractor share one pass of it.
    """
    results: dict[DetectionModel, TestResult] = {}
    for model in models:
        if model not in results:
            group = [other for other in models if other is model or model.has_same_extractor(other)]
            heads = [other.head for other in group]
            group_results = detect_all(model, heads, samples, runtime, "Testing")
            results |= zip(group, group_results, strict=True)
    return [results[model] for model in models]


def validate_latest_checkpoint(
    model: DetectionModel,
    samples: Sequence[Sample],
    checkpointer: Checkpointer,
    runtime: Runtime,
    writer: EventWriter,
) -> None:
    """Score `model` on `samples` as the newest checkpoint, unless that already has a score."""
    unscored_steps = runtime.run_on_main(
        lambda: set(checkpointer.list_steps()[-1:]) - set(checkpointer.read_scores())
    )
    results = detect_all(model, [model.head] * len(unscored_steps), samples, runtime, "Validating")
    detections_by_step = {
        step: result.detections for step, result in zip(unscored_steps, results, strict=True)
    }
    runtime.run_on_main(
        lambda: save_validation_scores(
            detections_by_step, samples, model.classes, checkpointer, writer
        )
    )


def save_validation_scores(
    detections_by_step: Mapping[int, Sequence[Detections]],
    samples: Sequence[Sample],
    classes: Sequence[str],
    checkpointer: Checkpointer,
    writer: EventWriter,
) -> None:
    """Store each step's mean VOC07 AP50 over `classes` on `samples`, and prune the checkpoints."""
    scores = {
        step: evaluate_detections(samples, detections, classes).compute_mean()
        for step, detections in detections_by_step.items()
    }
    for step, value in scores.items():
        writer.write_scalar("validation/AP50", value, step)
    if samples and scores:
        best_step = select_best_step(scores, scores)
        logger.info(f"Validation AP50 {scores[best_step] or 0:.1f} at step {best_step}.")
    checkpointer.save_scores(scores)
    checkpointer.prune()
