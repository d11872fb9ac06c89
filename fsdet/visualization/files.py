"""Naming and saving drawings and thumbnails."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from fsdet.data.image_io import read_image
from fsdet.data.transforms import shrink_image
from fsdet.structures.samples import Sample, list_class_names
from fsdet.utils.errors import UserError
from fsdet.utils.io import compute_short_digest, write_atomically
from fsdet.utils.outputs import Manifest
from fsdet.utils.progress import track
from fsdet.visualization.boxes import Annotation, draw_annotations, get_class_color

logger = logging.getLogger(__name__)

THUMBNAIL_SIDE = 320
MAX_FILE_NAME_BYTES = 255


def assign_drawing_paths(image_names: Iterable[str], suffix: str = ".jpg") -> dict[str, str]:
    """Map each of `image_names` to a relative path with `suffix`, unique ignoring letter case."""
    drawing_names = {}
    used_paths = set()
    # Names that end in the suffix are assigned first, so that they stay unchanged.
    for name in sorted(image_names, key=lambda name: not name.endswith(suffix)):
        path = PurePosixPath(name if name.endswith(suffix) else f"{name}{suffix}")
        if str(path).casefold() in used_paths or len(os.fsencode(path.name)) > MAX_FILE_NAME_BYTES:
            path = path.with_name(f"{path.stem[:50]}-{compute_short_digest(name)}{suffix}")
        used_paths.add(str(path).casefold())
        drawing_names[name] = str(path)
    return drawing_names


def draw_labels(
    samples: Sequence[Sample], output_directory: Path, data_path: Path, overwrite: bool
) -> None:
    """Draw the boxes of `samples`, which were read from `data_path`, into `output_directory`.

    Existing files that this function did not write are replaced only with `overwrite`.
    """
    _check_outside_dataset(output_directory, samples, data_path)
    names = []
    stem_counts = Counter[str]()
    for sample in samples:
        stem = sample.path.stem
        stem_counts[stem] += 1
        suffix = f" ({stem_counts[stem]})" if stem_counts[stem] > 1 else ""
        names.append(f"{stem}{suffix}.labels.jpg")
    file_names = assign_drawing_paths(names)
    manifest = Manifest(output_directory, ["check", str(data_path.resolve())])
    manifest.check_targets([output_directory / name for name in file_names.values()], overwrite)

    classes = list_class_names(samples)
    with manifest.publish() as staging_directory:
        for sample, name in track(zip(samples, names, strict=True), "Drawing", len(samples)):
            flags = np.where(sample.difficult, "difficult", "")
            if sample.crowd is not None:
                flags = np.where(sample.crowd, "crowd", flags)
            annotations = [
                Annotation(box, label, flag, get_class_color(classes.index(label)))
                for box, label, flag in zip(sample.boxes, sample.labels, flags, strict=True)
            ]
            drawing = draw_annotations(read_image(sample.path), annotations)
            save_drawing(staging_directory / file_names[name], drawing)
    logger.info(f"Drew {len(samples)} images into {output_directory}.")


def _check_outside_dataset(directory: Path, samples: Sequence[Sample], data_path: Path) -> None:
    data_root = (data_path if data_path.is_dir() else data_path.parent).resolve()
    parents = {sample.path.parent for sample in samples}
    image_directories = {parent.resolve() for parent in parents}
    resolved = directory.resolve()
    if resolved.is_relative_to(data_root) or resolved in image_directories:
        raise UserError(f"--draw must be outside the data set, got {directory}.")


def save_drawing(path: Path, drawing: Image.Image, quality: int = 90) -> None:
    """Save `drawing` to `path` atomically, as a JPEG of `quality` without metadata."""
    drawing.info.clear()  # Pillow would copy the source image's comment, which may be private
    with write_atomically(path) as temporary_path:
        drawing.save(temporary_path, "JPEG", quality=quality)


def save_thumbnail(directory: Path, sample: Sample) -> str:
    """Save a thumbnail of `sample` in `directory`. Return its content-addressed file name."""
    path = directory / f"{sample.content}.jpg"
    if not path.exists():
        image = shrink_image(read_image(sample.path), THUMBNAIL_SIDE, Image.Resampling.BICUBIC)
        save_drawing(path, image, quality=70)
    return path.name
