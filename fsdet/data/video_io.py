"""Decoding and encoding video files, through OpenCV's FFmpeg."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
from PIL import Image

from fsdet.utils.errors import UserError
from fsdet.utils.io import write_atomically

VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"}
MAX_FRAMES = 500_000
MAX_PIXELS = 2**26  # per frame

os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # FFmpeg's messages do not name the file


def is_video(name: str) -> bool:
    """Return whether the file `name` has a video suffix."""
    return os.path.splitext(name)[1].lower() in VIDEO_SUFFIXES


def is_video_file(path: Path) -> bool:
    """Return whether `path` has a video suffix, and is not a directory."""
    return is_video(path.name) and not path.is_dir()


@contextmanager
def open_video(path: Path) -> Iterator[cv2.VideoCapture]:
    """Open the video at `path` for upright frames. Raises UserError if it is damaged."""
    # Pass a stream, since FFmpeg parses some file names as a protocol or a pattern.
    with path.open("rb") as file:
        if _is_truncated(file):
            raise UserError(f"{path} is truncated. Replace or remove it.")
        file.seek(0)
        video = cv2.VideoCapture(file, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])  # type: ignore[call-overload]
        try:
            if not video.isOpened():
                raise build_decode_error(path)
            pixel_count = video.get(cv2.CAP_PROP_FRAME_WIDTH) * video.get(cv2.CAP_PROP_FRAME_HEIGHT)
            if pixel_count > MAX_PIXELS:
                raise UserError(f"{path} has over {MAX_PIXELS:,} pixels per frame. Downscale it.")
            video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
            yield video
        finally:
            video.release()


def count_frames(path: Path, *, decode: bool) -> int:
    """Count the decoded frames of the video at `path` if `decode`, and else its packets.

    The count in the header is not used, since it may be an estimate.
    """
    with open_video(path) as video:
        if not decode:
            video.set(cv2.CAP_PROP_FORMAT, -1)
        frame_count = grab_frames(video, MAX_FRAMES + 1)
    if frame_count > MAX_FRAMES:
        raise UserError(f"{path} has over {MAX_FRAMES:,} frames. Split it into clips.")
    if not frame_count:
        raise build_decode_error(path)
    return frame_count


def grab_frames(video: cv2.VideoCapture, max_count: int) -> int:
    """Advance `video` by up to `max_count` frames, and return the number of frames grabbed."""
    for grabbed_count in range(max_count):
        if not video.grab():
            return grabbed_count
    return max_count


def build_decode_error(path: Path) -> UserError:
    """Return the error for the undecodable video at `path`."""
    return UserError(f"{path} cannot be decoded. Replace or remove it.")


def _is_truncated(file: BinaryIO) -> bool:
    """Compare the chunk lengths of AVI or MP4 with the file size, which the decoder does not."""
    header = file.read(8)
    file_size = os.fstat(file.fileno()).st_size
    if header.startswith(b"RIFF"):
        unknown_length = 2**32 - 1
        return file_size < int.from_bytes(header[4:], "little") < unknown_length
    while header[4:] in (b"ftyp", b"moov", b"moof", b"mdat", b"free", b"wide"):
        start = file.tell() - 8
        length = int.from_bytes(header[:4])
        if length == 1:  # a 64-bit length follows
            length = int.from_bytes(file.read(8))
        if length < 8:
            return False
        if start + length > file_size:
            return True
        file.seek(start + length)
        header = file.read(8)
    return False


def retrieve_frame(video: cv2.VideoCapture) -> Image.Image | None:
    """Return the last grabbed frame of `video` in RGB, or None if it cannot be decoded."""
    _, pixels = video.retrieve()
    return None if pixels is None else Image.fromarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))


def iterate_frames(path: Path) -> Iterator[Image.Image]:
    """Yield each frame of the video at `path`. Raises UserError if it has none."""
    with open_video(path) as video:
        frame_count = 0
        while video.grab():
            frame = retrieve_frame(video)
            if frame is None:
                raise build_decode_error(path)
            frame_count += 1
            yield frame
    if not frame_count:
        raise build_decode_error(path)


def read_frame_rate(path: Path) -> float:
    """Return the mean frames per second of the video at `path`."""
    with open_video(path) as video:
        return video.get(cv2.CAP_PROP_FPS)


@contextmanager
def write_video(path: Path, frame_rate: float) -> Iterator[Callable[[Image.Image], None]]:
    """Yield a function that appends a frame to the MP4 file at `path`, at `frame_rate`."""
    writer = cv2.VideoWriter()
    frame_count = 0
    # FFmpeg parses file names, so it writes to one that the user did not choose.
    with tempfile.TemporaryDirectory(prefix="fsdet-") as directory:
        encoded_path = Path(directory, "video.mp4")

        def write_frame(frame: Image.Image) -> None:
            nonlocal frame_count
            if not frame_count:
                codec = cv2.VideoWriter.fourcc(*"mp4v")  # OpenCV's wheels cannot encode H.264
                writer.open(str(encoded_path), cv2.CAP_FFMPEG, codec, frame_rate, frame.size)
            writer.write(cv2.cvtColor(np.asarray(frame), cv2.COLOR_RGB2BGR))
            frame_count += 1

        try:
            yield write_frame
        finally:
            writer.release()
        # OpenCV reports no failure, such as a full disk.
        if not encoded_path.exists() or count_frames(encoded_path, decode=False) != frame_count:
            raise UserError(f"{path.name} could not be encoded. Free disk space, or add --no-draw.")
        with write_atomically(path) as temporary_path:
            shutil.copyfile(encoded_path, temporary_path)
