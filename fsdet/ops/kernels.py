"""The one pass that swaps a model's standard modules for their CPU equivalents.

A standard module names its equivalent, a subclass with no state, in the attribute `cpu_class`.
"""

from torch import nn

from fsdet.utils.plugins import load_object


def get_cpu_class(module_class: type[nn.Module]) -> type[nn.Module] | None:
    """Return the CPU equivalent of exactly `module_class`: a user's subclass keeps its code."""
    cpu_class: type[nn.Module] | None = load_object(vars(module_class).get("cpu_class"))
    return cpu_class


def select_kernels(model: nn.Module, kernels: str) -> None:
    """Make `model` run on the "standard" or the "cpu" `kernels`, in place.

    Only a module's class changes, so parameters, tensor names and hooks stay as they are.
    """
    for module in model.modules():
        module_class, parent = type(module), type(module).__bases__[0]
        if kernels == "cpu":
            module.__class__ = get_cpu_class(module_class) or module_class
        elif get_cpu_class(parent) is module_class:
            module.__class__ = parent
