"""The `fsdet` command. It imports only the module of the requested subcommand."""

import argparse
import importlib
import io
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import fsdet
from fsdet.utils.errors import UserError
from fsdet.utils.logging import use_console_logging
from fsdet.utils.process import configure_process

COMMANDS = {
    "demo": "Run the whole pipeline on a synthetic data set.",
    "download": "Download PASCAL VOC, its published shot lists, or MS-COCO.",
    "check": "Validate a data set and list its problems.",
    "shots": "Save the shots that a run would use.",
    "train": "Train both stages, select a checkpoint and test it.",
    "sweep": "Run folds × shots × seeds, and write their tables and report.",
    "report": "Rebuild the report of a run, a sweep or a fit.",
    "evaluate": "Evaluate detections against labels.",
    "fit": "Train a detector of custom classes on a few labelled images.",
    "predict": "Detect objects in images, and draw the detections.",
    "convert": "Convert a checkpoint of detectron2, DeFRCN or TFA into a model.",
    "export": "Export a model to ONNX or detectron2, or as a self-contained file.",
    "episodes": "Evaluate N-way K-shot classification or segmentation on PASCAL-5i.",
    "video": "Recognise actions in a new domain from a few clips.",
}
VIDEO_COMMANDS = {
    "train": "Train a method on one base set or several.",
    "evaluate": "Evaluate N-way K-shot episodes of a novel set.",
    "distance": "Measure the domain distance from base sets to a novel set, of clips or images.",
    "study": "Run base sets × novel sets × methods, and write their tables and report.",
}


def run_program(arguments: Sequence[str] | None = None) -> int:
    """Configure this process for fsdet, and return `main(arguments)`. This is the entry point.

    SIGTERM, which Docker and Slurm send, is handled like Ctrl-C.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    configure_process()
    return main(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, by default `sys.argv[1:]`, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a class name may not be encodable
    use_console_logging()
    argv = list(sys.argv[1:] if arguments is None else arguments)
    is_video_command = argv[:1] == ["video"]
    command_names = argv[:2] if is_video_command else argv[:1]
    _build_command_parser().parse_args(command_names)  # exits unless they name a command

    descriptions = VIDEO_COMMANDS if is_video_command else COMMANDS
    parser = argparse.ArgumentParser(
        " ".join(["fsdet", *command_names]), description=descriptions[command_names[-1]]
    )
    try:
        command = importlib.import_module(f"fsdet.cli.{'_'.join(command_names)}")
        command.add_arguments(parser)
        options = parser.parse_intermixed_args(argv[len(command_names) :])
        for name, value in vars(options).items():
            if isinstance(value, Path):  # a shell does not expand --out=~/x
                setattr(options, name, value.expanduser())
        return int(command.run(options) or 0)
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        print("Error: Out of memory. Free some memory, or use smaller inputs.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Stopped. Run the same command to resume from any saved state.", file=sys.stderr)
        return 130


def _build_command_parser() -> argparse.ArgumentParser:
    """Return a parser of only the command names, --help and --version."""
    parser = argparse.ArgumentParser(prog="fsdet", description=fsdet.__doc__)
    parser.add_argument("--version", action="version", version=f"fsdet {fsdet.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    subparsers = {name: commands.add_parser(name, help=text) for name, text in COMMANDS.items()}
    video_parser = subparsers["video"]
    if sys.version_info >= (3, 14):
        parser.suggest_on_error = video_parser.suggest_on_error = True
    video_commands = video_parser.add_subparsers(required=True, metavar="COMMAND")
    for name, text in VIDEO_COMMANDS.items():
        video_commands.add_parser(name, help=text)
    return parser
