"""The schema's default values, which digests and tables leave out."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import cache
from typing import Any

from fsdet.config.parsing import flatten
from fsdet.config.schema import Config
from fsdet.utils.plugins import BUILTIN_CONFIG_MODULES, get_builtin_schemas


@cache
def get_detector_defaults(detector: str) -> dict[str, Any]:
    """Return the defaults of the sections of the built-in `detector`, by dotted key."""
    schemas = get_builtin_schemas(detector)
    return flatten({section: asdict(schema()) for section, schema in schemas.items()})


@cache
def get_defaults() -> dict[str, Any]:
    """Return the default of every built-in setting, by dotted key."""
    defaults: dict[str, Any] = {}
    for detector in BUILTIN_CONFIG_MODULES:
        defaults |= get_detector_defaults(detector)
    return defaults | flatten(Config().to_dict())


def remove_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the nested `settings` that differ from their default, by dotted key."""
    defaults = get_defaults()
    return {
        key: value
        for key, value in flatten(settings).items()
        if key not in defaults or defaults[key] != value
    }
