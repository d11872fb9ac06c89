"""Which image a label refers to, where several images have its stem."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from fsdet.data.directories import FilesByStem
from fsdet.data.image_formats import COMMON_SUFFIXES
from fsdet.data.names import split_path
from fsdet.utils.errors import UserError

# The weights of what a label may share with an image. Each outweighs any number of the later ones.
NAMED_DIRECTORIES, PATH_PREFIX, PATH_TOKEN, FILE_NAME, COMMON_FORMAT = (
    1000**power for power in (4, 3, 2, 1, 0)
)
MIN_CACHED_CANDIDATES = 8  # an index of fewer is quick to rebuild

Feature = tuple[int, tuple[str, ...]]  # a weight and a value


class ImagePairing:
    """Finds the image of a label among `images`."""

    def __init__(self, images: FilesByStem) -> None:
        self.images = images
        self._indexes: dict[str, dict[Feature, np.ndarray]] = {}

    def find_image(self, label_file: Path, name: str, stem: str) -> Path | None:
        """Return the image with `stem` that `label_file` means by `name`, or None if there is none.

        Raises UserError if two match equally well.
        """
        candidates = self.images.get(stem, [])
        if len(candidates) < 2:
            return candidates[0] if candidates else None
        index = self._indexes.get(stem) or _build_index(candidates)
        if len(candidates) >= MIN_CACHED_CANDIDATES:
            self._indexes[stem] = index
        scores = np.zeros(len(candidates), np.int64)
        tokens = [*label_file.parent.parts, *label_file.stem.split("_")]
        for feature in (*_list_features(name, label_file, tokens), (COMMON_FORMAT, ())):
            if feature in index:
                scores[index[feature]] += feature[0]
        best = [candidates[int(i)] for i in np.flatnonzero(scores == scores.max())[:2]]
        if len(best) > 1:
            raise UserError(f"It could mean {best[0]} or {best[1]}. Rename or remove one of them.")
        return best[0]


def _list_features(name: str, file: Path, tokens: Iterable[str]) -> Iterator[Feature]:
    *directories, file_name = split_path(name)
    for start in range(len(directories)):
        yield NAMED_DIRECTORIES, tuple(directories[start:])
    parts = file.absolute().parts
    for end in range(len(parts)):
        yield PATH_PREFIX, parts[: end + 1]
    for token in set(tokens):
        yield PATH_TOKEN, (token,)
    yield FILE_NAME, (file_name,)


def _build_index(images: Sequence[Path]) -> dict[Feature, np.ndarray]:
    """Return the indices of the `images` with each feature, except for features that all have."""
    indices = defaultdict(list)
    for index, image in enumerate(images):
        for feature in _list_features(str(image), image, image.parent.parts):
            indices[feature].append(index)
        if image.suffix.lower() in COMMON_SUFFIXES:
            indices[COMMON_FORMAT, ()].append(index)
    return {
        feature: np.array(members)
        for feature, members in indices.items()
        if len(members) < len(images)
    }
