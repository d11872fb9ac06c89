"""Detecting changes to a data set's files from their metadata, without opening them."""

import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from fsdet.data.directories import walk_directory
from fsdet.utils.io import PathLike, get_file_version

FileVersion = tuple[int, ...]  # empty for a missing file

# Upper bounds on the resolution of timestamps: a kernel tick, and that of FAT.
FINE_RESOLUTION_SECONDS, COARSE_RESOLUTION_SECONDS = 0.02, 2


def read_version(path: PathLike) -> FileVersion:
    """Return `get_file_version` of `path`, or an empty tuple if it has none."""
    try:
        return get_file_version(path)
    except OSError:
        return ()


def scan_versions(inputs: Sequence[Path], excluded: Path) -> dict[str, FileVersion]:
    """Return the version of each file at or under `inputs`, by its normalized path.

    Directories are listed without a version. Nothing under the directory `excluded` is listed.
    """
    versions: dict[str, FileVersion] = {}
    excluded = excluded.resolve()
    for root in inputs:
        if not root.is_dir():
            versions[os.path.normpath(root)] = read_version(root)
        for parent, names in walk_directory(root):
            if not parent.resolve().is_relative_to(excluded):
                prefix = os.path.join(parent, "")
                versions[prefix] = ()
                for name in names:
                    versions[os.path.normpath(prefix + name)] = read_version(prefix + name)
    return versions


def wait_for_next_timestamp(versions: Iterable[FileVersion]) -> None:
    """Wait until any further write changes `versions`, even on a file system with a coarse clock.

    Otherwise a file could be read between two writes that get the same timestamp.
    """
    newest_ns = max((max(version[-2:]) for version in versions if version), default=0)
    resolution = FINE_RESOLUTION_SECONDS if newest_ns % 10**9 else COARSE_RESOLUTION_SECONDS
    age_seconds = max(time.time() - newest_ns / 1e9, 0)
    time.sleep(max(resolution - age_seconds, 0))
