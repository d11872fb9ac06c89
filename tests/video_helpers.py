"""Synthetic clips and tiny model settings for the video tests."""

from itertools import permutations

import cv2
import numpy as np
import torch
from PIL import Image

from fsdet.video.models import build_settings, get_method_class

CODECS = {".avi": "XVID", ".mp4": "mp4v", ".webm": "VP80", ".mkv": "MJPG"}
CORNERS = [(2, 2), (2, 18), (18, 2), (18, 18)]
ORDERS = list(permutations(range(4)))  # of CORNERS; each is one class
_COMMON = {"frames": 4, "size": 32, "ways": 3, "shots": 1, "validation_episodes": 20}
_RESNET = _COMMON | {"pretrained": None, "depth": 18, "width": 8}
_DINOV2 = _COMMON | {"pretrained": None, "size": 28, "channels": 64, "layers": 3}
_EPISODES = {"queries": 2, "episodes": 6, "episodes_per_step": 1, "learning_rate": 1e-3}
TINY = {
    "protonet": _RESNET | _EPISODES,
    "strm": _RESNET | _EPISODES | {"key_channels": 32},
    "molo": _RESNET | _EPISODES | {"period": 2},
    "transfer": _RESNET | {"epochs": 1, "batch_size": 8, "head_epochs": 10},
    "cdfsl_v": _COMMON
    | {"channels": 64, "layers": 1, "decoder_layers": 1, "masked_epochs": 2, "epochs": 2},
    "trajectory": _DINOV2 | _EPISODES,
    "dinov2_prototypes": _DINOV2,
    "strm_dinov2": _DINOV2 | _EPISODES | {"key_channels": 32},
    "molo_dinov2": _DINOV2 | _EPISODES | {"period": 2},
}


def build_tiny_model(name, **overrides):
    """Return a seeded model of the method `name`, with its TINY settings and `overrides`."""
    torch.manual_seed(0)
    method_class = get_method_class(name)
    return method_class(build_settings(method_class, TINY[name] | overrides)).eval()


def format_overrides(settings):
    """Return `settings` as key=value command-line arguments."""
    return [f"{key}={'null' if value is None else value}" for key, value in settings.items()]


def create_indexed_frames(count, step=8):
    """Return `count` frames whose red channel is index × `step`, and whose blue channel is 200."""
    return [np.full((48, 64, 3), (index * step % 256, 40, 200), np.uint8) for index in range(count)]


def write_video(path, frames):
    """Encode the RGB `frames` with the codec for the suffix of `path`, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"writing{path.suffix}")  # the writer parses % in file names
    codec = cv2.VideoWriter.fourcc(*CODECS[path.suffix.lower()])
    height, width = frames[0].shape[:2]
    writer = cv2.VideoWriter(str(temporary_path), codec, 25, (width, height))
    for frame in frames:
        writer.write(frame[..., ::-1].copy())
    writer.release()
    return temporary_path.rename(path)


def write_frames(directory, frames):
    """Write `frames` as PNG files into the new `directory`, and return it."""
    directory.mkdir(parents=True)
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(directory / f"frame{index}.png")
    return directory


def write_corner_order_clips(directory, orders, clips_per_class=6):
    """Write a class into `directory` for each of `orders`, and return `directory`.

    A clip shows a square in each of the four corners, so only the frame order identifies its class.
    """
    for order in orders:
        class_name = "".join("abcd"[corner] for corner in order)
        for clip_index in range(clips_per_class):
            generator = np.random.default_rng([*order, clip_index])
            frames = generator.integers(0, 60, (4, 32, 32, 3)) + generator.integers(0, 100, 3)
            color = generator.integers(150, 256, 3)
            for frame, corner in zip(frames, order, strict=True):
                y, x = CORNERS[corner]
                frame[y : y + 12, x : x + 12] = color
            write_frames(directory / class_name / str(clip_index), frames.astype(np.uint8))
    return directory
