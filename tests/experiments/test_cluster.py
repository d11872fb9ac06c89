import os
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from fsdet.engine.executors.cluster import ClusterExecutor
from helpers import (
    build_train_arguments,
    list_child_processes,
    start_command,
    wait_for_exit,
    wait_for_file,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes in /proc")


@pytest.mark.parametrize("visible_devices", ["3,GPU-5ebe9f43", None])
def test_local_job_inherits_visible_devices(monkeypatch, tmp_path, visible_devices):
    @dataclass
    class Job:
        title: str = "job"

        def __call__(self, device, gpus):
            return {"visible": os.environ.get("CUDA_VISIBLE_DEVICES")}

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    result = ClusterExecutor("local", 1, {}).run([Job()], "cuda", tmp_path, False)
    assert result == {"visible": visible_devices}


def list_descendants(process_id):
    tasks = Path(f"/proc/{process_id}/task").glob("*/children")
    children = [int(child) for task in tasks for child in task.read_text().split()]
    return [descendant for child in children for descendant in (child, *list_descendants(child))]


def test_preempted_job_is_requeued_after_sigterm_to_all_processes(scenes, tmp_path):
    options = ["base.steps=24", "workers=1", "--cluster", "local", "--num-gpus", 2]
    sweep = start_command(["sweep", *build_train_arguments(scenes, tmp_path, *options)[1:]])
    wait_for_file(sweep, tmp_path, "base/*/step_*04.*")
    (controller,) = list_child_processes(sweep, running=b"submitit.local")
    job, *children = list_descendants(controller)
    assert len(children) >= 4  # two ranks and their loader workers
    for process_id in (job, *children):
        with suppress(ProcessLookupError):  # a validation loader worker may have exited
            os.kill(process_id, signal.SIGTERM)
    wait_for_file(sweep, tmp_path, "base/*/step_*12.*")
    os.kill(job, signal.SIGUSR2)
    assert "1 of 1 runs" in wait_for_exit(sweep)
    logs = "".join(path.read_text("utf-8") for path in tmp_path.rglob("*_log.out"))
    assert "preempted" in logs and "going on from step" in logs
