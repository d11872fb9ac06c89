"""Runs a study. Output files are named by a digest of their inputs, so none is computed twice."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from fsdet.engine.environment import describe_runtime
from fsdet.engine.executors.jobs import Executor, Failures, Job
from fsdet.utils.errors import UserError
from fsdet.utils.formats import add_header
from fsdet.utils.io import DIGEST_LENGTH, compute_short_digest, write_json
from fsdet.utils.layout import STUDY
from fsdet.video.data.dataset import ClipDataset, ClipVerifier, VerifiedClips
from fsdet.video.data.train_splits import TrainSplits, build_train_splits
from fsdet.video.domains import Domains, measure_distances
from fsdet.video.episodes import Protocol, load_or_create_episodes
from fsdet.video.evaluation import EpisodeEvaluator
from fsdet.video.methods import METHODS
from fsdet.video.methods.protonet import ProtoNet
from fsdet.video.models import (
    build_model,
    build_settings,
    get_non_default_settings,
    load_model,
    open_video_runtime,
)
from fsdet.video.study.config import StudyConfig, load_study_config, split_union
from fsdet.video.study.report import report_study
from fsdet.video.training import TrainingJob
from fsdet.video.validation import build_validation_sets, plan_hold_out

logger = logging.getLogger(__name__)


class EvaluationSpec(NamedTuple):
    """The protocol, input file and output file of one run's evaluation."""

    protocol: Protocol
    episode_file: Path
    score_file: Path


@dataclass
class ModelJob:
    """Trains one model, unless it is a control, and evaluates it on its novel sets."""

    training_job: TrainingJob
    model_directory: Path
    config: StudyConfig
    # The test clips and the pending evaluations, by novel set.
    novels: dict[str, tuple[VerifiedClips, list[EvaluationSpec]]] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return self.model_directory.name

    def __call__(self, device: str, gpus: int) -> Failures:
        job = self.training_job
        logger.info(f"Running {self.title}.")
        config = self.config
        with open_video_runtime(
            device, job.precision, config.cache_directory, config.cache_gigabytes
        ) as runtime:
            if job.splits.training:
                model_file = job.run(self.model_directory, runtime)
                model, training_metadata = load_model(model_file, {}, runtime)
            else:
                model = build_model(job.method_class, job.settings, runtime)
                training_metadata = None
            for name, (test_set, evaluations) in self.novels.items():
                evaluator = EpisodeEvaluator(model, training_metadata, name, test_set, runtime)
                for protocol, episode_file, score_file in evaluations:
                    episodes = load_or_create_episodes(episode_file, test_set, protocol)
                    write_json(score_file, evaluator.compute_scores(episodes, protocol))
        return {}


@dataclass(frozen=True)
class DistanceJob:
    """Writes the distance from each union of `candidates` to each of `novels` to `path`."""

    candidates: Domains
    novels: Domains
    config: StudyConfig
    path: Path
    title = "distances"

    def __call__(self, device: str, gpus: int) -> Failures:
        with open_video_runtime(device, self.config.precision) as runtime:
            results = measure_distances(self.candidates, self.novels, self.config.distance, runtime)
        protocol = {"figures": "measured", "kernel": False, "settings": self.config.distance}
        content = {"ranking": results, "protocol": protocol | describe_runtime(runtime)}
        write_json(self.path, add_header("video_distance", content))
        return {}


