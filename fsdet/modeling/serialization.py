"""Models on disk: one safetensors file, whose header describes the model in JSON.

A sweep's models are partial: they hold the tensors that differ from a base model file, and a
reference to that file.
"""

import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from fsdet.modeling.interfaces import DetectionModel
from fsdet.utils.errors import UserError
from fsdet.utils.formats import add_header, parse_header
from fsdet.utils.io import compute_file_digest, get_file_version, write_atomically
from fsdet.utils.layout import MODEL_FILE

CHECKSUM_KEY = "tensors_crc32"
IMAGENET_ONLY = "imagenet_only"  # marks a converted model whose other layers are untrained

TensorGroups = Mapping[str, Mapping[str, Tensor]]


class DamagedFileError(UserError):
    """A file is truncated, fails its checksum or is not in safetensors format."""


@dataclass(frozen=True)
class StoredFile:
    """The content of a file: its JSON header, and its tensors by group and name."""

    description: dict[str, Any]
    groups: dict[str, dict[str, Tensor]]  # "weights", and maybe "statistics" or "optimizer"


def write_stored(
    path: Path, kind: str, description: Mapping[str, Any], groups: TensorGroups
) -> None:
    """Atomically write the tensor `groups` to `path`, with a header of `kind` and `description`."""
    tensors = {
        f"{group}/{name}": tensor.detach().cpu().contiguous()
        for group, members in groups.items()
        for name, tensor in members.items()
    }
    header = add_header(kind, {**description, CHECKSUM_KEY: compute_checksum(tensors)})
    with write_atomically(path) as temporary:
        temporary.write_bytes(save(tensors, {"fsdet": json.dumps(header)}))


def compute_checksum(tensors: Mapping[str, Tensor]) -> int:
    """Return the CRC-32 of contiguous `tensors` on the CPU, in order of their names."""
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy(), checksum)
    return checksum


def read_stored(path: Path, kind: str) -> StoredFile:
    """Return the file of `kind` at `path`. Raises DamagedFileError if it is corrupt."""
    groups: dict[str, dict[str, Tensor]] = {}
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            description = parse_header(kind, json.loads(metadata.get("fsdet", "0")), path)
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        # Files of 0.1.0 have no checksum.
        if description.pop(CHECKSUM_KEY, None) not in (None, compute_checksum(tensors)):
            raise ValueError("its tensors do not match their checksum")
    except (SafetensorError, ValueError) as error:
        raise DamagedFileError(
            f"{path} is damaged or is no fsdet {kind} ({error}). "
            "Give a complete .safetensors file that fsdet wrote."
        ) from error
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = tensor
    return StoredFile(description, groups)


def is_intact_model(path: Path) -> bool:
    """Return whether the model file at `path` is undamaged, as is any file that it builds on."""
    description = _read_description(path, get_file_version(path)) if path.is_file() else None
    if description is None:
        return False
    reference = description.get("builds_on")
    if reference is None:
        return True
    base_path = path.resolve().parent / reference["file"]
    # Compare the digest first: no file can contain its own digest, so this ends a reference cycle.
    return (
        base_path.is_file()
        and get_weights_digest(base_path) == reference["sha256"]
        and is_intact_model(base_path)
    )


def get_weights_digest(path: Path) -> str:
    """Return the SHA-256 of the weights file at `path`, read once while it is unchanged."""
    return _compute_digest(path.resolve(), get_file_version(path))


# Every run of a sweep reads the same large files repeatedly.
@lru_cache(maxsize=4096)
def _compute_digest(path: Path, version: object) -> str:
    return compute_file_digest(path)


@lru_cache(maxsize=4096)
def _read_description(path: Path, version: object) -> dict[str, Any] | None:
    """Return the description of the model file at `path`, or None if the file is damaged."""
    try:
        return read_stored(path, "model").description
    except DamagedFileError:
        return None


