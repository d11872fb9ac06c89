"""Where fsdet's log records appear.

Modules log through `logging.getLogger(__name__)`. Results, such as tables, go through
`results_logger`, which the console handler writes to standard output instead of standard error.
"""

import logging

from rich.console import Console, RenderableType

# Class names and paths are the user's text, never rich's markup.
stderr_console = Console(stderr=True, markup=False, emoji=False, highlight=False)
stdout_console = Console(markup=False, emoji=False, highlight=False)

package_logger = logging.getLogger("fsdet")
results_logger = logging.getLogger("fsdet.results")


class _Table:
    """A log message that is plain text for other handlers."""

    def __init__(self, renderable: RenderableType) -> None:
        self.renderable = renderable

    def __str__(self) -> str:
        console = Console(markup=False, emoji=False, highlight=False, color_system=None)
        with console.capture() as capture:
            console.print(self.renderable)
        return capture.get().rstrip()


class _ConsoleHandler(logging.Handler):
    """Shows records unless the calling program has configured logging and so receives them."""

    def emit(self, record: logging.LogRecord) -> None:
        if package_logger.propagate and logging.getLogger().handlers:
            return
        console = stdout_console if record.name == results_logger.name else stderr_console
        if isinstance(record.msg, _Table):
            console.print(record.msg.renderable)
            return
        prefix = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        # A file name that is not UTF-8 has surrogates, which no stream could encode.
        message = self.format(record).encode(errors="backslashreplace").decode()
        console.print(prefix + message, soft_wrap=True)


def log_table(table: RenderableType) -> None:
    """Log a rich `table` as a result."""
    results_logger.info(_Table(table))


def use_console_logging() -> None:
    """Send all of fsdet's records to the console alone, whatever handlers libraries install."""
    package_logger.propagate = False


def silence_console() -> None:
    """Show nothing from this process, as befits every rank but the first."""
    stderr_console.quiet = stdout_console.quiet = True


package_logger.addHandler(_ConsoleHandler())
if package_logger.level == logging.NOTSET:
    package_logger.setLevel(logging.INFO)
