"""Finding the classes that a config names: built in, installed, or in the user's file.

A plugin's identifier is its name and a digest of its source, as in `plugin.py:MyLoss@3f2a9c01be`.
Identifiers enter run digests and model files. Resolving one never opens a file: only
`load_plugin_file` does, for a path that the user gave.
"""

import ast
import hashlib
import importlib
import inspect
import linecache
import pkgutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import entry_points
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from fsdet.utils.errors import UserError
from fsdet.utils.io import DIGEST_LENGTH, PathLike

ENTRY_POINT_GROUPS = {
    "backbone": "fsdet.backbones",
    "detector": "fsdet.detectors",
    "loss": "fsdet.losses",
    "reader": "fsdet.readers",
    "recipe": "fsdet.recipes",
}
BUILTINS = {
    "detector": {
        "faster_rcnn": "fsdet.detectors.faster_rcnn.model:FasterRCNN",
        "dinov2": "fsdet.detectors.dinov2.model:DINOv2Detector",
    },
    "loss": {
        "dcfs": "fsdet.methods.dcfs:DecoupledClassificationLoss",
        "fsce": "fsdet.methods.fsce:ContrastiveLoss",
    },
}
# Each has SCHEMAS and needs no PyTorch, so commands that run no model start quickly.
BUILTIN_CONFIG_MODULES = {
    "faster_rcnn": "fsdet.detectors.faster_rcnn.config",
    "dinov2": "fsdet.detectors.dinov2.config",
}
SHIPPED_DETECTOR = "dinov2"
SHIPPED_HEAD_FILE = "fsdet.detectors.dinov2.shipped_head:SHIPPED_HEAD_PATH"
SHIPPED_MODEL_LOADER = "fsdet.detectors.dinov2.shipped_head:load_shipped_model"


@dataclass(frozen=True)
class PluginFile:
    """The source of a file as it was when the config was loaded.

    Unpickling runs it, so ranks and cluster jobs use that version, however the file changes.
    """

    path: str
    source: str

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()[:DIGEST_LENGTH]

    @property
    def module_name(self) -> str:
        return f"fsdet_plugin_{self.digest}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _run_plugin_source, (self.path, self.source)


# By digest, with the latest last.
_loaded_files: dict[str, PluginFile] = {}


def is_file_reference(name: str) -> bool:
    """Return whether `name` has the form FILE.py:Class."""
    return ".py:" in name


def strip_digest(identifier: str) -> str:
    """Return the name in a plugin's `identifier`."""
    name, separator, digest = identifier.rpartition("@")
    return name if separator and len(digest) == DIGEST_LENGTH else identifier


