"""Loading a run's `Config` from a YAML file, its groups and `key=value` overrides."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from fsdet.config.composition import compose_config
from fsdet.config.defaults import get_detector_defaults
from fsdet.config.detectron2_keys import Translation, is_detectron2_key, translate_settings
from fsdet.config.detectron2_yaml import is_detectron2_file, parse_literal, read_settings
from fsdet.config.parsing import (
    BUNDLED,
    flatten,
    locate_config,
    parse_overrides,
    parse_value,
    read_config,
    require_known_keys,
    translate_config_errors,
)
from fsdet.config.plugin_resolver import PluginResolver
from fsdet.config.schema import LIST_KEYS, PATH_KEYS, TARGET_ONLY_BENCHMARKS, Config, ModelConfig
from fsdet.config.solver import BaseStageConfig, FinetuneConfig
from fsdet.config.validation import validate_config
from fsdet.data.benchmarks.target_sets import TargetSet
from fsdet.utils.errors import UserError
from fsdet.utils.plugins import (
    BUILTIN_CONFIG_MODULES,
    get_builtin_schemas,
    is_file_reference,
    is_installed,
    load_object,
    resolve_plugin,
    strip_digest,
)

GROUPS = ("model", "recipe")
TEXT_KEYS = {*PATH_KEYS, "dataset"}  # their values are not parsed as YAML
DEFAULT_MODEL_GROUP = "r101_c4"
SHARED_SCHEMAS: dict[str, type] = {
    "model": ModelConfig,
    "base": BaseStageConfig,
    "finetune": FinetuneConfig,
}


def load_config(file: str | Path, overrides: Sequence[str] = (), eval_only: bool = False) -> Config:
    """Return `ConfigFile.load` of `file`, a path or the name of a bundled config."""
    return ConfigFile(file).load(overrides, eval_only)


def load_model_config(name: str) -> ModelConfig:
    """Return the settings of the bundled model group `name`, such as r50_c4."""
    values = OmegaConf.load(BUNDLED / "model" / f"{name}.yaml")
    schema = get_builtin_schemas(OmegaConf.select(values, "detector") or ModelConfig.detector)
    config = OmegaConf.to_object(OmegaConf.merge(schema["model"], values))
    assert isinstance(config, ModelConfig)
    return config


class ConfigFile:
    """A path or a bundled name. Its groups and plugins are read once, for all runs of a sweep."""

    def __init__(self, file: str | Path) -> None:
        self.path = locate_config(str(file))
        self.resolver = PluginResolver(self.path.parent)
        self._compose = cache(self._compose_groups)
        self._detectron2_settings = (
            read_settings(self.path) if is_detectron2_file(self.path) else {}
        )

    def load(self, overrides: Sequence[str], eval_only: bool = False) -> Config:
        """Apply `overrides`, of which later ones win. `eval_only` decides what MODEL.WEIGHTS means.

        A file RECIPE_foldN.yaml beside a bundled recipe replaces that recipe on VOC's fold N,
        RECIPE_coco.yaml on COCO, and RECIPE_target.yaml on the target-only benchmarks.
        """
        values = parse_overrides(overrides)
        foreign = {k: parse_literal(values.pop(k)) for k in list(values) if is_detectron2_key(k)}
        translation = translate_settings(self._detectron2_settings, foreign, self.path, eval_only)
        common = config = self._build_config(values, translation)
        common_settings, fold_dependent = flatten(common.to_dict()), {}
        fold_variants = sorted(BUNDLED.glob(f"recipe/{common.recipe}_fold*.yaml"))
        for path in fold_variants if common.benchmark == "voc" else ():
            variant = self._build_config(values | {"recipe": path.stem}, translation)
            for key, value in flatten(variant.to_dict()).items():
                if value != common_settings.get(key):
                    fold_dependent[key] = common_settings.get(key)
            if path.stem == f"{common.recipe}_{common.fold_title}":
                config = variant
        plugin_files = tuple(self.resolver.files.values())
        return replace(config, plugin_files=plugin_files, fold_dependent=fold_dependent)

    def _build_config(self, overrides: Mapping[str, str], translation: Translation) -> Config:
        with translate_config_errors(self.path):
            content = self._content
            groups = {g: content[g] for g in GROUPS if isinstance(content.get(g), str)}
            groups |= translation.groups | {g: overrides[g] for g in GROUPS if g in overrides}
            values = translation.values | {
                key: parse_value(
                    text, key in TEXT_KEYS or is_file_reference(text), key in LIST_KEYS
                )
                for key, text in overrides.items()
                if key not in GROUPS
            }
            if _names_recipe_plugin(groups.get("recipe", "")):
                plugin = groups.pop("recipe")
                values = {"finetune.recipe": plugin, "recipe": _derive_title(plugin)} | values
            composed, schemas, identifiers = self._compose_for_detector(groups, values)

            typed = OmegaConf.structured(Config)
            for section, schema in schemas.items():
                typed[section] = OmegaConf.structured(schema)
            self._check_keys([*flatten(OmegaConf.to_container(composed)), *values], typed)
            typed = OmegaConf.merge(typed, OmegaConf.to_container(composed))
            for key, value in (values | identifiers).items():
                OmegaConf.update(typed, key, value)
            config = OmegaConf.to_object(typed)
        assert isinstance(config, Config)
        translation.apply_solver(config, overrides.keys())
        _adapt_to_benchmark(config)
        self._resolve_plugins(config)
        validate_config(config)
        return config

    @cached_property
    def _content(self) -> dict[Any, Any]:
        if self._detectron2_settings:
            return {}
        content = OmegaConf.to_container(read_config(self.path))
        assert isinstance(content, dict)
        return content

    def _compose_groups(
        self, default_model: bool, default_recipe: str, **groups: str
    ) -> tuple[DictConfig, dict[str, str]]:
        # `model: r50_c4` in a file chooses from the group, as it does on the command line.
        content = {
            k: v for k, v in self._content.items() if k not in GROUPS or not isinstance(v, str)
        }
        defaults = {"model": DEFAULT_MODEL_GROUP} if default_model else {}
        defaults["recipe"] = default_recipe
        return compose_config(OmegaConf.create(content), self.path.parent, groups, defaults)

    def _compose_for_detector(
        self, groups: Mapping[str, str], values: Mapping[str, Any]
    ) -> tuple[DictConfig, dict[str, type], dict[str, str]]:
        """Return the composed file, its sections' dataclasses, and their plugins' identifiers."""
        default_recipe = ModelConfig.default_recipe
        composed, _ = self._compose(True, default_recipe, **groups)

        def select(key: str) -> Any:
            return values[key] if key in values else OmegaConf.select(composed, key)

        detector, identifiers = str(select("model.detector") or ModelConfig.detector), {}
        is_builtin = detector in BUILTIN_CONFIG_MODULES
        if is_builtin:
            schemas = dict(get_builtin_schemas(detector))
        else:
            identifiers["model.detector"] = self.resolver.identify("detector", detector)
            schemas = _get_plugin_schemas(resolve_plugin("detector", identifiers["model.detector"]))
        detector_recipe = schemas["model"].default_recipe  # type: ignore[attr-defined]
        if "recipe" not in groups and composed.recipe == default_recipe != detector_recipe:
            groups = {**groups, "recipe": detector_recipe}
        composed, choices = self._compose(is_builtin, default_recipe, **groups)
        benchmark = select("benchmark")
        suffix = "target" if benchmark in TARGET_ONLY_BENCHMARKS else benchmark
        variant = f"{choices['recipe']}_{suffix}"
        if (BUNDLED / "recipe" / f"{variant}.yaml").is_file():
            composed, _ = self._compose(is_builtin, default_recipe, **{**groups, "recipe": variant})
        if select("model.name") is None:
            identifiers["model.name"] = _derive_title(detector)

        for section in ("base", "finetune"):
            if name := select(f"{section}.recipe"):
                identifier = self.resolver.identify("recipe", str(name))
                identifiers[f"{section}.recipe"] = identifier
                schemas[section] = _get_recipe_schema(identifier, schemas[section], section)
        return composed, schemas, identifiers

    def _check_keys(self, keys: Iterable[str], typed: DictConfig) -> None:
        schema = OmegaConf.to_container(typed)
        known = [*flatten(schema), *_list_open_keys(schema), *SHARED_SCHEMAS]
        open_prefixes = tuple(f"{key}." for key in _list_open_keys(schema))
        unknown = [key for key in keys if key not in known and not key.startswith(open_prefixes)]
        for detector in BUILTIN_CONFIG_MODULES:
            for key in sorted(set(unknown) & get_detector_defaults(detector).keys()):
                recipe = get_builtin_schemas(detector)["model"].default_recipe  # type: ignore[attr-defined]
                raise UserError(
                    f"{key} is a setting of {detector} models and their recipes, such as "
                    f"recipe={recipe}, but this model has another detector. Remove the key, or "
                    "choose a matching model and recipe."
                )
        require_known_keys(unknown, known, self.path)

    def _resolve_plugins(self, config: Config) -> None:
        config.model.resolve_plugins(self.resolver)
        config.base.resolve_plugins(self.resolver, "base")
        config.finetune.resolve_plugins(self.resolver, "finetune")
        data = config.data
        if data.reader:
            data.reader, data.reader_settings = self.resolver.resolve(
                "reader", data.reader, data.reader_settings, "data.reader_settings"
            )


def _adapt_to_benchmark(config: Config) -> None:
    if config.is_target_only:
        config.finetune.classes, config.finetune.head = "novel", "new"
        if config.dataset is None and TargetSet(config.benchmark, config.data_root).exists:
            directory = Path(os.path.abspath(config.data_root))
            config.data.root, config.dataset = str(directory.parent), directory.name
    if config.shot_source == "auto":
        has_files = config.is_target_only or config.shot_directory.is_dir()
        config.shot_source = "published" if has_files else "drawn"


def _names_recipe_plugin(name: str) -> bool:
    if not name or (BUNDLED / "recipe" / f"{name}.yaml").is_file():
        return False
    return is_file_reference(name) or is_installed("recipe", name)


def _derive_title(plugin_name: str) -> str:
    return re.sub(r"[^\w.-]", "_", plugin_name.rpartition(":")[2])


def _get_plugin_schemas(detector_class: Any) -> dict[str, type]:
    schemas = SHARED_SCHEMAS | {"model": detector_class.config_type}
    for section in ("base", "finetune"):
        recipe_class = load_object(getattr(detector_class, f"{section}_recipe"))
        schemas[section] = getattr(recipe_class, "config_type", None) or schemas[section]
    return schemas


def _get_recipe_schema(identifier: str, detector_schema: type, section: str) -> type:
    schema: type = resolve_plugin("recipe", identifier).config_type or detector_schema
    if not issubclass(schema, SHARED_SCHEMAS[section]):
        raise UserError(
            f"The config_type of {strip_digest(identifier)} must subclass "
            f"{SHARED_SCHEMAS[section].__name__}, to serve as {section}.recipe."
        )
    return schema


def _list_open_keys(tree: Any, prefix: str = "") -> list[str]:
    """Return the keys of the empty mappings in a schema's `tree`, which take any key."""
    keys = []
    for key, value in tree.items():
        if isinstance(value, Mapping):
            keys += _list_open_keys(value, f"{prefix}{key}.") if value else [f"{prefix}{key}"]
    return keys
