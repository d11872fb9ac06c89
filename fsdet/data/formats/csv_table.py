"""A CSV file with a header, and a row for each box in pixels."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from io import StringIO
from itertools import islice
from pathlib import Path

from fsdet.data.formats.annotations import Annotation, Entry, Shape
from fsdet.data.formats.values import parse_flag, parse_pixels, parse_size
from fsdet.data.names import normalize_class_name, normalize_name
from fsdet.utils.errors import UserError
from fsdet.utils.io import read_text

# Each field's column names in order of preference, in lower case and without punctuation.
COLUMN_NAMES = {
    "image": "filename imagename imagepath filepath imagefile image file path img imageid frame",
    "label": "classname labelname categoryname class label category celltype type name classid",
    "xmin": "xmin x1 left xtl bboxx",
    "ymin": "ymin y1 top ytl bboxy",
    "xmax": "xmax x2 right xbr",
    "ymax": "ymax y2 bottom ybr",
    "box_width": "bboxwidth boxwidth bboxw",
    "box_height": "bboxheight boxheight bboxh",
    "width": "imagewidth imgwidth width",
    "height": "imageheight imgheight height",
    "difficult": "difficult",
    "split": "split subset set",
}
CORNER_FIELDS = ("xmin", "ymin", "xmax", "ymax")
EXTENT_FIELDS = ("xmin", "ymin", "box_width", "box_height")
DELIMITERS = ",;\t"
MAX_TITLE_ROWS = 20

Row = Mapping[str, str]  # by field


class MissingHeaderError(UserError):
    """The table has no header that describes boxes, so it may hold something else."""


def read_csv_entries(path: Path) -> list[Entry]:
    """Return an entry for each image that the file at `path` names."""
    rows_by_image: dict[tuple[str, str], list[tuple[int, Row]]] = defaultdict(list)
    try:
        for line_number, row in _read_rows(read_text(path)):
            if not row["image"]:
                raise UserError(f"Line {line_number} names no image. Add the name, or remove it.")
            image = normalize_name(row["image"]), row.get("split", "")
            rows_by_image[image].append((line_number, row))
    except csv.Error as error:
        raise UserError(f"It is not valid CSV ({error}). Export it again.") from error
    return [
        Entry(path, name, partial(_parse_rows, rows), shares_file=True, split=split.lower() or None)
        for (name, split), rows in rows_by_image.items()
    ]


def _read_rows(text: str) -> Iterator[tuple[int, Row]]:
    for delimiter in DELIMITERS:
        reader = csv.reader(StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for header in islice(reader, MAX_TITLE_ROWS + 1):
            if not (columns := _find_columns(header)):
                continue
            for cells in reader:
                if not any(cell.strip() for cell in cells) or cells == header:
                    continue
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise UserError(
                        f"Line {reader.line_num} has {len(cells)} values, and the header "
                        f"{len(header)}. Quote values that hold {delimiter!r}."
                    )
                cells += [""] * (len(header) - len(cells))
                yield reader.line_num, {key: cells[index].strip() for key, index in columns.items()}
            return
    raise MissingHeaderError(
        "It has no header with the columns filename, class, xmin, ymin, xmax and ymax. Name them "
        "so; x and y alone could be a corner or the center."
    )


def _find_columns(header: Sequence[str]) -> dict[str, int]:
    """Return the column index of each field, or nothing if `header` describes no box."""
    names = [re.sub(r"\(.*\)|[\W_]", "", cell.lower()) for cell in header]
    columns = {}
    for field, candidates in COLUMN_NAMES.items():
        matches = [names.index(name) for name in candidates.split() if name in names]
        if matches:
            columns[field] = matches[0]
    if "xmax" not in columns and "box_width" not in columns and "width" in names:
        # Beside a corner alone, a plain width and height are the box's.
        sides = {f"box_{name}": names.index(name) for name in ("width", "height") if name in names}
        columns = {key: index for key, index in columns.items() if index not in sides.values()}
        columns |= sides
    has_box = any(set(fields) <= columns.keys() for fields in (CORNER_FIELDS, EXTENT_FIELDS))
    return columns if has_box and {"image", "label"} <= columns.keys() else {}


def _parse_rows(rows: Sequence[tuple[int, Row]]) -> Annotation:
    shapes = []
    for line_number, row in rows:
        fields = CORNER_FIELDS if set(CORNER_FIELDS) <= row.keys() else EXTENT_FIELDS
        label, texts = normalize_class_name(row["label"]), [row[field] for field in fields]
        if not label and not any(texts):
            continue  # it lists a negative image
        if not label:
            raise UserError(f"Line {line_number} has no class. Give it one.")
        corners = parse_pixels(texts, fields, f"line {line_number}")
        if fields == EXTENT_FIELDS:
            corners[2:] = corners[0] + corners[2], corners[1] + corners[3]
        difficult = parse_flag(row.get("difficult"), f"difficult of line {line_number}")
        shapes.append(Shape(label, corners, difficult))
    _, first_row = rows[0]
    return Annotation(shapes, parse_size(first_row.get("width"), first_row.get("height")))
