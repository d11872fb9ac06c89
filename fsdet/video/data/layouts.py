"""Parsers for the directory layouts of the supported video data sets."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from fsdet.data.directories import walk_directory
from fsdet.data.formats.split_names import normalize_split
from fsdet.data.names import normalize_name, split_path
from fsdet.data.video_io import is_video
from fsdet.utils.errors import UserError
from fsdet.utils.io import read_json, read_lines
from fsdet.video.data.class_splits import SPLITS, identify_dataset, load_builtin_splits
from fsdet.video.data.clips import Clip, is_image

logger = logging.getLogger(__name__)

# Captures a clip's source video from its name: group 1 in UCF101, and group 2 in HMDB51.
SOURCE_PATTERN = re.compile(
    r"(v_.+_g\d\d)_c\d\d|(.+)_[fhlu]_[cn]m_np\d+_[a-z]{2}_(?:goo|med|bad)_\d+"
)
LABEL_FILE_PATTERNS = {
    "ssv2_full": (r"(.*-)?train\.json", r"(.*-)?validation\.json"),
    "diving48": (r"diving48_v2_train\.json", r"diving48_v2_test\.json"),
    "rocog_v2": (r"real_air_train\.txt", r"real_air_test\.txt"),
}
LAYOUT_HINT = (
    "Expected CLASS/CLIP for two or more classes, where CLIP is a video or a frame directory."
)

LabelEntry = tuple[str, str, str | None]  # a clip's name, class and source video
LabelParser = Callable[[Path], Iterator[LabelEntry]]


class Layout(NamedTuple):
    """The parsed content of a data set directory."""

    clips: list[Clip]
    clips_by_split: Mapping[str, list[Clip]]  # empty unless the directory itself defines splits
    dataset_name: str | None  # a key of `load_builtin_splits`


class DirectoryIndex:
    """The videos, frame directories and candidate label files at any depth under `directory`."""

    def __init__(self, directory: Path) -> None:
        if not directory.is_dir():
            raise UserError(
                f"{directory} is not a directory. Pass a data set or a directory of classes."
            )
        self.directory = directory
        self.videos: list[Path] = []
        self.label_files: list[Path] = []
        image_directories = []
        for parent, names in walk_directory(directory):
            self.videos += [parent / name for name in names if is_video(name)]
            self.label_files += [
                parent / name for name in names if name.lower().endswith((".json", ".txt"))
            ]
            if any(map(is_image, names)):
                image_directories.append(parent)
        # Images next to clips are thumbnails, and frames next to their video duplicate it.
        excluded = {parent for path in self.videos + image_directories for parent in path.parents}
        excluded |= {path.with_suffix("") for path in self.videos} | {directory}
        self.frame_directories = [path for path in image_directories if path not in excluded]

    def find_label_files(self, dataset_name: str) -> list[Path]:
        """Return both label files of `dataset_name`, or an empty list if either is missing."""
        files = []
        for pattern in LABEL_FILE_PATTERNS[dataset_name]:
            matches = [
                path for path in self.label_files if re.fullmatch(pattern, path.name.lower())
            ]
            if not matches:
                return []
            files.append(matches[0])
        if dataset_name == "ssv2_full" and not _is_ssv2_label_file(files[0]):
            return []
        return files

    def resolve_clips(self, entries: Iterable[LabelEntry], label_file: Path) -> list[Clip]:
        """Return the clips for the `entries` of `label_file`, preferring a video to its frames."""
        paths_by_stem = defaultdict(list)
        for path in self.videos + self.frame_directories:
            paths_by_stem[path.stem if is_video(path.name) else path.name].append(path)
        clips, missing_names = [], []
        for name, label, source in entries:
            *parent_names, stem = split_path(name)
            for path in paths_by_stem[stem]:
                if list(path.parts[-1 - len(parent_names) : -1]) == parent_names:
                    clips.append(Clip(path, label, source))
                    break
            else:
                missing_names.append(name)
        if missing_names:
            logger.info(
                f"{len(missing_names):,} clips of {label_file} are missing, "
                f"such as {missing_names[0]}."
            )
        return clips


def contains_clips(index: DirectoryIndex) -> bool:
    """Return whether `index` lists clips, and not image directories such as train/images."""
    clip_counts = Counter(
        path.parent for path in index.frame_directories if normalize_split(path.name) not in SPLITS
    )
    class_directories = [
        path
        for path, clip_count in clip_counts.items()
        if clip_count > 1 and normalize_split(path.name) not in SPLITS
    ]
    if index.videos or len(class_directories) > 1:
        return True
    return any(index.find_label_files(name) for name in LABEL_FILE_PATTERNS)


def read_layout(directory: Path) -> Layout:
    """Parse `directory` by its label files if it has any, and else as class directories."""
    index = DirectoryIndex(directory)
    parsers = {"ssv2_full": _parse_ssv2, "diving48": _parse_diving48, "rocog_v2": _parse_rocog}
    for dataset_name, parse in parsers.items():
        files = index.find_label_files(dataset_name)
        if not files:
            continue
        train_clips, held_out_clips = (_read_label_file(index, file, parse) for file in files)
        clips_by_split = {}
        if dataset_name == "ssv2_full":
            # The few-shot val and test clips of SSv2 all come from its validation set.
            clips_by_split = {"train": train_clips, "val": held_out_clips, "test": held_out_clips}
        return Layout(train_clips + held_out_clips, clips_by_split, dataset_name)
    return _read_class_directories(index)


def _read_label_file(index: DirectoryIndex, file: Path, parse: LabelParser) -> list[Clip]:
    try:
        entries = list(parse(file))
        if not entries:
            raise ValueError("it lists no clip")
        return index.resolve_clips(entries, file)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{file} is malformed ({error!r}). Restore the original file.") from error


def _is_ssv2_label_file(file: Path) -> bool:
    """Check the content, since train.json and validation.json are common file names."""
    with file.open("rb") as stream:
        return b'"template"' in stream.read(4096)


def _parse_ssv2(file: Path) -> Iterator[LabelEntry]:
    for entry in read_json(file):
        yield str(entry["id"]), re.sub(r"[\[\]]", "", entry["template"]), None


def _parse_diving48(file: Path) -> Iterator[LabelEntry]:
    labels = dict(enumerate(load_builtin_splits()["diving48"]["labels"]))
    for entry in read_json(file):
        yield entry["vid_name"], labels[entry["label"]], entry["vid_name"].rpartition("_")[0]


def _parse_rocog(file: Path) -> Iterator[LabelEntry]:
    labels = dict(enumerate(load_builtin_splits()["rocog_v2"]["test"]))
    for line in read_lines(file):
        name, class_index = line.rsplit(maxsplit=1)
        yield name.removesuffix(".mp4"), labels[int(class_index)], None


def _list_parent_names(index: DirectoryIndex) -> dict[Path, list[str]]:
    """Return the directory names above each clip, without the prefix that all clips share."""
    parent_names = {}
    for path in sorted(index.videos + index.frame_directories):
        parts = path.relative_to(index.directory).parts[:-1]
        # groupby collapses CLASS/CLASS/CLIP, as extracted archives have it.
        parent_names[path] = [normalize_name(name) for name, _ in groupby(parts)]
    while True:
        parent_names = {
            path: names for path, names in parent_names.items() if names or is_video(path.name)
        }
        top_level_names = {tuple(names[:1]) for names in parent_names.values()}
        if len(top_level_names) != 1 or not all(parent_names.values()):
            return parent_names
        parent_names = {path: names[1:] for path, names in parent_names.items()}


def _read_class_directories(index: DirectoryIndex) -> Layout:
    """Parse CLASS/CLIP or SPLIT/CLASS/CLIP, under any common parent directories."""
    parent_names = _list_parent_names(index)
    if not parent_names:
        raise UserError(f"{index.directory} contains no clips. {LAYOUT_HINT}")
    clips_by_split = defaultdict(list)  # the key is "" for a clip outside any split directory
    for path, names in parent_names.items():
        split = normalize_split(names[0]) if names else ""
        if split not in SPLITS:
            split = ""
        expected_depth = 2 if split else 1
        if len(names) != expected_depth:
            raise UserError(f"The class of {path} is ambiguous. {LAYOUT_HINT}")
        match = SOURCE_PATTERN.fullmatch(path.stem)
        source = (match[1] or match[2]) if match else None
        clips_by_split[split].append(Clip(path, names[-1], source))
    if "" in clips_by_split and len(clips_by_split) > 1:
        path = clips_by_split[""][0].path
        raise UserError(f"{path} is not in a split directory, but other clips are. {LAYOUT_HINT}")
    clips = [clip for split_clips in clips_by_split.values() for clip in split_clips]
    dataset_name = identify_dataset({clip.label for clip in clips})
    if dataset_name or "" in clips_by_split:
        return Layout(clips, {}, dataset_name)
    return Layout(clips, dict(clips_by_split), None)
