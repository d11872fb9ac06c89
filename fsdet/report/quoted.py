"""Choosing the published results to quote beside a table row."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from fsdet.report import published
from fsdet.report.study import System
from fsdet.report.tasks import PUBLISHED_VOC_FOLDS, Task

SECOND_HAND_MARKER = " †"


@dataclass(frozen=True)
class QuotedResult:
    """The published scores of the method `name` on some tasks, and `notes` on its protocol."""

    name: str
    scores: Mapping[str, Mapping[int, Sequence[float]]]  # measure, K, then one value per fold
    notes: Sequence[str]
    markers: Mapping[str, str] = field(default_factory=dict)  # by measure, for second-hand values

    def compute_mean(self, measure: str, shots: Sequence[int]) -> float | None:
        """Return the mean of `measure` over the tasks and `shots`. None if a K is unpublished."""
        scores_by_shots = self.scores.get(measure, {})
        if not set(shots) <= scores_by_shots.keys():
            return None
        return fmean(score for shot_count in shots for score in scores_by_shots[shot_count])

    def format_mean(self, measure: str, shots: Sequence[int]) -> str:
        """Return `compute_mean` with one decimal and its marker, or "n/a"."""
        mean = self.compute_mean(measure, shots)
        return "n/a" if mean is None else f"{mean:.1f}{self.markers.get(measure, '')}"


def list_quoted_results(systems: Sequence[System], tasks: Sequence[Task]) -> list[QuotedResult]:
    """Return the published results on `tasks`, if any of `systems` ran on their test set."""
    tested = [system.settings for system in systems if system.settings["eval_split"] == "test"]
    if any(settings["folds"] == "standard" for settings in tested):
        return _list_voc_results(tasks) if set(tasks) <= set(PUBLISHED_VOC_FOLDS) else []
    benchmark = tasks[0].benchmark
    if not any(entry["benchmark"] == benchmark and entry["metric"] == "coco" for entry in tested):
        return []
    if benchmark == "coco":
        return _build_results(published.COCO_SCORES, published.COCO_SHOTS, published.COCO_NOTE)
    if benchmark == "cdfsod":
        return _list_cdfsod_results(tasks)
    if benchmark == "rf100vl" and len(tasks) == published.RF100VL_SET_COUNT:
        scores = published.RF100VL_MEAN_SCORES
        return _build_results(scores, published.RF100VL_SHOTS, published.RF100VL_NOTE)
    return []


def _list_voc_results(tasks: Sequence[Task]) -> list[QuotedResult]:
    results = []
    for name, scores_by_fold in published.VOC_SCORES.items():
        scores = {
            shot_count: [scores_by_fold[task.fold - 1][index] for task in tasks]
            for index, shot_count in enumerate(published.VOC_SHOTS)
        }
        results.append(QuotedResult(name, {"nAP50": scores}, [published.VOC_NOTE]))
    return results


def _list_cdfsod_results(tasks: Sequence[Task]) -> list[QuotedResult]:
    # Copies of the sets are also named NEU-DET and DeepFish.
    names = [re.sub(r"^deep|[-_]", "", task.dataset.casefold()) for task in tasks]
    if sorted(names) == sorted(published.CDFSOD_SETS):
        notes = published.CDFSOD_NOTE, published.CDFSOD_MEAN_NOTE
        return _build_results(published.CDFSOD_MEAN_SCORES, published.CDFSOD_SHOTS, *notes)
    scores = published.CDFSOD_SET_SCORES.get(names[0], {}) if len(names) == 1 else {}
    return _build_results(scores, published.CDFSOD_SHOTS, published.CDFSOD_NOTE)


def _build_results(
    scores_by_method: published.ScoresByMethod, shots: Sequence[int], *notes: str
) -> list[QuotedResult]:
    results = []
    for name, scores_by_key in scores_by_method.items():
        scores: dict[str, dict[int, list[float]]] = defaultdict(dict)
        markers = {}
        for key, values in scores_by_key.items():
            measure = key.removesuffix(SECOND_HAND_MARKER)
            markers[measure] = key.removeprefix(measure)
            for shot_count, value in zip(shots, values, strict=True):
                if value is not None:
                    scores[measure][shot_count] = [value]
        results.append(QuotedResult(name, scores, notes, markers))
    return results
