import csv
import json
import os
import shutil
import signal
import statistics
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from fsdet import Detector
from fsdet.cli.main import main
from fsdet.detectors.faster_rcnn.model import FasterRCNN
from fsdet.engine.executors import local
from fsdet.experiments import finetuning
from fsdet.experiments.grid import parse_axes
from fsdet.modeling.loading import load_model
from fsdet.modeling.serialization import read_stored
from fsdet.utils.errors import UserError
from helpers import (
    build_train_arguments,
    list_child_processes,
    read_results,
    start_command,
    wait_for_exit,
    wait_for_file,
)

GRID = ["shots=1,2", "seed=0,1"]


@pytest.fixture(scope="module")
def build_arguments(scenes):
    def build_sweep_arguments(output, *overrides):
        return ["sweep", *build_train_arguments(scenes, output, *overrides)[1:]]

    return build_sweep_arguments


@pytest.fixture(scope="module")
def sweep_output(build_arguments, tmp_path_factory):
    output = tmp_path_factory.mktemp("swept")
    assert main(build_arguments(output, *GRID)) == 0
    return output


@pytest.fixture
def base_output(finished, tmp_path):
    """An output directory with a finished base stage."""
    return shutil.copytree(finished / "base", tmp_path / "输出 [a=1]" / "base").parent


def find_run_directory(output, shots, seed, recipe="novel"):
    (directory,) = output.glob(f"*_{shots}shot_{recipe}_seed{seed}-*")
    return directory


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def read_sweep_file(output, name):
    (path,) = output.glob(f"sweeps/*/{name}")
    return path.read_text(encoding="utf-8")


def read_modification_times(output):
    return {path: path.stat().st_mtime_ns for path in output.rglob("*.*") if path.name != ".lock"}


def test_table_contains_mean_and_interval_over_seeds(sweep_output):
    rows = csv.DictReader(read_sweep_file(sweep_output, "table.csv").splitlines())
    key = ("2", "last", "nAP50")
    (row,) = [row for row in rows if (row["shots"], row["checkpoint"], row["measure"]) == key]
    values = [
        read_json(find_run_directory(sweep_output, 2, seed) / "results.json")["last"]["nAP50"]
        for seed in (0, 1)
    ]
    assert values[0] != values[1] and row["seeds"] == "2 of 2"
    assert float(row["mean"]) == pytest.approx(statistics.mean(values))
    assert float(row["interval"]) == pytest.approx(12.706 * abs(values[0] - values[1]) / 2, 1e-4)
    assert (
        len(list(sweep_output.rglob("results.json"))) == 4
        and len(list(sweep_output.glob("base/*"))) == 1
    )


def test_sweep_run_matches_single_run_and_stores_only_head(sweep_output, finished, scenes):
    single_results, single_directory = read_results(finished)
    directory = find_run_directory(sweep_output, 2, 0)
    assert directory.name == single_directory.name
    for key in ("selected", "last", "base_model", "validation_AP50"):
        assert read_json(directory / "results.json")[key] == single_results[key]
    assert read_json(directory / "diagnostics.json") == read_json(
        single_directory / "diagnostics.json"
    )
    for path in directory.glob("*.safetensors"):
        weights = read_stored(path, "model").groups["weights"]
        assert all(name.startswith("head.") for name in weights)
    image_path = scenes / "VOC2007/JPEGImages/000100.jpg"
    detections = Detector.load(directory).predict(image_path, 0.01)
    expected = Detector.load(single_directory).predict(image_path, 0.01)
    assert len(detections) and np.array_equal(detections.boxes, expected.boxes)


def test_runs_share_validation_pass_test_pass_and_cached_features(
    fsdet, build_arguments, base_output, monkeypatch
):
    image_names = []
    extract_features = FasterRCNN.extract_features

    def capture_names(model, batch):
        image_names.extend(batch.names)
        return extract_features(model, batch)

    monkeypatch.setattr(FasterRCNN, "extract_features", capture_names)
    captured = fsdet(
        *build_arguments(base_output, *GRID, "finetune.steps=12", "half_shot_check=true")
    )
    assert len(image_names) == len(set(image_names)) == 10 + 21  # validation and test
    assert captured.err.count(", 0 entries to compute") >= 2
    assert "Half-shot check" in captured.out and len(list(base_output.rglob("results.json"))) == 4


def test_model_loads_after_moving_output_directory_or_export(fsdet, sweep_output, tmp_path):
    moved = shutil.copytree(sweep_output, tmp_path / "moved")
    fsdet(
        "export", find_run_directory(moved, 1, 1), "--to", "fsdet", "--out", tmp_path / "exported"
    )
    expected = load_model(find_run_directory(moved, 1, 1))[0].state_dict()
    (base,) = moved.glob("base/*/model.safetensors")
    shutil.copy(tmp_path / "exported/model.safetensors", base)
    with pytest.raises(UserError, match="missing or has changed"):
        load_model(find_run_directory(moved, 1, 1))
    shutil.rmtree(moved)
    exported = load_model(tmp_path / "exported")[0].state_dict()
    assert all(exported[name].equal(tensor) for name, tensor in expected.items())


