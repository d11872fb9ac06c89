"""Loading a model file that a config names: an fsdet model, or a checkpoint of TFA's code."""

from dataclasses import replace
from pathlib import Path

from fsdet.config.schema import Config, ModelConfig
from fsdet.data.folds import Fold
from fsdet.evaluation.coco import DEFAULT_MAX_DETS
from fsdet.interop.detectron2.conversion import load_tfa_checkpoint
from fsdet.modeling.interfaces import DetectionModel
from fsdet.modeling.loading import load_model
from fsdet.modeling.serialization import StoredFile, resolve_model_file


def load_configured_model(
    path: Path, config: Config, fold: Fold
) -> tuple[DetectionModel, StoredFile]:
    """Return the model at `path`, a file or a run directory, and the file's stored contents.

    A TFA checkpoint holds only weights, so `config` gives its architecture and `fold` its classes.
    """
    path = resolve_model_file(path)
    converted_model = load_tfa_checkpoint(path, config.model, fold)
    if converted_model is None:
        return load_model(path)
    return converted_model, StoredFile({"training": {"converted_from": path.name}}, {})


def raise_detection_limit(model_config: ModelConfig, max_dets: int) -> ModelConfig:
    """Return `model_config` with enough detections for a `max_dets` above the default."""
    if max_dets <= max(DEFAULT_MAX_DETS, model_config.max_detections):
        return model_config
    return replace(model_config, max_detections=max_dets)
