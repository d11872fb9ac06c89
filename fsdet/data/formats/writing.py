"""Exporting detections as a data set, for correction in a labelling tool."""

import json
import logging
import os
import shutil
import zipfile
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fsdet.data.formats.label_studio_tasks import build_labeling_config, build_task
from fsdet.data.image_io import read_image
from fsdet.structures.detections import Detections
from fsdet.utils.errors import UserError
from fsdet.utils.io import write_atomically, write_json, write_text
from fsdet.utils.layout import LABEL_STUDIO_CONFIG, LABELED_IMAGES, PREDICTED_LABELS, REVIEW_LIST
from fsdet.utils.outputs import Manifest, check_replaceable
from fsdet.utils.progress import track

logger = logging.getLogger(__name__)

CLASS_LIST = "classes"
BROWSER_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif"}
MAX_LOGGED_IMAGES = 5


@dataclass(frozen=True)
class PredictedImage:
    """An image with the detections to export."""

    name: str  # a file name, or a relative path
    size: tuple[int, int]  # upright, width first
    detections: Detections
    uncertainty: float  # the estimated number of errors


class LabelExport:
    """The data set in `formats` that `directory` gets for the images at `sources`, by name."""

    def __init__(
        self, directory: Path, formats: Collection[str], sources: Mapping[str, Path]
    ) -> None:
        self.directory, self.sources = directory, sources
        self.formats = {formats} if isinstance(formats, str) else set(formats)
        for name in self.formats - PREDICTED_LABELS.keys():
            raise UserError(f"There are no {name} labels. Choose {', '.join(PREDICTED_LABELS)}.")
        if self.formats - {"yolo"}:  # fsdet reads neither CVAT's archive nor unreviewed tasks
            self.formats.add("coco")
        self.stem_counts = Counter(os.path.splitext(name)[0].casefold() for name in sources)
        # Each image's path in the data set. One that lies in `directory` already is not copied.
        self.locations = {name: self._locate_image(name) for name in sources if self.formats}

    def _locate_image(self, name: str) -> Path:
        source = self.sources[name].parent.resolve() / self.sources[name].name
        if source.is_relative_to(self.directory.resolve()):
            return source.relative_to(self.directory.resolve())
        stem, suffix = os.path.splitext(name)
        # Labels find their image by its stem, so a conversion must keep that.
        is_converted = (
            suffix.lower() not in BROWSER_SUFFIXES and self.stem_counts[stem.casefold()] == 1
        )
        return Path(LABELED_IMAGES, f"{stem}.png" if is_converted else name)

    def _is_copied(self, name: str) -> bool:
        return (self.directory / self.locations[name]).resolve() != self.sources[name].resolve()

    def check_outputs(self, manifest: Manifest, overwrite: bool) -> None:
        """Raise UserError if the data set cannot be written. `overwrite` allows replacing files."""
        if not self.formats:
            return
        for name in sorted(self.formats):
            check_replaceable(self.directory / PREDICTED_LABELS[name], overwrite)
        names = [self.locations[name] for name in self.sources if self._is_copied(name)]
        names.append(Path(REVIEW_LIST))
        if "label-studio" in self.formats:
            names.append(Path(LABEL_STUDIO_CONFIG))
        manifest.check_targets([self.directory / name for name in names], overwrite)
        stem, count = (self.stem_counts + Counter([CLASS_LIST])).most_common(1)[0]
        if "yolo" in self.formats and count > 1:
            raise UserError(f"Two YOLO files would be named {stem}.txt. Rename an image.")

    def list_preserved(self) -> list[str]:
        """Return the outputs of an earlier export that stay, since they may be in use."""
        others = [file for name, file in PREDICTED_LABELS.items() if name not in self.formats]
        return [*others, LABELED_IMAGES, REVIEW_LIST, LABEL_STUDIO_CONFIG]

    def write_outputs(
        self, staging: Path, images: Sequence[PredictedImage], classes: Sequence[str]
    ) -> None:
        """Write `images` with their labels to `staging`. `classes` are ordered by ID."""
        if not self.formats or not images:
            return
        files = {
            image.name: self._copy_image(image.name, staging)
            for image in track(images, "Copying images", len(images))
        }
        ranked = sorted(images, key=lambda image: -image.uncertainty)
        paths = {name: staging / file for name, file in PREDICTED_LABELS.items()}
        if "coco" in self.formats:
            write_json(paths["coco"], _build_coco(images, classes), indent=None)
        if "yolo" in self.formats:
            _write_yolo(paths["yolo"], images, classes)
        if "cvat" in self.formats:
            _write_cvat_archive(paths["cvat"], ranked, files, classes)
        if "label-studio" in self.formats:
            tasks = [
                build_task(self.locations[image.name].as_posix(), image.size, image.detections)
                for image in ranked
            ]
            write_json(paths["label-studio"], tasks, indent=None)
            write_text(staging / LABEL_STUDIO_CONFIG, build_labeling_config(classes))
        names = [image.name for image in ranked]
        (staging / REVIEW_LIST).write_bytes(os.fsencode("\n".join([*names, ""])))
        # A caller's log handler could not encode a file name that is not UTF-8.
        listed = ", ".join(names[:MAX_LOGGED_IMAGES]).encode(errors="backslashreplace").decode()
        logger.info(
            f"Correct these images first: {listed}. {self.directory / REVIEW_LIST} ranks them all."
        )

    def _copy_image(self, name: str, staging: Path) -> Path:
        """Return the file that holds the data set's image `name` until `staging` is published."""
        source, target = self.sources[name], staging / self.locations[name]
        if not self._is_copied(name):
            return source
        with write_atomically(target) as temporary_path:
            if target.suffix == source.suffix:
                shutil.copyfile(source, temporary_path)
            else:
                read_image(source).save(temporary_path, "PNG", compress_level=1)
        return target


