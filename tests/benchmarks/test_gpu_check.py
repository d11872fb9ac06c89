import subprocess
import sys

import gpu_check
import pytest
from gpu_check import Part

from helpers import REPOSITORY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory in /proc")

HANGING_PROGRAM = "import atexit, time; atexit.register(print, 'summary at exit'); time.sleep(600)"


def test_dry_run_passes_every_part(tmp_path):
    arguments = f"ARGS=--dry-run --out {tmp_path / 'report.md'} data.root={tmp_path}"
    command = ["make", "gpu-check", arguments, f"PYTHON={sys.executable}", "VENV=none"]
    exit_code = subprocess.run(command, cwd=REPOSITORY).returncode
    report = (tmp_path / "report.md").read_text("utf-8")
    assert exit_code == 0 and report.count("| passed |") == 6, report
    assert "generated scenes" in report  # data.root is empty
    for text in ("dry run", "Base training", "kernels, busy", "distinct input", "fourier_res5"):
        assert text in report


def test_failure_or_timeout_does_not_stop_later_parts(monkeypatch, tmp_path):
    parts = [
        Part("failure", ["-c", "import os; raise ValueError(os.getcwd() + '/file')"], 60),
        Part("hang", ["-c", HANGING_PROGRAM], 2),
        Part("success", ["-c", "print(6 * 7)"], 60),
    ]
    monkeypatch.setattr(gpu_check, "list_parts", lambda *_: parts)
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--out", str(tmp_path / "report.md")])
    assert gpu_check.main() == 1
    report = (tmp_path / "report.md").read_text("utf-8")
    for text in ("failed with exit code 1", "ValueError: ./file", "hang | timed out", "    42"):
        assert text in report
    assert "    summary at exit" in report
