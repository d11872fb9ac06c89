"""Systems, and the study that compares them. Only the runs of one system are averaged."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from fsdet.evaluation.estimates import Estimate
from fsdet.report.runs import CHECKPOINTS, Run, RunKey, ScoreGetter
from fsdet.report.tasks import Task, TaskSet, list_task_sets

MAX_DETAILED_SETS = 13  # as many as ODinW-13 has


@dataclass(frozen=True)
class System:
    """Runs that differ only in task, K and seed, and the `settings` that they share."""

    name: str
    settings: Mapping[str, Any]
    runs: Mapping[RunKey, Run]

    @cached_property
    def finished_runs(self) -> list[Run]:
        return [run for run in self.runs.values() if run.results]

    @cached_property
    def tasks(self) -> TaskSet:
        return tuple(sorted({task for task, _, _ in self.runs}))

    @cached_property
    def shots(self) -> list[int]:
        return sorted({shots for _, shots, _ in self.runs})

    @cached_property
    def seeds(self) -> list[int]:
        return sorted({seed for _, _, seed in self.runs})

    @property
    def primary_metric(self) -> str:
        return self.finished_runs[0].primary_metric

    @property
    def has_base_classes(self) -> bool:
        return bool(self.finished_runs[0].protocol["base_classes"])

    @property
    def has_many_sets(self) -> bool:
        """Whether only the headline table and the CSV file have room for each set."""
        return len(self.tasks) > MAX_DETAILED_SETS

    @cached_property
    def has_validation(self) -> bool:
        return any(run.protocol["validation_pictures"] for run in self.finished_runs)

    @property
    def checkpoints(self) -> Sequence[str]:
        """The checkpoints that get a row. Without validation, COCO's tables omit the duplicate."""
        return CHECKPOINTS if self.has_validation or self.primary_metric == "AP50" else ("last",)

    @cached_property
    def representative_runs(self) -> dict[Task, Run]:
        """The finished run of each task with the largest K, and then the lowest seed."""
        runs_by_task: dict[Task, Run] = {}
        for run in sorted(self.finished_runs, key=lambda run: (run.task, -run.shots, run.seed)):
            runs_by_task.setdefault(run.task, run)
        return runs_by_task

    def list_seen_classes(self, tasks: Iterable[Task]) -> list[str]:
        """Return the novel classes of `tasks` whose boxes the starting weights were trained on."""
        runs = filter(None, map(self.representative_runs.get, tasks))
        return sorted({name for run in runs for name in run.seen_classes})

    def estimate_mean(
        self, tasks: Sequence[Task], shots: Sequence[int], get_score: ScoreGetter
    ) -> Estimate:
        """Estimate the mean of `get_score` over `tasks` × `shots`, with one trial per seed.

        A seed has a value only if all of its runs in `tasks` × `shots` have finished.
        """
        seed_means = []
        planned_count = 0
        for seed in self.seeds:
            keys = [(task, shot_count, seed) for task in tasks for shot_count in shots]
            if not all(key in self.runs for key in keys):
                continue
            runs = [self.runs[key] for key in keys]
            if not all(run.results for run in runs):
                planned_count += 1
                continue
            scores = [score for score in map(get_score, runs) if score is not None]
            if len(scores) == len(runs):  # otherwise the score is undefined, and not missing
                planned_count += 1
                seed_means.append(fmean(scores))
        return Estimate(seed_means, planned_count)


@dataclass(frozen=True)
class Study:
    """The `systems` of one report, and the number of runs whose settings have no result yet."""

    systems: Sequence[System]
    omitted_run_count: int = 0

    @cached_property
    def shots(self) -> list[int]:
        return sorted({shot_count for system in self.systems for shot_count in system.shots})

    @property
    def is_single_run(self) -> bool:
        return sum(len(system.runs) for system in self.systems) == 1

    def split_by_scoring(self) -> list["Study"]:
        """Return the parts that get separate tables: one per primary metric and `eval_split`."""
        systems_by_scoring = defaultdict(list)
        for system in self.systems:
            systems_by_scoring[system.settings["eval_split"], system.primary_metric].append(system)
        return [Study(systems_by_scoring[key]) for key in sorted(systems_by_scoring)]

    def group_by_task_set(self, *, is_summary: bool = False) -> dict[TaskSet, list[System]]:
        """Map each row's tasks to the systems that have them, by benchmark and with means last.

        With `is_summary`, a system that has many sets gets only the row of their mean.
        """
        systems_by_tasks = defaultdict(list)
        for system in self.systems:
            is_mean_only = is_summary and system.has_many_sets
            for tasks in [system.tasks] if is_mean_only else list_task_sets(system.tasks):
                systems_by_tasks[tasks].append(system)
        task_sets = sorted(
            systems_by_tasks, key=lambda tasks: (tasks[0].benchmark, len(tasks), tasks)
        )
        return {tasks: systems_by_tasks[tasks] for tasks in task_sets}
