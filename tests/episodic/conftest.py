import numpy as np
import pytest
from PIL import Image

from fsdet.data.folds import VOC_CLASSES
from fsdet.episodic.masks import IGNORE_INDEX, compute_voc_color
from fsdet.modeling.serialization import save_model
from helpers import build_tiny_dinov2, format_annotation_xml, format_object_xml

PALETTE = np.array([compute_voc_color(value) for value in range(256)], np.uint8)


def write_voc_image(directory, stem, index):
    """Write an image with two classes as solid squares, with its mask and its annotation.

    The left square has an ignored strip above it.
    """
    mask = np.zeros((64, 96), np.uint8)
    top = 4 + index % 19
    left_class = index % 20
    right_class = (index + 1 + 6 * (index // 20)) % 20
    objects = []
    for left, class_index in ((8, left_class), (56, right_class)):
        mask[top : top + 32, left : left + 32] = class_index + 1
        box = [left + 1, top + 1, left + 32, top + 32]
        objects.append(format_object_xml(VOC_CLASSES[class_index], box))
    Image.fromarray(PALETTE[mask]).save(directory / f"JPEGImages/{stem}.jpg", quality=95)
    mask[top - 2 : top, 8:40] = IGNORE_INDEX
    mask_image = Image.fromarray(mask)
    mask_image.putpalette(PALETTE.tobytes())
    mask_image.save(directory / f"SegmentationClass/{stem}.png")
    annotation = format_annotation_xml(*objects, size=(96, 64))
    (directory / f"Annotations/{stem}.xml").write_text(annotation)


@pytest.fixture(scope="session")
def voc_root(tmp_path_factory):
    """The parent of a synthetic VOC2007 with 40 training and 40 validation images."""
    directory = tmp_path_factory.mktemp("voc") / "图 [a=1]" / "VOC2007"
    for name in ("JPEGImages", "SegmentationClass", "Annotations", "ImageSets/Segmentation"):
        (directory / name).mkdir(parents=True)
    for split, first_id in (("train", 0), ("val", 40)):
        stems = [f"{first_id + index:06d}" for index in range(40)]
        (directory / f"ImageSets/Segmentation/{split}.txt").write_text("\n".join(stems))
        for index, stem in enumerate(stems):
            write_voc_image(directory, stem, index)
    return directory.parent


@pytest.fixture(scope="session")
def tiny_options(tmp_path_factory):
    """Options of `evaluate` for a tiny backbone with seeded weights."""
    directory = tmp_path_factory.mktemp("backbone")
    path = directory / "tiny.safetensors"
    save_model(path, build_tiny_dinov2(["unused"]), {})
    return {"backbone": path, "cache": directory / "cache", "device": "cpu", "precision": "fp32"}
