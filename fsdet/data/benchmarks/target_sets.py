"""The layouts of CD-FSOD, RF100-VL and ODinW, whose sets have given shots and no base class."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from fsdet.data.benchmarks.label_file import LabelFile
from fsdet.structures.samples import Sample
from fsdet.utils.errors import UserError

MAX_NESTING = 2  # ODinW has sets such as AerialMaritimeDrone/large

# Where a set's directory may hold each file. The first path that exists counts.
LAYOUTS = {
    "cdfsod": {
        "train": ["annotations/train.json"],
        "validation": [],
        "test": ["annotations/test.json"],
        "shots": ["annotations/{shots}_shot.json"],
    },
    "rf100vl": {
        "train": ["train/_annotations.coco.json"],
        "validation": ["valid/_annotations.coco.json"],
        "test": ["test/_annotations.coco.json"],
        "shots": ["train/_annotations.coco.json"],
    },
    "odinw": {
        "train": [
            "train/annotations_without_background.json",
            "train/_annotations.coco.json",
            "train_annotations_without_background.json",
        ],
        "validation": [
            "valid/annotations_without_background.json",
            "valid/_annotations.coco.json",
            "val_annotations_without_background.json",
        ],
        "test": [
            "test/annotations_without_background.json",
            "test/_annotations.coco.json",
            "test_annotations_without_background.json",
        ],
        "shots": [
            "train/fewshot_train_shot{shots}_seed{seed}.json",
            "fewshot_train_shot{shots}_seed{seed}.json",
        ],
    },
}


@dataclass(frozen=True)
class TargetSet:
    """The set in `directory`, in the layout of `benchmark`."""

    benchmark: str
    directory: Path

    def find_file(self, role: str, shots: int = 0, seed: int = 0) -> LabelFile | None:
        """Return the file of `role`: train, validation, test or shots. None if there is none."""
        if self._is_tested_on_validation and role in ("validation", "test"):
            return None if role == "validation" else self._find_listed("validation", shots, seed)
        return self._find_listed(role, shots, seed)

    def require_file(self, role: str, shots: int = 0, seed: int = 0) -> LabelFile:
        """Return `find_file`, or raise UserError."""
        label_file = self.find_file(role, shots, seed)
        if label_file is None:
            path = self._list_paths(role, shots, seed)[0]
            remedy = ", choose other shots or another seed, or set shot_source=drawn"
            raise UserError(f"{path} does not exist. Add it{remedy if role == 'shots' else ''}.")
        return label_file

    def check_shot_count(self, samples: Sequence[Sample], shot_count: int) -> None:
        """Raise UserError if `samples` come from a file that is not named by K, and has another."""
        if "{shots}" in LAYOUTS[self.benchmark]["shots"][0]:
            return
        typical_count = median(Counter(name for s in samples for name in s.labels).values())
        if typical_count > 2 * shot_count:
            raise UserError(
                f"The training split of {self.directory} has about {typical_count:.0f} boxes a "
                f"class, but shots={shot_count}. The few-shot package of RF100-VL has 10. Use that "
                "package with shots=10, or set shot_source=drawn."
            )

    @property
    def exists(self) -> bool:
        """Whether `directory` has the labels of some split."""
        return any(self.find_file(role) for role in ("train", "validation", "test"))

    @property
    def _is_tested_on_validation(self) -> bool:
        """ODinW's PascalVOC has no test labels."""
        return self.benchmark == "odinw" and not self._find_listed("test", 0, 0)

    def _list_paths(self, role: str, shots: int, seed: int) -> list[Path]:
        patterns = LAYOUTS[self.benchmark][role]
        return [self.directory / pattern.format(shots=shots, seed=seed) for pattern in patterns]

    def _find_listed(self, role: str, shots: int, seed: int) -> LabelFile | None:
        path = next(filter(Path.is_file, self._list_paths(role, shots, seed)), None)
        if path is None:
            return None
        if path.parent != self.directory / "annotations":
            return LabelFile(path, (path.parent,))
        images = self.directory / ("test" if role == "test" else "train")
        return LabelFile(path, (images if images.is_dir() else self.directory,))


def list_target_sets(benchmark: str, root: Path) -> list[str]:
    """Return the sets of `benchmark` under `root`, as relative paths. Raise UserError if none."""
    names = _list_nested_sets(benchmark, root, MAX_NESTING)
    if not names:
        raise UserError(
            f"{root} contains no {benchmark} set, such as NAME/{LAYOUTS[benchmark]['test'][0]}. "
            "Set data.root to the directory that contains the sets."
        )
    return names


def find_target_set(benchmark: str, root: Path, name: str | None) -> TargetSet:
    """Return the set `name` of `benchmark` under `root`, or the only set nested in that one."""
    if name is not None:
        if TargetSet(benchmark, root / name).exists:
            return TargetSet(benchmark, root / name)
        nested = _list_nested_sets(benchmark, root / name, MAX_NESTING - 1)
        if len(nested) == 1:
            return TargetSet(benchmark, root / name / nested[0])
    problem = "The config names no set" if name is None else f"{root} has no single set {name}"
    names = ", ".join(list_target_sets(benchmark, root))
    raise UserError(f"{problem}. Set dataset= to one of: {names}.")


def _list_nested_sets(benchmark: str, parent: Path, depth: int) -> list[str]:
    names = []
    for directory in sorted(parent.glob("[!.]*/")) if depth else ():
        if TargetSet(benchmark, directory).exists:
            names.append(directory.name)
        else:
            nested = _list_nested_sets(benchmark, directory, depth - 1)
            names += [f"{directory.name}/{name}" for name in nested]
    return names
