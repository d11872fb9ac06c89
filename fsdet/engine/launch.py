"""Starting one process per GPU on this machine. All exit if one fails or the parent dies."""

import multiprocessing
import multiprocessing.connection
import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import torch
from torch.multiprocessing.spawn import ProcessContext, ProcessException, spawn

from fsdet.engine.device import choose_device
from fsdet.engine.runtime import RENDEZVOUS_VARIABLE
from fsdet.utils.errors import UserError
from fsdet.utils.io import write_atomically
from fsdet.utils.process import configure_process
from fsdet.utils.signals import ignore_scheduler_signals

SIGKILL_EXIT_CODE = -9


def launch(function: Callable[[], None], process_count: int, device: str) -> None:
    """Run the picklable `function` on `process_count` ranks, starting at `device`."""
    if process_count < 1:
        raise UserError(
            f"--num-gpus must be at least 1, got {process_count}. "
            "For the CPU, set device=cpu (--device cpu for video)."
        )
    if "WORLD_SIZE" in os.environ and "RANK" in os.environ:  # torchrun has started the ranks
        if process_count not in (1, int(os.environ.get("LOCAL_WORLD_SIZE", 1))):
            raise UserError("Under torchrun, --nproc-per-node sets the ranks. Remove --num-gpus.")
        process_count = 1
    if process_count == 1:
        function()
        return
    choose_device("cuda" if device == "auto" else device, process_count - 1)
    with tempfile.TemporaryDirectory(prefix="fsdet-") as name:
        directory = Path(name)
        context = spawn(_run_rank, (function, process_count, directory), process_count, join=False)
        try:
            while context.sentinels:
                # Before `join`, which itself kills the ranks that are slow to stop.
                exit_codes = _wait_for_exit_codes(context)
                context.join(grace_period=1)
        except ProcessException as error:
            # A failed rank makes the others fail too, so the earliest report names the cause.
            reports = sorted(directory.glob("error-*"), key=lambda path: path.stat().st_mtime_ns)
            if reports:
                raise UserError(reports[0].read_text(encoding="utf-8")) from error
            for rank, exit_code in enumerate(exit_codes):
                if exit_code == SIGKILL_EXIT_CODE:
                    raise UserError(
                        f"Rank {rank} was killed, perhaps for lack of memory, and the other ranks "
                        "were stopped. The same command resumes from the last checkpoint."
                    ) from error
            raise
        finally:
            for process in context.processes:
                process.kill()


def _wait_for_exit_codes(context: ProcessContext) -> list[int | None]:
    """Wait until a running rank exits. Return each rank's exit code, or None if it still runs."""
    for sentinel in multiprocessing.connection.wait(context.sentinels):
        context.processes[context.sentinels[sentinel]].join()
    return [process.exitcode for process in context.processes]


def _run_rank(rank: int, function: Callable[[], None], process_count: int, directory: Path) -> None:
    initialize_child_process(process_count)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(process_count), LOCAL_WORLD_SIZE=str(process_count))
    os.environ[RENDEZVOUS_VARIABLE] = str(directory / "rendezvous")  # needs no free port
    try:
        function()
    except (UserError, OSError) as error:
        with write_atomically(directory / f"error-{rank}") as report:
            report.write_text(str(error), encoding="utf-8")
        os._exit(1)  # an orderly exit could wait for the other ranks


def initialize_child_process(process_count: int) -> None:
    """Give this process 1/`process_count` of the threads, and make it exit with its parent."""
    configure_process()
    ignore_scheduler_signals()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(max(torch.get_num_threads() // process_count, 1))


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
