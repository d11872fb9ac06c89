"""The `fsdet export` command."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fsdet.cli.options import add_overwrite, add_plugins
from fsdet.experiments.results import remove_directories
from fsdet.modeling.interfaces import DetectionModel
from fsdet.modeling.loading import load_model
from fsdet.modeling.serialization import resolve_model_file, save_model
from fsdet.utils.errors import UserError
from fsdet.utils.layout import MODEL_FILE
from fsdet.utils.outputs import Manifest, check_output_file
from fsdet.utils.plugins import load_plugin_files

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fsdet export` to `parser`."""
    parser.add_argument("model", help="a model file, or the directory of a run or a fit")
    parser.add_argument(
        "--to",
        choices=["onnx", "detectron2", "fsdet"],
        required=True,
        help="fsdet: a self-contained copy of a sweep's model",
    )
    parser.add_argument("--out", type=Path, required=True, help="a directory; for onnx, a file")
    parser.add_argument("--threshold", type=float, help="for onnx, as in `fsdet predict`")
    parser.add_argument("--tile", type=int, metavar="PIXELS", help="likewise")
    parser.add_argument(
        "--uncalibrated", action="store_true", help="omit DeFRCN's calibration of novel scores"
    )
    add_overwrite(parser)
    add_plugins(parser)


def run(arguments: Namespace) -> None:
    """Export `arguments.model` to `arguments.out` in the format `arguments.to`."""
    for option in ("threshold", "tile"):
        if getattr(arguments, option) is not None and arguments.to != "onnx":
            raise UserError(f"--{option} requires --to onnx, got --to {arguments.to}.")
    load_plugin_files(arguments.plugins)
    model, stored = load_model(arguments.model)
    if arguments.to == "fsdet":
        path = arguments.out / MODEL_FILE
        check_output_file(path, arguments.overwrite)
        training = stored.description.get("training", {})
        if "protocol" in training:  # 0.1.0 stored full paths
            training["protocol"]["config"] = remove_directories(training["protocol"]["config"])
        save_model(path, model, training, **stored.groups)
        logger.info(f"Wrote {path}.")
        return
    if model.calibration and not arguments.uncalibrated:
        raise UserError(
            f"{arguments.model} calibrates its scores with a second network, which is not "
            "exported. Add --uncalibrated to export the detector alone."
        )
    if arguments.to == "onnx":
        _export_onnx(model, arguments)
    else:
        _export_detectron2(model, arguments)


def _export_onnx(model: DetectionModel, arguments: Namespace) -> None:
    from fsdet.interop.onnx import export_to_onnx

    path = arguments.out / "model.onnx" if arguments.out.is_dir() else arguments.out
    check_output_file(path, arguments.overwrite)
    logger.info("Tracing the model, which takes up to a minute.")
    export_to_onnx(model, path, arguments.threshold, arguments.tile)
    logger.info(f"Wrote {path}.")


def _export_detectron2(model: DetectionModel, arguments: Namespace) -> None:
    from fsdet.interop.detectron2.export import CONFIG_FILE, LAYERS_FILE, export_to_detectron2

    model_path = resolve_model_file(arguments.model).resolve()
    manifest = Manifest(arguments.out, ["export", str(model_path)])
    needs_layers = export_to_detectron2(model, manifest, arguments.overwrite)
    logger.info(f"Wrote {arguments.out / CONFIG_FILE} and its weights.")
    if needs_layers:
        logger.info(f"The model has custom layers: import {arguments.out / LAYERS_FILE} first.")
