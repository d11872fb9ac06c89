"""Building, saving and loading the models of the video methods."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from fsdet.config.parsing import require_known_keys, translate_config_errors
from fsdet.config.validation import NON_NEGATIVE, POSITIVE, Rule, check_value, one_of
from fsdet.engine.runtime import Runtime, open_runtime
from fsdet.modeling.backbones.specs import BLOCKS_PER_STAGE
from fsdet.modeling.pretrained import identify_weights
from fsdet.modeling.serialization import (
    load_strictly,
    read_stored,
    resolve_model_file,
    write_stored,
)
from fsdet.utils.errors import UserError
from fsdet.utils.io import PathLike
from fsdet.video.methods import METHODS
from fsdet.video.methods.method import Method, Settings

# Keys are patterns of setting names. A numeric setting that matches none must be positive.
RULES: dict[str, Rule] = {
    "frames": Rule(range(2, 129).__contains__, "from 2 to 128"),
    "size": Rule(range(28, 1025).__contains__, "from 28 to 1024"),
    "ways": Rule((lambda value: value >= 2), "2 or more"),
    "depth": one_of(BLOCKS_PER_STAGE),
    "width": Rule(range(1, 257).__contains__, "from 1 to 256"),
    "min_brightness": Rule(range(256).__contains__, "from 0 to 255"),
    "freeze_at": Rule(range(6).__contains__, "from 0 to 5"),
    "seed|drops|epochs|validation_episodes": NON_NEGATIVE,
    "weight_decay|ridge_penalty|max_feature_norm|.*_weight": NON_NEGATIVE,
}
PIXELS_PER_EPISODE = 45 * 8 * 224**2  # at the default settings
DEFAULT_CACHE_GIGABYTES = 20


def get_method_class(name: str) -> type[Method]:
    """Return the method `name`, ignoring case and separators: CDFSL-V matches cdfsl_v."""
    classes = {key.replace("_", ""): method_class for key, method_class in METHODS.items()}
    normalized_name = re.sub(r"[-_ ]", "", name.lower())
    if normalized_name not in classes:
        raise UserError(f"method must be one of {', '.join(METHODS)}, got {name}.")
    return classes[normalized_name]


def build_settings(method_class: type[Method], overrides: Mapping[str, Any]) -> Settings:
    """Return the defaults of `method_class` merged with `overrides`, after validation."""
    require_known_keys(overrides, asdict(method_class.defaults), method_class.title)
    overrides = dict(overrides)
    # A path bypasses OmegaConf, which would parse ${...} in it as an interpolation.
    weights = overrides.pop("pretrained") if overrides.get("pretrained") else None
    with translate_config_errors(method_class.title):
        schema = OmegaConf.structured(method_class.defaults)
        settings = OmegaConf.to_object(OmegaConf.merge(schema, overrides))
    assert isinstance(settings, Settings)
    if weights:
        vars(settings)["pretrained"] = str(weights)
    for key, value in asdict(settings).items():
        if not isinstance(value, str | bool):
            matches = (rule for pattern, rule in RULES.items() if re.fullmatch(pattern, key))
            check_value(key, value, next(matches, POSITIVE))
    return settings


def get_non_default_settings(method_class: type[Method], settings: Settings) -> dict[str, Any]:
    """Return the `settings` that differ from the first defaults of `method_class`.

    Digests cover only these, so that they stay the same when a release adds a setting.
    """
    values = asdict(settings)
    defaults = {**asdict(method_class.defaults), **method_class.first_values}
    if "pretrained" in values:
        values["pretrained"] = identify_weights(values["pretrained"])
    del values["hold_out"]  # the digest of the data covers its effect
    return {key: value for key, value in values.items() if value != defaults[key]}


@contextmanager
def open_video_runtime(
    device: str,
    precision: str,
    cache_directory: Path | None = None,
    cache_gigabytes: float = DEFAULT_CACHE_GIGABYTES,
    *,
    is_distributed: bool = False,
) -> Iterator[Runtime]:
    """Open a runtime on `device` in `precision`, with a forked RNG state.

    Frames and features are cached in `cache_directory`, if given, up to `cache_gigabytes`. Several
    ranks are an error unless `is_distributed`.
    """
    check_value("cache_gigabytes", cache_gigabytes, NON_NEGATIVE)
    with open_runtime(device, precision, 1, None, PIXELS_PER_EPISODE) as runtime:
        if runtime.world_size > 1 and not is_distributed:
            raise UserError("Of the video commands, only train runs under torchrun.")
        if cache_directory:
            cache_bytes = int(cache_gigabytes * 2**30)
            runtime = replace(runtime, cache=cache_directory, cache_bytes=cache_bytes)
        try:
            with torch.random.fork_rng([runtime.device] if runtime.device.type == "cuda" else []):
                yield runtime
        except torch.OutOfMemoryError as error:
            raise UserError(
                "The GPU is out of memory. Reduce size, frames, queries or batch_size."
            ) from error


def build_model(
    method_class: type[Method], settings: Settings, runtime: Runtime, *, pretrained: bool = True
) -> Method:
    """Return the model before base training, which is also the untrained baseline.

    It is initialized from `settings.seed`, and if `pretrained` from `settings.pretrained`.
    """
    torch.manual_seed(settings.seed)
    model = method_class(settings)
    weights = getattr(settings, "pretrained", None)
    if pretrained and weights:
        model.load_pretrained(weights)
    model.precision = runtime.dtype
    return runtime.prepare(model).eval()


def save_model(path: Path, model: Method, training_metadata: Mapping[str, Any]) -> None:
    """Write the weights and settings of `model` to `path`, with `training_metadata`."""
    description = {
        "method": model.name,
        "settings": asdict(model.settings),
        "training": training_metadata,
    }
    write_stored(path, "video_model", description, {"weights": model.state_dict()})


def load_model(
    path: PathLike, overrides: Mapping[str, Any], runtime: Runtime
) -> tuple[Method, dict[str, Any]]:
    """Return the model at `path`, with `overrides` of its settings, and its training metadata."""
    file = resolve_model_file(path)
    stored = read_stored(file, "video_model")
    try:
        method_name = stored.description["method"]
        stored_settings = stored.description["settings"]
        training_metadata = stored.description["training"]
        method_class = get_method_class(method_name)
        values = {**method_class.first_values, **stored_settings, **overrides}
        settings = build_settings(method_class, values)
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{file} has invalid or unsupported model metadata ({error}).") from error
    model = build_model(method_class, settings, runtime, pretrained=False)
    load_strictly(model, stored.groups.get("weights", {}), f"{file} does not match its settings")
    return model, training_metadata