def load_plugin_file(path: PathLike) -> PluginFile:
    """Run the Python file at `path`, which makes its classes available to `resolve_plugin`."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise UserError(f"The plugin file {path} does not exist. Correct its path.")
    try:
        source = decode_source(path.read_bytes())
        _check_imports(ast.parse(source, path), path)
    except (SyntaxError, ValueError) as error:
        raise UserError(f"The plugin file {path} is not valid Python: {error}") from error
    return _run_plugin_source(str(path.absolute()), source)


def load_plugin_files(paths: Iterable[PathLike] | PathLike) -> None:
    """Apply `load_plugin_file` to each of `paths`, which may end in `:Class`."""
    for path in paths if isinstance(paths, list | tuple | set) else [paths]:
        text = str(path)
        load_plugin_file(text.rpartition(":")[0] if is_file_reference(text) else text)


def identify_installed_plugin(kind: str, name: str) -> str:
    """Return the identifier of the built-in or installed plugin `name` of `kind`."""
    plugin = resolve_plugin(kind, name)
    if name in BUILTINS.get(kind, {}):
        return name
    package_file = Path(inspect.getfile(sys.modules[_find_root_package(plugin.__module__)]))
    is_package = package_file.name == "__init__.py"
    digest = hashlib.sha256()
    for path in sorted(package_file.parent.rglob("*.py")) if is_package else [package_file]:
        digest.update(path.read_bytes())
    return f"{name}@{digest.hexdigest()[:DIGEST_LENGTH]}"


def is_installed(kind: str, name: str) -> bool:
    """Return whether a package provides the entry point `name` for plugins of `kind`."""
    return name in entry_points(group=ENTRY_POINT_GROUPS[kind]).names


def resolve_plugin(kind: str, identifier: str) -> Any:
    """Return the class of `kind`, a key of ENTRY_POINT_GROUPS, that `identifier` names."""
    name = strip_digest(identifier)
    if name in BUILTINS.get(kind, {}):
        return load_object(BUILTINS[kind][name])
    if is_file_reference(name):
        return _find_loaded_class(kind, name, identifier.removeprefix(f"{name}@"))
    installed = entry_points(group=ENTRY_POINT_GROUPS[kind])
    if name not in installed.names:
        known = ", ".join([*BUILTINS.get(kind, {}), *sorted(installed.names)]) or "none"
        raise UserError(
            f"There is no {kind} {name}. Give FILE.py:Class, or install the package that provides "
            f"it. Available: {known}."
        )
    return installed[name].load()


def load_object(reference: Any) -> Any:
    """Import a `reference` "module:name" from source code. Any other value is returned as it is."""
    return pkgutil.resolve_name(reference) if isinstance(reference, str) else reference


def get_builtin_schemas(detector: str) -> dict[str, type]:
    """Return the dataclasses of the sections model, base and finetune for a built-in `detector`."""
    schemas: dict[str, type] = importlib.import_module(BUILTIN_CONFIG_MODULES[detector]).SCHEMAS
    return schemas


def _run_plugin_source(path: str, source: str) -> PluginFile:
    file = PluginFile(path, source)
    if file.module_name not in sys.modules:
        module = sys.modules[file.module_name] = ModuleType(file.module_name)
        module.__file__ = path
        # Without a modification time, tracebacks keep showing this version.
        linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException as error:
            del sys.modules[file.module_name]
            if isinstance(error, ImportError):
                raise UserError(f"The plugin file {path} cannot be imported: {error}") from error
            raise
    _loaded_files.pop(file.digest, None)
    _loaded_files[file.digest] = file
    return file


def _check_imports(tree: ast.Module, path: Path) -> None:
    """Refuse an import of a neighboring file, whose edits no digest would notice."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules = [node.module or node.names[0].name]
        else:
            continue
        for name in {module.partition(".")[0] for module in modules} - {"fsdet", path.stem}:
            if (path.parent / f"{name}.py").is_file() or (
                path.parent / name / "__init__.py"
            ).exists():
                raise UserError(
                    f"{path} imports {name}, which lies beside it and would not enter the run's "
                    "digest. Move that code into the file, or install both with an entry point."
                )


def _find_loaded_class(kind: str, name: str, digest: str) -> Any:
    """Prefer the source with `digest`. The user may also name a later version of the file."""
    file_name, _, class_name = name.rpartition(":")
    files = [_loaded_files[digest]] if digest in _loaded_files else reversed(_loaded_files.values())
    for file in files:
        if plugin := getattr(sys.modules[file.module_name], class_name, None):
            return plugin
    if digest in _loaded_files:
        raise UserError(f"{_loaded_files[digest].path} defines no {class_name}. Correct the name.")
    raise UserError(
        f"The model needs the {kind} {class_name} from {file_name}, and fsdet runs no file that "
        f"you have not named. Add --plugin PATH/{file_name}, or in Python plugins=[...]."
    )


def _find_root_package(module_name: str) -> str:
    """Skip namespace packages, which have no file."""
    parts = module_name.split(".")
    names = (".".join(parts[: count + 1]) for count in range(len(parts)))
    return next(name for name in names if getattr(sys.modules[name], "__file__", None))
