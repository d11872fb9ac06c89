"""Tables in Markdown, LaTeX and CSV. Each format escapes user-provided text."""

import csv
import html
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from fsdet.report.result_tables import ResultTable
from fsdet.utils.io import write_text

# An underscore between two alphanumeric characters is not markup, and is common in names.
MARKDOWN_SPECIAL_CHARACTERS = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[*"},  # \\ would parse them as arguments
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
}
MAX_LATEX_ROWS = 60  # a float cannot continue on the next page
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def write_tables(
    directory: Path, tables: Sequence[ResultTable], csv_rows: Iterable[Mapping[str, Any]]
) -> None:
    """Write `tables` to table.md and table.tex, and `csv_rows` to table.csv, in `directory`."""
    write_text(directory / "table.md", format_markdown(tables))
    write_text(directory / "table.tex", format_latex(tables))
    write_text(directory / "table.csv", format_csv(csv_rows))


def format_markdown(tables: Sequence[ResultTable]) -> str:
    """Return `tables` as Markdown, each under its title as a heading."""
    lines = []
    for table in tables:
        alignments = [
            "---" if index < table.text_column_count else "---:"
            for index in range(len(table.header))
        ]
        lines += [f"## {_escape_markdown(table.title)}", ""]
        for row in (table.header, alignments, *table.rows):
            lines.append(f"| {' | '.join(map(_escape_markdown, row))} |")
        lines.append("")
        if table.note:
            lines += [_escape_markdown(table.note), ""]
    return "\n".join(lines)


def format_latex(tables: Sequence[ResultTable]) -> str:
    """Return `tables` as LaTeX for `\\input`. It requires the graphicx package."""
    lines = []
    for table in chain.from_iterable(map(_split_into_pages, tables)):
        caption = _escape_latex(f"{table.title}. {table.note}")
        alignments = "l" * table.text_column_count + "r" * (
            len(table.header) - table.text_column_count
        )
        lines += [
            r"\begin{table*}",
            r"\centering\footnotesize",
            rf"\caption{{{caption}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignments}}}",
            r"\hline",
            _format_latex_row(table.header),
            r"\hline",
            *map(_format_latex_row, table.rows),
            r"\hline",
            r"\end{tabular}}",
            r"\end{table*}",
            "",
        ]
    return "\n".join(lines)


def format_csv(rows: Iterable[Mapping[str, Any]]) -> str:
    """Return `rows` as CSV, with the keys of the first row as the header.

    Text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe.
    """
    escaped_rows = [{key: _escape_formula(value) for key, value in row.items()} for row in rows]
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(escaped_rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(escaped_rows)
    return buffer.getvalue()


def _split_into_pages(table: ResultTable) -> list[ResultTable]:
    pages = [replace(table, rows=table.rows[:MAX_LATEX_ROWS])]
    for start in range(MAX_LATEX_ROWS, len(table.rows), MAX_LATEX_ROWS):
        rows = table.rows[start : start + MAX_LATEX_ROWS]
        pages.append(replace(table, title=f"{table.title}, continued", rows=rows, note=""))
    return pages


def _format_latex_row(row: Sequence[str]) -> str:
    return " & ".join(map(_escape_latex, row)) + r" \\"


def _escape_markdown(text: str) -> str:
    single_line = " ".join(text.split())
    return html.escape(MARKDOWN_SPECIAL_CHARACTERS.sub(r"\\\g<0>", single_line), quote=False)


def _escape_latex(text: str) -> str:
    single_line = " ".join(text.split())
    return single_line.translate(str.maketrans(LATEX_ESCAPES))


def _escape_formula(value: Any) -> Any:
    is_formula = isinstance(value, str) and value.startswith(FORMULA_PREFIXES)
    return f"'{value}" if is_formula else value
