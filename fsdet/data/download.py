"""Downloading PASCAL VOC from its official site."""

import hashlib
import logging
import shutil
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from fsdet.data.transfer import LOCK_FILE, PARTIAL_SUFFIX, download_file
from fsdet.data.voc import SplitLists, find_year_directories
from fsdet.utils.errors import UserError
from fsdet.utils.progress import track

logger = logging.getLogger(__name__)

OFFICIAL_SITE = "https://thor.robots.ox.ac.uk/pascal/VOC"


@dataclass(frozen=True)
class Archive:
    """An official tar file, which contains one `split` of one `year`."""

    year: int
    split: str
    name: str
    md5: str


ARCHIVES = (
    Archive(2007, "trainval", "VOCtrainval_06-Nov-2007.tar", "c52e279531787c972589f7e41ab4ae64"),
    Archive(2007, "test", "VOCtest_06-Nov-2007.tar", "b6e924de25625d8de591ea690078ad9f"),
    Archive(2012, "trainval", "VOCtrainval_11-May-2012.tar", "6cd6e144f989b92b3379bac3b3de84fd"),
)


def download_voc(root: Path, archives: Sequence[Archive], site: str = OFFICIAL_SITE) -> None:
    """Download `archives` from `site`, and extract each year atomically to `root`/VOC<year>."""
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / LOCK_FILE):
        for year in sorted({archive.year for archive in archives}):
            year_archives = [archive for archive in archives if archive.year == year]
            existing = {directory.name: directory for directory in find_year_directories(root)}
            directory = existing.get(f"VOC{year}")
            if directory is None:
                directory = root / f"VOC{year}"
                paths = [_fetch_archive(archive, root, site) for archive in year_archives]
                _extract_archives(paths, directory)
            else:
                _check_splits(directory, year_archives)
            logger.info(f"{directory} is ready.")


def _check_splits(directory: Path, archives: Sequence[Archive]) -> None:
    missing = {archive.split for archive in archives} - set(SplitLists(directory).files)
    if missing:
        raise UserError(
            f"{directory} exists, but lacks its {' and '.join(sorted(missing))} list. "
            "Move it away, or choose another directory with --to."
        )


def _fetch_archive(archive: Archive, root: Path, site: str) -> Path:
    """Return the verified file of `archive`. Reuses one in `root`, and resumes a partial one."""
    path = root / archive.name
    if path.exists():
        if not _has_valid_checksum(path, archive):
            raise UserError(f"{path} does not have the official checksum. Delete it and try again.")
        return path
    partial = path.with_suffix(PARTIAL_SUFFIX)
    if not (partial.exists() and _has_valid_checksum(partial, archive)):
        url = download_file(site, f"voc{archive.year}", archive.name, partial)
        if not _has_valid_checksum(partial, archive):
            partial.unlink()
            raise UserError(f"{url} does not have the official checksum. Try another --mirror.")
    return partial


def _has_valid_checksum(path: Path, archive: Archive) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "md5").hexdigest() == archive.md5


def _extract_archives(archives: Sequence[Path], target: Path) -> None:
    staging = target.with_name(f".{target.name}.partial")
    shutil.rmtree(staging, ignore_errors=True)
    for path in archives:
        with tarfile.open(path) as archive:
            members = archive.getmembers()
            try:
                archive.extractall(
                    staging, track(members, "Extracting", len(members)), filter="data"
                )
            except tarfile.TarError as error:
                raise UserError(f"{path} cannot be extracted ({error}). Delete it.") from error
    (staging / "VOCdevkit" / target.name).rename(target)
    shutil.rmtree(staging)
    for path in archives:
        if path.suffix == PARTIAL_SUFFIX:  # keep an archive that the user supplied
            path.unlink()
