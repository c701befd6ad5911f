"""Plain-text tables for the terminal."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class TextTable(NamedTuple):
    """A table of strings that renders as terminal text or as a section of an HTML report."""

    rows: Sequence[Sequence[str]]
    title: str = ""
    headers: Sequence[str] = ()
    note: str = ""  # shown below the table, in HTML only

    def to_text(self) -> str:
        """Return the aligned rows, indented under `title` if it is set."""
        rows = [self.headers, *self.rows] if self.headers else self.rows
        title = f"{escape_control_characters(self.title)}\n" if self.title else ""
        return title + align_columns(rows, "  " if title else "")


def escape_control_characters(text: str) -> str:
    """Escape the characters that would move the terminal cursor or break the line."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def align_columns(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    """Return one line per row, with cells escaped and padded to their column's width."""
    cells = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)
    return "\n".join(indent + line for line in lines)


def format_metrics_table(metrics: Mapping[str, Mapping[str, Sequence[float | None]]]) -> str:
    """Format a model card's `metrics`, which map a row title and a metric name to an estimate."""
    names = list(dict.fromkeys(name for row in metrics.values() for name in row))
    rows = [
        [title, *(format_estimate(row.get(name, ())) for name in names)]
        for title, row in metrics.items()
    ]
    return align_columns([["", *names], *rows], "  ")


def format_estimate(values: Sequence[float | None], sign: str = "") -> str:
    """Format `values`, either (estimate,) or (estimate, low, high), with `-` for None and NaN.

    An interval of zero width is omitted. `sign` is the sign option of a format specification.
    """
    texts = [
        "-" if value is None or math.isnan(value) else f"{value:{sign}z.3f}" for value in values
    ]
    if len(texts) != 3:
        return " ".join(texts)
    has_interval = texts[0] != "-" and values[1] != values[2]
    return f"{texts[0]} ({texts[1]}, {texts[2]})" if has_interval else texts[0]
