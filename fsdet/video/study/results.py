"""A study's stored results, which load without any data set or model."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsdet.utils.formats import read_document
from fsdet.utils.layout import STUDY
from fsdet.video.study.config import split_union


@dataclass(frozen=True)
class StudyRun:
    """One run of the grid. The fields are the keys of its entry in study.json."""

    base: str
    novel: str
    method: str
    shots: int
    removed: list[str]  # base classes that are also novel test classes
    scores: Mapping[str, Any]  # empty until the run is finished

    @property
    def is_same_domain(self) -> bool:
        return self.novel in split_union(self.base)


class StudyResults:
    """The runs, distances and class sizes of the study in `directory`."""

    def __init__(self, directory: Path) -> None:
        def read_if_exists(kind: str, name: str) -> dict[str, Any]:
            path = directory / name
            return read_document(kind, path) if path.is_file() else {}

        manifest = read_document("video_study", directory / STUDY)
        self.runs = [
            StudyRun(**entry | {"scores": read_if_exists("video_scores", entry["scores"])})
            for entry in manifest["cells"]
        ]
        self.finished = [run for run in self.runs if run.scores]
        self.runs_by_key = {(run.base, run.novel, run.method, run.shots): run for run in self.runs}
        bases, novels, methods, shots = zip(*self.runs_by_key, strict=True)
        self.bases: list[str] = list(dict.fromkeys(bases))
        self.novels: list[str] = list(dict.fromkeys(novels))
        self.methods: list[str] = list(dict.fromkeys(methods))
        self.shots: list[int] = list(dict.fromkeys(shots))
        # Clip counts by data set, split and class.
        self.sets: dict[str, dict[str, dict[str, int]]] = manifest["sets"]
        self.distances = read_if_exists("video_distance", manifest["distances"]).get("ranking", [])
        self.unions = list(dict.fromkeys(entry["base"] for entry in self.distances))
        self._distances_by_key = {
            (frozenset(split_union(entry["base"])), entry["novel"]): entry
            for entry in self.distances
        }

    def get_distance(self, base: str, novel: str) -> Mapping[str, Any]:
        """Return the distance entry from `base` to `novel`, which is empty if not measured."""
        key = (frozenset(split_union(base)), novel)
        entry: Mapping[str, Any] = self._distances_by_key.get(key, {})
        return entry

    def list_distance_accuracy_pairs(self, method: str, shots: int) -> list[tuple[float, float]]:
        """Return a pair for each finished run of `method` at `shots` that has a distance."""
        pairs = []
        for run in self.finished:
            entry = self.get_distance(run.base, run.novel)
            if entry and run.method == method and run.shots == shots:
                pairs.append((entry["distance"], run.scores["accuracy"]))
        return pairs