def test_models_load_after_base_weights_are_deleted(fsdet, build_arguments, base_output, tmp_path):
    (base,) = base_output.glob("base/*")
    fsdet(*build_arguments(tmp_path / "out", "seed=0,1", f"base.weights={base}"))
    shutil.rmtree(base_output)
    assert len(Detector.load(find_run_directory(tmp_path / "out", 2, 1)).classes) == 20


def test_recipes_share_base_stage_and_shots_within_fold(fsdet, shared, tmp_path):
    tiny = "novel_classes=null model.test_size=48 model.train_sizes=[48] model.test_proposals=2"
    grid = "fold=1,2 recipe=defrcn,defrcn_fsod shots=1 base.steps=1 finetune.steps=1 validation=4"
    overrides = [*tiny.split(), *grid.split()]
    captured = fsdet(
        "sweep", *build_train_arguments(shared / "voc-sample", tmp_path, *overrides)[1:]
    )
    assert len(list(tmp_path.glob("base/*"))) == 2
    assert captured.out.count("4 of 4 runs") == 1 and "not averaged" in captured.out
    for fold in (1, 2):
        shots = {}
        for recipe in ("defrcn", "defrcn_fsod"):
            (path,) = tmp_path.glob(f"*fold{fold}_1shot_{recipe}_seed0*/shots.json")
            shots[recipe] = read_json(path)["shots"]
        assert len(shots["defrcn_fsod"]) == 5 and shots["defrcn"][-5:] == shots["defrcn_fsod"]
    for path in tmp_path.glob("*shot*/*.safetensors"):
        assert not any("res5" in name for name in read_stored(path, "model").groups["weights"])
    table = read_sweep_file(tmp_path, "table.md")
    assert "| Fold 2 | TFA cosine, 30 seeds | quoted |  | 18.3 |" in table
    assert "| Mean of folds 1, 2 | tiny_c4 defrcn_fsod | last |  | n/a |" in table


def test_failed_run_is_isolated_and_is_the_only_run_repeated(
    fsdet, build_arguments, sweep_output, base_output, monkeypatch
):
    finetune = finetuning.finetune

    def fail_one_run(job, runtime):
        if "2shot_novel_seed1" in job.directory.name:
            raise RuntimeError("injected failure")
        return finetune(job, runtime)

    with monkeypatch.context() as patch:
        patch.setattr(finetuning, "finetune", fail_one_run)
        captured = fsdet(*build_arguments(base_output, *GRID), code=1)
    assert "injected failure" in captured.err and "3 of 4 runs" in captured.out
    for name in ("table.md", "table.tex", "report.html"):
        assert "1 of 2" in read_sweep_file(base_output, name)
    before = read_modification_times(find_run_directory(base_output, 1, 1))
    assert fsdet(*build_arguments(base_output, *GRID)).err.count("Fine-tuning tiny") == 1
    assert read_modification_times(find_run_directory(base_output, 1, 1)) == before
    assert read_sweep_file(base_output, "table.csv") == read_sweep_file(sweep_output, "table.csv")
    before = read_modification_times(base_output)
    fsdet(*build_arguments(base_output, *GRID))
    assert read_modification_times(base_output) == before


def test_shot_and_base_stage_errors_fail_only_dependent_runs(fsdet, build_arguments, base_output):
    grid = ["shots=2,999", "base.learning_rate=0.02,1e30"]
    captured = fsdet(*build_arguments(base_output, *grid), code=1)
    assert "fewer than the 999 shots" in captured.err and "not finite" in captured.err
    assert "1 of 4 runs" in captured.out and "missing (0 of 1)" in read_sweep_file(
        base_output, "table.md"
    )


def test_repeatedly_killed_sweep_produces_identical_table(
    fsdet, build_arguments, sweep_output, base_output
):
    for pattern in ("*1shot*seed0*/step_*", "*/results.json"):
        process = start_command(build_arguments(base_output, *GRID))
        wait_for_file(process, base_output, pattern)
        process.kill()
        wait_for_exit(process, -signal.SIGKILL)
    fsdet(*build_arguments(base_output, *GRID))
    assert read_sweep_file(base_output, "table.csv") == read_sweep_file(sweep_output, "table.csv")


