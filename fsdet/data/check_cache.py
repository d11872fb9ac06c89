"""The cached data check: a split is read and decoded again only when one of its files changes."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import PIL

from fsdet.data.array_store import ArrayStore
from fsdet.data.checks import decode_images
from fsdet.data.duplicates import find_leaks
from fsdet.data.file_versions import (
    FileVersion,
    read_version,
    scan_versions,
    wait_for_next_timestamp,
)
from fsdet.data.formats.dataset import Dataset
from fsdet.structures.packed_samples import PackedSamples, hide_directory, restore_directory
from fsdet.structures.samples import Problem, Sample
from fsdet.utils.io import compute_json_digest

CHECKING_PACKAGES = ("data", "structures", "utils")

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class CheckCache:
    """Keeps checked splits, and the duplicates between them, in `store`."""

    store: ArrayStore
    is_writable: bool
    _unsaved: list[tuple[Any, Arrays]] = field(default_factory=list)

    def save(self) -> None:
        """Store the new results, if `is_writable`. Until then, a failed check leaves no file."""
        while self._unsaved and self.is_writable:
            self.store.write(*self._unsaved.pop())

    def load_dataset(
        self, read: Callable[[], Dataset], inputs: Sequence[Path], settings: Any, is_closed: bool
    ) -> Dataset:
        """Return `decode_images(read())`, without its `origins`.

        `read` depends on the JSON values `settings` and the files at or under `inputs`. Unless it
        `is_closed`, it may depend on other files too, so it always runs. In both cases an image
        that is unchanged is not decoded again.
        """
        # Samples and messages repeat a path as it was given.
        paths = [(str(path), os.path.abspath(path)) for path in inputs]
        key = ["dataset", _compute_code_digest(), paths, settings]
        directory = _find_common_directory(inputs)
        versions = scan_versions(inputs, self.store.directory) if is_closed else {}
        signature = compute_json_digest(versions)
        stored = self.store.read(key)
        if stored and _decode_json(stored["signature"]) == signature:
            return _unpack_dataset(stored, directory)

        wait_for_next_timestamp(versions.values())
        dataset, image_versions = _decode_changed_images(read(), stored, directory)
        # An error may be transient, and images beside `inputs` are not in `signature`.
        is_reusable = not dataset.has_errors and all(
            os.path.normpath(sample.path) in versions for sample in dataset.samples
        )
        problems = [[item.file, item.severity, item.message] for item in dataset.problems]
        arrays = PackedSamples.pack(dataset.samples, directory).arrays | {
            "signature": _encode_json(signature if is_reusable else None),
            "image_versions": _encode_json([image_versions[s.path] for s in dataset.samples]),
            "messages": _encode_json([problems, dataset.notes], directory),
        }
        if dataset.samples:  # a missing split is an error for some callers only
            self._unsaved.append((key, arrays))
        return _unpack_dataset(arrays, directory)

    def find_leaks(
        self, training: Sequence[Sample], test: Sequence[Sample]
    ) -> dict[Sample, Sample]:
        """Return `duplicates.find_leaks`, which depends only on the images' pixels and order."""
        if not training or not test:
            return {}
        contents = [[sample.content for sample in samples] for samples in (training, test)]
        key = ["leaks", _compute_code_digest(), compute_json_digest(contents)]
        arrays = self.store.read(key)
        if arrays is None:
            leaks = find_leaks(training, test)
            test_indices = {sample: index for index, sample in enumerate(test)}
            pairs = [(i, test_indices[leaks[s]]) for i, s in enumerate(training) if s in leaks]
            arrays = {"pairs": np.array(pairs, np.int64)}
            self._unsaved.append((key, arrays))
        return {training[first]: test[second] for first, second in arrays["pairs"].tolist()}


def _find_common_directory(paths: Sequence[Path]) -> str:
    """Return the directory that contains the absolute ones of `paths`, or "" if there are none."""
    parents = [path.parent for path in paths if path.is_absolute()]
    return os.path.commonpath(parents) if parents else ""


def _decode_changed_images(
    dataset: Dataset, stored: Arrays | None, directory: str
) -> tuple[Dataset, dict[Path, FileVersion]]:
    """Return `decode_images(dataset)` using the `stored` results, and each image's version."""
    versions = {sample.path: read_version(sample.path) for sample in dataset.samples}
    wait_for_next_timestamp(versions.values())
    unchanged = {}
    if stored:
        stored_versions = _decode_json(stored["image_versions"])
        for sample, version in zip(
            PackedSamples(stored, directory).unpack(), stored_versions, strict=True
        ):
            if version and versions.get(sample.path) == tuple(version):
                unchanged[sample.path] = sample

    def restore_fingerprints(sample: Sample) -> Sample:
        known = unchanged.get(sample.path)
        if known is None:
            return sample
        return replace(sample, content=known.content, thumbnail=known.thumbnail)

    # Without `origins`, which keep the parsed label files in memory.
    dataset = replace(dataset, samples=list(map(restore_fingerprints, dataset.samples)), origins=[])
    return decode_images(dataset), versions


def _unpack_dataset(arrays: Arrays, directory: str) -> Dataset:
    rows, notes = _decode_json(arrays["messages"], directory)
    return Dataset(
        PackedSamples(arrays, directory).unpack(), [Problem(*row) for row in rows], notes=notes
    )


def _encode_json(value: Any, directory: str = "") -> np.ndarray:
    """Users share their output directories, so the result does not name `directory`."""
    text = hide_directory(json.dumps(value), json.dumps(directory)[1:-1])
    return np.frombuffer(text.encode(), np.uint8)


def _decode_json(array: np.ndarray, directory: str = "") -> Any:
    return json.loads(restore_directory(array.tobytes().decode(), json.dumps(directory)[1:-1]))


@cache
def _compute_code_digest() -> str:
    """Identify the decoders and fsdet's source, which also changes between releases."""
    digest = hashlib.sha256(f"{PIL.__version__} {cv2.__version__} {np.__version__}".encode())
    for package in CHECKING_PACKAGES:
        for path in sorted((Path(__file__).parents[1] / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
