"""What a label file says about one image, in any format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fsdet.structures.samples import Problem

MAX_IMAGE_LABEL_BYTES = 32 * 2**20  # of one image's labels: about 100,000 objects


class Shape(NamedTuple):
    label: str
    corners: Sequence[float]  # x1, y1, x2, y2 in the annotation's units
    difficult: bool = False
    crowd: bool = False
    area: float | None = None  # COCO's, which is that of the mask


@dataclass(frozen=True)
class Annotation:
    shapes: list[Shape]
    size: tuple[float, float] = (0, 0)  # the declared width and height
    first_pixel: int = 0  # VOC counts from 1, and includes the last pixel
    is_normalized: bool = False  # the corners are fractions of the image's size
    warnings: list[str] = field(default_factory=list)
    shared_problems: Sequence[Problem] = ()  # of files that many annotations depend on


@dataclass(frozen=True, eq=False)
class Entry:
    """One image's labels, which are not parsed until a split needs them."""

    file: Path
    name: str  # of the image, possibly with directories
    read: Callable[[], Annotation]
    shares_file: bool = False  # with the entries of other images
    split: str | None = None  # where the file states it
    image_id: str | None = None  # COCO's
    categories: dict[str, str] | None = None  # COCO's, by id


class DatasetReader(ABC):
    """Another label format, with the settings `config`. Pairing, repairs and splits are fsdet's."""

    def __init__(self, config: Any = None) -> None:
        self.config = config

    @abstractmethod
    def can_read(self, path: Path) -> bool:
        """Return whether the file at `path` holds labels in this format."""

    @abstractmethod
    def read_entries(self, path: Path) -> Iterator[Entry]:
        """Yield an entry for each image that the file at `path` labels."""
