"""The versions of fsdet's stored formats, and the migrations between them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fsdet.utils.errors import UserError
from fsdet.utils.io import read_json

Document = dict[str, Any]


def _name_detector_by_plugin(document: Document) -> Document:
    """Version 1 called Faster R-CNN faster_rcnn_c4 or faster_rcnn_fpn."""
    if str(document.get("detector")).startswith("faster_rcnn"):
        return document | {"detector": "faster_rcnn"}
    return document


# For each format, the functions that turn version 1 into 2, version 2 into 3 and so on. A format's
# version is their number plus one, so it cannot rise without a migration.
MIGRATIONS: dict[str, list[Callable[[Document], Document]]] = {
    "model": [_name_detector_by_plugin],
    "head": [],
    "shots": [],
    "results": [],
    "settings": [],
    "scores": [],
    "export": [],
    "diagnostics": [],
    "half_shot_check": [],
    "base_scores": [],
    "sweep": [],
    "fit": [],
    "episodes": [],
    "method": [],
    "video_model": [],
    "video_checkpoint": [],
    "video_episodes": [],
    "video_scores": [],
    "video_distance": [],
    "video_study": [],
    "patches": [],
    "outputs": [],
}
FORMAT_VERSIONS = {kind: len(migrations) + 1 for kind, migrations in MIGRATIONS.items()}


def add_header(kind: str, content: Mapping[str, Any]) -> Document:
    """Return `content` with the name and current version of the format `kind`."""
    return {"format": f"fsdet.{kind}", "version": FORMAT_VERSIONS[kind], **content}


def parse_header(kind: str, document: Any, path: Path) -> Document:
    """Return `document`, the content of `path`, migrated to the current version of `kind`."""
    if not isinstance(document, dict) or document.get("format") != f"fsdet.{kind}":
        raise UserError(f"{path} is not an fsdet {kind} file. Give one that fsdet wrote.")
    version, current_version = document.get("version"), FORMAT_VERSIONS[kind]
    if not isinstance(version, int) or not 1 <= version <= current_version:
        raise UserError(
            f"{path} has {kind} format {version}, and this fsdet reads up to format "
            f"{current_version}. Upgrade fsdet."
        )
    migrated: Document = document
    for migrate in MIGRATIONS[kind][version - 1 :]:
        migrated = migrate(migrated)
    return migrated | {"version": current_version}


def read_document(kind: str, path: Path) -> Document:
    """Read the JSON file at `path`, which has any version of the format `kind`."""
    return parse_header(kind, read_json(path), path)
