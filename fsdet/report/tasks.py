"""Tasks, which the tables average over: the folds of a data set, or a benchmark's sets."""

from collections.abc import Sequence
from typing import NamedTuple


class Task(NamedTuple):
    """One fold, or one set of a target-only benchmark. The default is a custom list of classes."""

    benchmark: str = ""  # "coco" or a target-only benchmark; empty for VOC's fold tables
    fold: int = 0
    dataset: str = ""


TaskSet = tuple[Task, ...]  # the tasks of one table row
PUBLISHED_VOC_FOLDS = (Task(fold=1), Task(fold=2), Task(fold=3))


def list_task_sets(tasks: Sequence[Task]) -> list[TaskSet]:
    """Return the rows for `tasks`: each task, VOC's published folds 1 to 3, and all tasks."""
    task_sets: list[TaskSet] = [(task,) for task in tasks]
    if set(PUBLISHED_VOC_FOLDS) <= set(tasks):
        task_sets.append(PUBLISHED_VOC_FOLDS)
    return list(dict.fromkeys([*task_sets, tuple(tasks)]))


def format_task_title(tasks: Sequence[Task]) -> str:
    """Return the title of one task, or of the mean over several `tasks`."""
    first = tasks[0]
    if first.dataset:
        return first.dataset if len(tasks) == 1 else f"Mean of {len(tasks)} sets"
    if first.benchmark == "coco":
        return "COCO 60/20 split"
    if len(tasks) == 1:
        return f"Fold {first.fold}" if first.fold else "Custom classes"
    return f"Mean of folds {', '.join(str(task.fold) for task in tasks)}"
