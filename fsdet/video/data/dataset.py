"""A data set's clips by split, and their verification before training or evaluation."""

import logging
import os
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

from scipy.cluster.hierarchy import DisjointSet

from fsdet.utils.errors import UserError
from fsdet.utils.io import PathLike, compute_json_digest
from fsdet.utils.parallel import map_in_threads
from fsdet.video.data.class_splits import SPLITS, normalize_class_name, read_class_splits
from fsdet.video.data.clips import Clip, verify_clip
from fsdet.video.data.layouts import read_layout

logger = logging.getLogger(__name__)

MAX_LISTED_ERRORS = 50


class ClipDataset:
    """The clips under `directory`.

    `class_splits` is a built-in name or a file, and defaults to the detected data set's splits.
    `name` defaults to the directory's name.
    """

    def __init__(
        self, directory: PathLike, class_splits: str | None = None, name: str = ""
    ) -> None:
        self.directory = Path(directory).expanduser()
        self.name = name or Path(os.path.abspath(self.directory)).name
        layout = read_layout(self.directory)
        self.all_clips = layout.clips
        self.clips_by_split = layout.clips_by_split
        if class_splits and not layout.dataset_name:  # class splits override split directories
            self.clips_by_split = {}
        name_or_path = class_splits or layout.dataset_name
        self.classes_by_split = read_class_splits(str(name_or_path)) if name_or_path else None
        self._logged_splits: set[str] = set()

    @property
    def has_splits(self) -> bool:
        return bool(self.clips_by_split or self.classes_by_split)

    def find_clips(self, split: str) -> list[Clip]:
        """Return the clips of `split`, possibly none.

        In a data set without splits, "val" is empty and any other `split` has all clips.
        """
        if split == "all" or not self.has_splits:
            return [] if split == "val" else self.all_clips
        if split not in SPLITS:
            raise UserError(f"split must be {', '.join(SPLITS)} or all, got {split}.")
        clips = self.clips_by_split.get(split, []) if self.clips_by_split else self.all_clips
        if not self.classes_by_split:
            return clips
        split_classes = set(map(normalize_class_name, self.classes_by_split[split]))
        labels = {
            label for label in list_classes(clips) if normalize_class_name(label) in split_classes
        }
        return [clip for clip in clips if clip.label in labels]

    def require_clips(self, split: str) -> list[Clip]:
        """Return the clips of `split`. Raise if there are none, and log missing classes once."""
        clips = self.find_clips(split)
        if not clips:
            raise UserError(
                f"{self.directory} has no {split} clips. Check its layout and class splits."
            )
        class_count = len(list_classes(clips))
        expected_count = len(self.classes_by_split.get(split, ())) if self.classes_by_split else 0
        if class_count < expected_count and split not in self._logged_splits:
            self._logged_splits.add(split)
            logger.info(f"{self.name} has {class_count} of its {expected_count} {split} classes.")
        return clips


def parse_base_directories(base: PathLike | Sequence[PathLike]) -> list[Path]:
    """Return `base`, which is one path or several, as a list of expanded paths."""
    paths = [base] if isinstance(base, str | os.PathLike) else base
    if not paths:
        raise UserError("base must name at least one data set directory.")
    return [Path(path).expanduser() for path in paths]


def list_classes(clips: Sequence[Clip]) -> list[str]:
    """Return the sorted unique labels of `clips`."""
    return sorted({clip.label for clip in clips})


@dataclass(frozen=True)
class VerifiedClips:
    """Readable clips, with the content digest of each."""

    clips: Sequence[Clip]
    digests: Sequence[str]

    def compute_digest(self) -> str:
        """Return a digest of the names and contents of all clips."""
        names = [clip.name for clip in self.clips]
        return compute_json_digest(list(zip(names, self.digests, strict=True)))

    def select_classes(self, classes: Container[str]) -> "VerifiedClips":
        """Return the clips whose label is in `classes`."""
        indices = [index for index, clip in enumerate(self.clips) if clip.label in classes]
        clips = [self.clips[index] for index in indices]
        return VerifiedClips(clips, [self.digests[index] for index in indices])

    def compute_group_ids(self, *, by_source: bool) -> list[Hashable]:
        """Return an ID per clip, shared by duplicates and, if `by_source`, by one video's clips."""
        sources = [clip.source for clip in self.clips]
        groups = DisjointSet([*self.digests, *sources])
        for source, digest in zip(sources, self.digests, strict=True):
            if by_source and source:
                groups.merge(digest, source)
        return [groups[digest] for digest in self.digests]


def concatenate_clips(subsets: Sequence[VerifiedClips]) -> VerifiedClips:
    """Return the clips of all `subsets`, in order."""
    clips = [clip for subset in subsets for clip in subset.clips]
    return VerifiedClips(clips, [digest for subset in subsets for digest in subset.digests])


class ClipVerifier:
    """Verifies each clip once, and caches its digest.

    Training sets `decode_all_images`, since it may sample any image of a frame directory.
    """

    def __init__(self, *, decode_all_images: bool) -> None:
        self.decode_all_images = decode_all_images
        self.digests: dict[Path, str] = {}

    def verify(self, clips: Sequence[Clip]) -> VerifiedClips:
        """Return `clips` with their digests, or raise one error that lists the unreadable ones."""
        paths = list(dict.fromkeys(clip.path for clip in clips if clip.path not in self.digests))
        results = map_in_threads(self._try_verify, paths, "Checking clips")
        errors = [error for error in results if error]
        if errors:
            lines = [f"{len(errors)} of the clips cannot be read:", *errors[:MAX_LISTED_ERRORS]]
            raise UserError("\n".join(lines))
        return VerifiedClips(clips, [self.digests[clip.path] for clip in clips])

    def _try_verify(self, path: Path) -> str:
        """Cache the digest of `path`. Return the error message, which is empty on success."""
        try:
            self.digests[path] = verify_clip(path, decode_all_images=self.decode_all_images)
        except (UserError, OSError) as error:
            return str(error)
        return ""
