"""The interfaces of a job and of an executor, and reporting on running jobs."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from fsdet.utils.errors import describe_error
from fsdet.utils.progress import SECONDS_BETWEEN_LOG_LINES

logger = logging.getLogger(__name__)

Failures = dict[str, str]  # the error message by the title of what failed


class Job(Protocol):
    """A picklable unit of work, identified by its `title`."""

    @property
    def title(self) -> str: ...

    def __call__(self, device: str, gpu_count: int, /) -> Failures:
        """Run on `gpu_count` devices, starting at `device`. A repeated call must resume."""


class Executor(Protocol):
    """Schedules jobs on devices."""

    def check(self, device: str) -> None:
        """Raise UserError for a setting that would make every job on `device` fail."""

    def run(
        self, jobs: Sequence[Job], device: str, directory: Path, allow_multi_gpu: bool
    ) -> Failures:
        """Run all `jobs` to completion on `device`, with their logs under `directory`.

        `allow_multi_gpu` is whether one job can use more than one GPU.
        """


def run_job(job: Job, device: str, gpu_count: int) -> Failures:
    """Run `job` on `gpu_count` devices from `device`, and return an exception as a failure."""
    try:
        return job(device, gpu_count)
    except Exception as error:
        cause = describe_error(error)
        logger.info(f"{job.title} failed: {cause}")
        return {job.title: cause}


class JobMonitor:
    """Logs the progress of `job_count` jobs that run in other processes."""

    def __init__(self, job_count: int) -> None:
        self.job_count = job_count
        self.finished_count = 0
        self.last_progress_time = time.monotonic()
        self.pending_reasons: dict[str, str] = {}  # by job title

    def log_start(self, job: Job, log_path: Path) -> None:
        """Log that `job` has started, and writes to `log_path`."""
        logger.info(f"Started {job.title}. Its log is {log_path}.")

    def log_pending(self, job: Job, reason: str) -> None:
        """Log the `reason` that `job` is still queued, unless it is unchanged."""
        if self.pending_reasons.get(job.title) != reason:
            self.pending_reasons[job.title] = reason
            logger.info(f"{job.title} is pending: {reason}")

    def log_completion(self, job: Job, failures: Failures) -> None:
        """Log that `job` has finished, and whether it had `failures`."""
        self.finished_count += 1
        status = "failed" if failures else "is done"
        logger.info(f"Job {self.finished_count} of {self.job_count} {status}: {job.title}")

    def log_progress(self, running: Sequence[tuple[Job, Path]]) -> None:
        """Log the last line of the log file of each `running` job, at a limited rate."""
        if time.monotonic() - self.last_progress_time <= SECONDS_BETWEEN_LOG_LINES:
            return
        self.last_progress_time = time.monotonic()
        for job, log_path in running:
            if not log_path.exists():
                continue
            lines = log_path.read_text("utf-8", "replace").splitlines()
            if lines:
                logger.info(f"{job.title}: {lines[-1]}")
