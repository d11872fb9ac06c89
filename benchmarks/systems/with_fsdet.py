"""fsdet, through the code that its commands run."""

import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from torch import Tensor, nn

from fsdet import Detector
from fsdet.config.loader import load_config
from fsdet.config.solver import Schedule
from fsdet.data.formats.dataset import read_dataset
from fsdet.data.loader import ImageLoader
from fsdet.data.sampler import SampleRequest, Seeds
from fsdet.detectors.dinov2.config import DINOv2Config
from fsdet.detectors.dinov2.initialization import build_dinov2_detector
from fsdet.detectors.faster_rcnn.head_expansion import build_new_predictor
from fsdet.detectors.faster_rcnn.model import FasterRCNN
from fsdet.detectors.faster_rcnn.recipes import FasterRCNNBaseRecipe, FasterRCNNFinetuneRecipe
from fsdet.engine.events import EventWriter
from fsdet.engine.recipe import FinetuneJob, TrainData
from fsdet.engine.recipe_runner import finetune
from fsdet.engine.runtime import Runtime, open_run_runtime
from fsdet.engine.stage import Solver, TrainStage
from fsdet.engine.trainer import run_steps
from fsdet.engine.updater import Updater
from fsdet.evaluation.metrics import evaluate_detections
from fsdet.modeling.loading import load_model
from fsdet.modeling.serialization import save_model
from fsdet.utils.layout import MODEL_FILE
from systems.workload import (
    LEARNING_RATE,
    Measurement,
    Workload,
    count_multiply_adds,
    time_iterations,
)

NOVEL_CLASS_COUNT = 5


def time_prediction(workload: Workload) -> Measurement:
    """Time `Detector.predict` per image."""
    detector = _load_detector(workload)
    predictions = (detector.predict(sample.path) for sample in workload.select_prediction_samples())
    return time_iterations(predictions, workload.device, workload.warmup_iterations)


def time_batched_prediction(workload: Workload) -> Measurement:
    """Time `Detector.predict_all` on a directory, per image, after a call that warms it up."""
    detector = _load_detector(workload)
    samples = workload.select_test_samples(workload.total_iterations * workload.batch_size)
    warmup_count = workload.warmup_iterations * workload.batch_size
    with TemporaryDirectory() as temporary:
        warmup_directory, timed_directory = Path(temporary, "warmup"), Path(temporary, "timed")
        for index, sample in enumerate(samples):
            directory = warmup_directory if index < warmup_count else timed_directory
            directory.mkdir(exist_ok=True)
            shutil.copy(sample.path, directory / f"{index}{sample.path.suffix}")
        predictions = map(detector.predict_all, (warmup_directory, timed_directory))
        measurement = time_iterations(predictions, workload.device, warmup=1)
    return measurement._replace(value=measurement.value / (len(samples) - warmup_count))


def time_dinov2_prediction(workload: Workload) -> Measurement:
    """Time `Detector.predict` per image, with a seeded DINOv2 detector instead of Faster R-CNN."""
    model_config = load_config("dinov2_laptop").model
    assert isinstance(model_config, DINOv2Config)
    model = build_dinov2_detector(model_config, workload.classes, None, seed=0)
    directory = workload.model_directory / "dinov2"
    save_model(directory / MODEL_FILE, model, {})
    return time_prediction(replace(workload, model_directory=directory))


def time_training(workload: Workload) -> Measurement:
    """Time a step of the base stage."""
    with _open_runtime(workload) as runtime:
        model = load_faster_rcnn(workload, runtime)
        stage = build_base_stage(workload, model, runtime, workload.total_iterations)
        steps = iterate_steps(Updater(stage, runtime))
        return time_iterations(steps, workload.device, workload.warmup_iterations)


def time_finetuning(workload: Workload) -> Measurement:
    """Time the whole stage: filling the feature cache, every step and every checkpoint."""
    config = workload.config
    schedule, seeds = config.finetune.get_schedule(config.shots), Seeds.derive(0, 1)
    solver = Solver(
        "Fine-tuning", config.finetune, schedule, seeds, config.batch_size, config.checkpoint_every
    )
    base_classes = workload.classes[:-NOVEL_CLASS_COUNT]
    novel_classes = workload.classes[-NOVEL_CLASS_COUNT:]
    with _open_runtime(workload) as runtime:
        model = load_faster_rcnn(workload, runtime)
        base_head = runtime.prepare(build_new_predictor(model.head, base_classes, 0, cosine=False))
        base_model = model.with_head(base_head)
        data = TrainData(workload.support_samples, novel_classes, config.shots, base_model)
        directory = workload.model_directory / "finetune"
        job = FinetuneJob(FasterRCNNFinetuneRecipe(solver), data, [], directory, {})

        def finetune_once() -> Iterator[object]:
            yield finetune(job, runtime)

        return time_iterations(finetune_once(), workload.device, warmup=0)


def time_evaluation(workload: Workload) -> Measurement:
    """Time VOC evaluation. It includes reading the labels, as the baseline's does."""

    def evaluate_once() -> Iterator[object]:
        samples = read_dataset(workload.data_directory, "test", require_images=False).samples
        detections = [workload.detections[sample.path.stem] for sample in samples]
        yield evaluate_detections(samples, detections, workload.classes)

    return time_iterations(evaluate_once(), workload.device, warmup=0)


def count_prediction_multiply_adds(workload: Workload) -> Measurement:
    """Count the multiply-adds of the prediction for one image, in fp32 on the CPU."""
    model = Detector.load(workload.model_directory, "cpu", "fp32").model
    assert isinstance(model, FasterRCNN)
    images = ImageLoader(workload.select_test_samples(1), workload.classes, model.test_transform)
    (batch,) = images.load([[SampleRequest(0)]], model.device, workers=0)
    model.detect(batch)  # the first call fuses each convolution with its normalization

    class Prediction(nn.Module):
        def __init__(self, model: FasterRCNN) -> None:
            super().__init__()
            self.model = model

        def forward(self) -> tuple[Tensor, Tensor]:
            features, head = self.model.extract_features(batch).features, self.model.head
            return head.predict_logits(features), head.predict_deltas(features)

    return count_multiply_adds(Prediction(model))


def load_faster_rcnn(workload: Workload, runtime: Runtime) -> FasterRCNN:
    """Return the seeded model of `workload`, prepared for `runtime`."""
    model = load_model(workload.model_directory)[0]
    assert isinstance(model, FasterRCNN)
    return runtime.prepare(model)


def build_base_stage(
    workload: Workload, model: FasterRCNN, runtime: Runtime, step_count: int
) -> TrainStage:
    """Return `step_count` steps of the base stage, frozen through res3, at a negligible rate."""
    config = replace(workload.config.base, frozen_through="res3", learning_rate=LEARNING_RATE)
    solver = Solver(
        "Training", config, Schedule(step_count), workload.seeds, workload.batch_size, step_count
    )
    data = TrainData(workload.train_samples)
    (stage,) = FasterRCNNBaseRecipe(solver).build_stages(model, data, runtime)
    return stage


def iterate_steps(updater: Updater) -> Iterator[int]:
    """Run the stage of `updater` lazily, one step per item, and write no file."""
    return run_steps(updater, updater.runtime, EventWriter(None))


def _open_runtime(workload: Workload) -> AbstractContextManager[Runtime]:
    return open_run_runtime(replace(workload.config, precision=workload.precision))


def _load_detector(workload: Workload) -> Detector:
    return Detector.load(
        workload.model_directory, str(workload.device), workload.precision, workload.config.kernels
    )
