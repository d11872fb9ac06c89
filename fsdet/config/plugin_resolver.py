"""Loading the plugins that one config names, and typing their settings."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from fsdet.config.parsing import require_known_keys, translate_config_errors
from fsdet.config.validation import validate_config
from fsdet.utils.errors import UserError
from fsdet.utils.plugins import (
    PluginFile,
    identify_installed_plugin,
    is_file_reference,
    load_plugin_file,
    resolve_plugin,
    strip_digest,
)

# A method that tells each kind of plugin from the others.
REQUIRED_METHODS = {
    "backbone": "normalize_pixels",
    "detector": "extract_features",
    "loss": "forward",
    "reader": "read_entries",
    "recipe": "build_stages",
}


@dataclass
class NoSettings:
    """The `config_type` of a plugin that declares none."""


class PluginResolver:
    """Resolves file references relative to `directory`, or else to the working directory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.files: dict[Path, PluginFile] = {}

    def identify(self, kind: str, name: str) -> str:
        """Load the plugin `name` of `kind`, and return its identifier."""
        if is_file_reference(name):
            file_name, _, class_name = name.rpartition(":")
            path = Path(file_name).expanduser()
            if (self.directory / path).is_file() or not path.is_file():
                path = self.directory / path
            if path not in self.files:
                self.files[path] = load_plugin_file(path)
            identifier = f"{path.name}:{class_name}@{self.files[path].digest}"
        else:
            identifier = identify_installed_plugin(kind, name)
        plugin = resolve_plugin(kind, identifier)
        if not isinstance(plugin, type) or not hasattr(plugin, REQUIRED_METHODS[kind]):
            raise UserError(f"{name} is no {kind} class. Subclass the one in fsdet.plugins.")
        return identifier

    def resolve(
        self, kind: str, name: str, settings: Mapping[str, Any], key: str
    ) -> tuple[str, dict[str, Any]]:
        """Like `identify`, and also return all the plugin's settings, given those under `key`."""
        identifier = self.identify(kind, name)
        return identifier, asdict(build_plugin_config(kind, identifier, settings, f"{key}."))


def build_plugin_config(
    kind: str, identifier: str, settings: Mapping[str, Any], prefix: str = ""
) -> Any:
    """Return the plugin's `config_type` with `settings`. `prefix` precedes a key in errors."""
    name = strip_digest(identifier)
    config_type = getattr(resolve_plugin(kind, identifier), "config_type", NoSettings)
    if not is_dataclass(config_type):
        raise UserError(f"The config_type of {name} is no dataclass. Add @dataclass to it.")
    known = [f"{prefix}{field.name}" for field in fields(config_type)]
    require_known_keys([f"{prefix}{key}" for key in settings], known, name)
    with translate_config_errors(name, prefix):
        config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(config_type), settings))
        validate_config(config, prefix)
    return config
