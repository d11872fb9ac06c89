"""The stored output of one run, as tables and reports read it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from fsdet.report.tasks import Task

CHECKPOINTS = ("selected", "last")

RunKey = tuple[Task, int, int]  # task, K and seed


@dataclass(frozen=True, eq=False)
class Run:
    """The stored output of one run. `results` is empty until the run has finished."""

    directory: Path
    settings: Mapping[str, Any]
    fold: int | None  # None for a custom list of novel classes, and for a target-only set
    shots: int
    seed: int
    results: Mapping[str, Any] = field(default_factory=dict)
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    half_shot_check: Mapping[str, Any] = field(default_factory=dict)
    thumbnail_directories: Sequence[Path] = ()

    @property
    def protocol(self) -> Mapping[str, Any]:
        protocol: Mapping[str, Any] = self.results["protocol"]
        return protocol

    @cached_property
    def task(self) -> Task:
        folds, dataset = self.settings["folds"], self.settings["dataset"]
        return Task(folds if dataset or folds == "coco" else "", self.fold or 0, dataset or "")

    @property
    def key(self) -> RunKey:
        return self.task, self.shots, self.seed

    @property
    def primary_metric(self) -> str:
        """The key of the score that is reported first: AP for the COCO metric, otherwise AP50."""
        return "AP" if self.settings["metric"] == "coco" else "AP50"

    @property
    def seen_classes(self) -> Sequence[str]:
        """The novel classes whose boxes the starting weights were trained on."""
        seen_classes: Sequence[str] = self.protocol.get("seen_classes", ())
        return seen_classes

    @cached_property
    def class_roles(self) -> dict[str, str]:
        """Maps each class name to "novel" or "base", with the novel classes first."""
        return {
            name: role for role in ("novel", "base") for name in self.protocol[f"{role}_classes"]
        }

    def get_score(
        self, checkpoint: str, measure: str, class_name: str | None = None
    ) -> float | None:
        """Return `measure` at `checkpoint`: a mean such as nAP50, or the score of `class_name`."""
        scores = self.results[checkpoint]
        if scores is None:  # the base model of a run without base classes
            return None
        if class_name is not None:
            scores = scores["per_class"].get(class_name, {})
        score: float | None = scores.get(measure)
        return score


ScoreGetter = Callable[[Run], float | None]


def make_score_getter(checkpoint: str, measure: str, class_name: str | None = None) -> ScoreGetter:
    """Return `Run.get_score` with `checkpoint`, `measure` and `class_name` bound."""
    return partial(Run.get_score, checkpoint=checkpoint, measure=measure, class_name=class_name)
