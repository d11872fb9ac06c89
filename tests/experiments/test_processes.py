"""Distributed runs, concurrent runs, and runs that are killed or interrupted."""

import errno
import os
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
from torch.multiprocessing import ProcessRaisedException

from fsdet.engine.launch import launch
from helpers import (
    assert_same_weights,
    build_train_arguments,
    list_child_processes,
    read_results,
    start_command,
    wait_for_exit,
    wait_for_file,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks in /proc")

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
TORCHRUN += ["--nproc-per-node", "2", "tools/train_net.py"]


def is_running(pid):
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())  # empty for a zombie
    except OSError:
        return False


def wait_for_termination(pids):
    for _ in range(600):
        if not any(map(is_running, pids)):
            return
        time.sleep(0.1)
    pytest.fail(f"Processes {pids} are still running after 60 seconds.")


def test_repeatedly_killed_run_matches_uninterrupted_run(fsdet, scenes, tmp_path):
    overrides = ["base.steps=40", "finetune.steps=200", "checkpoint_every=20", "precision=auto"]
    fsdet(*build_train_arguments(scenes, tmp_path / "uninterrupted", *overrides))
    arguments = build_train_arguments(scenes, tmp_path / "killed", "--resume", *overrides)
    for pattern in ("base/*/step_*20.*", "base/*/*step_*40.*", "tiny*/step_*40.*", "tiny*/valid*"):
        process = start_command(arguments)
        wait_for_file(process, tmp_path / "killed", pattern)
        process.kill()
        wait_for_exit(process, -signal.SIGKILL)
    wait_for_exit(start_command(arguments))
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "killed")
    expected = read_results(tmp_path / "uninterrupted")[0]
    actual = read_results(tmp_path / "killed")[0]
    assert (actual["selected"], actual["last"]) == (expected["selected"], expected["last"])


def test_killed_run_terminates_loader_workers(scenes, tmp_path):
    process = start_command(
        build_train_arguments(scenes, tmp_path, "base.steps=100000", "workers=2")
    )
    wait_for_file(process, tmp_path, "base/*/step_*")
    workers = list_child_processes(process, running=b"")
    assert len(workers) >= 2
    process.kill()
    wait_for_termination(workers)
    wait_for_exit(process, -signal.SIGKILL)


def test_concurrent_runs_train_base_stage_once(scenes, tmp_path):
    processes = [
        start_command(build_train_arguments(scenes, tmp_path, f"seed={seed}"), OMP_NUM_THREADS="1")
        for seed in (0, 1)
    ]
    assert "".join(map(wait_for_exit, processes)).count("Base stage: 8 steps") == 1
    assert len(list(tmp_path.rglob("results.json"))) == 2


def test_two_torchrun_ranks_match_single_rank_weights(scenes, finished, tmp_path):
    process = start_command(build_train_arguments(scenes, tmp_path)[1:], TORCHRUN)
    assert wait_for_exit(process).count("Overall AP50") == 1
    assert read_results(tmp_path)[0]["protocol"]["ranks"] == 2
    assert_same_weights(finished, tmp_path, tolerance=1e-4)


