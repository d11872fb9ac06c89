"""Reading YAML files and `key=value` overrides, for any config."""

import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import yaml
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fsdet.utils.errors import UserError
from fsdet.utils.io import check_file_size

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
BUNDLED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
MAX_CONFIG_BYTES, MAX_VALUES = 2**20, 100_000


def locate_config(file: str, bundled: Path = BUNDLED) -> Path:
    """Return the path of `file`, which is a path or the name of a config in `bundled`."""
    for path in (Path(file).expanduser(), bundled / file, bundled / f"{file}.yaml"):
        if path.is_file():
            return path
    names = sorted(path.stem for path in bundled.glob("*.yaml"))
    raise UserError(f"There is no config {file}. Give a YAML file or one of: {', '.join(names)}.")


def read_config(path: Path) -> DictConfig:
    """Read the YAML file at `path`, within `translate_config_errors`."""
    check_file_size(path, MAX_CONFIG_BYTES)
    # Level by level, as OmegaConf would copy it: a few lines of aliases can stand for billions.
    level, value_count = [yaml.load(path.read_bytes(), yaml.BaseLoader)], 0
    while level and value_count <= MAX_VALUES:
        containers = (node for node in level if isinstance(node, dict | list))
        children = (node.values() if isinstance(node, dict) else node for node in containers)
        level = list(islice(chain.from_iterable(children), MAX_VALUES + 1))
        value_count += len(level)
    if level:
        raise ValueError(f"it holds over {MAX_VALUES:,} values")
    config = OmegaConf.load(path)
    if not isinstance(config, DictConfig):
        raise ValueError("it must hold `key: value` lines")
    return config


@contextmanager
def translate_config_errors(owner: object, prefix: str = "") -> Iterator[None]:
    """Turn the libraries' errors into a UserError about `owner`, with `prefix` before the key."""
    try:
        yield
    except RecursionError as error:
        raise UserError(f"The settings for {owner} are nested too deep. Correct them.") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        reason = str(error).partition("Config search path")[0].partition("    full_key")[0]
        key = getattr(error, "full_key", None)
        subject = f"{prefix}{key}" if key else "the settings"
        raise UserError(f"Correct {subject} for {owner}: {reason.strip()}") from error


def parse_overrides(overrides: Sequence[str]) -> dict[str, str]:
    """Return the text of each key in `overrides`, which have the form `key=value`."""
    for override in overrides:
        if "=" not in override:
            raise UserError(f"{override!r} is not a setting. Write it as key=value.")
    return dict(override.split("=", 1) for override in overrides)


def parse_value(text: str, is_path: bool, is_list: bool) -> Any:
    """Parse an override's `text`. Hydra's grammar would refuse a space or a bracket in a path."""
    if text == "null":
        return None
    if is_path:
        return text.replace("${", r"\${")
    if is_list and not text.startswith("["):
        return [item.strip() for item in text.split(",")]
    # As strings throughout: the schema converts them, and a class may be named "no".
    return yaml.load(text, yaml.BaseLoader)


def require_known_keys(
    keys: Iterable[str], known: Collection[str], owner: object, kind: str = "setting"
) -> None:
    """Raise UserError if one of `keys` is not among the `known` ones, of a `kind`, of `owner`."""
    for key in keys:
        if key not in known:
            nearest = difflib.get_close_matches(str(key), known, n=1, cutoff=0)
            advice = f"Did you mean {nearest[0]}?" if nearest else "Remove it."
            raise UserError(f"{owner} has no {kind} {key}. {advice}")


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Return the leaves of the nested mapping `tree` by dotted key, each after `prefix`."""
    leaves = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            leaves.update(flatten(value, f"{prefix}{key}."))
        else:
            leaves[f"{prefix}{key}"] = value
    return leaves


def unflatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the nested mapping of `settings`, which have dotted keys."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *parents, name = key.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = value
    return tree
