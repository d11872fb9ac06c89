"""Which entries of a directory belong to which split."""

from collections import defaultdict
from functools import cached_property
from pathlib import Path

from fsdet.data.formats.annotations import Entry
from fsdet.data.formats.discovery import LabelDirectory
from fsdet.data.formats.split_names import normalize_split
from fsdet.data.names import get_image_stem
from fsdet.structures.samples import Problem


class SplitIndex:
    """The splits of `directory`: by VOC's lists where they apply, and otherwise inferred."""

    def __init__(self, directory: LabelDirectory) -> None:
        self.directory = directory

    @cached_property
    def names(self) -> list[str]:
        """The splits, without those that only repeat the training split."""
        return [name for name in self._all_names if name not in self._duplicate_splits]

    @property
    def problems(self) -> list[Problem]:
        """The warning about splits that repeat the training split, if there are any."""
        if not self._duplicate_splits:
            return []
        names = " and ".join(self._duplicate_splits)
        message = f"train and {names} name the same images, so there is no {names} split."
        return [Problem(str(self.directory.root), "warning", message)]

    def select_entries(self, split: str) -> tuple[list[Entry], list[Problem]]:
        """Return the entries of `split` in listed order, and an error for each missing one."""
        entries, problems = [], []
        for lists in self.directory.split_lists:
            entries_by_stem = self._listable_entries[lists.directory]
            for stem, list_file in lists.read_stems(split).items():
                if stem in entries_by_stem:
                    entries += entries_by_stem[stem]
                else:
                    message = (
                        f"It lists {stem}, which has no label. Add the label or remove the line."
                    )
                    problems.append(Problem(str(list_file), "error", message))
        return entries + self._inferred_entries.get(split, []), problems

    @cached_property
    def _all_names(self) -> list[str]:
        listed = [name for lists in self.directory.split_lists for name in lists.files]
        return list(dict.fromkeys([*listed, *self._inferred_entries]))

    @cached_property
    def _duplicate_splits(self) -> list[str]:
        names = {normalize_split(name): name for name in self._all_names}
        if "train" not in names:
            return []
        training = set(self.select_entries(names["train"])[0])
        others = [names[split] for split in ("val", "test") if split in names]
        return [
            name for name in others if training and set(self.select_entries(name)[0]) == training
        ]

    @cached_property
    def _listable_entries(self) -> dict[Path, dict[str, list[Entry]]]:
        """For each directory with VOC's lists, the entries in it by their image's stem."""
        by_directory: dict[Path, dict[str, list[Entry]]] = {}
        for lists in self.directory.split_lists:
            by_stem = by_directory[lists.directory] = defaultdict(list)
            is_root = lists.directory == self.directory.root
            for entry in self.directory.entries:
                if is_root or entry.file.is_relative_to(lists.directory):
                    by_stem[get_image_stem(entry.name)].append(entry)
        return by_directory

    @cached_property
    def _inferred_entries(self) -> dict[str, list[Entry]]:
        listable = {
            entry
            for by_stem in self._listable_entries.values()
            for entries in by_stem.values()
            for entry in entries
        }
        by_split = defaultdict(list)
        for entry in self.directory.entries:
            if entry not in listable:
                for name in sorted(self.directory.infer_splits(entry)):
                    by_split[name].append(entry)
        return by_split
