"""Few-shot object detection."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fsdet.utils import logging as _logging  # noqa: F401 - installs the console handler
from fsdet.utils.errors import UserError

if TYPE_CHECKING:
    from fsdet.fitting.fit import fit
    from fsdet.inference.detector import Detector
    from fsdet.structures.detections import Detections

__version__ = "0.1.0"
__all__ = ["Detections", "Detector", "UserError", "fit"]

_MODULES = {
    "Detections": "fsdet.structures.detections",
    "Detector": "fsdet.inference.detector",
    "fit": "fsdet.fitting.fit",
}


def __getattr__(name: str) -> Any:
    """PyTorch takes seconds to import, and several commands never need it."""
    if name in _MODULES:
        return getattr(import_module(_MODULES[name]), name)
    raise AttributeError(f"module 'fsdet' has no attribute {name!r}")
