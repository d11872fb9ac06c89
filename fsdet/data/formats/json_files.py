"""Telling the JSON formats apart."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fsdet.data.formats import coco_json, label_studio_json, labelme_json
from fsdet.data.formats.annotations import Entry
from fsdet.utils.errors import UserError
from fsdet.utils.io import check_file_size, is_blank

LABEL_KEYS = (b'"images"', b'"annotations"', b'"categories"', b'"shapes"', b'labels"')
LABEL_FILE_NAME = re.compile(
    "annotation|instances|coco|^(labels|train|val|valid|test)$", re.IGNORECASE
)


def read_json_entries(path: Path) -> list[Entry]:
    """Return the entries of the file at `path`, or none for other JSON, which tools leave too."""
    check_file_size(path)
    content = path.read_bytes()
    # An empty file has no key to recognize it by, and skipping it would drop a whole split.
    if is_blank(content) and LABEL_FILE_NAME.search(path.stem):
        raise UserError("It is empty. Export it again, or remove it.")
    try:
        document = json.loads(content, object_hook=coco_json.drop_unused_mask)
    except (ValueError, RecursionError) as error:
        if any(key in content for key in LABEL_KEYS):
            raise UserError(
                f"It is not valid JSON ({error}). Export it again, as UTF-8."
            ) from error
        return []
    for reader in (coco_json, labelme_json, label_studio_json):
        if not reader.matches_document(document):
            continue
        with explain_malformed("It", reader.FORMAT_NAME):
            entries: list[Entry] = reader.build_entries(path, document)
        return entries
    return []


@contextmanager
def explain_malformed(subject: object, format_name: str = coco_json.FORMAT_NAME) -> Iterator[None]:
    """Turn the errors of reading an unexpected JSON structure into a UserError about `subject`."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(
            f"{subject} is not {format_name}'s form for objects: {reason}. Export it again."
        ) from error
