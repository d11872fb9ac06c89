"""Follow one variant of the Dockerfile with no Docker engine, then run a command in the result.

    python .ci/docker_steps.py VARIANT DIRECTORY COMMAND...

DIRECTORY/prefix stands for the base image's empty environment, and DIRECTORY/work for the WORKDIR.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template

REPOSITORY = Path(__file__).resolve().parents[1]
ENGINE_ONLY_INSTRUCTIONS = {"USER", "WORKDIR", "VOLUME", "ENTRYPOINT", "CMD"}


def list_instructions(variant: str) -> tuple[str, list[str]]:
    """Return the base image of `variant`, and the lines of the stages that it is built from."""
    text = (REPOSITORY / "Dockerfile").read_text(encoding="utf-8").replace("\\\n", " ")
    stages = {}
    for section in text.split("\nFROM ")[1:]:
        header, *lines = section.splitlines()
        parent, _, name = header.replace("$VARIANT", variant).partition(" AS ")
        base_image, inherited_lines = stages.get(parent, (parent, []))
        stages[name] = base_image, [*inherited_lines, *lines]
    return stages[""]


def create_prefix(base_image: str, prefix: Path) -> dict[str, str]:
    """Create the environment that `base_image` starts with, and return its variables."""
    if match := re.match(r"python:([\d.]+)", base_image):
        subprocess.run([f"python{match[1]}", "-m", "venv", prefix], check=True)
        return {"PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    (prefix / "conda-meta").mkdir(parents=True)
    return {"MAMBA_ROOT_PREFIX": str(prefix)}


def main(variant: str, directory: Path, command: list[str]) -> None:
    work = directory / "work"
    work.mkdir(parents=True)
    base_image, lines = list_instructions(variant)
    variables = {**os.environ, **create_prefix(base_image, directory / "prefix")}
    for line in lines:
        instruction, _, arguments = line.partition(" ")
        if line == "ARG VARIANT":
            variables["VARIANT"] = variant
        elif instruction == "ENV":
            pairs = (assignment.split("=", 1) for assignment in arguments.split())
            variables |= {name: Template(value).substitute(variables) for name, value in pairs}
        elif instruction == "COPY":
            *sources, target = arguments.split()
            for source in (REPOSITORY / name for name in sources):
                (shutil.copytree if source.is_dir() else shutil.copy)(source, work / target)
        elif instruction == "RUN":
            subprocess.run(["sh", "-c", arguments], cwd=work, env=variables, check=True)
        elif instruction not in {*ENGINE_ONLY_INSTRUCTIONS, "#", ""}:
            raise SystemExit(f"This script cannot follow: {line}")
    subprocess.run(command, cwd=work, env=variables, check=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).resolve(), sys.argv[3:])
