"""Parsing the XML of VOC and CVAT, within limits."""

import re
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.parsers import expat

from fsdet.utils.errors import UserError
from fsdet.utils.io import check_file_size

PARSING_ERRORS = (ElementTree.ParseError, expat.ExpatError, ValueError, LookupError, OSError)
HEAD_BYTES, MAX_DEPTH = 2**14, 500
BARE_AMPERSAND = re.compile(rb"&(?!(amp|lt|gt|quot|apos|#\d+|#x[0-9a-fA-F]+);)")


def parse_xml(path: Path, max_bytes: int) -> Element:
    """Return the root of the file at `path`, with tags in lower case and without namespaces."""
    content = b""
    try:
        check_file_size(path, max_bytes)
        content = path.read_bytes()
        _check_expansion(content)
        root = ElementTree.fromstring(content)
    except PARSING_ERRORS as error:
        if ampersand := BARE_AMPERSAND.search(content):
            line_number = content.count(b"\n", 0, ampersand.start()) + 1
            raise UserError(
                f"Line {line_number} has an unescaped ampersand (&), which XML forbids. "
                "Write &amp; instead."
            ) from error
        raise UserError(f"It is not readable XML ({error}). Save it again, as UTF-8.") from error
    for node in root.iter():
        node.tag = _normalize_tag(node.tag)
    return root


def read_root_tag(path: Path) -> str | None:
    """Return the root tag from the head of the file at `path`, or None if that is no XML."""
    try:
        with path.open("rb") as file:
            head = BytesIO(file.read(HEAD_BYTES))
        _, root = next(ElementTree.iterparse(head, ["start"]))
        return _normalize_tag(root.tag)
    except PARSING_ERRORS:
        return None


def _check_expansion(content: bytes) -> None:
    """Refuse entities and deep nesting, which can make a tree far larger than its file."""
    if b"!" not in content and content.count(b"<") <= MAX_DEPTH:
        return
    depth = 0

    def enter_element(*_: object) -> None:
        nonlocal depth
        depth += 1
        if depth > MAX_DEPTH:
            raise UserError(f"Its tags are nested over {MAX_DEPTH} deep. Export it again.")

    def leave_element(_: str) -> None:
        nonlocal depth
        depth -= 1

    def refuse_entity(*_: object) -> None:
        raise UserError("It declares an entity, which labels never do. Export it again.")

    parser = expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = enter_element, leave_element
    parser.EntityDeclHandler = refuse_entity
    parser.Parse(content, True)


@lru_cache(maxsize=256)
def _normalize_tag(tag: str) -> str:
    return tag.rpartition("}")[2].lower()  # or a namespace would hide every object
