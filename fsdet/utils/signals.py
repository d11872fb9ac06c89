"""Keeping child processes alive when a scheduler signals every process of a job.

At a pre-emption, Slurm sends SIGTERM to all of them. The main process must decide what follows:
submitit waits for SIGUSR2 and requeues the job. A child that died first would fail the job instead.
"""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def ignore_scheduler_signals() -> None:
    """Ignore SIGTERM and SIGUSR2, in a child that its parent stops with SIGKILL."""
    if sys.platform == "linux":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)


@contextmanager
def block_sigterm() -> Iterator[None]:
    """Block SIGTERM in this thread, and so in each process that it forks meanwhile."""
    if sys.platform != "linux":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def initialize_loader_worker(worker_id: int) -> None:
    """Make a `DataLoader` worker, forked under `block_sigterm`, obey its parent's SIGTERM only."""
    if sys.platform != "linux":
        return
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # the inherited handler would requeue the job
    parent_id = os.getppid()

    def wait_for_parent_signal() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent_id:
            pass
        os._exit(0)

    threading.Thread(target=wait_for_parent_signal, daemon=True).start()
