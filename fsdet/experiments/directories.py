"""The output directory of a stage, named by a digest of all inputs that affect its result.

Different settings or data give a different directory, so nothing is overwritten or wrongly reused.
The digest excludes default values, so that a setting added in a later release renames no directory.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fsdet.config.defaults import get_defaults, remove_defaults
from fsdet.config.parsing import flatten
from fsdet.engine.runtime import Runtime
from fsdet.modeling.serialization import is_intact_model
from fsdet.utils.errors import UserError
from fsdet.utils.formats import add_header, read_document
from fsdet.utils.io import DIGEST_LENGTH, compute_short_digest, write_json
from fsdet.utils.layout import MODEL_FILE, RESULTS

logger = logging.getLogger(__name__)

SETTINGS_FILE = "settings.json"


@dataclass(frozen=True)
class StageDirectory:
    """The directory `parent`/`title`-DIGEST, where DIGEST is computed from `settings`."""

    parent: Path
    title: str
    settings: dict[str, Any]
    output_file: str  # the name of the file that the stage writes last

    @property
    def path(self) -> Path:
        digest = compute_short_digest(remove_defaults(self.settings))
        return self.parent / f"{self.title}-{digest}"

    @property
    def is_finished(self) -> bool:
        """Whether `output_file` exists, and every model that the stage saved is intact."""
        output_path = self.path / self.output_file
        if self.output_file == MODEL_FILE:
            return is_intact_model(output_path)
        if not output_path.exists():
            return False
        if self.output_file != RESULTS:
            return True
        model_files = read_document("results", output_path)["sha256"]
        return all(is_intact_model(self.path / name) for name in model_files)

    @contextmanager
    def lock(self, runtime: Runtime) -> Iterator[None]:
        """Create the directory and hold its file lock, on the main rank of `runtime`.

        The call blocks while another process holds the lock. The operating system releases the
        lock when its process exits or is killed.
        """
        with ExitStack() as stack:

            def acquire_lock() -> None:
                self.path.mkdir(parents=True, exist_ok=True)
                file_lock = FileLock(self.path / ".lock")
                try:
                    stack.enter_context(file_lock.acquire(timeout=0))
                except Timeout:
                    logger.info(f"Waiting for another run to release the lock on {self.path}.")
                    stack.enter_context(file_lock.acquire())
                settings_path = self.path / SETTINGS_FILE
                if not settings_path.exists():
                    write_json(settings_path, add_header("settings", {"settings": self.settings}))

            runtime.run_on_main(acquire_lock)
            yield

    def check_resumable(self) -> None:
        """Raise UserError if this stage is new, and an unfinished one has the same `title`.

        With --resume, a changed setting must not silently restart the training.
        """
        if self.path.exists():
            return
        pattern = f"{self.title}-{'?' * DIGEST_LENGTH}/{SETTINGS_FILE}"
        for settings_path in sorted(self.parent.glob(pattern)):
            if settings_path.with_name(self.output_file).exists():
                continue
            stored_settings = read_document("settings", settings_path)["settings"]
            changes = _describe_changes(stored_settings, self.settings)
            raise UserError(
                f"{settings_path.parent} cannot be resumed with a changed {changes}. "
                "Restore the previous values, or omit --resume to start a new run."
            )


def _describe_changes(old_settings: dict[str, Any], new_settings: dict[str, Any]) -> str:
    old_values = get_defaults() | flatten(old_settings)
    new_values = get_defaults() | flatten(new_settings)
    return ", ".join(
        f"{key} (was {old_values.get(key)}, now {new_values.get(key)})"
        for key in sorted(old_values.keys() | new_values.keys())
        if old_values.get(key) != new_values.get(key)
    )
