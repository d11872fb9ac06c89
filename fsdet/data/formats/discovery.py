"""Finding the images and label files of one directory, in whatever formats they are."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from fsdet.data.directories import index_by_stem, list_data_files
from fsdet.data.formats import cvat_xml, yolo_project
from fsdet.data.formats.annotations import Annotation, DatasetReader, Entry
from fsdet.data.formats.csv_table import MissingHeaderError, read_csv_entries
from fsdet.data.formats.json_files import read_json_entries
from fsdet.data.formats.pairing import ImagePairing
from fsdet.data.formats.split_names import find_split_name, normalize_split
from fsdet.data.formats.voc_xml import build_voc_entry
from fsdet.data.formats.xml_files import read_root_tag
from fsdet.data.formats.yolo_lines import looks_like_labels
from fsdet.data.formats.yolo_text import YoloReader
from fsdet.data.image_formats import ARCHIVE_SUFFIXES, UNSUPPORTED_SUFFIXES, is_image_file
from fsdet.data.names import get_image_stem, split_path
from fsdet.data.voc import COMP_FILE, find_split_lists
from fsdet.structures.samples import Problem
from fsdet.utils.errors import UserError
from fsdet.utils.io import is_blank

IMAGE_DIRECTORIES = {"images", "jpegimages", "img", "imgs", "pictures", "photos"}
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio's
SHOT_FILE = re.compile(r"(\d+_shot|full_box_\d+shot_.+|fewshot_train_shot\d+_seed\d+)\.json")
MAX_BLANK_BYTES = 16  # a byte order mark and a few line ends


class LabelDirectory:
    """The entries and images at `path`: a directory, or the one label file in it that counts.

    A `reader` replaces the built-in formats. With `image_directories`, only those and the file at
    `path` are looked at.
    """

    def __init__(
        self,
        path: Path,
        reader: DatasetReader | None = None,
        image_directories: Sequence[Path] | None = None,
    ) -> None:
        self.root = path if path.is_dir() else path.parent
        self.split_lists = find_split_lists(self.root) if image_directories is None else []
        self.problems: list[Problem] = []
        self.entries: list[Entry] = []
        # Images without objects, unless another entry labels them.
        self.implicit_negatives: set[Entry] = set()
        self._yolo_entries: list[Entry] = []
        self._yolo_splits: dict[Path, set[str]] = {}
        self._paired_images: dict[Entry, Path | None] = {}

        if image_directories is None:
            files = list_data_files(self.root)
            image_candidates = self._list_image_candidates(files)
        else:
            files = [path]
            image_candidates = [p for parent in image_directories for p in list_data_files(parent)]
        self.images = index_by_stem(filter(is_image_file, image_candidates))
        self.unsupported_images = index_by_stem(_select(image_candidates, *UNSUPPORTED_SUFFIXES))
        self.archives = _select(files if path.is_dir() else [path], *ARCHIVE_SUFFIXES)
        self._pairing = ImagePairing(self.images)
        if reader is None:
            self._add_entries(path, files)
            return
        for file in filter(reader.can_read, files if path.is_dir() else [path]):
            try:
                self.entries += reader.read_entries(file)
            except UserError as error:
                self.problems.append(Problem(str(file), "error", str(error)))

    def _list_image_candidates(self, files: list[Path]) -> list[Path]:
        """Look in VOC's image directory, else anywhere below the root, else beside the root."""
        if (self.root / "JPEGImages").is_dir():
            files = _select_under(files, self.root / "JPEGImages")
        if any(map(is_image_file, files)):
            return files
        root = Path(os.path.abspath(self.root))
        siblings = [
            directory
            for directory in sorted(root.parent.glob("*/"))
            if directory.name.lower() in IMAGE_DIRECTORIES
            or (root.name.lower() == "annotations" and find_split_name([directory.name]))
        ]
        if root.parent.name == "labels":
            siblings = [root.parent.with_name("images") / root.name]
        return files + [path for directory in siblings for path in list_data_files(directory)]

    def _add_entries(self, path: Path, files: list[Path]) -> None:
        by_stem = index_by_stem(_select(files, ".xml", ".json", ".csv", *yolo_project.SUFFIXES))
        files = [file for stem in sorted(by_stem) for file in by_stem[stem]]
        blank_files = dict.fromkeys(
            file
            for file in _select(files, ".txt", ".xml", ".json")
            if _is_blank(file) and self._resolve_stem(f"{file.stem}.jpg") in self.images
        )
        label_files = [file for file in files if file not in blank_files]
        # A benchmark's shot files repeat a part of its training labels.
        complete_files = [file for file in label_files if not SHOT_FILE.fullmatch(file.name)]
        if _select(complete_files, ".json"):
            label_files = complete_files
        voc_files = _select(_select_under(label_files, self.root / "Annotations"), ".xml")
        if path.is_file():
            if path.suffix.lower() in yolo_project.SUFFIXES or path.name == "notes.json":
                self._add_yolo_entries(files, path)
            else:
                self._add_document_entries([path])
                self._add_csv_entries([path])
        elif voc_files and any(lists.directory == self.root for lists in self.split_lists):
            # VOC's own directory alone counts, and its thousands of files need no look inside.
            self.entries += map(build_voc_entry, voc_files)
        else:
            self._add_document_entries(label_files)
            self._add_yolo_entries(files, None)
            # A table beside other labels is derived from them, and often out of date.
            if not self.entries:
                self._add_csv_entries(label_files)

        parsed_files = {entry.file for entry in self.entries}
        for file in blank_files:
            if file not in parsed_files:
                self._add_implicit_negative(file, f"{file.stem}.jpg", [])
        self._add_listed_negatives()

    def _add_document_entries(self, files: Sequence[Path]) -> None:
        # VOC first: where two formats agree on an image, the first one counts.
        xml_files = _select(files, ".xml")
        cvat_files = {file for file in xml_files if read_root_tag(file) == cvat_xml.ROOT_TAG}
        self.entries += [build_voc_entry(file) for file in xml_files if file not in cvat_files]
        for file in files:
            try:
                if file in cvat_files:
                    self.entries += cvat_xml.read_cvat_entries(file)
                elif file.suffix.lower() == ".json":
                    self.entries += read_json_entries(file)
            except UserError as error:
                self.problems.append(Problem(str(file), "error", str(error)))

    def _add_csv_entries(self, files: Sequence[Path]) -> None:
        other_tables = []
        for file in _select(files, ".csv"):
            try:
                self.entries += read_csv_entries(file)
            except MissingHeaderError as error:
                other_tables.append(Problem(str(file), "error", str(error)))
            except UserError as error:
                self.problems.append(Problem(str(file), "error", str(error)))
        if not self.entries:
            self.problems += other_tables

    def _add_yolo_entries(self, files: list[Path], given_file: Path | None) -> None:
        class_lists = {file for file in files if yolo_project.is_class_list(file)}
        has_label_lines = {
            file: looks_like_labels(file)
            for file in _select(files, ".txt")
            if file not in class_lists
            and "ImageSets" not in file.parts
            and not COMP_FILE.fullmatch(file.name)
        }
        has_settings = any(file.name == "data.yaml" for file in files)
        if not (any(has_label_lines.values()) or class_lists or has_settings):
            return
        project_files = [file for file in files if file.suffix.lower() not in (".xml", ".csv")]
        project = yolo_project.YoloProject(self.root, project_files, given_file)
        label_files = [
            file
            for file, has_lines in has_label_lines.items()
            if has_lines or self._resolve_stem(f"{file.stem}.jpg") in self.images
        ]
        self._yolo_entries = YoloReader(project, label_files).list_entries()
        self.entries += self._yolo_entries
        self._yolo_splits = project.read_splits(self._pairing)

    def _add_listed_negatives(self) -> None:
        """Ultralytics and CVAT write no file for a listed image that holds no object."""
        if not self._yolo_splits:
            return
        images = filter(None, map(self.find_image_or_none, self._yolo_entries))
        # Without the suffix: a copy of a labelled image in another format is no negative.
        labeled = {image.with_suffix("") for image in images}
        directories = {image.parent for image in labeled}
        warning = "It has no label file, and counts as an image with no objects."
        for image in self._yolo_splits:
            if image.parent in directories and image.with_suffix("") not in labeled:
                self._add_implicit_negative(image, str(image), [warning])

    def _add_implicit_negative(self, file: Path, name: str, warnings: list[str]) -> None:
        entry = Entry(file, name, partial(Annotation, [], warnings=warnings))
        self.implicit_negatives.add(entry)
        self.entries.append(entry)

    def _resolve_stem(self, name: str) -> str:
        """Return the key of `self.images` that `name` spells, if there is one."""
        stem = get_image_stem(name)
        if stem in self.images or not self.images:
            return stem
        unquoted = get_image_stem(unquote(name))
        spellings = [unquoted, UPLOAD_PREFIX.sub("", unquoted)]
        if stem == split_path(name)[-1]:  # it has an unknown suffix, or none
            spellings += [os.path.splitext(spelling)[0] for spelling in spellings]
        return next((spelling for spelling in spellings if spelling in self.images), stem)

    def find_image(self, entry: Entry) -> Path | None:
        """Return the image of `entry`, or None. Raises UserError if it is ambiguous."""
        if entry not in self._paired_images:
            stem = self._resolve_stem(entry.name)
            self._paired_images[entry] = self._pairing.find_image(entry.file, entry.name, stem)
        return self._paired_images[entry]

    def find_image_or_none(self, entry: Entry) -> Path | None:
        """Like `find_image`, with None for an ambiguous image, which reading `entry` reports."""
        try:
            return self.find_image(entry)
        except UserError:
            return None

    def infer_splits(self, entry: Entry) -> set[str]:
        """Return the splits of `entry` without VOC's lists: from YOLO's, its file or its path."""
        image = self.find_image_or_none(entry)
        if image in self._yolo_splits:
            return self._yolo_splits[image]
        if entry.split:
            return {normalize_split(entry.split)}
        names = [entry.file.stem] if entry.shares_file else []
        root_anchor, root_parts = self.root.anchor, self.root.parts
        for path in (entry.file, image):
            # `Path.relative_to` builds a path for each parent, which is slow on many files.
            if path and path.anchor == root_anchor and path.parts[: len(root_parts)] == root_parts:
                names += reversed(path.parts[len(root_parts) : -1])
        split = find_split_name(names)
        return {split} if split else set()


def _select(files: Iterable[Path], *suffixes: str) -> list[Path]:
    return [file for file in files if file.suffix.lower() in suffixes]


def _select_under(files: Iterable[Path], directory: Path) -> list[Path]:
    prefix = os.path.join(directory, "")
    return [file for file in files if str(file).startswith(prefix)]


def _is_blank(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size > MAX_BLANK_BYTES:
        return False
    return is_blank(path.read_bytes())