class StudyPlanner:
    """Builds the jobs of `config`. It raises any data or settings error before a job starts."""

    def __init__(self, config: StudyConfig) -> None:
        self.config = config
        self.verifier = ClipVerifier(decode_all_images=True)
        used_names = {*config.list_base_sets(), *config.novels, *config.list_candidates()}
        root = Path(config.root).expanduser()
        self.datasets = {
            name: ClipDataset(root / Path(entry.folder).expanduser(), entry.class_splits, name)
            for name, entry in config.sets.items()
            if name in used_names
        }
        self.test_sets = {
            name: self.verifier.verify(self.datasets[name].require_clips("test"))
            for name in config.novels
        }
        self._get_episode_file = cache(self._prepare_episode_file)
        self.jobs: dict[str, ModelJob] = {}

    def _prepare_episode_file(self, novel: str, shots: int) -> Path:
        test_set = self.test_sets[novel]
        protocol = self.config.build_protocol(shots)
        digest = compute_short_digest([test_set.compute_digest(), asdict(protocol)])
        path = self.config.output_directory / "episodes" / f"{novel}_{shots}shot-{digest}.json"
        load_or_create_episodes(path, test_set, protocol)
        return path

    def _build_training_job(self, base: str, novel: str, method: str) -> TrainingJob:
        method_class = METHODS[method]
        settings = self.config.resolve_settings(method_class, base)
        bases = [self.datasets[name] for name in split_union(base)]
        if bases:
            splits = build_train_splits(
                bases,
                self.datasets[novel],
                self.verifier,
                needs_unlabelled=method_class.needs_unlabelled,
                hold_out=plan_hold_out(method_class, settings),
            )
        else:
            splits = TrainSplits([], [], [], self.verifier.verify([]), [], [])
        return TrainingJob(method_class, settings, splits, self.config.precision)

    def add_runs(self, base: str, novel: str, method: str) -> list[dict[str, Any]]:
        """Return the study.json entries of `method` from `base` to `novel`, one per shot count.

        Each run that has no scores yet is added to its model's job in `jobs`.
        """
        output_directory = self.config.output_directory
        training_job = self._build_training_job(base, novel, method)
        title = f"{method}_{base}-{training_job.compute_digest()[:DIGEST_LENGTH]}"
        entries = []
        for shots in self.config.shots:
            episode_file = self._get_episode_file(novel, shots)
            relative_path = Path("scores", title, episode_file.name)
            score_file = output_directory / relative_path
            if not score_file.exists():
                model_directory = output_directory / "models" / title
                new_job = ModelJob(training_job, model_directory, self.config)
                job = self.jobs.setdefault(title, new_job)
                _, evaluations = job.novels.setdefault(novel, (self.test_sets[novel], []))
                protocol = self.config.build_protocol(shots)
                evaluations.append(EvaluationSpec(protocol, episode_file, score_file))
            entries.append(
                {
                    "base": base,
                    "novel": novel,
                    "method": method,
                    "shots": shots,
                    "removed": training_job.splits.removed_classes,
                    "scores": relative_path.as_posix(),
                }
            )
        return entries

    def build_distance_job(self) -> DistanceJob:
        """Return the job that measures all domain distances of the study."""
        config = self.config
        candidates = {
            name: self.datasets[name].require_clips("train") for name in config.list_candidates()
        }
        novels = {name: test_set.clips for name, test_set in self.test_sets.items()}
        # Candidates are identified by file names and sizes, to avoid reading a large set in full.
        file_sizes = {
            name: [(clip.name, clip.path.is_dir() or clip.path.stat().st_size) for clip in clips]
            for name, clips in candidates.items()
        }
        test_digests = {name: subset.compute_digest() for name, subset in self.test_sets.items()}
        data = [list(file_sizes.items()), test_digests]
        overrides = get_non_default_settings(ProtoNet, build_settings(ProtoNet, config.distance))
        digest = compute_short_digest([data, overrides, config.precision])
        path = config.output_directory / "scores" / f"distances-{digest}.json"
        return DistanceJob(candidates, novels, config, path)

    def count_clips(self) -> Mapping[str, Mapping[str, Mapping[str, int]]]:
        """Return the clip counts by data set, split and class."""
        counts = {}
        for name, dataset in self.datasets.items():
            splits = ("train", "val", "test") if dataset.has_splits else ("all",)
            counts[name] = {
                split: Counter(clip.label for clip in dataset.find_clips(split)) for split in splits
            }
        return counts


def run_study(file: str, overrides: Sequence[str], executor: Executor) -> None:
    """Run the unfinished jobs of the config `file` with `overrides` on `executor`, and report."""
    config = load_study_config(file, overrides)
    for base, method in product(config.bases, config.methods):
        config.resolve_settings(METHODS[method], base)  # raises before any data is read
    executor.check(config.device)
    planner = StudyPlanner(config)
    runs = []
    for base, novel, method in product(config.bases, config.novels, config.methods):
        runs += planner.add_runs(base, novel, method)
    distance_job = planner.build_distance_job()
    for job in planner.jobs.values():
        # This raises before any job starts.
        build_validation_sets(job.training_job.splits.validation, job.training_job.settings)
    output_directory = config.output_directory
    manifest = {
        "cells": runs,
        "distances": distance_job.path.relative_to(output_directory).as_posix(),
        "sets": planner.count_clips(),
    }
    write_json(output_directory / STUDY, add_header("video_study", manifest))
    jobs: list[Job] = list(planner.jobs.values())
    if config.list_candidates() and not distance_job.path.exists():
        jobs.append(distance_job)
    logger.info(f"{len(runs)} runs, with {len(jobs)} jobs left.")
    failures = executor.run(jobs, config.device, output_directory, allow_multi_gpu=False)
    report_study(output_directory)
    if failures:
        lines = [f"{title}: {cause}" for title, cause in failures.items()]
        raise UserError("\n".join(["These jobs failed. Rerun the command to retry them.", *lines]))
