"""Progress of long work: a bar on a terminal, and otherwise a log record now and then."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta

from rich.progress import MofNCompleteColumn, Progress, TextColumn

from fsdet.utils.logging import stderr_console

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_LOG_LINES = 30


def track[Item](
    items: Iterable[Item],
    title: str,
    total: int,
    initial_count: int = 0,
    get_status: Callable[[], str] = str,
) -> Iterator[Item]:
    """Yield `items`, and show the time left until `total`, of which `initial_count` are done.

    `get_status` returns a text to show beside the progress.
    """
    progress = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=stderr_console,
        transient=True,
        disable=not stderr_console.is_terminal
        or stderr_console.quiet
        or not logger.isEnabledFor(logging.INFO),
        speed_estimate_period=600,
    )
    task = progress.add_task(title, total=total, completed=initial_count, status="")
    start_time = last_log_time = time.monotonic()
    with progress:
        for count, item in enumerate(items, 1):
            yield item
            progress.update(task, advance=1, status=get_status())
            now = time.monotonic()
            if progress.disable and now - last_log_time > SECONDS_BETWEEN_LOG_LINES:
                finished_count = initial_count + count
                seconds_left = (now - start_time) / count * (total - finished_count)
                time_left = timedelta(seconds=round(seconds_left))
                line = f"{title}: {finished_count}/{total}, {time_left} left  {get_status()}"
                logger.info(line.rstrip())
                last_log_time = now