def test_two_torchrun_agents_match_single_rank_weights(scenes, finished, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    torchrun_arguments = ["-m", "torch.distributed.run", "--nnodes", "2", "--nproc-per-node", "1"]
    torchrun_arguments += ["--master-addr", "127.0.0.1", "--master-port", port]
    agents = [
        start_command(
            build_train_arguments(scenes, tmp_path)[1:],
            [*torchrun_arguments, "--node-rank", node_rank, "tools/train_net.py"],
            OMP_NUM_THREADS="1",
            GLOO_SOCKET_IFNAME="lo",
        )
        for node_rank in "01"
    ]
    assert [wait_for_exit(agent).count("Report: ") for agent in agents] == [1, 0]
    assert read_results(tmp_path)[0]["protocol"]["ranks"] == 2
    assert_same_weights(finished, tmp_path, tolerance=1e-4)


def test_rank_without_boxes_or_test_images_matches_single_rank(fsdet, scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    (data / "VOC2007/ImageSets/Main/test.txt").write_text("000100\n")
    for annotation_path in sorted(data.glob("VOC2007/Annotations/0000*.xml"))[40:]:
        annotation_path.write_text("<annotation/>")
    overrides = ["batch_size=3", "shots=1"]  # one rank gets one image, the other two
    fsdet(*build_train_arguments(data, tmp_path / "one", *overrides))
    fsdet(*build_train_arguments(data, tmp_path / "two", *overrides, "workers=1", "--num-gpus", 2))
    assert read_results(tmp_path / "two")[0]["protocol"]["ranks"] == 2
    assert_same_weights(tmp_path / "one", tmp_path / "two", tolerance=1e-4)
    assert read_results(tmp_path / "one")[0]["last"] == read_results(tmp_path / "two")[0]["last"]


@pytest.mark.parametrize("killed_process", ["rank", "launcher"])
def test_process_failure_terminates_all_ranks(scenes, tmp_path, killed_process):
    process = start_command(
        build_train_arguments(scenes, tmp_path, "base.steps=100000", "--num-gpus", 2)
    )
    wait_for_file(process, tmp_path, "base/*/step_*")
    ranks = list_child_processes(process)
    assert len(ranks) == 2
    os.kill(ranks[1] if killed_process == "rank" else process.pid, signal.SIGKILL)
    output = wait_for_exit(process, 1 if killed_process == "rank" else -signal.SIGKILL)
    if killed_process == "rank":
        assert "Rank 1 was killed" in output and "Traceback" not in output
    wait_for_termination(ranks)


def fail_on_last_rank():
    if os.environ["RANK"] == "1":
        raise ZeroDivisionError
    time.sleep(300)  # ignores SIGTERM, so the launcher has to kill it


def test_exception_is_reported_when_another_rank_is_slow_to_stop():
    with pytest.raises(ProcessRaisedException, match="ZeroDivisionError"):
        launch(fail_on_last_rank, 2, "cpu")


def test_user_error_on_two_ranks_is_printed_once(tmp_path):
    output = wait_for_exit(
        start_command(build_train_arguments(tmp_path, tmp_path, "--num-gpus", 2)), 1
    )
    assert output.count("contains no VOC2007") == 1 and "Traceback" not in output


def test_unavailable_gpu_count_is_rejected(fsdet, scenes, tmp_path):
    arguments = build_train_arguments(scenes, tmp_path, "device=auto", "--num-gpus", 99)
    assert "device=cpu" in fsdet(*arguments, code=1).err


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_stop_signal_terminates_all_ranks_without_traceback(scenes, tmp_path, stop_signal):
    # A shell's background job starts with Ctrl-C ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start_command(
        build_train_arguments(scenes, tmp_path, "base.steps=100000", "--num-gpus", 2)
    )
    signal.signal(signal.SIGINT, previous_handler)
    wait_for_file(process, tmp_path, "base/*/step_*")
    ranks = list_child_processes(process)
    for pid in [process.pid, *ranks] if stop_signal == signal.SIGINT else [process.pid]:
        os.kill(pid, stop_signal)
    output = wait_for_exit(process, 130)
    assert "Stopped" in output and "Traceback" not in output
    wait_for_termination(ranks)


def test_full_disk_loses_only_current_checkpoint(fsdet, scenes, finished, tmp_path, monkeypatch):
    def raise_disk_full(_):
        if any(tmp_path.glob("base/*/.step_0000008.*")):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        assert "disk is full" in fsdet(*build_train_arguments(scenes, tmp_path), code=1).err
    assert not list(tmp_path.rglob("*.partial"))
    assert "going on from step 4" in fsdet(*build_train_arguments(scenes, tmp_path)).err
    assert_same_weights(finished, tmp_path)
