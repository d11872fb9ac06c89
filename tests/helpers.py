"""Small inputs that the tests build for themselves."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import numpy as np
import torch
from hypothesis import strategies
from PIL import Image, ImageDraw

from fsdet.data.formats.dataset import read_dataset
from fsdet.detectors.dinov2 import shipped_head
from fsdet.detectors.dinov2.config import DINOv2Config
from fsdet.detectors.dinov2.initialization import build_dinov2_detector
from fsdet.detectors.dinov2.learner import DINOv2Learner
from fsdet.detectors.faster_rcnn.config import FasterRCNNConfig
from fsdet.detectors.faster_rcnn.initialization import build_detector
from fsdet.detectors.faster_rcnn.learner import FasterRCNNLearner
from fsdet.modeling.serialization import read_stored
from fsdet.structures.detections import Detections
from fsdet.structures.samples import Sample, to_box_array

REPOSITORY = Path(__file__).resolve().parents[1]
# The demo's tiny model, for a few steps.
QUICK = ["base.steps=8", "finetune.steps=8", "checkpoint_every=4", "shots=2", "batch_size=4"]
QUICK += ["finetune.cache_views=2", "device=cpu", "precision=fp32"]
TINY_DINOV2 = {"layers": 2, "channels": 64, "read_layers": [1, 2], "grid": 8, "head_channels": 32}
REFINED = {"keep_aspect_ratio": True, "extents": False, "refinement": True, "pixels": True}
COLORS = {"café": "red", "<b>": "blue", "lime": "lime", "sun": "yellow"}
SQUARES = ["<b>", "café"]
NOVEL_SHAPES = "red_disc,green_triangle,blue_star,yellow_square,blue_ring"


def format_object_xml(name, corners, extra=""):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    box = "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags)
    return f"<object>{extra}<name>{escape(name)}</name><bndbox>{box}</bndbox></object>"


def format_annotation_xml(*objects, size=(60, 40)):
    declared = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>" if size else ""
    return f"<annotation><filename>wrong.jpg</filename>{declared}{''.join(objects)}</annotation>"


def create_noise_image(seed=0, size=(60, 40)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def write_pair(
    directory, stem, xml, seed=0, image_directory=".", label_directory=".", suffix=".jpg"
):
    for name in (image_directory, label_directory):
        (directory / name).mkdir(parents=True, exist_ok=True)
    create_noise_image(seed).save(directory / image_directory / f"{stem}{suffix}", "JPEG")
    (directory / label_directory / f"{stem}.xml").write_text(xml, encoding="utf-8")


def write_squares(directory, names=SQUARES, count=6, seed=0, side=112, square=28):
    directory.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(seed)
    for index_in_set in range(count):
        image, objects = (
            Image.eval(create_noise_image(seed + index_in_set, (side, side)), lambda v: v // 4),
            [],
        )
        for index, name in enumerate(generator.permutation(names).tolist()):
            left = index * side // 2 + generator.integers(side // 2 - square)
            top = generator.integers(side - square)
            box = [left, top, left + square, top + square]
            ImageDraw.Draw(image).rectangle(box, COLORS[name])
            objects.append(format_object_xml(name, box))
        image.save(directory / f"{seed + index_in_set}.png")
        xml = format_annotation_xml(*objects, size=image.size)
        (directory / f"{seed + index_in_set}.xml").write_text(xml, encoding="utf-8")
    return directory


def use_tiny_start_model(patch, steps):
    patch.setattr(shipped_head, "load_shipped_model", lambda _: build_tiny_dinov2(["old"]))
    patch.setattr(DINOv2Learner, "min_steps", steps)
    patch.setattr(FasterRCNNLearner, "min_steps", steps)


def make_sample(name, labels, boxes=None, difficult=None, content=None):
    boxes = [[10 * i, 0, 10 * i + 8, 8] for i in range(len(labels))] if boxes is None else boxes
    flags = np.array([False] * len(labels) if difficult is None else difficult, dtype=bool)
    path = Path(f"{name}.jpg")
    return Sample(
        path, 200, 200, to_box_array(boxes), tuple(labels), flags, content=content or name
    )


def make_detections(*entries):
    """Each entry is a label, a score and a box."""
    return Detections(
        to_box_array([entry[2] for entry in entries]),
        np.array([entry[1] for entry in entries]),
        [r[0] for r in entries],
    )


def draw_box_lists(min_size=0, max_size=6, extent=100):
    corner, side = strategies.integers(0, extent), strategies.integers(2, extent)
    box = strategies.tuples(corner, corner, side, side)
    boxes = box.map(lambda b: [b[0], b[1], b[0] + b[2], b[1] + b[3]])
    return strategies.lists(boxes, min_size=min_size, max_size=max_size)


def build_tiny_model(classes, cosine=True, **changes):
    settings = {
        "depth": 10,
        "width": 8,
        "anchor_sizes": [32, 64],
        "train_sizes": [96, 112, 128],
        "test_size": 128,
        "train_proposals": 40,
        "test_proposals": 20,
        "sampled_regions": 16,
    }
    return build_detector(
        FasterRCNNConfig(**settings | changes), classes, None, cosine=cosine, seed=0
    )


def build_tiny_dinov2(classes, seed=0, **changes):
    architecture = DINOv2Config(**TINY_DINOV2 | changes)
    return build_dinov2_detector(architecture, classes, None, seed)


def build_dinov2_arguments(scenes, output, *overrides, config="dinov2_laptop"):
    tiny = [f"model.{key}={value}" for key, value in TINY_DINOV2.items()]
    tiny += ["model.pretrained=null", "finetune.mining_steps=6", f"novel_classes={NOVEL_SHAPES}"]
    return [
        "train",
        "--config-file",
        config,
        *build_train_arguments(scenes, output, *tiny, *overrides)[3:],
    ]


def copy_with_wrong_novel_boxes(scenes, output, destination):
    """Copy `scenes`, with (1, 1, 9, 9) for each novel box outside the run's support images."""
    results, directory = read_results(output)
    shots = json.loads((directory / "shots.json").read_bytes())["shots"]
    support_names = {shot["image"] for shot in shots}
    data = shutil.copytree(scenes, destination)
    for sample in read_dataset(data, "trainval").samples:
        if sample.name in support_names:
            continue
        path = data / "VOC2007/Annotations" / f"{sample.path.stem}.xml"
        tree = ElementTree.parse(path)
        for element in tree.findall("object"):
            if element.findtext("name") in results["protocol"]["novel_classes"]:
                for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), "1199", strict=True):
                    element.find(f"bndbox/{tag}").text = value
        tree.write(path)
    return data


def build_train_arguments(scenes, output, *overrides):
    paths = [f"data.root={scenes}", f"output_dir={output}"]
    return ["train", "--config-file", "demo", *paths, *QUICK, *overrides]


def start_command(arguments, before=("-m", "fsdet"), **variables):
    return subprocess.Popen(
        [sys.executable, *before, *map(str, arguments)],
        cwd=REPOSITORY,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_exit(process, code=0):
    try:
        text, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == code, text
    return text


def list_child_processes(process, running=b"spawn_main"):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return [int(pid) for pid in children if running in Path(f"/proc/{pid}/cmdline").read_bytes()]


def wait_for_file(process, directory, pattern):
    while not any(directory.glob(pattern)):
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.002)


def read_results(output):
    (path,) = output.rglob("results.json")
    return json.loads(path.read_text(encoding="utf-8")), path.parent


def read_last_weights(output):
    results, directory = read_results(output)
    return read_stored(directory / results["last"]["model"], "model").groups["weights"]


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(
        read_last_weights(first), read_last_weights(second), atol=tolerance, rtol=0
    )