def describe_model(model: DetectionModel) -> dict[str, Any]:
    """Return the JSON description from which `model` can be rebuilt, without its weights."""
    capacities = [head.capacity for head in model.head.lineage]
    head_options = [head.describe_options() for head in model.head.lineage]
    optional = {
        "calibration": model.calibration and model.calibration.description,
        "earlier_heads": [len(head.classes) for head in model.head.lineage[:-1]],
        "capacities": capacities if any(capacities) else None,
        "head_options": head_options if any(head_options) else None,
        "usage": {name: asdict(usage) for name, usage in model.usage.items()},
    }
    return {
        "detector": model.architecture.detector,
        "architecture": model.architecture.describe_architecture(),
        "classes": list(model.classes),
        **{key: value for key, value in optional.items() if value},
    }


def save_model(
    path: Path, model: DetectionModel, training: Mapping[str, Any], **groups: Mapping[str, Tensor]
) -> None:
    """Write `model` to `path`, with `training` metadata and any further tensor `groups`."""
    description = describe_model(model) | {"training": training}
    write_stored(path, "model", description, {"weights": model.state_dict(), **groups})


class BaseModelFile:
    """The complete model file at `path`, which partial model files build on."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.digest = compute_file_digest(path)
        self.weights = read_stored(path, "model").groups["weights"]

    def save_partial_model(
        self,
        path: Path,
        model: DetectionModel,
        training: Mapping[str, Any],
        **groups: Mapping[str, Tensor],
    ) -> None:
        """Write `model` as `save_model` does, but only the weights that differ from this file."""
        changed = {
            name: tensor
            for name, tensor in model.state_dict().items()
            if name not in self.weights or not torch.equal(tensor.cpu(), self.weights[name])
        }
        relative_path = Path(os.path.relpath(self.path.resolve(), path.parent.resolve()))
        reference = {"file": relative_path.as_posix(), "sha256": self.digest}
        description = describe_model(model) | {"training": training, "builds_on": reference}
        write_stored(path, "model", description, {"weights": changed, **groups})


def read_base_weights(path: Path, reference: Mapping[str, str]) -> dict[str, Tensor]:
    """Return the weights that the partial model at `path` builds on, given its `reference`."""
    base_path = path.resolve().parent / reference["file"]
    base_file = BaseModelFile(base_path) if base_path.is_file() else None
    if base_file is None or base_file.digest != reference["sha256"]:
        raise UserError(
            f"{path} holds only the tensors that fine-tuning changed. The rest are in {base_path}, "
            "which is missing or has changed. Restore that file. To move a model out of its "
            "sweep's directory, first run `fsdet export MODEL --to fsdet`."
        )
    return base_file.weights


def resolve_model_file(path: str | os.PathLike[str]) -> Path:
    """Return `path` if it is a file, or the selected model if it is a stage's directory."""
    model_path = Path(path).expanduser()
    if model_path.is_dir():
        model_path /= MODEL_FILE
    if not model_path.is_file():
        raise UserError(
            f"{model_path} does not exist. Give a model file, or a finished run's directory."
        )
    return model_path


def is_foreign(path: Path) -> bool:
    """Return whether `path` is a ZIP archive or a pickle, as other programs save weights."""
    with path.open("rb") as file:
        header = file.read(9)
    is_safetensors = header[8:] == b"{"
    return not is_safetensors and header.startswith((b"PK", b"\x80"))


def load_strictly(module: nn.Module, weights: Mapping[str, Tensor], error_prefix: str) -> None:
    """Load `weights` into `module`, or raise a UserError that starts with `error_prefix`.

    All names and shapes must match, since a layer left random would silently lower the score.
    """
    expected = module.state_dict()
    common_names = [name for name in expected if name in weights]
    mismatches = {
        "missing": [name for name in expected if name not in weights],
        "unknown": [name for name in weights if name not in expected],
        "of another shape": [
            name for name in common_names if expected[name].shape != weights[name].shape
        ],
    }
    summaries = [
        f"{len(names)} {kind} (such as {names[0]})" for kind, names in mismatches.items() if names
    ]
    if summaries:
        raise UserError(
            f"{error_prefix}. Tensors: {', '.join(summaries)}. "
            "Choose weights and a model that match."
        )
    module.load_state_dict(weights)
