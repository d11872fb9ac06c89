"""The policy for a command's output directory: check it first, and publish whole or not at all.

A command writes into a hidden staging directory, and its files are moved into place at the end. A
manifest records them, so that a rerun replaces its own unchanged files and nothing else.
"""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from fsdet.utils.errors import UserError
from fsdet.utils.formats import add_header, read_document
from fsdet.utils.io import compute_file_digest, compute_json_digest, write_json
from fsdet.utils.layout import MANIFEST


def check_replaceable(path: Path, overwrite: bool) -> None:
    """Raise UserError if `path` exists, unless the user allows it with `overwrite`."""
    if os.path.lexists(path) and not overwrite:
        raise UserError(
            f"{path} exists, and would be replaced. Choose another --out, or add --overwrite."
        )


def check_writable(directory: Path) -> None:
    """Raise UserError if no file could be written into `directory`, which need not exist yet."""
    absolute = directory.absolute()
    nearest = next(path for path in (absolute, *absolute.parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UserError(
            f"{directory} cannot be written to ({error.strerror}). Choose another --out."
        ) from error


def check_output_file(path: Path, overwrite: bool) -> None:
    """Apply `check_replaceable` and `check_writable` to a command's only output, at `path`."""
    check_replaceable(path, overwrite)
    check_writable(path.parent)


@contextmanager
def stage_outputs(directory: Path) -> Iterator[Path]:
    """Yield a staging directory, whose files move into `directory` if the block succeeds."""
    check_writable(directory)
    directory.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".fsdet-", suffix=".partial", dir=directory))
    try:
        yield staging
        moves = {path: directory / path.relative_to(staging) for path in list_files(staging)}
        for target in moves.values():  # first, since only this can find the disk full
            target.parent.mkdir(parents=True, exist_ok=True)
        for source, target in moves.items():
            source.replace(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def list_files(directory: Path) -> list[Path]:
    """Return the files under `directory`, sorted, which puts a manifest first."""
    return sorted(path for path in directory.rglob("*") if path.is_file())


class Manifest:
    """The files that fsdet wrote into `directory`, as the command with `arguments` sees them.

    `arguments` is any JSON value that identifies the command and its inputs. Only its digest is
    stored.
    """

    def __init__(self, directory: Path, arguments: Any) -> None:
        self.directory, self.command = directory, compute_json_digest(arguments)

    @cached_property
    def _records(self) -> dict[str, dict[str, str]]:
        """The command and the digest of each file, by its relative path."""
        # Without a readable manifest no file counts as fsdet's, which is the safe side.
        with suppress(OSError, UserError, KeyError):
            records = read_document("outputs", self.directory / MANIFEST)["files"]
            return {
                name: record
                for name, record in records.items()
                if not Path(name).is_absolute() and ".." not in Path(name).parts
            }
        return {}

    def list_recorded_files(self) -> list[Path]:
        """Return the files that fsdet wrote, which the user may since have edited or removed."""
        return [self.directory / name for name in self._records]

    def is_unchanged(self, path: Path) -> bool:
        """Return whether `path`, in the directory, is as fsdet wrote it. This hashes the file."""
        record = self._get_record(path)
        return bool(record) and path.is_file() and compute_file_digest(path) == record["sha256"]

    def _get_record(self, path: Path) -> dict[str, str]:
        return self._records.get(path.relative_to(self.directory).as_posix(), {})

    def check_targets(self, paths: Iterable[Path], overwrite: bool) -> None:
        """Raise UserError if one of `paths` exists and is not from this same command."""
        for path in paths:
            is_same_command = self._get_record(path).get("command") == self.command
            check_replaceable(path, overwrite or (is_same_command and self.is_unchanged(path)))

    @contextmanager
    def publish(self, preserved: Collection[str] = ()) -> Iterator[Path]:
        """Like `stage_outputs`, and record the files. An empty staging directory changes nothing.

        What is left of a result that the new files replace is removed, unless the user edited it,
        or it is in one of the top-level files or directories named `preserved`.
        """
        with stage_outputs(self.directory) as staging:
            yield staging
            records = {
                path.relative_to(staging).as_posix(): {
                    "command": self.command,
                    "sha256": compute_file_digest(path),
                }
                for path in list_files(staging)
            }
            if not records:
                return
            replaced = {self._records[name]["command"] for name in records.keys() & self._records}
            replaced.add(self.command)
            stale = {
                name
                for name in self._records.keys() - records.keys()
                if self._records[name]["command"] in replaced
                and Path(name).parts[0] not in preserved
                and self.is_unchanged(self.directory / name)
            }
            kept = {name: self._records[name] for name in self._records.keys() - stale}
            files = dict(sorted((kept | records).items()))
            write_json(staging / MANIFEST, add_header("outputs", {"files": files}))
        for name in stale:
            (self.directory / name).unlink(missing_ok=True)
