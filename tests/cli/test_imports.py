import shutil

import pytest

from helpers import NOVEL_SHAPES, read_results, start_command, wait_for_exit


@pytest.mark.parametrize("command", ["--help", "check", "evaluate", "shots", "report"])
def test_command_without_model_does_not_import_torch(command, scenes, finished, tmp_path):
    run_directory = read_results(shutil.copytree(finished, tmp_path / "runs"))[1]
    arguments = {
        "check": [scenes],
        "evaluate": [scenes, run_directory / "detections.json"],
        "shots": [scenes, "--out", tmp_path / "shots.json", f"novel_classes={NOVEL_SHAPES}"],
        "report": [run_directory],
    }.get(command, [])
    log = wait_for_exit(
        start_command([command, *arguments], before=("-X", "importtime", "-m", "fsdet"))
    )
    assert " fsdet.utils.errors\n" in log and " torch\n" not in log
