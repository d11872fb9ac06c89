"""An object's mask, run-length encoded as in COCO, so that a large image's takes little memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Mask:
    height: int
    width: int
    # The lengths of the runs of pixels outside and inside in turn, in column-major order.
    counts: NDArray[np.int64]

    @classmethod
    def from_array(cls, pixels: NDArray[np.bool_]) -> Self:
        """Encode `pixels` [height, width]."""
        values = pixels.ravel(order="F")
        run_starts = np.flatnonzero(np.diff(values, prepend=False))
        height, width = pixels.shape
        return cls(height, width, np.diff(run_starts, prepend=0, append=len(values)))

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """Return the mask whose `to_json` is `content`."""
        height, width = content["size"]
        return cls(height, width, np.array(content["counts"], np.int64))

    def to_array(self) -> NDArray[np.bool_]:
        """Return the pixels [height, width], which are True inside the object."""
        is_inside = np.arange(len(self.counts)) % 2 == 1
        return np.repeat(is_inside, self.counts).reshape(self.height, self.width, order="F")

    def to_json(self) -> dict[str, Any]:
        """Return COCO's uncompressed run-length encoding."""
        return {"size": [self.height, self.width], "counts": self.counts.tolist()}
