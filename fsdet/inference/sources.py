"""Finding the input files of `predict`, and the names that identify them in its outputs."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from fsdet.data.directories import list_data_files
from fsdet.data.image_formats import TEXT_SUFFIXES, get_format_name, is_image_file
from fsdet.data.video_io import is_video_file
from fsdet.utils.errors import UserError

logger = logging.getLogger(__name__)

MAX_LISTED_FILES = 10


def find_inputs(
    inputs: Sequence[Path],
    is_excluded: Callable[[Path], bool] = lambda real_path: False,
    include_videos: bool = True,
) -> dict[str, Path]:
    """Return the files at or under `inputs`, except those whose real path `is_excluded`.

    A directory gives its images, and with `include_videos` its videos.

    A key is the file name, or the path relative to its input directory. Where two inputs would
    share a key, it is the path from their common parent directory.
    """
    if inputs and not any(source.exists() for source in inputs):
        raise UserError(f"{inputs[0]} does not exist. Pass image files or directories.")
    by_real_path: dict[Path, tuple[str, Path]] = {}
    skipped: list[Path] = []
    for source in inputs:
        if source.is_dir():
            for path in list_data_files(source):
                if (include_videos and is_video_file(path)) or is_image_file(path):
                    by_real_path[path.resolve()] = path.relative_to(source).as_posix(), path
                elif path.suffix.lower() not in TEXT_SUFFIXES:
                    skipped.append(path)
        else:  # a missing file is reported later, like an unreadable one
            by_real_path[source.resolve()] = source.name, source
    _report_skipped(skipped)
    images = [image for real_path, image in by_real_path.items() if not is_excluded(real_path)]
    if not images:
        raise UserError(f"{', '.join(map(str, inputs))} contains no images.")
    if max(Counter(name for name, _ in images).values()) == 1:
        return dict(images)
    parent = os.path.commonpath([os.path.abspath(path) for _, path in images])
    return {Path(os.path.relpath(path, parent)).as_posix(): path for _, path in images}


def _report_skipped(paths: Sequence[Path]) -> None:
    by_format = defaultdict(list)
    for path in paths:
        by_format[get_format_name(path) if path.suffix else "unknown"].append(str(path))
    for format_name, names in by_format.items():
        listed = ", ".join(names[:MAX_LISTED_FILES])
        if len(names) > MAX_LISTED_FILES:
            listed += f" and {len(names) - MAX_LISTED_FILES} more"
        logger.warning(f"Skipped {listed}: {format_name} is not a supported image format.")
