"""Many samples in a few NumPy arrays.

Unlike a list of objects, these are quick to store and to pickle, and forked processes keep sharing
their pages, since reading a sample changes no reference count in them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from fsdet.structures.samples import Sample, list_class_names
from fsdet.utils.memory import pause_garbage_collector

DIRECTORY_PLACEHOLDER = "\0"  # no path or JSON text contains it
TEXT_ERRORS = "surrogatepass"  # a file name that is not UTF-8 contains surrogates


@dataclass(frozen=True, eq=False)
class PackedSamples:
    """Each field's values for all samples, concatenated under its name in `arrays`.

    `arrays[NAME_offsets]` [N + 1] delimits the samples in `arrays[NAME]`.
    """

    arrays: dict[str, np.ndarray]
    directory: str = ""  # a prefix of the paths, which `arrays` leaves out

    @classmethod
    @pause_garbage_collector()
    def pack(cls, samples: Sequence[Sample], directory: str = "") -> "PackedSamples":
        """Return `samples` in packed form, whose arrays do not name `directory`."""
        class_names = list_class_names(samples)
        class_indices = {name: index for index, name in enumerate(class_names)}
        labels = [class_indices[label] for sample in samples for label in sample.labels]
        crowds = [sample.crowd for sample in samples]
        areas = [sample.areas for sample in samples]
        arrays = {
            "sizes": np.array([(sample.width, sample.height) for sample in samples], np.int64),
            "has_crowd": np.array([values is not None for values in crowds], bool),
            "has_areas": np.array([values is not None for values in areas], bool),
            "labels": np.array(labels, np.int32),
            "labels_offsets": _compute_offsets([len(sample.labels) for sample in samples]),
            **_pack_arrays("boxes", [sample.boxes for sample in samples], np.float32, 4),
            **_pack_arrays("ignored", [sample.ignored for sample in samples], np.float32, 4),
            **_pack_arrays("difficult", [sample.difficult for sample in samples], bool),
            **_pack_arrays("crowd", crowds, bool),
            **_pack_arrays("areas", areas, np.float64),
            **_pack_bytes("thumbnail", [sample.thumbnail for sample in samples]),
            **_pack_texts("path", [hide_directory(str(s.path), directory) for s in samples]),
            **_pack_texts("relative_path", [sample.relative_path for sample in samples]),
            **_pack_texts("content", [sample.content for sample in samples]),
            **_pack_texts("class_names", class_names),
        }
        return cls(arrays, directory)

    @cached_property
    def _class_names(self) -> list[str]:
        return list(self._read_texts("class_names", 0, len(self.arrays["class_names_offsets"])))

    def __getitem__(self, index: int) -> Sample:
        """Return a new `Sample` for the non-negative `index`."""
        return self._unpack_range(index, index + 1)[0]

    @pause_garbage_collector()
    def unpack(self) -> list[Sample]:
        """Return all samples. Their arrays are views of `arrays`."""
        return self._unpack_range(0, len(self.arrays["sizes"]))

    def _unpack_range(self, start: int, stop: int) -> list[Sample]:
        scalars = ("sizes", "has_crowd", "has_areas")
        arrays = ("boxes", "labels", "difficult", "ignored", "crowd", "areas", "thumbnail")
        texts = ("path", "relative_path", "content")
        rows = zip(
            zip(*(self.arrays[name][start:stop].tolist() for name in scalars), strict=True),
            zip(*(self._read_arrays(name, start, stop) for name in arrays), strict=True),
            zip(*(self._read_texts(name, start, stop) for name in texts), strict=True),
            strict=True,
        )
        samples, class_names = [], self._class_names
        for ((width, height), has_crowd, has_areas), values, (path, relative_path, content) in rows:
            boxes, labels, difficult, ignored, crowd, areas, thumbnail = values
            sample = Sample(
                Path(restore_directory(path, self.directory)),
                width,
                height,
                boxes,
                tuple([class_names[index] for index in labels.tolist()]),
                difficult,
                ignored,
                crowd if has_crowd else None,
                areas if has_areas else None,
                relative_path,
                content,
                thumbnail.tobytes(),
            )
            samples.append(sample)
        return samples

    def _read_arrays(self, name: str, start: int, stop: int) -> Iterator[np.ndarray]:
        values, offsets = self.arrays[name], self.arrays[f"{name}_offsets"][start : stop + 1]
        return (values[first:last] for first, last in pairwise(offsets.tolist()))

    def _read_texts(self, name: str, start: int, stop: int) -> Iterator[str]:
        encoded_texts = self._read_arrays(name, start, stop)
        return (encoded.tobytes().decode(errors=TEXT_ERRORS) for encoded in encoded_texts)


def hide_directory(text: str, directory: str) -> str:
    """Return `text` with a placeholder for `directory`, which may contain a user name."""
    return text.replace(directory, DIRECTORY_PLACEHOLDER) if directory else text


def restore_directory(text: str, directory: str) -> str:
    """Undo `hide_directory`."""
    return text.replace(DIRECTORY_PLACEHOLDER, directory)


def _compute_offsets(lengths: list[int]) -> np.ndarray:
    return np.cumsum([0, *lengths], dtype=np.int64)


def _pack_arrays(
    name: str, arrays: Sequence[np.ndarray | None], dtype: DTypeLike, *row_shape: int
) -> dict[str, np.ndarray]:
    empty = np.zeros((0, *row_shape), dtype)
    parts = [empty if array is None else array for array in arrays]
    values = np.concatenate([empty, *parts]).astype(dtype, copy=False)
    return {name: values, f"{name}_offsets": _compute_offsets(list(map(len, parts)))}


def _pack_bytes(name: str, items: list[bytes]) -> dict[str, np.ndarray]:
    values = np.frombuffer(b"".join(items), np.uint8)
    return {name: values, f"{name}_offsets": _compute_offsets(list(map(len, items)))}


def _pack_texts(name: str, texts: list[str]) -> dict[str, np.ndarray]:
    return _pack_bytes(name, [text.encode(errors=TEXT_ERRORS) for text in texts])
