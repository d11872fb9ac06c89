"""The settings of a run that all detectors share. Each detector subclasses the sections."""

import re
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from omegaconf import MISSING

from fsdet.config.solver import BaseStageConfig, FinetuneConfig
from fsdet.config.validation import (
    FILE_NAME,
    FRACTION_BELOW_ONE,
    NON_NEGATIVE,
    POSITIVE,
    Rule,
    one_of,
)
from fsdet.data.benchmarks.coco import find_shot_directory
from fsdet.data.folds import FOLD_TABLES, get_novel_classes
from fsdet.data.formats.orientation import LABEL_ORIENTATIONS
from fsdet.data.names import normalize_class_name
from fsdet.evaluation.coco import DEFAULT_MAX_DETS
from fsdet.evaluation.metrics import METRICS
from fsdet.utils.errors import UserError
from fsdet.utils.layout import CACHE

if TYPE_CHECKING:
    from fsdet.config.plugin_resolver import PluginResolver

PRECISION_NAMES = ("fp32", "bf16", "fp16")
KERNEL_NAMES = ("standard", "cpu")
TARGET_ONLY_BENCHMARKS = ("cdfsod", "rf100vl", "odinw")  # their sets have no base class
MAX_TITLE_LENGTH = 80
PATH_KEYS = {
    "data.root",
    "data.shot_lists",
    "output_dir",
    "cache_dir",
    "model.pretrained",
    "base.weights",
    "finetune.calibration",
    "finetune.segmenter",
    "shot_file",
    "weights",
}
LIST_KEYS = {"data.years", "novel_classes", "base.unfreeze", "finetune.unfreeze"}
_SET_BY_LOADER = {"omegaconf_ignore": True}


@dataclass(kw_only=True)
class ModelConfig:
    """The `model` section. A model file stores all fields but the first three."""

    name: str = field(default="model", compare=False)  # in directories and tables
    pretrained: str | None = field(default=None, compare=False)
    detector: str = field(default="faster_rcnn", compare=False)  # built in, or a plugin
    score_threshold: float = 0.05
    nms_threshold: float = 0.5
    max_detections: int = 100

    rules: ClassVar[dict[str, Rule]] = {
        "name": FILE_NAME,
        "score_threshold": FRACTION_BELOW_ONE,
        "nms_threshold": FRACTION_BELOW_ONE,
        "max_detections": POSITIVE,
    }
    default_recipe: ClassVar[str] = "novel"  # a file in `configs/recipe`
    # The fields that a given base model must match. The others may differ from its training.
    structural_fields: ClassVar[tuple[str, ...]] = ()

    @property
    def max_pixels(self) -> int:
        """The area of the largest input image, by which batches are sized."""
        return 800 * 1333

    def describe_architecture(self) -> dict[str, Any]:
        """Return the fields that a model file stores."""
        values = asdict(self)
        return {field.name: values[field.name] for field in fields(self) if field.compare}

    def resolve_plugins(self, resolver: "PluginResolver") -> None:
        """Replace the plugins' names by their identifiers, and complete their settings."""


@dataclass
class DataConfig:
    root: str = "datasets"
    years: list[int] | None = None  # by default, those that `root` holds
    shot_lists: str | None = None  # by default, `root`/vocsplit or `root`/cocosplit
    label_orientation: str = "auto"  # which pixels of an image with EXIF rotation were labelled
    reader: str | None = None  # a plugin for another label format
    reader_settings: dict[str, Any] = field(default_factory=dict)

    rules: ClassVar[dict[str, Rule]] = {
        "years": one_of((2007, 2012, 2014, 2017)),
        "label_orientation": one_of(LABEL_ORIENTATIONS),
    }


