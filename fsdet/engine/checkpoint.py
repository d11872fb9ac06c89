"""A stage's checkpoints and their validation scores."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from fsdet.modeling.interfaces import DetectionModel
from fsdet.modeling.serialization import DamagedFileError, StoredFile, read_stored, write_stored
from fsdet.utils.errors import UserError
from fsdet.utils.formats import add_header, read_document
from fsdet.utils.io import write_json

logger = logging.getLogger(__name__)

AUXILIARY = "auxiliary"  # the tensor group of trained parameters outside the model
KEPT_LATEST_COUNT = 2  # the second newest is the fallback if the newest is damaged


def select_best_step(steps: Iterable[int], scores: Mapping[int, float | None]) -> int:
    """Return the one of `steps` with the highest of `scores`. The latest step wins a tie."""
    return max(steps, key=lambda step: (scores.get(step) or 0, step))


@dataclass(frozen=True)
class Checkpointer:
    """Saves, selects and prunes the checkpoints of one stage in `directory`."""

    directory: Path
    kind: str  # "model", or "head" where only the head trains
    description: Mapping[str, Any]  # stored in each checkpoint, and verified on reading

    def get_path(self, step: int) -> Path:
        """Return the path of the checkpoint of `step`."""
        return self.directory / f"step_{step:07d}.safetensors"

    def list_steps(self) -> list[int]:
        """Return the steps that have a checkpoint, in ascending order."""
        paths = self.directory.glob(f"step_{'[0-9]' * 7}.safetensors")
        return sorted(int(path.stem.removeprefix("step_")) for path in paths)

    def save(self, step: int, scaler: Mapping[str, Any], **groups: Mapping[str, Tensor]) -> None:
        """Write the tensor `groups` and the state of the gradient `scaler` at `step`."""
        description = {**self.description, "step": step, "scaler": scaler}
        write_stored(self.get_path(step), self.kind, description, groups)

    def read(self, step: int) -> StoredFile:
        """Return the checkpoint of `step`. Raises UserError if its description differs."""
        stored = read_stored(self.get_path(step), self.kind)
        for key, value in self.description.items():
            stored_value = stored.description.get(key)
            if isinstance(stored_value, dict):  # an older file lacks newer settings
                stored_value = {**value, **stored_value}
            if stored_value != value:
                raise UserError(
                    f"{self.get_path(step)} was trained with another {key}. "
                    f"Delete {self.directory} to retrain this stage."
                )
        return stored

    def read_auxiliary(self, step: int) -> dict[str, dict[str, Tensor]]:
        """Return the tensor group of a loss's parameters at `step`, if there are any."""
        groups = self.read(step).groups
        return {AUXILIARY: groups[AUXILIARY]} if AUXILIARY in groups else {}

    def load_into(self, model: DetectionModel, step: int) -> None:
        """Load the weights of `step` into `model`, or into its head if `kind` is "head"."""
        module = model.head if self.kind == "head" else model
        module.load_state_dict(self.read(step).groups["weights"])

    def find_resume_step(self) -> int:
        """Return the latest step with an intact checkpoint, or 0. Renames damaged files."""
        for partial_file in self.directory.glob(".*.partial"):
            partial_file.unlink()
        intact_steps = []
        for step in self.list_steps():
            try:
                self.read(step)
                intact_steps.append(step)
            except DamagedFileError:
                logger.info(f"{self.get_path(step)} is damaged. Renaming it to *.damaged.")
                self.get_path(step).replace(self.get_path(step).with_suffix(".damaged"))
        return max(intact_steps, default=0)

    def read_scores(self) -> dict[int, float | None]:
        """Return the validation score by step. It is None where there is no validation data."""
        path = self.directory / "validation.json"
        stored = read_document("scores", path)["scores"] if path.exists() else {}
        return {int(step): value for step, value in stored.items()}

    def list_unscored_steps(self) -> list[int]:
        """Return the steps whose checkpoint has not been validated, in ascending order."""
        return sorted(set(self.list_steps()) - set(self.read_scores()))

    def save_scores(self, scores: Mapping[int, float | None]) -> None:
        """Merge the validation `scores`, by step, into the stored ones."""
        merged = dict(sorted((self.read_scores() | dict(scores)).items()))
        write_json(self.directory / "validation.json", add_header("scores", {"scores": merged}))

    def select_step(self) -> int:
        """Return the step of the checkpoint with the best validation score."""
        return select_best_step(self.list_steps(), self.read_scores())

    def prune(self, latest: int = KEPT_LATEST_COUNT) -> None:
        """Delete all checkpoints except the best and the `latest` most recent ones."""
        steps = self.list_steps()
        for step in set(steps) - {self.select_step(), *steps[-latest:]}:
            self.get_path(step).unlink()

    def remove(self) -> None:
        """Delete all checkpoints, and keep the validation scores."""
        for step in self.list_steps():
            self.get_path(step).unlink()
