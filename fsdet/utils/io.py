"""Reading text and JSON, atomic writes, and digests."""

import errno
import hashlib
import json
import os
import secrets
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import Any

from fsdet.utils.errors import UserError

PathLike = str | os.PathLike[str]

DIGEST_LENGTH = 10
DIGEST_BATCH_SIZE = 32  # larger batches trigger the garbage collector
MAX_FILE_BYTES = 2**30  # for text files: about seven million detections
RESERVED_DISK_BYTES = 2 * 2**30  # that a cache leaves free, for checkpoints and results

_encode_sorted = json.JSONEncoder(sort_keys=True).encode  # `json.dumps` would build one per call


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once it is complete and synced to disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The token is random, since process IDs collide between hosts on a shared file system.
    # The name is truncated, since it may already be at the file system's length limit.
    temporary = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(
            f"The disk is full, so {path} was not written. Free some space and rerun the command."
        ) from error
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically to `path` as UTF-8, unless the file already has that content."""
    # A file name that is not UTF-8 contains surrogates. A JSON parser restores their escapes.
    content = text.encode(errors="backslashreplace")
    if not path.is_file() or path.read_bytes() != content:
        with write_atomically(path) as temporary:
            temporary.write_bytes(content)


def write_json(path: Path, content: Any, indent: int | None = 1) -> None:
    """Write `content` atomically to `path` as JSON. NaN and infinity raise ValueError."""
    write_text(path, json.dumps(content, indent=indent, ensure_ascii=False, allow_nan=False) + "\n")


def is_blank(content: bytes) -> bool:
    """Return whether `content` has only whitespace, after any UTF-8 byte order mark."""
    return not content.removeprefix(b"\xef\xbb\xbf").strip()


def check_file_size(path: Path, limit: int = MAX_FILE_BYTES) -> None:
    """Raise UserError if the file at `path` is larger than `limit` bytes."""
    if path.stat().st_size > limit:
        raise UserError(f"{path} exceeds the limit of {limit >> 20} MiB for this file type.")


def read_text(path: Path) -> str:
    """Return the UTF-8 text of the file at `path`, without a byte order mark."""
    check_file_size(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_lines(path: Path) -> list[str]:
    """Return the lines of the file at `path` that are not blank, stripped and in NFC."""
    lines = unicodedata.normalize("NFC", read_text(path)).splitlines()
    return [line.strip() for line in lines if line.strip()]


def read_json(path: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parse the JSON file at `path` like `json.loads`. Raises UserError if invalid or too large."""
    check_file_size(path)
    try:
        return json.loads(path.read_bytes(), object_hook=object_hook)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Regenerate the file.") from error


def get_file_version(path: PathLike) -> tuple[int, ...]:
    """Return a value that changes when the file at `path` is written or replaced.

    It is the inode, the size, and the modification and change times in nanoseconds.
    """
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_json_digest(content: Any) -> str:
    """Return the hexadecimal SHA-256 of `content`, serialized as JSON with sorted keys."""
    return hashlib.sha256(_encode_sorted(content).encode()).hexdigest()


def compute_list_digest(items: Iterable[Any]) -> str:
    """Return `compute_json_digest(list(items))`, without holding all `items` in memory."""
    digest, separator = hashlib.sha256(b"["), ""
    for batch in batched(items, DIGEST_BATCH_SIZE):
        digest.update(f"{separator}{_encode_sorted(batch)[1:-1]}".encode())
        separator = ", "
    digest.update(b"]")
    return digest.hexdigest()


def compute_short_digest(content: Any) -> str:
    """Return a prefix of the JSON digest of `content`, for use in a file name."""
    return compute_json_digest(content)[:DIGEST_LENGTH]
