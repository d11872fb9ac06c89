"""Dividing work into micro-batches, which shrink when the GPU runs out of memory."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

logger = logging.getLogger(__name__)


def split_into_batches[Item](items: Sequence[Item], batch_size: int) -> list[Sequence[Item]]:
    """Return consecutive slices of `items` with `batch_size` items; the last may have fewer."""
    return [items[start : start + batch_size] for start in range(0, len(items), batch_size)]


def halve_batch_size(batch_size: int, error: torch.OutOfMemoryError) -> int:
    """Return the batch size to retry with after `error`, or raise it if `batch_size` is 1."""
    if batch_size == 1:
        raise error
    logger.info(
        f"The GPU ran out of memory with {batch_size} images. Retrying with {batch_size // 2}."
    )
    return batch_size // 2


def map_micro_batches[Item, Result](
    process: Callable[[Sequence[Sequence[Item]]], Iterable[Iterable[Result]]],
    items: Sequence[Item],
    batch_size: int,
) -> Iterator[Result]:
    """Yield one result per item, in order.

    `process` takes all remaining batches, so that it can prefetch, and lazily yields the results of
    each. After an out-of-memory error it is called again, with half the `batch_size`.
    """
    finished_count = 0
    while finished_count < len(items):
        batches = split_into_batches(items[finished_count:], batch_size)
        try:
            for batch, results in zip(batches, process(batches), strict=True):
                yield from results
                finished_count += len(batch)
        except torch.OutOfMemoryError as error:
            batch_size = halve_batch_size(min(batch_size, len(items) - finished_count), error)
