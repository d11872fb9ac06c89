"""Building the detector that a model file describes."""

from collections.abc import Mapping
from typing import Any

from fsdet.modeling.interfaces import DetectionModel, Usage
from fsdet.modeling.serialization import (
    StoredFile,
    is_foreign,
    load_strictly,
    read_base_weights,
    read_stored,
    resolve_model_file,
)
from fsdet.utils.errors import UserError
from fsdet.utils.io import PathLike
from fsdet.utils.plugins import resolve_plugin


def load_model(path: PathLike) -> tuple[DetectionModel, StoredFile]:
    """Load the model file or run directory at `path`, on the CPU and with the standard kernels.

    Returns the model, and what its file holds besides the weights.
    """
    path = resolve_model_file(path)
    if is_foreign(path):
        raise UserError(
            f"{path} is no fsdet model. If detectron2 or DeFRCN wrote it, run `fsdet convert`."
        )
    stored = read_stored(path, "model")
    weights = stored.groups.pop("weights", {})
    try:
        if "builds_on" in stored.description:
            weights = read_base_weights(path, stored.description["builds_on"]) | weights
        model = build_described_model(stored.description)
    except (AttributeError, KeyError, TypeError, RuntimeError) as error:
        raise UserError(f"{path} describes no model that this fsdet builds ({error}).") from error
    load_strictly(model, weights, f"{path} does not fit its description")
    return model.eval(), stored


def build_described_model(description: Mapping[str, Any]) -> DetectionModel:
    """Build the model of a file's `description`, whose weights are yet to be loaded."""
    detector, classes = description["detector"], description["classes"]
    model_class = resolve_plugin("detector", detector)
    config = model_class.config_type(**description["architecture"], detector=detector)
    model: DetectionModel = model_class.from_config(config, classes)
    head = model.head
    for class_count in reversed(description.get("earlier_heads", [])):
        head.earlier = model.build_head(classes[:class_count])
        head = head.earlier
    for head, capacity in zip(model.head.lineage, description.get("capacities", []), strict=False):
        head.capacity = int(capacity)
    for head, options in zip(model.head.lineage, description.get("head_options", []), strict=False):
        head.load_options(options)
    if "calibration" in description:
        model.calibration = model.load_calibration(description["calibration"])
    model.usage = {name: Usage(**usage) for name, usage in description.get("usage", {}).items()}
    return model