def test_concurrent_sweeps_execute_each_stage_once(fsdet, build_arguments, tmp_path):
    sweeps = [
        start_command(build_arguments(tmp_path, f"seed={seeds}"), OMP_NUM_THREADS="1")
        for seeds in ("0,1", "2,1")
    ]
    output = "".join(map(wait_for_exit, sweeps))
    assert (output.count("Base stage: 8 steps"), output.count("Fine-tuning tiny")) == (1, 3)
    assert all("| last | 2 |" in path.read_text() for path in tmp_path.glob("sweeps/*/table.md"))
    fsdet("report", tmp_path)
    assert "| last | 3 |" in (tmp_path / "overview/table.md").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="finds the jobs in /proc")
def test_killed_job_does_not_affect_concurrent_jobs(build_arguments, base_output):
    process = start_command(build_arguments(base_output, "base.steps=8,100000,6", "--num-gpus", 2))
    wait_for_file(process, base_output, "base/*/step_0000012.*")
    (long_job_pid,) = (
        pid
        for pid in list_child_processes(process)
        if "100000" in get_log_path(pid).read_text(errors="replace")
    )
    os.kill(long_job_pid, signal.SIGKILL)
    output = wait_for_exit(process, 1)
    assert "It was killed" in output and "2 of 3 runs" in output and "Traceback" not in output


def get_log_path(pid):
    """Return the file that is the stderr of process `pid`, or else the null device."""
    path = Path(f"/proc/{pid}/fd/2").resolve()
    return path if path.is_file() else Path(os.devnull)


def test_single_base_stage_uses_all_devices(fsdet, build_arguments, finished, tmp_path):
    fsdet(*build_arguments(tmp_path, "--num-gpus", "2"))
    protocol = read_results(tmp_path)[0]["protocol"]
    assert (protocol["base_stage"]["ranks"], protocol["ranks"]) == (2, 1)
    actual = load_model(read_results(tmp_path)[1])[0].state_dict()
    expected = load_model(read_results(finished)[1])[0].state_dict()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("job_count", "allow_multi_gpu", "device_indices", "gpus_per_job"),
    [(2, True, [0, 2], 2), (3, True, [0, 1, 2], 1), (9, False, [0, 1, 2, 3, 4], 1)],
)
def test_concurrent_jobs_get_disjoint_gpus(
    monkeypatch, tmp_path, job_count, allow_multi_gpu, device_indices, gpus_per_job
):
    def get_assignment(jobs, devices, gpu_count, log_directory):
        return devices, gpu_count

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 5)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    monkeypatch.setattr(local, "_run_in_processes", get_assignment)
    assignment = local.LocalExecutor().run([None] * job_count, "auto", tmp_path, allow_multi_gpu)
    assert assignment == ([f"cuda:{index}" for index in device_indices], gpus_per_job)


def test_submitit_local_executor_produces_identical_table(
    fsdet, build_arguments, sweep_output, base_output
):
    captured = fsdet(
        *build_arguments(
            base_output, *GRID, "--cluster", "local", "--cluster-option", "timeout_min=9"
        )
    )
    assert "Job 1 of 1 is done" in captured.err
    assert read_sweep_file(base_output, "table.csv") == read_sweep_file(sweep_output, "table.csv")


@pytest.mark.parametrize(
    ("extra_arguments", "message"),
    [
        (["fold=1,2"], "novel_classes overrides fold"),
        (["seed=0,x"], "Correct seed"),
        (["sed=0,1"], "Did you mean seed?"),
        (["seed=0,"], "empty value"),
        (["seed=0..99999999999"], "at most 10,000"),
        (["seed=0..999", "shots=1..11"], "at most 10,000"),
        (["device=cpu,cuda"], "--num-gpus"),
        (["device=auto", "--num-gpus", "99"], "device=cpu"),
        (["--cluster", "local", "--cluster-option", "hours=1"], "--cluster-option"),
        (["--cluster", "local", "--cluster-option", "slurm_partiton=a"], "--cluster-option"),
    ],
)
def test_invalid_arguments_are_rejected_before_training(
    fsdet, build_arguments, tmp_path, extra_arguments, message
):
    assert message in fsdet(*build_arguments(tmp_path, *extra_arguments), code=1).err
    assert not list(tmp_path.rglob("*.safetensors"))


def test_finished_runs_with_different_metric_are_rejected(fsdet, build_arguments, sweep_output):
    assert "metric=voc07" in fsdet(*build_arguments(sweep_output, *GRID, "metric=coco"), code=1).err


def test_paths_and_lists_are_not_swept():
    overrides = ["seed=3,0..2,1", "data.root=a,b", "novel_classes=a,b", "model.train_sizes=[1,2]"]
    expected = [["3", "0", "1", "2"], ["a,b"], ["a,b"], ["[1,2]"]]
    assert list(parse_axes(overrides).values()) == expected
