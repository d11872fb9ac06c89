"""The directory layouts of MS-COCO: that of TFA and DeFRCN, and the official 2014 and 2017 ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fsdet.data.benchmarks.label_file import LabelFile
from fsdet.data.checks import decode_images
from fsdet.data.duplicates import describe_leak, find_leaks
from fsdet.data.formats.dataset import Dataset
from fsdet.data.formats.split_names import normalize_split
from fsdet.utils.errors import UserError

YEARS = (2017, 2014)  # in order of preference, since only 2017 has a test set of 5,000 images
FEW_SHOT_TRAINING_FILE, FEW_SHOT_TEST_FILE = "trainvalno5k.json", "5k.json"


@dataclass(frozen=True)
class CocoLayout:
    name: str  # of the training data, in results
    training: LabelFile
    test: LabelFile


def find_shot_directory(root: Path) -> Path:
    """Return the path of `cocosplit`: in `root`, or beside it if `root` is the `coco` directory."""
    is_coco_directory = any((root / name).is_dir() for name in ("trainval2014", "val2014"))
    beside = root.absolute().parent / "cocosplit"
    return beside if is_coco_directory and beside.is_dir() else root / "cocosplit"


def find_coco_layout(
    root: Path, shot_directory: Path, years: Sequence[int] | None = None
) -> CocoLayout:
    """Return the label files of the COCO in `root` or `root`/coco, of one of `years`.

    The few-shot split in `shot_directory`/datasplit comes before the official files.
    """
    coco = root / "coco" if (root / "coco").is_dir() else root
    years = [year for year in YEARS if not years or year in years]
    training_path = shot_directory / "datasplit" / FEW_SHOT_TRAINING_FILE
    if training_path.is_file() and 2014 in years:
        # trainval2014 is a copy of the other two.
        names = ["trainval2014"] if (coco / "trainval2014").is_dir() else ["train2014", "val2014"]
        test_names = ["val2014"] if _find_images(coco, ["val2014"]) else names
        return CocoLayout(
            "COCO 2014 trainvalno5k",
            LabelFile(training_path, _find_images(coco, names)),
            LabelFile(training_path.with_name(FEW_SHOT_TEST_FILE), _find_images(coco, test_names)),
        )
    for year in years:
        training, test = (
            LabelFile(coco / "annotations" / f"instances_{split}.json", _find_images(coco, [split]))
            for split in (f"train{year}", f"val{year}")
        )
        if training.path.is_file():
            return CocoLayout(f"COCO train{year}", training, test)
    raise UserError(
        f"{root} contains no COCO: neither {training_path} nor "
        f"{coco / 'annotations' / 'instances_trainYEAR.json'} exists for the years {years}. Run "
        f"`fsdet download coco --to {root}`, or set data.root to the directory that contains it."
    )


def _find_images(coco: Path, names: Sequence[str]) -> tuple[Path, ...]:
    """Return the image directories `names` that exist, in `coco` or as in Ultralytics' copy."""
    candidates = (parent / name for parent in (coco, coco / "images") for name in names)
    return tuple(directory for directory in candidates if directory.is_dir())


def check_few_shot_coco(root: Path, split: str | None, label_orientation: str) -> Dataset | None:
    """Return what `check_dataset` would for TFA's layout at `root`, or None for another layout.

    That layout holds each val2014 image twice, and the official splits beside its own.
    """
    shot_directory = find_shot_directory(root)
    if not (shot_directory / "datasplit" / FEW_SHOT_TRAINING_FILE).is_file():
        return None
    if split is not None and normalize_split(split) not in ("train", "trainval", "test"):
        raise UserError(f"{root} has no split {split}. Its splits: test, trainval.")
    layout = find_coco_layout(root, shot_directory)
    test = decode_images(layout.test.read(label_orientation))
    if split is not None and normalize_split(split) == "test":
        return test
    training = decode_images(layout.training.read(label_orientation))
    leaks = find_leaks(training.samples, test.samples)
    training.problems += [describe_leak(*pair, is_official=True) for pair in leaks.items()]
    return training if split else training + test
