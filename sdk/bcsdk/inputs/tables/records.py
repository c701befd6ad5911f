"""Splits a table's text into lines, records and cells, and tells stray quotes from real ones."""

import csv
import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TextIO

from bcsdk.errors import ErrorCode, ErrorMessage, InputError

MAX_RECORD_LINES = 200  # for a record with line breaks inside a cell
MAX_ROW_CHARACTERS = 1 << 20
LONG_ROW_ERROR = ErrorMessage(
    f"a row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters", ErrorCode.LIMIT_EXCEEDED
)

_MAX_SKIPPED_CHUNKS = 1024  # of MAX_ROW_CHARACTERS each: a stream may never end its line
_KEPT_TAIL_CHARACTERS = 4096
_QUOTED_TEXT = r'(?:[^"]++|"")*+'

type _LineTest = Callable[[str], object]


class Record(NamedTuple):
    """The cells of one row. With an `error`, they are those of its first line."""

    cells: list[str]
    line_count: int
    error: ErrorMessage | None = None


def read_line(stream: TextIO) -> str:
    """Read a line. The middle of one over the limit is dropped, keeping its quotes balanced."""
    head = stream.readline(MAX_ROW_CHARACTERS + 1)
    if len(head) <= MAX_ROW_CHARACTERS or head.endswith("\n"):
        return head
    tail = ""
    quote_count = 0
    for _ in range(_MAX_SKIPPED_CHUNKS):
        chunk = stream.readline(MAX_ROW_CHARACTERS)
        quote_count += chunk.count('"')
        tail = (tail + chunk)[-_KEPT_TAIL_CHARACTERS:]
        if not chunk or chunk.endswith("\n"):
            return head + '"' * ((quote_count - tail.count('"')) % 2) + tail
    raise InputError(LONG_ROW_ERROR)


def split_record(lines: list[str], start: int, separator: str) -> tuple[list[str], int]:
    """Return the cells of the record that begins at `lines[start]`, and its number of lines."""
    line = lines[start]
    if '"' not in line:
        return line.split(separator), 1
    rest = (lines[i] + "\n" for i in range(start, min(start + MAX_RECORD_LINES, len(lines))))
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return _split_cells(line, separator), 1


def read_record(
    lines: list[str],
    start: int,
    separator: str,
    is_row: Callable[[list[str]], bool],
    next_chunks: Iterator[list[str]],
) -> Record:
    """Read the data row that begins at `lines[start]`. A stray quote never hides another row.

    Args:
        is_row: Whether the cells of one line would be a row of the table by themselves.
        next_chunks: Appended to `lines` while a quoted cell continues past their end.
    """
    cells, line_count = split_record(lines, start, separator)
    line = lines[start]
    is_open, is_closed = _compile_line_patterns(separator)
    error = LONG_ROW_ERROR if len(line) > MAX_ROW_CHARACTERS else None
    if not ((line_count > 1 or line.count('"') % 2) and is_open(line)):
        return Record(cells, line_count, error)

    first_line = Record(_split_cells(line, separator), 1, error)
    inner_rows: list[bool] = []  # for each further line that is not empty
    character_count = len(line)
    end = start
    is_complete = False
    while not is_complete:
        if end + 1 == len(lines):
            lines += next(next_chunks, [])
        if end + 1 == len(lines):
            break
        line = lines[end + 1]
        is_complete = bool(is_closed('"' + line))
        if not (is_complete or is_open('"' + line)):
            break
        is_over_limit = end + 1 - start >= MAX_RECORD_LINES
        if line.strip(separator + " ") and not (is_over_limit and is_complete):
            is_prose = _is_spaced(line, separator) and not _is_spaced(lines[start], separator)
            inner_rows.append(not is_prose and is_row(_split_cells(line, separator)))
        if is_over_limit and inner_rows and inner_rows[-1]:
            break
        end += 1
        character_count += len(line)

    line_count = end + 1 - start
    # The last line of a real cell is followed by the row's other cells, so it can resemble a row.
    hides_rows = any(inner_rows[:-1]) or (any(inner_rows) and is_row(first_line.cells))
    if not is_complete and (line_count < MAX_RECORD_LINES or any(inner_rows[:MAX_RECORD_LINES])):
        return first_line
    if hides_rows and 2 * sum(inner_rows) >= len(inner_rows):
        return first_line
    if hides_rows or not is_complete:
        error = ErrorMessage(
            f"a quote opens a cell that takes in the next {line_count - 1} lines, which were not "
            "read as rows; remove the quote, or the line breaks in that cell",
            ErrorCode.INVALID_TABLE,
        )
    elif line_count > MAX_RECORD_LINES:
        error = ErrorMessage(
            f"the row has {line_count:,} lines, over the limit of {MAX_RECORD_LINES}",
            ErrorCode.LIMIT_EXCEEDED,
        )
    elif character_count > MAX_ROW_CHARACTERS:
        error = LONG_ROW_ERROR
    else:
        return Record(_split_cells("\n".join(lines[start : end + 1]), separator), line_count)
    return Record(first_line.cells, line_count, error)


def _is_spaced(line: str, separator: str) -> bool:
    """Return whether a space follows every separator, as it does in a sentence."""
    return line.count(separator) == line.count(separator + " ") > 0


def _split_cells(text: str, separator: str) -> list[str]:
    """Split as `csv` does, but with no limit on a cell, and with an unmatched quote as text."""
    if '"' not in text:
        return text.split(separator)
    escaped = re.escape(separator)
    pattern = rf'(?: *"({_QUOTED_TEXT})" *|([^{escaped}]*)){escaped}'
    # A ditto mark is kept, so that it is not read as a missing value.
    return [
        quoted.replace('""', '"') or unquoted.strip().strip('"') or unquoted.strip()
        for quoted, unquoted in re.findall(pattern, text + separator)
    ]


@functools.cache
def _compile_line_patterns(separator: str) -> tuple[_LineTest, _LineTest]:
    """Return tests for a well-formed line that ends inside a quoted cell, and outside one."""
    escaped = re.escape(separator)
    cell = f'(?: *"{_QUOTED_TEXT}" *|(?! *")[^{escaped}]*+)'
    cells = f"(?:{cell}{escaped})*+"
    return re.compile(f'{cells} *"{_QUOTED_TEXT}').fullmatch, re.compile(cells + cell).fullmatch
