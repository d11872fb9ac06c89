"""Running a sweep's jobs on this machine's GPUs."""

import logging
import multiprocessing
import os
import re
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from fsdet.engine.device import choose_device
from fsdet.engine.executors.jobs import Failures, Job, JobMonitor, run_job
from fsdet.engine.launch import initialize_child_process
from fsdet.utils.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LocalExecutor:
    """Runs one job at a time on each GPU. With fewer jobs than GPUs, a job may use several."""

    gpus: int | None = None  # None for all visible GPUs; with device=cpu, the process count

    def _count_devices(self, device: str) -> int:
        if self.gpus:
            return self.gpus
        return max(torch.cuda.device_count(), 1) if device in ("auto", "cuda") else 1

    def check(self, device: str) -> None:
        """Raise UserError under torchrun, or if `device` has too few usable GPUs."""
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            raise UserError("A sweep starts its own processes. Run it without torchrun.")
        device_count = self._count_devices(device)
        choose_device("cuda" if device == "auto" and device_count > 1 else device, device_count - 1)

    def run(
        self, jobs: Sequence[Job], device: str, directory: Path, allow_multi_gpu: bool
    ) -> Failures:
        """Implement `Executor.run`. Jobs run in this process if only one can run at a time."""
        device_count = self._count_devices(device)
        worker_count = min(device_count, len(jobs))
        gpus_per_job = device_count // max(worker_count, 1) if allow_multi_gpu else 1
        if worker_count <= 1:
            failures = Failures()
            for job in jobs:
                failures |= run_job(job, device, gpus_per_job)
            return failures
        first_device = choose_device(device)
        if first_device.type == "cuda":
            offsets = range(0, worker_count * gpus_per_job, gpus_per_job)
            devices = [f"cuda:{first_device.index + offset}" for offset in offsets]
        else:
            devices = ["cpu"] * worker_count
        try:
            return _run_in_processes(list(jobs), devices, gpus_per_job, directory / "logs")
        except BaseException:
            for child in multiprocessing.active_children():
                child.kill()
            raise


class _RunningJob(NamedTuple):
    job: Job
    log_path: Path
    device: str
    pool: ProcessPoolExecutor


def _run_in_processes(
    pending: list[Job], free_devices: list[str], gpus_per_job: int, log_directory: Path
) -> Failures:
    """Run each `pending` job in a separate process, so that a killed job affects no other."""
    worker_count = len(free_devices)
    monitor = JobMonitor(len(pending))
    failures = Failures()
    running: dict[Future[Failures], _RunningJob] = {}
    log_directory.mkdir(exist_ok=True)
    while pending or running:
        while pending and free_devices:
            job = pending.pop(0)
            device = free_devices.pop(0)
            log_path = log_directory / (re.sub(r"[ /]", "_", job.title) + ".log")
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            future = pool.submit(_run_in_child, job, device, gpus_per_job, worker_count, log_path)
            running[future] = _RunningJob(job, log_path, device, pool)
            monitor.log_start(job, log_path)
        for future in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:
            job, log_path, device, pool = running.pop(future)
            try:
                job_failures = future.result()
            except BrokenProcessPool:
                message = f"It was killed, perhaps for lack of memory. See {log_path}."
                job_failures = {job.title: message}
            pool.shutdown()
            free_devices.append(device)
            failures |= job_failures
            monitor.log_completion(job, job_failures)
        monitor.log_progress([(entry.job, entry.log_path) for entry in running.values()])
    return failures


def _run_in_child(
    job: Job, device: str, gpu_count: int, worker_count: int, log_path: Path
) -> Failures:
    """Run `job` with stdout and stderr redirected to `log_path`."""
    initialize_child_process(worker_count)
    with log_path.open("ab") as file:
        for file_descriptor in (1, 2):
            os.dup2(file.fileno(), file_descriptor)
    return run_job(job, device, gpu_count)
