"""Building a `Workload`: its images, and the seeded weights for every system."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fsdet.config.loader import load_config
from fsdet.config.schema import Config
from fsdet.data.formats.dataset import read_dataset
from fsdet.data.image_io import read_image
from fsdet.data.shots import build_support_samples, sample_shots
from fsdet.data.synthetic import write_scenes
from fsdet.data.transforms import ImageTransform
from fsdet.data.voc import find_year_directories
from fsdet.detectors.faster_rcnn.config import FasterRCNNConfig
from fsdet.detectors.faster_rcnn.initialization import build_seeded_detector
from fsdet.engine.environment import describe_runtime
from fsdet.engine.runtime import Runtime, open_run_runtime
from fsdet.interop.detectron2.export import export_to_detectron2
from fsdet.modeling.serialization import save_model
from fsdet.structures.detections import Detections
from fsdet.structures.samples import Sample, list_class_names, to_box_array
from fsdet.utils.layout import MODEL_FILE
from fsdet.utils.logging import stdout_console
from fsdet.utils.outputs import Manifest
from systems.workload import Workload

CPU_BATCH_SIZE = 4  # detectron2 takes 43 s and 6 GiB for it
TEST_IMAGE_COUNT = 4952
DETECTIONS_PER_IMAGE = 13  # as many as the trained `configs/cpu.yaml` model keeps
# VOC2007's most common sizes, in about their proportions.
VOC_SIZES = [(500, 375)] * 9 + [(500, 333)] * 5 + [(500, 400), (375, 500), (375, 500), (333, 500)]


def build_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser of the options that `open_workload` reads."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--warmup", type=int, help="steps or batches that are not timed")
    parser.add_argument("--rounds", type=int, help="steps or batches that are timed")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    return parser


@contextmanager
def open_workload(
    arguments: argparse.Namespace, *, with_detections: bool = False
) -> Iterator[tuple[Workload, Runtime]]:
    """Build the workload of `arguments` in a temporary directory, and print its description."""
    config = load_config("split1_5shot", ["recipe=tfa", *arguments.overrides])
    with open_run_runtime(config) as runtime, TemporaryDirectory() as directory:
        workload = build_workload(config, runtime, Path(directory), with_detections=with_detections)
        workload = replace(
            workload,
            warmup_iterations=arguments.warmup or workload.warmup_iterations,
            timed_iterations=arguments.rounds or workload.timed_iterations,
        )
        is_generated = workload.data_directory.is_relative_to(directory)
        data_name = "generated scenes" if is_generated else "VOC2007"
        stdout_console.out(
            f"{config.model.name}, seeded weights, {data_name}. {describe_runtime(runtime)}"
        )
        yield workload, runtime


def build_workload(
    config: Config, runtime: Runtime, directory: Path, *, with_detections: bool
) -> Workload:
    """Write the weights into `directory`, and generated scenes too if `config` names no VOC2007.

    `with_detections` generates detections for a full-size test split, to time evaluation.
    """
    data_root = Path(config.data.root).expanduser()
    has_voc = bool(find_year_directories(data_root))
    if not has_voc:
        data_root = directory
        test_count = TEST_IMAGE_COUNT if with_detections else 100
        write_scenes(data_root / "VOC2007", trainval=200, test=test_count)
    data_directory = find_year_directories(data_root)[0]
    train_samples = read_dataset(data_directory, "trainval").samples
    test_samples = read_dataset(data_directory, "test").samples
    classes = list_class_names(train_samples)

    detections = {}
    if with_detections:
        generator = np.random.default_rng(config.seed)
        for sample in test_samples:
            detections[sample.path.stem] = _generate_detections(sample, classes, generator)
    if not has_voc:
        train_samples = _resize_like_voc(train_samples[:200], directory)
        test_samples = _resize_like_voc(test_samples[:200], directory)

    model_config = config.model
    assert isinstance(model_config, FasterRCNNConfig)
    model = build_seeded_detector(model_config, classes, cosine=False, seed=0)
    save_model(directory / MODEL_FILE, model, {})
    export_to_detectron2(model, Manifest(directory / "detectron2", "benchmark"), overwrite=True)

    is_cuda = runtime.device.type == "cuda"
    shots = sample_shots(train_samples, classes, config.shots, config.seed)
    return Workload(
        config=config,
        model_config=model_config,
        model_directory=directory,
        data_directory=data_directory,
        classes=classes,
        test_samples=test_samples,
        train_samples=train_samples,
        support_samples=build_support_samples(
            shots, config.finetune.records, config.finetune.other_objects
        ),
        detections=detections,
        device=runtime.device,
        workers=runtime.workers,
        batch_size=config.batch_size if is_cuda else min(config.batch_size, CPU_BATCH_SIZE),
        warmup_iterations=50 if is_cuda else 1,
        timed_iterations=40 if is_cuda else 2,
        precision=runtime.precision,
    )


def _resize_like_voc(samples: Sequence[Sample], directory: Path) -> list[Sample]:
    resized = []
    for sample, size in zip(samples, cycle(VOC_SIZES)):
        transform = ImageTransform((0, 0, sample.width, sample.height), size)
        path = directory / sample.name
        transform.apply_image(read_image(sample.path)).save(path, quality=95)
        resized.append(replace(transform.apply_sample(sample), path=path))
    return resized


def _generate_detections(
    sample: Sample, classes: list[str], generator: np.random.Generator
) -> Detections:
    """Return jittered ground-truth boxes of `sample`, half of them with a random class."""
    box_indices = generator.integers(len(sample.boxes), size=DETECTIONS_PER_IMAGE)
    boxes = sample.boxes[box_indices]
    box_sizes = np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    boxes = boxes + generator.normal(0, 0.1, boxes.shape) * box_sizes
    labels = []
    for index in box_indices:
        if generator.random() < 0.5:
            labels.append(sample.labels[index])
        else:
            labels.append(classes[generator.integers(len(classes))])
    return Detections(to_box_array(boxes), generator.random(len(box_indices), np.float32), labels)
