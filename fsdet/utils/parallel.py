"""Parallel `map` in thread pools."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from fsdet.utils.progress import track

MAX_THREADS = 8  # each may hold a large decoded image


def count_usable_cores() -> int:
    """Return the CPU count of this process's affinity mask, which Slurm or Docker may restrict."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], title: str
) -> list[Result]:
    """Apply `function` to `items` in threads, in order, with a progress bar named `title`."""
    pool = ThreadPoolExecutor(min(count_usable_cores(), MAX_THREADS))
    try:
        return list(track(pool.map(function, items), title, len(items)))
    finally:
        pool.shutdown(cancel_futures=True)  # otherwise Ctrl-C waits for all pending items


def map_ahead[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], lookahead: int
) -> Iterator[Result]:
    """Apply `function` to `items` lazily, in order. Threads prefetch up to `lookahead` results."""
    if not lookahead:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(min(count_usable_cores(), MAX_THREADS))
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > lookahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
