"""Resolution of task and method names to their classes."""

import importlib
import runpy
from typing import Any, NamedTuple

from fsdet.episodic.dense_matching import DenseMatching
from fsdet.episodic.methods import Classifier, Method, Segmenter
from fsdet.episodic.prompted_matching import PromptedMatching
from fsdet.episodic.prototype_matching import PrototypeMatching
from fsdet.episodic.prototypical_network import PrototypicalNetwork
from fsdet.episodic.tasks import Classification, Segmentation, Task
from fsdet.utils.errors import UserError


class TaskEntry(NamedTuple):
    """A task, the base class of its methods, and its built-in methods by name."""

    task_class: type[Task]
    method_base: type[Method]
    methods: dict[str, type[Method]]  # the first is the default


TASKS = {
    "classification": TaskEntry(Classification, Classifier, {"prototypes": PrototypicalNetwork}),
    "segmentation": TaskEntry(
        Segmentation,
        Segmenter,
        {"dense": DenseMatching, "prototypes": PrototypeMatching, "sam2": PromptedMatching},
    ),
}


def resolve_method(task: str | None, method: Any) -> tuple[type[Task], type[Method]]:
    """Return the classes of `task` and of `method`: a class, a name, `SOURCE:CLASS` or None.

    If `task` is None, it is the first in TASKS that supports `method`.
    """
    if task is not None and task not in TASKS:
        raise UserError(f"task must be {' or '.join(TASKS)}, got {task!r}.")
    if isinstance(method, str) and ":" in method:
        method = _import_attribute(method)
    entries = [TASKS[task]] if task else list(TASKS.values())
    for task_class, method_base, methods in entries:
        if isinstance(method, type) and issubclass(method, method_base):
            return task_class, method
        if method is None:
            return task_class, next(iter(methods.values()))
        if isinstance(method, str) and method in methods:
            return task_class, methods[method]
    _, method_base, methods = entries[0]
    raise UserError(
        f"{method!r} is not a method for {task or 'either task'}. Use {' or '.join(methods)}, or "
        f"a subclass of fsdet.episodic.{method_base.__name__} as FILE.py:CLASS."
    )


def _import_attribute(reference: str) -> Any:
    """Return the object at `reference`, which is `file.py:Class` or `package.module:Class`."""
    source, _, attribute = reference.rpartition(":")
    try:
        if source.endswith(".py"):
            namespace = runpy.run_path(source)
        else:
            namespace = vars(importlib.import_module(source or "?"))
    except ImportError as error:
        raise UserError(f"{source} cannot be imported ({error}). Use FILE.py:CLASS.") from error
    if attribute not in namespace:
        raise UserError(f"{source} does not define {attribute}. Specify a class that it defines.")
    return namespace[attribute]
