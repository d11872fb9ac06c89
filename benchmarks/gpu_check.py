"""Run every GPU test and benchmark offline, and write one report.

    python benchmarks/gpu_check.py [--out FILE.md] [--only tests,speed] [--dry-run] [key=value ...]

Each part is a subprocess with a timeout, so a failure or a hang does not stop the later parts.
`--dry-run` runs the same parts on the CPU with a tiny model; its timings are not representative.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

REPOSITORY = Path(__file__).resolve().parents[1]
TOTAL_TIMEOUT = 570  # seconds
MAX_OUTPUT_LINES = 150  # per part
MAX_TEST_PROCESSES = 6  # each one holds a CUDA context
INTERRUPT_TIMEOUT = 5  # seconds
DRY_RUN_OVERRIDES = [
    "device=cpu",
    "kernels=standard",
    "precision=fp32",
    "batch_size=2",
    "model.depth=18",
    "model.train_sizes=[48,64]",
    "model.test_size=64",
    "model.train_proposals=4",
    "model.test_proposals=4",
    "model.sampled_regions=4",
    "model.sampled_anchors=8",
]


class Part(NamedTuple):
    """One subprocess of the check, with its additional environment `variables`."""

    name: str
    arguments: list[str]  # for the Python interpreter
    timeout: float  # seconds
    variables: Mapping[str, str] = MappingProxyType({})


class PartResult(NamedTuple):
    name: str
    status: str
    seconds: float
    output: str


def list_parts(overrides: Sequence[str], dry_run: bool) -> list[Part]:
    """Return the parts in the order in which they run. `overrides` go to each benchmark."""
    tests = ["-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]
    if importlib.util.find_spec("xdist") and not dry_run:
        tests += ["-n", "logical", f"--maxprocesses={MAX_TEST_PROCESSES}"]
    if dry_run:
        options = ["--warmup", "1", "--rounds", "1", *DRY_RUN_OVERRIDES, *overrides]
    else:
        options = ["device=cuda", *overrides]
    no_compiler = {"TORCH_COMPILE_DISABLE": "1"} if dry_run else {}  # it needs a minute and g++
    return [
        Part("environment", ["benchmarks/environment.py"], 40),
        # A thread per core in each test process would oversubscribe the CPU.
        Part("tests", tests, 200, {"OMP_NUM_THREADS": "1"}),
        Part("speed", ["benchmarks/speed.py", "--only", "train,predict_all", *options], 240),
        Part("profile", ["benchmarks/step_profile.py", *options], 60),
        Part("counts", ["benchmarks/step_counts.py", *options], 60),
        Part("alternatives", ["benchmarks/alternatives.py", *options], 240, no_compiler),
    ]


def run_part(part: Part, timeout: float) -> PartResult:
    """Run `part` for at most `timeout` seconds, then kill it and all of its child processes."""
    variables = {
        **os.environ,
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8",
        "COLUMNS": "160",
        **part.variables,
    }
    start_time = time.monotonic()
    # A pipe would stay open for as long as any child process lives.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *part.arguments],
            cwd=REPOSITORY,
            env=variables,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            exit_code = process.wait(timeout)
            status = f"failed with exit code {exit_code}" if exit_code else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
            process.send_signal(signal.SIGINT)  # pytest prints its failures only when it exits
            with suppress(subprocess.TimeoutExpired):
                process.wait(INTERRUPT_TIMEOUT)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return PartResult(part.name, status, time.monotonic() - start_time, log.read())


def format_report(results: Sequence[PartResult], dry_run: bool) -> str:
    """Return Markdown without the paths of the user's installation, so that it can be shared."""
    lines = ["# fsdet GPU check", ""]
    if dry_run:
        lines += ["A dry run on the CPU with a tiny model. It measures no GPU.", ""]
    lines += ["| Part | Status | Seconds |", "|---|---|---|"]
    lines += [f"| {result.name} | {result.status} | {result.seconds:.0f} |" for result in results]
    for result in results:
        output_lines = result.output.splitlines()[-MAX_OUTPUT_LINES:]
        lines += ["", f"## {result.name}", "", *(f"    {line}".rstrip() for line in output_lines)]
    report = "\n".join(lines) + "\n"
    for path, placeholder in ((sys.prefix, "PREFIX"), (REPOSITORY, "."), (Path.home(), "~")):
        report = report.replace(f"{path}{os.sep}", f"{placeholder}{os.sep}")
    return report


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--only", help="comma-separated part names; default: all")
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_intermixed_args()

    parts = list_parts(arguments.overrides, arguments.dry_run)
    if arguments.only:
        names = arguments.only.split(",")
        known_names = [part.name for part in parts]
        if not set(names) <= set(known_names):
            parser.error(f"--only must be among {', '.join(known_names)}, got {arguments.only}")
        parts = [part for part in parts if part.name in names]

    # A shell's background job ignores SIGINT, and the parts would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    deadline = time.monotonic() + TOTAL_TIMEOUT
    results = []
    for index, part in enumerate(parts, 1):
        seconds_left = max(deadline - time.monotonic(), 0)
        print(f"[{index}/{len(parts)}] {part.name}; at most {seconds_left:.0f} s left", flush=True)
        results.append(run_part(part, min(part.timeout, seconds_left)))
        print(f"    {results[-1].status} in {results[-1].seconds:.0f} s", flush=True)
        # Rewritten after each part, so that an interrupted check leaves a report too.
        arguments.out.write_text(format_report(results, arguments.dry_run), encoding="utf-8")
    print(f"Report: {arguments.out}")
    return int(any(result.status != "passed" for result in results))


if __name__ == "__main__":
    raise SystemExit(main())
