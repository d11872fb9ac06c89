"""Downloading the VOC shot lists of Kang et al. (2019): seed 0, which cannot be regenerated."""

import http.client
import logging
import urllib.request
from pathlib import Path

from fsdet.data.benchmarks.voc_shots import SHOT_COUNTS, get_shot_list_path
from fsdet.data.folds import VOC_CLASSES
from fsdet.data.names import get_image_stem
from fsdet.data.transfer import TIMEOUT_SECONDS
from fsdet.utils.errors import UserError
from fsdet.utils.io import compute_json_digest, read_lines
from fsdet.utils.outputs import stage_outputs
from fsdet.utils.parallel import map_in_threads

logger = logging.getLogger(__name__)

SOURCE_URL = (
    "https://raw.githubusercontent.com/bingykang/Fewshot_Detection/"
    "ddfd3fdc8bc5a9a2ca956cad6a5ed07a4660bdb6/data/vocsplit"
)
STEMS_SHA256 = "406008a1a909d24da070e81e77ba28e3cb9380f5e17608c87d0461ef339575dc"
MAX_LIST_BYTES = 2**16


def download_shot_lists(root: Path, url: str = SOURCE_URL) -> None:
    """Write the 100 lists from the directory at `url` to `root`/vocsplit, all of them or none."""
    directory = root / "vocsplit"
    existing = [path for path in _list_paths(directory) if path.exists()]
    if not existing:
        with stage_outputs(directory) as staging:
            paths = _list_paths(staging)
            map_in_threads(lambda path: _download_list(url, path), paths, "Shot lists")
            if not _is_published(staging):
                raise UserError(f"{url} does not match the published lists. Try a --mirror.")
    elif not _is_published(directory):
        raise UserError(
            f"{directory} is incomplete or does not match the published lists. "
            "Move it away, or choose another directory with --to."
        )
    logger.info(f"{directory} is ready.")


def _list_paths(directory: Path) -> list[Path]:
    return [
        get_shot_list_path(directory, name, count, 0)
        for name in VOC_CLASSES
        for count in SHOT_COUNTS
    ]


def _is_published(directory: Path) -> bool:
    """Verify the lists in `directory` by their image stems, since mirrors' path prefixes differ."""
    paths = _list_paths(directory)
    if not all(path.is_file() for path in paths):
        return False
    stems = [[get_image_stem(line) for line in read_lines(path)] for path in paths]
    return compute_json_digest(stems) == STEMS_SHA256


def _download_list(directory_url: str, path: Path) -> None:
    url = f"{directory_url.rstrip('/')}/{path.name}"
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            content = response.read(MAX_LIST_BYTES)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(
            f"{url} could not be downloaded ({error}). Run the command again, or pass a --mirror."
        ) from error
    path.write_bytes(content)
