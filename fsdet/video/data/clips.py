"""Clip decoding, from video files or frame directories, with no extraction step."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from fsdet.data.image_formats import IMAGE_SUFFIXES
from fsdet.data.image_io import read_image
from fsdet.data.video_io import (
    build_decode_error,
    count_frames,
    grab_frames,
    is_video_file,
    open_video,
    retrieve_frame,
)
from fsdet.utils.io import compute_file_digest, compute_json_digest

# In frames. Seeking decodes from a key frame, so it is faster only over longer gaps.
SEEK_THRESHOLD = 300


class Clip(NamedTuple):
    """The location and class of one clip."""

    path: Path  # a video file, a frame directory, or a single image
    label: str
    source: str | None = None  # identifies the video that the clip was cut from

    @property
    def name(self) -> str:
        return f"{self.label}/{self.path.name}"


def is_image(name: str) -> bool:
    """Return whether the file `name` has an image suffix and is not hidden."""
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES and not name.startswith(".")


def list_frame_files(path: Path) -> list[Path]:
    """Return the images in the directory `path` in natural sort order, or else `path` itself."""
    if not path.is_dir():
        return [path]
    names = sorted(filter(is_image, os.listdir(path)), key=_get_natural_sort_key)
    return [path / name for name in names]


def read_frames(
    path: Path, select_indices: Callable[[int], Sequence[int]], size: int
) -> np.ndarray:
    """Return frames of the clip at `path`, resized to [T, size, size, 3] in RGB.

    `select_indices` maps the clip's frame count to the T frame indices.
    """
    # Counting packets needs no decoding, but a trimmed video has packets that yield no frame.
    for decode in (False, True):
        if is_video_file(path):
            indices = select_indices(count_frames(path, decode=decode))
            unique_indices = sorted(set(indices))
            frames = _decode_frames(path, unique_indices)
        else:
            files = list_frame_files(path)
            indices = select_indices(len(files))
            unique_indices = sorted(set(indices))
            frames = map(read_image, [files[index] for index in unique_indices])
        resized = [frame.resize((size, size), Image.Resampling.BILINEAR) for frame in frames]
        if len(resized) == len(unique_indices):
            return np.stack([np.asarray(resized[unique_indices.index(index)]) for index in indices])
    raise build_decode_error(path)


def verify_clip(path: Path, *, decode_all_images: bool) -> str:
    """Return the content digest of the clip at `path`, or raise if it cannot be read.

    A video's first frame is decoded, and a frame directory's images if `decode_all_images`.
    """
    if is_video_file(path):
        read_frames(path, lambda _: [0], 1)
        return compute_file_digest(path)
    files = list_frame_files(path)
    if decode_all_images:
        for file in files:
            read_image(file)
    return compute_json_digest([compute_file_digest(file) for file in files])


def _get_natural_sort_key(name: str) -> list[Any]:
    parts = re.split(r"(\d+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _decode_frames(path: Path, indices: Sequence[int]) -> Iterator[Image.Image]:
    """Yield the frames at the ascending `indices`, and stop at the end of the video."""
    with open_video(path) as video:
        position = 0
        for index in indices:
            if index - position > SEEK_THRESHOLD and video.set(cv2.CAP_PROP_POS_FRAMES, index):
                position = index
            position += grab_frames(video, index + 1 - position)
            if position <= index:
                return
            frame = retrieve_frame(video)
            if frame is None:
                return
            yield frame
