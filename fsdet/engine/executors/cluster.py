"""Running a sweep's jobs through submitit: on Slurm, or with its local executor."""

import logging
import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from fsdet.engine.executors.jobs import Failures, Job, JobMonitor, run_job
from fsdet.utils.errors import UserError
from fsdet.utils.process import configure_process

logger = logging.getLogger(__name__)

# submitit's own defaults are five minutes and one core.
DEFAULT_OPTIONS = {"name": "fsdet", "timeout_min": 24 * 60, "stderr_to_stdout": True}
CORES_PER_GPU = 4
VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"
POLL_INTERVAL_SECONDS = {"slurm": 10, "local": 0.2}

RESOURCE_REMEDY = (
    "Request available resources with --cluster-option, such as slurm_partition=NAME, "
    "timeout_min=N or cpus_per_task=N. With no GPU, set device=cpu."
)
SubmittedJob = tuple[Job, submitit.Job[Failures]]


class _RequeueableTask(submitit.helpers.Checkpointable):
    """Runs a job, which Slurm requeues after a timeout or preemption, and which then resumes."""

    def __init__(self, inherits_gpus: bool) -> None:
        self.inherits_gpus = inherits_gpus
        self.visible_devices = os.environ.get(VISIBLE_DEVICES_VARIABLE)

    def __call__(self, job: Job, device: str, gpu_count: int) -> Failures:
        configure_process()
        # The local executor overwrites the variable with 0, 1 and so on, and rejects UUIDs.
        if self.inherits_gpus:
            os.environ.pop(VISIBLE_DEVICES_VARIABLE, None)
            if self.visible_devices is not None:
                os.environ[VISIBLE_DEVICES_VARIABLE] = self.visible_devices
        return run_job(job, device, gpu_count)


@dataclass(frozen=True)
class ClusterExecutor:
    """Submits jobs through submitit, and polls until they finish."""

    name: str  # "slurm" or "local"
    gpus: int  # per job, if the job can use several
    options: Mapping[str, Any]  # for submitit's `update_parameters`

    def check(self, device: str) -> None:
        """Raise UserError if submitit rejects the cluster's name or options for `device`."""
        with TemporaryDirectory() as directory:
            self._build_executor(Path(directory), device, 1)

    def _build_executor(
        self, log_directory: Path, device: str, gpu_count: int
    ) -> submitit.AutoExecutor:
        resources = {"cpus_per_task": CORES_PER_GPU * gpu_count}
        if device != "cpu":
            resources["gpus_per_node"] = gpu_count
        try:
            executor = submitit.AutoExecutor(log_directory, self.name)
            executor.update_parameters(**DEFAULT_OPTIONS | resources | dict(self.options))
        except (AssertionError, NameError, RuntimeError, ValueError) as error:
            raise UserError(f"Invalid --cluster or --cluster-option: {error}") from error
        return executor

    def run(
        self, jobs: Sequence[Job], device: str, directory: Path, allow_multi_gpu: bool
    ) -> Failures:
        """Implement `Executor.run`. An exception cancels the jobs that have not finished."""
        gpu_count = self.gpus if allow_multi_gpu else 1
        executor = self._build_executor(directory / "logs", device, gpu_count)
        monitor = JobMonitor(len(jobs))
        sets_visible_gpus = any(key.endswith("visible_gpus") for key in self.options)
        task = _RequeueableTask(inherits_gpus=self.name == "local" and not sets_visible_gpus)
        failures = Failures()
        pending = list(jobs)
        running: list[SubmittedJob] = []
        try:
            while pending or running:
                # The local executor has no queue, and would put all jobs on the same GPU.
                free_slots = len(pending) if self.name == "slurm" else 1 - len(running)
                running += _submit_jobs(
                    executor, task, pending[:free_slots], device, gpu_count, monitor
                )
                del pending[:free_slots]
                time.sleep(POLL_INTERVAL_SECONDS[self.name])
                for job, handle in self._list_finished_jobs(running, monitor):
                    running.remove((job, handle))
                    job_failures = _read_failures(job, handle)
                    failures |= job_failures
                    monitor.log_completion(job, job_failures)
                monitor.log_progress([(job, handle.paths.stdout) for job, handle in running])
        finally:
            for _, handle in running:
                handle.cancel(check=False)
        return failures

    def _list_finished_jobs(
        self, running: Sequence[SubmittedJob], monitor: JobMonitor
    ) -> list[SubmittedJob]:
        if self.name == "local":
            return [(job, handle) for job, handle in running if handle.done()]
        # submitit queries sacct, so without accounting it would wait forever for a killed job.
        command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i %r"]
        queue = subprocess.run(command, capture_output=True, text=True)
        if queue.returncode:
            logger.info(f"squeue failed, and will be retried: {queue.stderr.strip()}")
            return []
        reasons = dict(line.split(" ", 1) for line in queue.stdout.splitlines())
        for job, handle in running:
            reason = reasons.get(handle.job_id, "None")
            if reason != "None":
                remedy = RESOURCE_REMEDY if reason.startswith("Partition") else ""
                monitor.log_pending(job, f"{reason}. {remedy}".strip())
        return [(job, handle) for job, handle in running if handle.job_id not in reasons]


def _submit_jobs(
    executor: submitit.Executor,
    task: _RequeueableTask,
    jobs: Sequence[Job],
    device: str,
    gpu_count: int,
    monitor: JobMonitor,
) -> list[SubmittedJob]:
    if not jobs:
        return []
    try:
        with executor.batch():
            submitted = [(job, executor.submit(task, job, device, gpu_count)) for job in jobs]
    except (FailedJobError, FailedSubmissionError) as error:
        raise UserError(f"Slurm rejected the jobs: {error}\n{RESOURCE_REMEDY}") from error
    for job, handle in submitted:
        monitor.log_start(job, handle.paths.stdout)
    return submitted


def _read_failures(job: Job, handle: submitit.Job[Failures]) -> Failures:
    handle.paths.submitted_pickle.unlink(missing_ok=True)  # it holds all labels
    with suppress(FailedJobError):
        if handle.paths.result_pickle in handle.paths.folder.iterdir():  # NFS caches `exists`
            return handle.result()
    return {job.title: f"The job was killed or timed out. See {handle.paths.stdout}."}
