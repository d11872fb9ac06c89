"""The generated input of `scale.py` and `scale_api.py`, at a multiple of a typical size."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from fsdet.data.folds import VOC_CLASSES
from fsdet.data.video_io import write_video

SCALES = {"usual": 1, "tenfold": 10}  # by the prefix of their CSV columns
# The input at a scale of 1.
IMAGE_COUNT = 5000
CLASS_COUNT = 100
PHOTO_MEGAPIXELS = 5
CLIP_COUNT = 200
EPISODE_COUNT = 10_000
FRAME_COUNT = 500
MASK_COUNT = 200
# The same at every scale.
IMAGE_SIZE = (48, 48)
IMAGES_PER_DIRECTORY = 50
DETECTIONS_PER_TEST_IMAGE = 100
PHOTO_COUNT = 10
TINY_VIDEO_SETTINGS = {"pretrained": None, "depth": 18, "width": 8, "size": 32, "frames": 2}


def write_inputs(root: Path, scale: float) -> None:
    """Write the input of every command under `root`, at `scale` times the typical size."""
    generator = np.random.default_rng(0)
    _write_yolo_dataset(root, scale, generator)
    write_noise_image(root / "photo.jpg", compute_photo_size(scale), generator)
    write_labeled_photos(root / "photos", compute_photo_size(scale), generator)
    write_clips(root / "clips", scale, generator)
    with write_video(root / "video.mp4", frame_rate=25) as write_frame:
        for _ in range(round(FRAME_COUNT * scale)):
            write_frame(create_noise_image(IMAGE_SIZE, generator))
    write_segmentation_dataset(root / "voc/VOC2007", scale, generator)


def compute_photo_size(scale: float) -> tuple[int, int]:
    """Return the width and height of a 4:3 photo with `scale` times the typical pixels."""
    height = round((PHOTO_MEGAPIXELS * scale * 1e6 * 3 / 4) ** 0.5)
    return height * 4 // 3, height


def write_labeled_photos(root: Path, size: tuple[int, int], generator: np.random.Generator) -> None:
    """Write a YOLO data set of photos of `size`, each with one box."""
    for index in range(PHOTO_COUNT):
        write_noise_image(root / f"{index}.jpg", size, generator)
        (root / f"{index}.txt").write_text("0 0.5 0.5 0.4 0.4")
    (root / "classes.txt").write_text("new")


def write_clips(root: Path, scale: float, generator: np.random.Generator) -> None:
    """Write ten clips of two frames for each class."""
    for index in range(round(CLIP_COUNT * scale)):
        for frame in range(2):
            write_noise_image(root / f"{index // 10}/{index}/{frame}.jpg", IMAGE_SIZE, generator)


def write_segmentation_dataset(root: Path, scale: float, generator: np.random.Generator) -> None:
    stems = [f"{index:06d}" for index in range(round(MASK_COUNT * scale))]
    (root / "SegmentationClass").mkdir(parents=True)
    for index, stem in enumerate(stems):
        write_noise_image(root / f"JPEGImages/{stem}.jpg", IMAGE_SIZE, generator)
        mask = np.zeros(IMAGE_SIZE, np.uint8)
        mask[8:40, 8:40] = 1 + index % len(VOC_CLASSES)
        Image.fromarray(mask).save(root / f"SegmentationClass/{stem}.png")
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    (root / "ImageSets/Segmentation/val.txt").write_text("\n".join(stems))


def _write_yolo_dataset(root: Path, scale: float, generator: np.random.Generator) -> None:
    """Write a data set whose directories repeat file names, and its test split's detections."""
    class_count = round(CLASS_COUNT * scale)
    detections = []
    for index in range(round(IMAGE_COUNT * scale)):
        directory_index, file_index = divmod(index, IMAGES_PER_DIRECTORY)
        is_test = directory_index % 5 == 0
        name = f"test/t{index}" if is_test else f"train/f{directory_index}/{file_index}"
        write_noise_image(root / f"data/images/{name}.jpg", IMAGE_SIZE, generator)
        label_path = root / f"data/labels/{name}.txt"
        label_path.parent.mkdir(parents=True, exist_ok=True)
        labels = generator.integers(class_count, size=3)
        lines = [f"{label} {0.25 * i} 0.5 0.3 0.6\n" for i, label in enumerate(labels, 1)]
        label_path.write_text("".join(lines))
        if not is_test:
            continue
        for detection_index in range(DETECTIONS_PER_TEST_IMAGE):
            has_random_class = detection_index % 4 == 0
            label = (
                generator.integers(class_count) if has_random_class else labels[detection_index % 3]
            )
            left, score = 30 * generator.random(), generator.random()
            box = [left, 10, left + 14, 38]
            detections.append(
                {"image": f"t{index}.jpg", "label": str(label), "score": score, "box": box}
            )
    (root / "detections.json").write_text(json.dumps(detections))


def create_noise_image(size: tuple[int, int], generator: np.random.Generator) -> Image.Image:
    return Image.fromarray(generator.integers(0, 256, (12, 12, 3), np.uint8)).resize(size)


def write_noise_image(path: Path, size: tuple[int, int], generator: np.random.Generator) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    create_noise_image(size, generator).save(path)
