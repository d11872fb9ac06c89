"""A size-limited directory of feature tensors, with least-recently-used eviction."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fsdet.modeling.serialization import CHECKSUM_KEY, compute_checksum
from fsdet.utils.formats import add_header
from fsdet.utils.io import RESERVED_DISK_BYTES, compute_json_digest, write_atomically

# An eviction pass lists every file, so its interval grows with the number of files.
MIN_WRITES_PER_EVICTION = 64
EVICTION_INTERVAL_FRACTION = 0.02
HEADER_BYTES = 256
FILE_PATTERN = f"{'[0-9a-f]' * 64}.safetensors"  # no other file is ever evicted


class FeatureStore:
    """Stores tensors of equal size in `directory`, up to `max_bytes` in total.

    A key is JSON-serializable, and includes everything that determines its tensor's values.
    """

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self.directory = directory
        self.max_bytes = max_bytes
        self.writes_until_eviction = 0
        self.free_slot_count = 0  # files that may be written before the next eviction pass

    def load(self, key: Any) -> Tensor | None:
        """Return the tensor of `key`, or None if its file is missing or damaged."""
        path = self._get_path(key)
        try:
            with safe_open(path, framework="pt") as file:
                features, metadata = file.get_tensor("maps"), file.metadata()
        except (FileNotFoundError, SafetensorError):
            return None
        # Files of 0.1.0 have no checksum.
        if metadata and metadata != _build_metadata(features):
            return None
        _touch_file(path)
        return cast(Tensor, features)

    def contains(self, key: Any) -> bool:
        """Return whether `key` has a file, and mark that file as recently used."""
        return _touch_file(self._get_path(key))

    def write(self, key: Any, features: Tensor) -> None:
        """Store `features` under `key`, unless they exceed the size limit."""
        if not self.writes_until_eviction:
            self._evict_files(features.nbytes + HEADER_BYTES)
        self.writes_until_eviction -= 1
        if self.free_slot_count:
            self.free_slot_count -= 1
            with write_atomically(self._get_path(key)) as temporary:
                features = features.cpu().contiguous()
                temporary.write_bytes(save({"maps": features}, _build_metadata(features)))

    def get_capacity(self) -> int:
        """Return the size limit in bytes: `max_bytes`, or less if the disk is too full."""
        return self._compute_capacity(self._list_file_sizes())

    def _get_path(self, key: Any) -> Path:
        digest = compute_json_digest(add_header("patches", {"of": key}))
        return self.directory / f"{digest}.safetensors"

    def _evict_files(self, file_bytes: int) -> None:
        """Delete the least recently used files until the next writes, of `file_bytes` each, fit."""
        file_sizes = self._list_file_sizes()
        capacity = self._compute_capacity(file_sizes)
        self.writes_until_eviction = max(
            MIN_WRITES_PER_EVICTION, int(EVICTION_INTERVAL_FRACTION * len(file_sizes))
        )
        self.free_slot_count = capacity // file_bytes
        used_bytes = sum(file_sizes.values())
        for path, size in file_sizes.items():
            if used_bytes <= capacity - self.writes_until_eviction * file_bytes:
                break
            path.unlink(missing_ok=True)
            used_bytes -= size

    def _list_file_sizes(self) -> dict[Path, int]:
        """Return the size in bytes of each file, the least recently used first."""
        files = []
        self.directory.mkdir(parents=True, exist_ok=True)
        for path in self.directory.glob(FILE_PATTERN):
            with suppress(FileNotFoundError):  # another process may evict concurrently
                status = path.stat()
                files.append((status.st_mtime, path, status.st_size))
        return {path: size for _, path, size in sorted(files)}

    def _compute_capacity(self, file_sizes: dict[Path, int]) -> int:
        free_bytes = shutil.disk_usage(self.directory).free
        available_bytes = sum(file_sizes.values()) + free_bytes - RESERVED_DISK_BYTES
        return max(min(self.max_bytes, available_bytes), 0)


def _build_metadata(features: Tensor) -> dict[str, str]:
    return {CHECKSUM_KEY: str(compute_checksum({"maps": features}))}


def _touch_file(path: Path) -> bool:
    """Update the modification time of `path`, and return whether it exists."""
    with suppress(OSError):  # the cache may be read-only for this user
        os.utime(path)
    return path.exists()
