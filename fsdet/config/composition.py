"""Composing a YAML file with its groups and included files, through Hydra."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from fsdet.config.parsing import BUNDLED

_STORED_NAME = "fsdet_run"


def compose_config(
    content: DictConfig,
    directory: Path,
    chosen_groups: Mapping[str, str],
    default_groups: Mapping[str, str],
) -> tuple[DictConfig, dict[str, str]]:
    """Compose a file's `content` with the files in its `directory`, or else the bundled ones.

    `chosen_groups` overrule its `defaults` list, and `default_groups` fill what that leaves out.
    The second result is the file that was taken from each group.
    """
    ConfigStore.instance().store(_STORED_NAME, content)
    search_path = f"hydra.searchpath=[{json.dumps(f'file://{BUNDLED}', ensure_ascii=False)}]"
    with (
        warnings.catch_warnings(),
        initialize_config_dir(str(directory.resolve()), version_base="1.3"),
    ):
        warnings.filterwarnings("ignore", ".*missing `_self_`")  # the file's values come last
        with_hydra = compose(_STORED_NAME, [search_path], return_hydra_config=True)
        listed = with_hydra.hydra.runtime.choices
        changed = [f"{group}={name}" for group, name in chosen_groups.items() if group in listed]
        all_groups = {**default_groups, **chosen_groups}
        added = [f"+{group}={name}" for group, name in all_groups.items() if group not in listed]
        fallback = compose(None, [search_path, *added])
        composed = compose(_STORED_NAME, [search_path, *changed])
    merged = OmegaConf.merge(OmegaConf.to_container(fallback), composed)
    assert isinstance(merged, DictConfig)
    return merged, {**default_groups, **listed, **chosen_groups}