@dataclass
class Config:
    # First, so that unpickling runs these files before it meets a class that they define.
    plugin_files: tuple[Any, ...] = field(default=(), metadata=_SET_BY_LOADER)
    # The settings that the recipe changes on some fold, at their values on the other folds.
    fold_dependent: dict[str, Any] = field(default_factory=dict, metadata=_SET_BY_LOADER)

    data: DataConfig = field(default_factory=DataConfig)
    output_dir: str = "checkpoints"

    benchmark: str = "voc"  # the layout of `data.root`; "voc" also covers a custom data set
    dataset: str | None = None  # the directory of one set of a target-only benchmark
    folds: str = "standard"
    fold: int = 1
    novel_classes: list[str] | None = None  # instead of a fold
    shots: int = 5
    shot_source: str = "drawn"  # "auto" is "published" if `shot_directory` exists
    shot_file: str | None = None  # instead of a source
    min_shot_size: int = 0  # in pixels, of both sides of a drawn shot
    seed: int = 0
    validation: str | None = "500"  # a number of images, or none
    eval_split: str = "test"  # with "validation", the test set is never opened
    metric: str = "voc07"
    max_dets: int = DEFAULT_MAX_DETS  # the COCO metric's maxDets
    weights: str | None = None  # a model for --eval-only
    half_shot_check: bool = False

    model: ModelConfig = field(default_factory=ModelConfig)
    recipe: str = MISSING
    base: BaseStageConfig = field(default_factory=BaseStageConfig)
    finetune: FinetuneConfig = field(default_factory=FinetuneConfig)
    batch_size: int = MISSING
    checkpoint_every: int = 500
    precision: str = "auto"

    # These change where and how fast a run computes, not what.
    device: str = "auto"
    kernels: str = "auto"  # "standard" is the code that CUDA runs; "cpu" is faster on a CPU
    compile: bool = False  # torch.compile for the ResNet's blocks, in training
    pictures_per_pass: int | None = None  # the micro-batch size
    workers: int | None = None
    cache_dir: str | None = None  # for features and the data check; by default, `output_dir`/cache
    cache_gigabytes: float = 50

    rules: ClassVar[dict[str, Rule]] = {
        **dict.fromkeys(("fold", "shots", "batch_size", "checkpoint_every"), POSITIVE),
        **dict.fromkeys(("max_dets", "pictures_per_pass", "cache_gigabytes"), POSITIVE),
        **dict.fromkeys(("seed", "workers", "min_shot_size"), NON_NEGATIVE),
        "benchmark": one_of(("voc", "coco", *TARGET_ONLY_BENCHMARKS)),
        "dataset": Rule(lambda name: name and not Path(name).is_absolute(), "a name in data.root"),
        "eval_split": one_of(("test", "validation")),
        "folds": one_of(FOLD_TABLES),
        "novel_classes": Rule(bool, "a class name"),
        "shot_source": one_of(("drawn", "published", "auto")),
        "validation": Rule(re.compile(r"\d+|[Nn]one").fullmatch, "a number of images, or none"),
        "metric": one_of(METRICS),
        "recipe": FILE_NAME,
        "precision": one_of(("auto", *PRECISION_NAMES)),
        "kernels": one_of(("auto", *KERNEL_NAMES)),
    }

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as nested JSON values."""
        values = asdict(self)
        return {field.name: values[field.name] for field in fields(self) if not field.metadata}

    def validate(self) -> None:
        """Raise UserError if the fields do not fit together."""
        if self.dataset is not None and not self.is_target_only:
            raise UserError(
                f"dataset= names a set of {', '.join(TARGET_ONLY_BENCHMARKS)}, but the config has "
                f"benchmark={self.benchmark}. Use one of those configs, or set data.root instead."
            )
        if self.novel_classes and self.is_target_only:
            raise UserError(f"Every class of {self.benchmark} is novel. Remove novel_classes.")
        if self.eval_split == "validation" and not self.validation_size:
            raise UserError("eval_split=validation needs images. Set validation to their number.")
        if self.min_shot_size and self.shot_origin in ("file", "published", "given"):
            raise UserError("min_shot_size applies to drawn shots. Set shot_source=drawn.")
        if self.max_dets != DEFAULT_MAX_DETS and self.metric != "coco":
            raise UserError("max_dets belongs to metric=coco. Set that, or remove max_dets.")
        if self.data.reader and self.benchmark != "voc":
            raise UserError(f"benchmark={self.benchmark} reads COCO JSON. Remove data.reader.")
        years = {"voc": (2007, 2012), "coco": (2014, 2017)}.get(self.benchmark, ())
        if not set(self.data.years or ()) <= set(years):
            raise UserError(
                f"data.years={self.data.years} is not possible. With benchmark={self.benchmark}, "
                f"it must be among {list(years)}."
            )

    @property
    def is_target_only(self) -> bool:
        """Whether every class is novel, so that a run starts from a model of other data."""
        return self.benchmark in TARGET_ONLY_BENCHMARKS

    @property
    def has_base_stage(self) -> bool:
        return not self.base.weights and not self.is_target_only

    @property
    def data_root(self) -> Path:
        return Path(self.data.root).expanduser()

    @property
    def shot_directory(self) -> Path:
        """The directory of VOC's or COCO's published shots."""
        if self.data.shot_lists:
            return Path(self.data.shot_lists).expanduser()
        if self.benchmark == "coco":
            return find_shot_directory(self.data_root)
        return self.data_root / "vocsplit"

    @property
    def output(self) -> Path:
        return Path(self.output_dir).expanduser()

    @property
    def cache_directory(self) -> Path:
        return Path(self.cache_dir).expanduser() if self.cache_dir else self.output / CACHE

    @property
    def novel(self) -> tuple[str, ...]:
        names = self.novel_classes or get_novel_classes(self.folds, self.fold)
        return tuple(map(normalize_class_name, names))

    @property
    def fold_title(self) -> str:
        if self.is_target_only:
            return re.sub(r"[^\w.-]+", "_", f"{self.benchmark}_{self.dataset}")[:MAX_TITLE_LENGTH]
        if self.folds == "coco" and not self.novel_classes:
            return self.folds
        table = "" if self.folds == "standard" else f"{self.folds}_"
        return "custom" if self.novel_classes else f"{table}fold{self.fold}"

    @property
    def shot_origin(self) -> str:
        if self.shot_file:
            return "file"
        # The directory of a target-only set may hold anyone's K-shot files.
        is_given = self.is_target_only and self.shot_source == "published"
        return "given" if is_given else self.shot_source

    @property
    def validation_size(self) -> int:
        return int(self.validation) if self.validation and self.validation.isdecimal() else 0
