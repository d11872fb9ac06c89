"""The config schema of a study, and its loading and validation."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from omegaconf import MISSING, OmegaConf

from fsdet.config.parsing import (
    BUNDLED,
    locate_config,
    parse_overrides,
    parse_value,
    read_config,
    require_known_keys,
    translate_config_errors,
)
from fsdet.config.validation import NON_NEGATIVE, check_value
from fsdet.utils.errors import UserError
from fsdet.video.episodes import Protocol
from fsdet.video.methods import METHODS
from fsdet.video.methods.method import Method, Settings
from fsdet.video.models import DEFAULT_CACHE_GIGABYTES, build_settings

# In `bases`: the controls without base training, from pretrained and from random weights.
UNTRAINED, RANDOM_WEIGHTS = "untrained", "random_weights"
CONTROLS = (UNTRAINED, RANDOM_WEIGHTS)
LIST_KEYS = ("bases", "novels", "methods", "shots", "candidates")
PATH_KEY_PATTERN = re.compile(r"root|output_dir|cache_dir|.*\.(folder|class_splits|pretrained)")


@dataclass
class ClipDatasetConfig:
    """The directory and class splits of one data set."""

    folder: str = MISSING  # relative to `root`
    class_splits: str | None = None


@dataclass
class StudyConfig:
    """A grid with one run for each combination of `bases`, `novels`, `methods` and `shots`."""

    root: str = "datasets"
    output_dir: str = "checkpoints/video"
    sets: dict[str, ClipDatasetConfig] = MISSING
    bases: list[str] = MISSING  # each a set, a union as A+B, or one of CONTROLS
    novels: list[str] = MISSING
    methods: list[str] = MISSING
    candidates: list[str] | None = None  # see `list_candidates`

    ways: int = 5
    shots: list[int] = field(default_factory=lambda: [1, 5])
    queries: int = 1
    episodes: int = 10_000
    seed: int = 0  # of the test episodes
    sources_apart: bool = True

    tuned: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)  # by base and method
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # by method, or for "all"
    distance: dict[str, Any] = field(default_factory=dict)  # settings of the distance's ResNet
    precision: str = "auto"
    device: str = "auto"
    cache_dir: str | None = None  # of frames and features. Default: `output_dir`/cache
    cache_gigabytes: float = DEFAULT_CACHE_GIGABYTES

    @property
    def output_directory(self) -> Path:
        return Path(self.output_dir).expanduser()

    @property
    def cache_directory(self) -> Path:
        return Path(self.cache_dir or self.output_directory / "cache").expanduser()

    def list_base_sets(self) -> list[str]:
        """Return the names of the sets that occur in `bases`."""
        return [name for base in self.bases for name in split_union(base)]

    def list_candidates(self) -> list[str]:
        """Return the sets whose unions get a domain distance: `candidates`, or the base sets."""
        names = self.list_base_sets() if self.candidates is None else self.candidates
        return list(dict.fromkeys(names))

    def build_protocol(self, shots: int) -> Protocol:
        """Return the test protocol with `shots` support clips per class."""
        return Protocol(
            self.ways, shots, self.queries, self.episodes, self.seed, self.sources_apart
        )

    def resolve_settings(self, method_class: type[Method], base: str) -> Settings:
        """Return the settings of `method_class` for training on `base`.

        In increasing precedence: the defaults, `tuned`, `settings.all` and `settings.METHOD`.
        """
        known_keys = asdict(method_class.defaults).keys()
        tuned = self.tuned.get(base, {}).get(method_class.name, {})
        common = {
            key: value for key, value in self.settings.get("all", {}).items() if key in known_keys
        }
        specific = self.settings.get(method_class.name, {})
        overrides = tuned | common | specific
        if base == RANDOM_WEIGHTS and "pretrained" in known_keys:
            overrides["pretrained"] = None
        return build_settings(method_class, overrides)


def split_union(base: str) -> list[str]:
    """Return the set names in `base`, such as A+B. A control has none."""
    return [] if base in CONTROLS else base.split("+")


def load_study_config(file: str, overrides: Sequence[str]) -> StudyConfig:
    """Load `file`, a path or a bundled config's name, and apply the key=value `overrides`."""
    path = locate_config(file, BUNDLED / "video")
    override_texts = parse_overrides(overrides)
    with translate_config_errors(path):
        document = read_config(path)
        keys = [*map(str, document), *(key.partition(".")[0] for key in override_texts)]
        require_known_keys(keys, [entry.name for entry in fields(StudyConfig)], path)
        for key, text in override_texts.items():
            is_path = bool(PATH_KEY_PATTERN.fullmatch(key))
            OmegaConf.update(document, key, parse_value(text, is_path, key in LIST_KEYS))
        config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(StudyConfig), document))
    assert isinstance(config, StudyConfig)
    _validate_config(config, path)
    return config


def _validate_config(config: StudyConfig, path: Path) -> None:
    for key in ("bases", "novels", "methods", "shots"):
        values = getattr(config, key)
        if not values or len(set(values)) < len(values):
            raise UserError(f"{key} must have at least one value and no duplicates, got {values}.")
    has_invalid_name = any(not re.fullmatch(r"[\w. -]+", name) for name in config.sets)
    if not config.sets or has_invalid_name or config.sets.keys() & CONTROLS:
        raise UserError(
            "sets must have at least one entry. Names may contain letters, digits, spaces, "
            f"_, . and -, and {' and '.join(CONTROLS)} are reserved."
        )
    check_value("cache_gigabytes", config.cache_gigabytes, NON_NEGATIVE)
    tuned_sets = [name for base in config.tuned for name in split_union(base)]
    set_names = [*config.list_base_sets(), *tuned_sets, *config.novels, *config.list_candidates()]
    require_known_keys(set_names, config.sets, path, "set")
    tuned_methods = [name for by_method in config.tuned.values() for name in by_method]
    method_names = [*config.methods, *tuned_methods, *config.settings.keys() - {"all"}]
    require_known_keys(method_names, METHODS, path, "method")
    known_settings = {key for method in METHODS.values() for key in asdict(method.defaults)}
    require_known_keys(config.settings.get("all", {}), known_settings, "settings.all")
