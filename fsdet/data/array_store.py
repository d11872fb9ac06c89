"""A size-limited directory of checksummed files, each with named NumPy arrays."""

import hashlib
import logging
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from fsdet.utils.errors import UserError
from fsdet.utils.io import RESERVED_DISK_BYTES, compute_json_digest, write_atomically

logger = logging.getLogger(__name__)

MAX_BYTES = 2 * 2**30
MAX_FILE_COUNT = 2000
SUFFIX = ".arrays"
NAME_LENGTH = 32  # short enough that the name of a temporary file still contains SUFFIX
CHECKSUM_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class ArrayStore:
    """A cache in `directory`, by JSON-serializable keys. A file is a SHA-256, then safetensors."""

    directory: Path

    def read(self, key: Any) -> dict[str, np.ndarray] | None:
        """Return the arrays of `key`, or None if their file is missing or damaged."""
        try:
            with self._get_path(key).open("rb", buffering=0) as file:
                checksum, content = file.read(CHECKSUM_BYTES), file.readall()
        except OSError:
            return None
        return load(content) if checksum == self._compute_checksum(key, content) else None

    def write(self, key: Any, arrays: dict[str, np.ndarray]) -> None:
        """Store `arrays` under `key`, unless the directory is read-only or lacks the space."""
        content, path = save(arrays), self._get_path(key)
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            free_bytes = shutil.disk_usage(self.directory).free - RESERVED_DISK_BYTES
            if len(content) > min(free_bytes, MAX_BYTES):
                logger.info(f"{self.directory} has no space for {len(content)} more bytes.")
                return
            with write_atomically(path) as temporary, temporary.open("wb") as file:
                file.writelines([self._compute_checksum(key, content), content])
            self._evict_files()
        except (OSError, UserError) as error:
            logger.info(f"The cache file {path} was not written: {error}")

    def _get_path(self, key: Any) -> Path:
        return self.directory / f"{compute_json_digest(key)[:NAME_LENGTH]}{SUFFIX}"

    def _compute_checksum(self, key: Any, content: bytes) -> bytes:
        """It includes `key`, so that a file under another one's name is rejected."""
        digest = hashlib.sha256(compute_json_digest(key).encode())
        digest.update(content)
        return digest.digest()

    def _evict_files(self) -> None:
        """Delete the oldest files over the limits, including those that a killed writer left."""
        files = []
        for path in self.directory.glob(f"*{SUFFIX}*"):
            with suppress(FileNotFoundError):  # another process may evict concurrently
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        total_bytes = 0
        for count, (_, size, path) in enumerate(sorted(files, reverse=True), 1):
            total_bytes += size
            if total_bytes > MAX_BYTES or count > MAX_FILE_COUNT:
                path.unlink(missing_ok=True)
