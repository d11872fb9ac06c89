"""Process-wide settings. Only fsdet's own processes apply them, never a call of its Python API."""

import warnings

from fsdet.utils.logging import use_console_logging
from fsdet.utils.memory import keep_freed_memory


def configure_process() -> None:
    """Apply the settings to a command, a rank or a job."""
    keep_freed_memory()
    use_console_logging()
    # Pillow warns from 89 megapixels, which phones reach, and refuses twice that.
    warnings.filterwarnings("ignore", message=r"Image size \(\d+ pixels\) exceeds limit")
