"""Downloading MS-COCO. No checksums are pinned, so the CRCs in its zip files detect damage."""

import logging
import shutil
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from fsdet.data.names import split_path
from fsdet.data.transfer import LOCK_FILE, PARTIAL_SUFFIX, download_file
from fsdet.utils.errors import UserError
from fsdet.utils.progress import track

logger = logging.getLogger(__name__)

# The bucket behind images.cocodataset.org, whose TLS certificate does not match that host name.
OFFICIAL_SITE = "https://s3.amazonaws.com/images.cocodataset.org"
DEFAULT_YEAR = 2014  # that of the few-shot protocol
SHOT_FILES_NOTE = (
    "The published few-shot split and shots (cocosplit) are not part of this download. TFA hosts "
    "them at http://dl.yf.io/fs-det/datasets/cocosplit/, and DeFRCN's README links to a copy. "
    "Put them into {directory}. Without them, a run uses COCO's own splits and samples its shots."
)


@dataclass(frozen=True)
class Archive:
    """An official zip file, and the files or directories in it that are extracted."""

    subdirectory: str  # on the official site
    name: str
    outputs: tuple[str, ...]


def list_archives(year: int) -> list[Archive]:
    """Return the archives of `year`, the smallest first."""
    splits = (f"val{year}", f"train{year}")
    label_files = tuple(f"annotations/instances_{split}.json" for split in splits)
    return [
        Archive("annotations", f"annotations_trainval{year}.zip", label_files),
        *(Archive("zips", f"{split}.zip", (split,)) for split in splits),
    ]


def download_coco(root: Path, year: int = DEFAULT_YEAR, site: str = OFFICIAL_SITE) -> None:
    """Download what `root`/coco lacks of COCO `year` from `site`. Existing files are kept."""
    directory = root / "coco"
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / LOCK_FILE):
        for archive in list_archives(year):
            missing = [output for output in archive.outputs if not _exists(directory / output)]
            if missing:
                _install_archive(archive, missing, directory, site)
    logger.info(f"{directory} is ready.")
    if not (root / "cocosplit").is_dir():
        logger.info(SHOT_FILES_NOTE.format(directory=root / "cocosplit"))


def _exists(path: Path) -> bool:
    """An empty directory counts as missing."""
    return any(path.iterdir()) if path.is_dir() else path.exists()


def _install_archive(archive: Archive, outputs: list[str], directory: Path, site: str) -> None:
    """Extract `outputs` into `directory`, from a copy of `archive` beside it or from `site`."""
    supplied = directory.parent / archive.name
    partial = supplied.with_suffix(PARTIAL_SUFFIX)
    path = supplied if supplied.exists() else partial
    source = str(path)
    # A zip file's index is at its end, so an incomplete download is no zip file.
    if path == partial and not zipfile.is_zipfile(partial):
        source = download_file(site, archive.subdirectory, archive.name, partial)
    try:
        _extract_outputs(path, outputs, directory)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError) as error:
        partial.unlink(missing_ok=True)
        remedy = "Delete it" if path == supplied else "Run the command again, or pass a --mirror"
        raise UserError(f"{source} cannot be extracted ({error}). {remedy}.") from error
    partial.unlink(missing_ok=True)


def _extract_outputs(path: Path, outputs: list[str], directory: Path) -> None:
    """Move `outputs` from the zip file at `path` into `directory`, once all pass their CRCs."""
    # Inside `directory`, which may be a link to another file system.
    staging = directory / f".{path.stem}{PARTIAL_SUFFIX}"
    shutil.rmtree(staging, ignore_errors=True)
    try:
        with zipfile.ZipFile(path) as archive:
            names = _select_members(archive.namelist(), outputs)
            archive.extractall(staging, track(names, f"Extracting {path.stem}", len(names)))
        for output in outputs:
            (directory / output).parent.mkdir(exist_ok=True)
            (staging / output).replace(directory / output)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _select_members(names: list[str], outputs: list[str]) -> list[str]:
    """Return the `names` of files at or under `outputs`. Raise BadZipFile if one has none."""
    for name in names:
        if name.startswith("/") or ".." in split_path(name):
            raise zipfile.BadZipFile(f"{name!r} lies outside the target directory")
    files = [name for name in names if not name.endswith("/")]
    selected = []
    for output in outputs:
        matches = [name for name in files if name == output or name.startswith(f"{output}/")]
        if not matches:
            raise zipfile.BadZipFile(f"it contains no {output}")
        selected += matches
    return selected
