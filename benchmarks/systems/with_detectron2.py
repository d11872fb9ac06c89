"""detectron2, on the weights and config that `fsdet export` wrote."""

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from detectron2.config import get_cfg
from detectron2.data import DatasetMapper, detection_utils, transforms
from detectron2.data.datasets import register_pascal_voc
from detectron2.engine import DefaultPredictor
from detectron2.evaluation import PascalVOCDetectionEvaluator
from detectron2.evaluation.pascal_voc_evaluation import voc_eval
from detectron2.structures import Boxes, BoxMode, Instances
from detectron2.utils.events import EventStorage

import fsdet.detectors.faster_rcnn.detectron2.layers  # noqa: F401 - for models other than R101-C4
from fsdet.data.transforms import ImageTransform
from fsdet.structures.samples import Sample
from systems import baseline
from systems.workload import Measurement, Workload, count_multiply_adds, time_iterations

logging.getLogger("iopath").setLevel(logging.CRITICAL)  # it logs a harmless internal error


def time_prediction(workload: Workload) -> Measurement:
    """Time `DefaultPredictor` per image, decoding included."""
    predictor = _build_predictor(workload)
    samples = workload.select_prediction_samples()
    images = (detection_utils.read_image(str(sample.path), "BGR") for sample in samples)
    with baseline.autocast(workload):
        return time_iterations(map(predictor, images), workload.device, workload.warmup_iterations)


def time_batched_prediction(workload: Workload) -> Measurement:
    """Time inference on padded batches, per image."""
    model = _build_predictor(workload).model

    def detect(batch: list[Any]) -> object:
        return [output["instances"].to("cpu") for output in model(batch)]

    return baseline.time_batched_prediction(workload, detect, _map_sample)


def time_training(workload: Workload) -> Measurement:
    """Time a step of the base stage."""
    model = _build_predictor(workload).model
    with EventStorage():
        return baseline.time_training(workload, model, model, _map_sample)


def time_finetuning(workload: Workload) -> Measurement:
    """Extrapolate the time of the whole fine-tuning stage."""
    model = _build_predictor(workload).model
    with EventStorage():
        return baseline.time_finetuning(workload, model, model, _map_sample)


def time_evaluation(workload: Workload) -> Measurement:
    """Time the unmodified VOC evaluator, which also scores nine stricter IoU thresholds."""
    evaluator = _build_evaluator(workload)
    inputs, outputs = _convert_detections(workload)

    def evaluate_once() -> Iterator[object]:
        evaluator.process(inputs, outputs)
        yield evaluator.evaluate()

    return time_iterations(evaluate_once(), workload.device, warmup=0)


def time_ap50_evaluation(workload: Workload) -> Measurement:
    """Time the VOC evaluator at IoU 0.5 only."""
    evaluator = _build_evaluator(workload)
    inputs, outputs = _convert_detections(workload)
    label_pattern = str(workload.data_directory / "Annotations/{}.xml")
    split_path = str(workload.data_directory / "ImageSets/Main/test.txt")

    def evaluate_once(directory: Path) -> Iterator[None]:
        evaluator.process(inputs, outputs)
        for class_index, name in enumerate(workload.classes):
            (directory / f"{name}.txt").write_text("\n".join(evaluator._predictions[class_index]))
            voc_eval(str(directory / "{}.txt"), label_pattern, split_path, name, use_07_metric=True)
        yield

    with tempfile.TemporaryDirectory() as directory:
        return time_iterations(evaluate_once(Path(directory)), workload.device, warmup=0)


def count_prediction_multiply_adds(workload: Workload) -> Measurement:
    """Count the multiply-adds of the prediction for one image."""
    predictor = _build_predictor(workload)
    image = detection_utils.read_image(str(workload.select_test_samples(1)[0].path), "BGR")
    image = predictor.aug.get_transform(image).apply_image(image)

    class Prediction(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = predictor.model.cpu()

        def forward(self, pixels: torch.Tensor) -> Any:
            (instances,) = self.model.inference([{"image": pixels}], do_postprocess=False)
            return instances.pred_boxes.tensor, instances.scores

    return count_multiply_adds(Prediction(), torch.tensor(image).permute(2, 0, 1).float())


def _build_predictor(workload: Workload) -> Any:
    config = get_cfg()
    config.merge_from_file(str(workload.model_directory / "detectron2/config.yaml"))
    config.merge_from_list(["MODEL.DEVICE", str(workload.device), "MODEL.BACKBONE.FREEZE_AT", 3])
    return DefaultPredictor(config)


def _map_sample(workload: Workload, sample: Sample, transform: ImageTransform) -> Any:
    augmentations = [
        transforms.Resize(transform.size[::-1]),
        transforms.RandomFlip(float(transform.flipped)),
    ]
    annotations = [
        {"bbox": box, "bbox_mode": BoxMode.XYXY_ABS, "category_id": workload.classes.index(label)}
        for box, label in zip(sample.boxes.tolist(), sample.labels, strict=True)
    ]
    mapper = DatasetMapper(is_train=True, augmentations=augmentations, image_format="BGR")
    return mapper({"file_name": str(sample.path), "annotations": annotations})


def _build_evaluator(workload: Workload) -> Any:
    register_pascal_voc("benchmark", str(workload.data_directory), "test", 2007, workload.classes)
    evaluator = PascalVOCDetectionEvaluator("benchmark")
    evaluator.reset()
    return evaluator


def _convert_detections(workload: Workload) -> tuple[list[Any], list[Any]]:
    """Return the detections of `workload` as the inputs and outputs that an evaluator takes."""
    inputs, outputs = [], []
    for stem, detections in workload.detections.items():
        class_indices = [workload.classes.index(label) for label in detections.labels]
        instances = Instances(
            (1, 1),
            pred_boxes=Boxes(torch.tensor(detections.boxes)),
            scores=torch.tensor(detections.scores),
            pred_classes=torch.tensor(class_indices),
        )
        inputs.append({"image_id": stem})
        outputs.append({"instances": instances})
    return inputs, outputs
