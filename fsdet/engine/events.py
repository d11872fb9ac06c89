"""TensorBoard scalars and images. Only the main rank writes them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class EventWriter:
    """Wraps the TensorBoard `writer`. If that is None, only the status is updated."""

    def __init__(self, writer: "SummaryWriter | None") -> None:
        self.writer = writer
        self.status = ""

    def write_losses(self, step: int, means: Mapping[str, float], learning_rate: float) -> None:
        """Add a point at `step` to the curve of each loss term in `means`, and of their sum."""
        total = sum(means.values())
        self.status = f"loss {total:.3f}"
        for term, value in {**means, "total": total}.items():
            self.write_scalar(f"loss/{term}", value, step)
        self.write_scalar("learning_rate", learning_rate, step)

    def get_status(self) -> str:
        """Return the latest loss as text for a progress bar."""
        return self.status

    def write_scalar(self, name: str, value: float | None, step: int) -> None:
        """Add `value` at `step` to the curve `name`, unless `value` is None."""
        if self.writer and value is not None:
            self.writer.add_scalar(name, value, step)

    def write_image(self, name: str, image: Image.Image, step: int) -> None:
        """Add `image` at `step` under the tag `name`."""
        if self.writer:
            self.writer.add_image(name, np.asarray(image), step, dataformats="HWC")


@contextmanager
def open_event_writer(directory: Path, *, enabled: bool) -> Iterator[EventWriter]:
    """Yield a writer to `directory`/tensorboard, which writes nothing unless `enabled` is true."""
    from torch.utils.tensorboard import SummaryWriter  # slow to import, and `predict` needs none

    writer = SummaryWriter(str(directory / "tensorboard"), flush_secs=10) if enabled else None
    try:
        yield EventWriter(writer)
    finally:
        if writer:
            writer.close()
