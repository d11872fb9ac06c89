"""The files around YOLO's labels, which name the classes and list the splits' images."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import yaml

from fsdet.data.formats.pairing import ImagePairing
from fsdet.data.formats.split_names import STANDARD_SPLITS, normalize_split
from fsdet.data.names import get_image_stem, normalize_class_name, split_path
from fsdet.structures.samples import Problem
from fsdet.utils.errors import UserError
from fsdet.utils.io import check_file_size, read_json, read_lines, read_text

YAML_SUFFIXES = {".yaml", ".yml"}
SUFFIXES = {".txt", ".names", ".labels", *YAML_SUFFIXES}
PRIMARY_LIST, LABEL_STUDIO_LIST = "classes.txt", "notes.json"
LIST_NAMES = {PRIMARY_LIST, "labels.txt", "names.txt"}
MAX_SETTINGS_BYTES = 2**20


@dataclass(frozen=True)
class ClassList:
    file: Path | None  # with none, a class's index is its name
    names: Mapping[str, str]  # by index
    task: str | None = None  # Ultralytics', such as "pose", if the file states it
    problems: Sequence[Problem] = ()

    def get_name(self, class_index: float) -> str | None:
        """Return the name at `class_index`, or None if there is none."""
        if class_index < 0 or class_index % 1:
            return None
        key = str(int(class_index))
        return self.names.get(key) if self.file else key


def is_inner_directory(directory: Path) -> bool:
    """Return whether the name of `directory` implies that its parent is part of the data set."""
    return directory.name == "labels" or normalize_split(directory.name) in STANDARD_SPLITS


def is_class_list(path: Path) -> bool:
    """Return whether the name of `path` is that of a text file with one class a line."""
    return path.name.lower() in LIST_NAMES or path.suffix.lower() in (".names", ".labels")


class YoloProject:
    """The class lists and splits among `files`, which lie under `root`.

    `given_file` is the one that the user named, if any. It overrules the other class lists.
    """

    def __init__(self, root: Path, files: Sequence[Path], given_file: Path | None = None) -> None:
        self.files, self.given_file = files, given_file
        # From train/labels up to data.yaml, but never out of the data set.
        self.outer_files: list[Path] = []
        directory = Path(os.path.abspath(root))
        while is_inner_directory(directory):
            directory = directory.parent
            self.outer_files += sorted(path for path in directory.glob("[!.]*.*") if path.is_file())
        self._get_settings = cache(self._read_settings)
        self.get_class_list = cache(self._resolve_class_list)

    def _read_settings(self, path: Path) -> dict[str, Any]:
        """Return Ultralytics' description of a data set, or nothing for any other file."""
        if path.suffix.lower() not in YAML_SUFFIXES:
            return {}
        given = self.given_file
        if given and given.suffix.lower() in YAML_SUFFIXES and path != given:
            return {}
        if path.name == "data.yaml" and not path.stat().st_size:
            raise UserError(f"{path} is empty, so the classes have no names. Export it again.")
        if path.stat().st_size > MAX_SETTINGS_BYTES or b"names" not in path.read_bytes():
            return {}
        try:
            # As strings throughout, since a class may be named "no".
            settings = yaml.load(read_text(path), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise UserError(f"{path} is not valid YAML ({error}). Correct it.") from error
        return settings if isinstance(settings, dict) and "names" in settings else {}

    @cached_property
    def _class_lists(self) -> list[ClassList]:
        for files in (self.files, self.outer_files):
            class_lists = [class_list for path in files if (class_list := self._read_list(path))]
            if class_lists:
                return class_lists
        return []

    def _read_list(self, path: Path) -> ClassList | None:
        settings = self._get_settings(path)
        if settings:
            names = settings["names"]
        elif is_class_list(path):
            check_file_size(path, MAX_SETTINGS_BYTES)
            names = read_text(path).splitlines()
        elif path.name == LABEL_STUDIO_LIST and (categories := _read_categories(path)):
            names = categories
        else:
            return None
        names = dict(enumerate(names)) if isinstance(names, list) else names
        if not isinstance(names, dict) or not all(isinstance(n, str) for n in names.values()):
            raise UserError(f"names in {path} is no list of classes. Write names: [cat, dog].")
        by_index = {
            str(index): normalize_class_name(name) for index, name in names.items() if name.strip()
        }
        task = "pose" if "kpt_shape" in settings else settings.get("task")
        return ClassList(path, by_index, task if task in ("pose", "segment", "obb") else None)

    def _resolve_class_list(self, directory: Path) -> ClassList:
        """Return the class names of the labels in `directory`, from the lists in and above it."""
        directory = Path(os.path.abspath(directory))
        class_lists = [
            class_list
            for class_list in self._class_lists
            if class_list.file
            and (
                class_list.file == self.given_file
                or directory.is_relative_to(os.path.abspath(class_list.file.parent))
            )
        ] or self._class_lists
        if not class_lists:
            return ClassList(None, {})

        deciding = max(class_lists, key=lambda item: (self._rank_list(item), len(item.names)))
        problems = []
        merged_names = dict(deciding.names)
        for other in class_lists:
            conflicts = [
                index
                for index, name in other.names.items()
                if deciding.names.get(index, name) != name
            ]
            if not conflicts:
                merged_names |= other.names  # labelImg's list may lack the last classes
                continue
            index = conflicts[0]
            conflict = (
                f"Class {index} is {other.names[index]} in {other.file}, but "
                f"{deciding.names[index]} in {deciding.file}"
            )
            if self._rank_list(other) == self._rank_list(deciding):
                raise UserError(f"{conflict}. Remove the list that is out of date.")
            message = f"{conflict}, which decides. Remove the list that is out of date."
            problems.append(Problem(str(other.file), "warning", message))
        task = next((item.task for item in class_lists if item.task), None)
        return replace(deciding, names=merged_names, task=task, problems=problems)

    def _rank_list(self, class_list: ClassList) -> int:
        """Of two lists that disagree, the one with the higher rank decides."""
        if class_list.file == self.given_file:
            return 3
        name = class_list.file.name.lower() if class_list.file else ""
        return {PRIMARY_LIST: 2, LABEL_STUDIO_LIST: 0}.get(name, 1)

    def read_splits(self, pairing: ImagePairing) -> dict[Path, set[str]]:
        """Return the splits of each image that data.yaml or a list such as train.txt names."""
        sources = []
        for path in self.files:
            for split, value in self._get_settings(path).items():
                if normalize_split(split) in STANDARD_SPLITS:
                    texts = value if isinstance(value, list) else [value]
                    found = (_relocate(t, path.parent) for t in texts if isinstance(t, str))
                    sources += [(split, source) for source in found if source]
        if not sources:
            sources = [
                (path.stem, path)
                for path in self.files
                if normalize_split(path.stem) in STANDARD_SPLITS and path.stem not in pairing.images
            ]
        splits_by_image = defaultdict(set)
        for split, source in sources:
            for image in _list_images(source, pairing):
                splits_by_image[image].add(normalize_split(split))
        return splits_by_image


def _read_categories(path: Path) -> dict[str, str]:
    """Return the names in Label Studio's notes.json by index, or nothing for other content."""
    with suppress(UserError, LookupError, TypeError):
        return {str(item["id"]): str(item["name"]) for item in read_json(path)["categories"]}
    return {}


def _relocate(text: str, directory: Path) -> Path | None:
    """Return the longest end of the path `text`, from any machine, that is in `directory`."""
    parts = [part for part in split_path(text) if part not in ("", ".", "..")]
    for start in range(len(parts)):
        # A last part such as `images` alone would be every split's.
        is_specific = start == 0 or any(
            normalize_split(Path(part).stem) in STANDARD_SPLITS for part in parts[start:]
        )
        path = directory.joinpath(*parts[start:])
        if is_specific and os.path.exists(path):
            return path
    return None


def _list_images(source: Path, pairing: ImagePairing) -> Iterator[Path]:
    if source.is_dir():
        for paths in pairing.images.values():
            yield from (path for path in paths if path.parts[: len(source.parts)] == source.parts)
    elif source.suffix.lower() == ".txt":
        for line in read_lines(source):
            if image := pairing.find_image(source, line, get_image_stem(line)):
                yield image
