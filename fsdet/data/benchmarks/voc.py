"""The training and test splits of PASCAL VOC's years, or of a custom data set."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fsdet.data.checks import get_split_roles
from fsdet.data.formats.annotations import DatasetReader
from fsdet.data.formats.dataset import Dataset, LabelSource
from fsdet.data.formats.yolo_project import is_inner_directory
from fsdet.data.voc import find_year_directories
from fsdet.utils.errors import UserError


@dataclass(frozen=True)
class VocLayout:
    """The paths of a data set's splits. No label is read until a split is requested."""

    root: Path
    training_paths: list[Path]
    test_path: Path
    label_orientation: str
    reader: DatasetReader | None
    _sources: dict[Path, LabelSource] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """The directory names of the training data, such as VOC2007."""
        return [Path(os.path.abspath(path)).name for path in self.training_paths]

    @property
    def is_closed(self) -> bool:
        """Whether all label files lie under the splits' paths. A plugin may read any file."""
        return self.reader is None and all(
            path.is_dir() and not is_inner_directory(Path(os.path.abspath(path)))
            for path in (*self.training_paths, self.test_path)
        )

    def read_trainval(self) -> Dataset:
        """Return the training and validation splits of all `training_paths`."""
        sources = map(self._open_source, self.training_paths)
        return sum(map(_read_trainval, sources), Dataset())

    def read_test(self, is_required: bool) -> Dataset:
        """Return the test split. Unless it `is_required`, a missing one is empty."""
        source = self._open_source(self.test_path)
        split_name = get_split_roles(source)[1]
        if not split_name and not is_required:
            return Dataset()
        dataset = source.read(split_name or "test")
        if split_name == "val":
            note = f"{source.path} has no test split, so its validation split is the test set."
            dataset.notes.append(note)
        return dataset

    def _open_source(self, path: Path) -> LabelSource:
        if path not in self._sources:
            source = LabelSource(path, self.label_orientation, self.reader)
            if path == self.root and source.is_empty:
                raise UserError(_describe_missing_year(path, 2007))
            self._sources[path] = source
        return self._sources[path]


def find_voc_layout(
    root: Path, years: Sequence[int] | None, label_orientation: str, reader: DatasetReader | None
) -> VocLayout:
    """Return VOC's `years` in `root`, by default all, or else the custom data set at `root`."""
    year_directories = find_year_directories(root)
    if not year_directories and root.exists():
        return VocLayout(root, [root], root, label_orientation, reader)
    directory_names = {directory.name for directory in year_directories}
    for year in {2007, *(years or ())}:
        if f"VOC{year}" not in directory_names:
            raise UserError(_describe_missing_year(root, year))
    year_names = {f"VOC{year}" for year in years or ()}
    training_paths = [path for path in year_directories if path.name in year_names]
    return VocLayout(
        root, training_paths or year_directories, year_directories[0], label_orientation, reader
    )


def _describe_missing_year(root: Path, year: int) -> str:
    return (
        f"{root} contains no VOC{year}. Run `fsdet download voc --to {root}`, or set "
        "data.root to the directory that contains it, or to a custom data set."
    )


def _read_trainval(source: LabelSource) -> Dataset:
    split_names = get_split_roles(source)[0] or ["train"]
    dataset = sum(map(source.read, split_names), Dataset())
    # Some images may be in both train and val.
    samples_by_path = {sample.path: sample for sample in dataset.samples}
    return Dataset(list(samples_by_path.values()), list(dict.fromkeys(dataset.problems)))
