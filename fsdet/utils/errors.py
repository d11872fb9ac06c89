"""The one exception that commands print without a traceback."""

import logging

logger = logging.getLogger(__name__)


class UserError(Exception):
    """An error that the user can fix. The message names the cause and the fix."""


def describe_error(error: Exception) -> str:
    """Return a one-line description of `error`, and log its traceback if it is unexpected."""
    if isinstance(error, UserError | OSError):
        return str(error)
    logger.error("An unexpected exception occurred.", exc_info=error)
    return f"{type(error).__name__}: {error}"
