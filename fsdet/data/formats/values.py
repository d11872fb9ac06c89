"""Parsing the numbers and flags of label files."""

import math
import re
from collections.abc import Sequence
from typing import Any

from fsdet.utils.errors import UserError

FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}
GROUPED_DIGITS = re.compile(r"(?<=\d)[\xa0\u202f '’](?=\d{3})")
# Either 1234 pixels or a little over one.
AMBIGUOUS_COMMA = re.compile(r"[1-9],\d{3}")
POINT_IN_THOUSANDS = re.compile(r"^\s*([1-9]\d?)\.(\d{3})\s*$")


def parse_number(value: Any, description: str) -> float:
    """Return `value` as a finite float. Text may have a decimal comma.

    `description` names the value in the error, such as "<xmin> of object 2".
    """
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = _parse_localized(value) if isinstance(value, str) else math.nan
    if not math.isfinite(number):
        shown = value.strip() if isinstance(value, str) else value
        raise UserError(f"{description} is {shown!r}. Write a number such as 12 or 12.5.")
    return number


def parse_pixels(values: Sequence[Any], names: Sequence[str], owner: str) -> list[float]:
    """Parse the coordinates `values` of `owner`, which have the field `names`.

    Raises UserError if each comma among them may separate thousands as well as decimals.
    """
    with_comma = [value.strip() for value in values if isinstance(value, str) and "," in value]
    if with_comma and all(AMBIGUOUS_COMMA.fullmatch(text) for text in with_comma):
        text = with_comma[0]
        raise UserError(
            f"{text!r} in {owner} is ambiguous. "
            f"Write {text.replace(',', '')} or {text.replace(',', '.')}."
        )
    if with_comma:  # beside a decimal comma, a point separates thousands
        values = [POINT_IN_THOUSANDS.sub(r"\1\2", str(value)) for value in values]
    return [
        parse_number(value, f"{name} of {owner}") for value, name in zip(values, names, strict=True)
    ]


def parse_size(width: Any, height: Any) -> tuple[float, float]:
    """Return a declared image size, with 0 for a side that is missing or blank."""
    texts = [str(side or "").strip() or "0" for side in (width, height)]
    # No image is under ten pixels wide and has a fractional size, so this comma is not decimal.
    texts = [text.replace(",", "") if AMBIGUOUS_COMMA.fullmatch(text) else text for text in texts]
    return parse_number(texts[0], "The width"), parse_number(texts[1], "The height")


def parse_flag(value: Any, description: str) -> bool:
    """Return `value` as a boolean. `description` names it in the error."""
    text = "" if value is None else str(value).strip().lower()
    text = text.removesuffix(".0").removesuffix(",0")
    if text not in FLAGS:
        raise UserError(f"{description} is {text!r}. Write 0 or 1.")
    return FLAGS[text]


def _parse_localized(text: str) -> float:
    """Of a point and a comma in one number, the last is the decimal separator."""
    text = GROUPED_DIGITS.sub("", text).replace("\u066b", ",").replace("\u2212", "-")
    if text.rfind(",") > text.rfind("."):
        text = re.sub(r"\.(?=\d{3})", "", text).replace(",", ".")
    else:
        text = re.sub(r",(?=\d{3})", "", text)
    try:
        return float(text)
    except ValueError:
        return math.nan
