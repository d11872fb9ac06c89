"""Matching the file and class names that other systems wrote."""

import os
import re
import unicodedata

from fsdet.data.image_formats import IMAGE_SUFFIXES

SPACES = re.compile("[ \xa0\u1680\u2000-\u200a\u202f\u205f\u3000]+")
INVISIBLE_CHARACTERS = re.compile("[\xad\u200b\u200e\u200f\u2060\ufeff]")


def normalize_name(text: str) -> str:
    """Return `text` stripped and in NFC: macOS stores `é` as two code points, others as one."""
    return unicodedata.normalize("NFC", text.strip())


def normalize_class_name(text: str) -> str:
    """Return one spelling for all class names that look like `text`."""
    if text.isascii() and "  " not in text:
        return text.strip()
    return normalize_name(SPACES.sub(" ", INVISIBLE_CHARACTERS.sub("", text)))


def split_path(name: str) -> list[str]:
    """Return the components of `name`, a POSIX or a Windows path."""
    return normalize_name(name).replace("\\", "/").split("/")


def get_image_stem(name: str) -> str:
    """Return the last component of the path `name`, without its suffix if that is an image's."""
    file_name = split_path(name)[-1]
    stem, suffix = os.path.splitext(file_name)
    return stem if suffix.lower() in IMAGE_SUFFIXES else file_name