def _write_cvat_archive(
    path: Path, images: Sequence[PredictedImage], files: Mapping[str, Path], classes: Sequence[str]
) -> None:
    """Write CVAT's layout of COCO 1.0, with the `files` of `images` by name."""
    renamed = []
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
        for image in images:
            name = os.path.splitext(image.name)[0] + files[image.name].suffix
            name = name.encode(errors="backslashreplace").decode()  # ZIP's names are Unicode
            archive.write(files[image.name], f"images/default/{name}")
            renamed.append(replace(image, name=name))
        content = json.dumps(_build_coco(renamed, classes))
        archive.writestr("annotations/instances_default.json", content)


def _build_coco(images: Sequence[PredictedImage], classes: Sequence[str]) -> dict[str, Any]:
    category_ids = {name: category_id for category_id, name in enumerate(classes, 1)}
    image_entries = []
    annotations: list[dict[str, object]] = []
    for image_id, image in enumerate(images, 1):
        width, height = image.size
        image_entries.append(
            {"id": image_id, "file_name": image.name, "width": width, "height": height}
        )
        detections = image.detections
        for label, score, (left, top, right, bottom) in zip(
            detections.labels, detections.scores.tolist(), detections.boxes.tolist(), strict=True
        ):
            annotations.append({
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": category_ids[label],
                "bbox": [left, top, right - left, bottom - top],
                "area": (right - left) * (bottom - top),
                "score": score,
                "iscrowd": 0,
                "segmentation": [],  # CVAT imports the annotation as a rectangle if this is empty
            })  # fmt: skip
    categories = [{"id": category_ids[name], "name": name, "supercategory": ""} for name in classes]
    return {
        "info": {"description": "Labelled by an fsdet model"},
        "licenses": [],
        "categories": categories,
        "images": image_entries,
        "annotations": annotations,
    }


def _write_yolo(directory: Path, images: Sequence[PredictedImage], classes: Sequence[str]) -> None:
    """Write one file per image. Scores are omitted, since labelImg expects five values per line."""
    names = "".join(f"{' '.join(name.splitlines())}\n" for name in classes)
    write_text(directory / f"{CLASS_LIST}.txt", names)
    for image in images:
        top_left, bottom_right = np.hsplit(image.detections.boxes / np.tile(image.size, 2), 2)
        center_boxes = np.hstack([(top_left + bottom_right) / 2, bottom_right - top_left])
        lines = []
        for label, box in zip(image.detections.labels, center_boxes, strict=True):
            coordinates = " ".join(f"{value:.6f}" for value in box)
            lines.append(f"{classes.index(label)} {coordinates}\n")
        write_text(directory / f"{os.path.splitext(image.name)[0]}.txt", "".join(lines))
