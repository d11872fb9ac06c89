"""`fsdet train`, run from a checkout."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from fsdet.cli.main import run_program

if __name__ == "__main__":
    raise SystemExit(run_program(["train", *sys.argv[1:]]))
