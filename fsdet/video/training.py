"""Base training of a video method, from its data sets to its model file."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from fsdet.data.sampler import derive_seed
from fsdet.engine.checkpoint import Checkpointer
from fsdet.engine.environment import describe_runtime
from fsdet.engine.runtime import Runtime
from fsdet.modeling.serialization import read_stored
from fsdet.utils.errors import UserError
from fsdet.utils.io import PathLike, compute_json_digest
from fsdet.utils.isolation import isolate_torch_state
from fsdet.utils.layout import MODEL_FILE
from fsdet.utils.outputs import check_writable
from fsdet.video.data.dataset import ClipDataset, ClipVerifier, parse_base_directories
from fsdet.video.data.train_splits import TrainSplits, build_train_splits
from fsdet.video.methods.method import Method, Settings
from fsdet.video.models import (
    DEFAULT_CACHE_GIGABYTES,
    build_model,
    build_settings,
    get_method_class,
    get_non_default_settings,
    open_video_runtime,
    save_model,
)
from fsdet.video.stage_runner import StageRunner
from fsdet.video.validation import ValidationSets, build_validation_sets, plan_hold_out

logger = logging.getLogger(__name__)

TEMPORARY_CACHE = ".fsdet-cache"  # in the output directory, until the model is saved


@dataclass(frozen=True)
class TrainingJob:
    """All inputs that determine a trained model."""

    method_class: type[Method]
    settings: Settings
    splits: TrainSplits
    precision: str  # as requested, so possibly "auto"

    def compute_digest(self) -> str:
        """Return the digest that identifies the trained model."""
        overrides = get_non_default_settings(self.method_class, self.settings)
        data_digest = self.splits.compute_digest()
        return compute_json_digest([self.method_class.name, overrides, data_digest, self.precision])

    @cached_property
    def validation_sets(self) -> ValidationSets:
        """The validation clips with their episodes. Raises UserError if none can be sampled."""
        return build_validation_sets(self.splits.validation, self.settings)

    def run(self, output_directory: Path, runtime: Runtime) -> Path:
        """Train, resuming from any checkpoint in `output_directory`, and return the model file."""
        path = output_directory / MODEL_FILE
        with ExitStack() as stack:

            def lock_directory() -> bool:
                output_directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(output_directory / ".lock"))
                return self._is_finished(path)

            if not runtime.run_on_main(lock_directory):
                self._train_model(path, runtime)
        return path

    def _is_finished(self, path: Path) -> bool:
        if not path.exists():
            return False
        stored_digest = read_stored(path, "video_model").description["training"]["sha256"]
        if stored_digest != self.compute_digest():
            raise UserError(f"{path.parent} contains another model. Pass a different --out.")
        return True

    def _train_model(self, path: Path, runtime: Runtime) -> None:
        digest = self.compute_digest()
        validation_sets = self.validation_sets
        model = build_model(self.method_class, self.settings, runtime)
        runner = StageRunner(model, self.splits, validation_sets, runtime)
        checkpointers, stage_metadata = [], {}
        for stage_index, stage in enumerate(model.build_stages(runner.dataset), 1):
            if stage.step_count:
                checkpointer = Checkpointer(
                    path.parent / stage.name, "video_checkpoint", {"data_or_settings": digest}
                )
                stage_metadata[stage.name] = runner.run(stage, stage_index, checkpointer)
                checkpointers.append(checkpointer)
            # The next stage's initialization must not depend on whether this one was resumed.
            torch.manual_seed(derive_seed(self.settings.seed, stage_index))
        metadata = self.splits.build_metadata() | describe_runtime(runtime)
        metadata |= {"sha256": digest, "stages": stage_metadata, "validated": bool(validation_sets)}
        # This also waits until every rank has read the selected checkpoint.
        runtime.run_on_main(partial(save_model, path, model, metadata))
        if runtime.is_main:
            for checkpointer in checkpointers:
                checkpointer.remove()


def _open_novel_set(novel: PathLike, bases: Sequence[ClipDataset]) -> ClipDataset:
    """Return the data set at `novel`. If it is one of `bases`, it keeps their class splits."""
    directory = Path(novel).expanduser().resolve()
    for base in bases:
        if base.directory.resolve() == directory:
            return base
    return ClipDataset(novel)


@isolate_torch_state()
def train(
    base: PathLike | Sequence[PathLike],
    method: str,
    out: PathLike,
    *,
    novel: PathLike | None = None,
    class_splits: str | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    precision: str = "auto",
    cache_dir: PathLike | None = None,
    cache_gigabytes: float = DEFAULT_CACHE_GIGABYTES,
) -> Path:
    """Train `method` on the `base` directories, and return the model file in the directory `out`.

    The test classes and test clips of `novel` are excluded from training. `settings` overrides
    the method's settings. Frames and features are cached in `cache_dir`, or else in a temporary
    directory under `out`, up to `cache_gigabytes`. Equivalent to `fsdet video train`.
    """
    method_class = get_method_class(method)
    method_settings = build_settings(method_class, settings or {})
    bases = [ClipDataset(directory, class_splits) for directory in parse_base_directories(base)]
    novel_set = _open_novel_set(novel, bases) if novel else None
    output_directory = Path(out).expanduser()
    check_writable(output_directory)
    cache_directory = Path(cache_dir or output_directory / TEMPORARY_CACHE).expanduser()
    check_writable(cache_directory)
    with open_video_runtime(
        device, precision, cache_directory, cache_gigabytes, is_distributed=True
    ) as runtime:
        splits = build_train_splits(
            bases,
            novel_set,
            ClipVerifier(decode_all_images=True),
            needs_unlabelled=method_class.needs_unlabelled,
            hold_out=plan_hold_out(method_class, method_settings),
        )
        job = TrainingJob(method_class, method_settings, splits, precision)
        _log_splits(job)
        path = job.run(output_directory, runtime)
        if runtime.is_main and not cache_dir:
            shutil.rmtree(cache_directory, ignore_errors=True)
        return path


def _log_splits(job: TrainingJob) -> None:
    splits = job.splits
    if splits.removed_classes:
        names = ", ".join(splits.removed_classes)
        logger.info(f"Excluded base classes that are novel test classes: {names}.")
    if splits.held_out_classes:
        logger.info(f"Held out for validation: {', '.join(splits.held_out_classes)}.")
    if splits.unlabelled_test_digests:
        clip_count = len(splits.unlabelled_test_digests)
        logger.info(f"{clip_count} test clips are also used as unlabelled training clips.")
    if not job.validation_sets:  # this also raises before the output directory is created
        logger.info("No validation episodes: the last checkpoint becomes the model.")
