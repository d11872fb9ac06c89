"""Resumable HTTP downloads."""

import http.client
import math
import urllib.error
import urllib.request
from pathlib import Path

from fsdet.utils.errors import UserError
from fsdet.utils.progress import track

BLOCK_BYTES = 2**20
TIMEOUT_SECONDS = 60
LOCK_FILE = ".download.lock"
PARTIAL_SUFFIX = ".partial"


def download_file(site: str, subdirectory: str, name: str, partial: Path) -> str:
    """Complete the file `partial` from `site`/`subdirectory`/`name`, and return the URL used.

    If the server rejects that URL, `site`/`name` is tried, since most mirrors are flat.
    """
    url = f"{site.rstrip('/')}/{subdirectory}/{name}"
    try:
        try:
            _resume_download(url, partial)
        except urllib.error.HTTPError:
            url = f"{site.rstrip('/')}/{name}"
            _resume_download(url, partial)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(
            f"{url} could not be downloaded ({error}). Run the command again to resume, "
            f"pass another --mirror, or put the file into {partial.parent}."
        ) from error
    return url


def _resume_download(url: str, partial: Path) -> None:
    # Repeat the last byte, so that the range is valid even if the file has its full length.
    offset = max(partial.stat().st_size - 1, 0) if partial.exists() else 0
    headers = {"Range": f"bytes={offset}-"} if offset else {}
    request = urllib.request.Request(url, headers=headers)
    with (
        urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response,
        partial.open("ab") as file,
    ):
        start = file.truncate(offset if response.status == http.HTTPStatus.PARTIAL_CONTENT else 0)
        end = start + int(response.headers.get("Content-Length", 0))
        blocks = iter(lambda: response.read(BLOCK_BYTES), b"")
        block_count = math.ceil(end / BLOCK_BYTES)
        for block in track(blocks, f"{partial.stem} (MiB)", block_count, start // BLOCK_BYTES):
            file.write(block)
    if partial.stat().st_size < end:
        raise ConnectionError("the connection closed before the end of the response")
