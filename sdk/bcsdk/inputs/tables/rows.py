"""Streams the rows of one table in chunks."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import TextIO

import numpy as np
from msgspec import Struct

from bcsdk.errors import ErrorCode, ErrorMessage, InputError
from bcsdk.images import is_image_name
from bcsdk.inputs.tables.binding import ColumnBinding
from bcsdk.inputs.tables.fields import TableField, add_value_error
from bcsdk.inputs.tables.layout import TableLayout, convert_arff_lines, sample_decimal_mark
from bcsdk.inputs.tables.records import (
    MAX_RECORD_LINES,
    MAX_ROW_CHARACTERS,
    read_line,
    read_record,
    split_record,
)
from bcsdk.inputs.tables.summary import has_summary_label, is_summary_label, is_total_label
from bcsdk.inputs.tables.values import (
    detect_decimal_mark,
    find_label,
    normalize_name,
    parse_ungrouped_numbers,
    reject_ambiguous_point,
)
from bcsdk.types import Array
from bcsdk_kernels.rows import parse_lines

CHUNK_CHARACTERS = 1 << 19
_MAX_CHUNK_LINES = 20_000  # inference needs as much memory for a short row as for a long one
_MIN_SHORT_ROW_VALUES = 4  # with fewer, a line that lacks cells could be text
_UNNAMED_COLUMNS = "", "unnamed0"  # as pandas writes and reads back an index
_SUMMARY_ERROR = ErrorMessage(
    "it is a summary row, not a case; delete it, or give it another id", ErrorCode.INVALID_TABLE
)


class RowChunk(Struct, frozen=True):
    """Consecutive parsed rows."""

    row_numbers: Sequence[int]  # the line on which each row begins
    numbers: Array  # one column per field of the binding
    texts: dict[str, list[str]]  # by role
    errors: dict[int, str]
    summary_rows: Sequence[int] = ()  # the line numbers of skipped summary rows below the table


def read_lines(stream: TextIO) -> list[str]:
    """Read the next chunk of complete lines, without line endings. Return [] at the end."""
    lines = stream.read(CHUNK_CHARACTERS).split("\n")
    if last_line := lines.pop() + read_line(stream):
        lines.append(last_line.removesuffix("\n"))
    return lines


def _iter_line_chunks(lines: list[str], stream: TextIO) -> Iterator[list[str]]:
    while lines:
        for start in range(0, len(lines), _MAX_CHUNK_LINES):
            yield lines[start : start + _MAX_CHUNK_LINES]
        lines = read_lines(stream)


class RowReader:
    """Parses the data rows of a table with a known layout and binding."""

    def __init__(self, layout: TableLayout, binding: ColumnBinding) -> None:
        self._layout = layout
        self._binding = binding
        self._field_indices = [field.index for field in binding.fields]
        self._header = [normalize_name(name) for name in layout.header]
        roles = binding.role_indices
        # A row's label is the first of these cells that is not empty.
        self._label_indices = [*(roles[role] for role in ("id", "image") if role in roles), 0]
        self._decimal_mark: str | None = None
        self._second_header_row: int | None = None

    def iter_chunks(self, lines: list[str], stream: TextIO) -> Iterator[RowChunk]:
        """Yield the rows in `lines`, which are the start of the table, and then in `stream`."""
        self._reject_cases_above_header(lines)
        first_row = self._layout.first_line + 1
        chunks = _iter_line_chunks(lines[self._layout.first_line :] or read_lines(stream), stream)
        if self._layout.is_arff:
            chunks = map(convert_arff_lines, chunks)
        lines = next(chunks, [])
        while lines:
            self._decimal_mark = self._decimal_mark or sample_decimal_mark(
                lines, self._layout.separator, self._field_indices
            )
            line_count = len(lines)
            if (chunk := self._parse_regular_lines(lines, first_row)) is None:
                next_lines = next(chunks, [])
                lines += next_lines
                reserved_count = MAX_RECORD_LINES if next_lines else 0
                chunk, line_count = self._parse_by_cell(lines, first_row, reserved_count, chunks)
            yield chunk
            if self._second_header_row:
                raise InputError(
                    f"row {self._second_header_row} is a header with other columns than the first, "
                    "so the rows below it were not read; put each table in its own file",
                    ErrorCode.INVALID_TABLE,
                )
            first_row += line_count
            lines = lines[line_count:] + next(chunks, [])

    def _reject_cases_above_header(self, lines: list[str]) -> None:
        """Sorting a table with its header leaves cases above it, which would look like titles."""
        for index in range(self._layout.first_line - 1 if self._layout.has_header else 0):
            cells = split_record(lines, index, self._layout.separator)[0]
            if len(cells) >= len(self._header) and self._is_case(cells):
                raise InputError(
                    f"row {index + 1} is a case above the header; move the header to the top",
                    ErrorCode.INVALID_TABLE,
                )
        if any("\n" in name for name in self._layout.header):
            row = self._layout.first_line
            if self._is_row(lines[row - 1].replace('"', "").split(self._layout.separator)):
                raise InputError(
                    f"a quote in the header is not closed until row {row}; remove it",
                    ErrorCode.INVALID_TABLE,
                )

    def _is_case(self, cells: list[str]) -> bool:
        if self._has_image_name(cells):
            return True
        mark = detect_decimal_mark(cells)
        try:
            values = [field.parse_cell(cells[field.index], mark) for field in self._binding.fields]
        except ValueError:
            return False
        is_column_numbering = len(set(np.subtract(values, self._field_indices))) == 1
        return bool(np.isfinite(values).sum() > 1) and not is_column_numbering

    def _has_image_name(self, cells: list[str]) -> bool:
        index = self._binding.role_indices.get("image")
        image = "" if index is None else cells[index].strip()
        return ("." in image or "/" in image) and is_image_name(image)

    def _is_row(self, cells: list[str]) -> bool:
        """Return whether `cells`, a line inside quotes, resemble a row more than they do text."""
        if len(cells) == len(self._header) and '"' in cells:  # a ditto mark
            return True
        parsed_count = 0
        for field in self._binding.fields:
            with contextlib.suppress(ValueError, IndexError):
                field.parse_cell(cells[field.index], self._decimal_mark)
                parsed_count += 1
        if len(cells) < len(self._header):
            return parsed_count >= max(len(self._field_indices) / 2, _MIN_SHORT_ROW_VALUES)
        index = self._binding.role_indices.get("image")
        # DICOM files often have no suffix, as in IM0001.
        has_digits = index is not None and bool(re.fullmatch(r"\S*\d{3}\S*", cells[index]))
        return (
            2 * parsed_count >= max(len(self._field_indices), 1)
            or has_digits
            or self._has_image_name(cells)
        )

    @property
    def _is_point_ambiguous(self) -> bool:
        return self._decimal_mark is None and self._layout.separator != ","

    def _parse_regular_lines(self, lines: list[str], first_row: int) -> RowChunk | None:
        """Parse with one kernel call, which is many times faster. Return None on any anomaly."""
        width = len(self._header)
        # Only the numeric cells reveal an empty row or a second header here.
        if not self._field_indices or lines[-1].count('"') % 2:
            return None
        if self._binding.has_internal_codes or max(map(len, lines)) > MAX_ROW_CHARACTERS:
            return None
        if self._is_point_ambiguous and "." in "".join(lines):
            return None
        roles = self._binding.role_indices
        numeric = set(self._field_indices).difference(roles.values())  # a column can be both
        parsed = parse_lines(
            tuple(lines),
            self._layout.separator,
            self._decimal_mark or ".",
            width,
            self._field_indices,
            [index for index in range(width) if index not in numeric],
        )
        if parsed is None:
            return None
        numbers, columns = parsed
        texts = {role: list(map(str.strip, columns[index])) for role, index in roles.items()}
        if any('"' in "".join(cells) for cells in texts.values()):
            return None
        labels = texts.get("id") or texts.get("image") or [""]
        if not all(labels):
            indices = (i for i in range(width if "id" in texts else 1) if i not in numeric)
            labels = list(itertools.chain(labels, *(columns[i] for i in indices)))
        if has_summary_label(labels):
            return None
        return RowChunk(range(first_row, first_row + len(lines)), numbers, texts, {})

    def _parse_by_cell(
        self, lines: list[str], first_row: int, reserved_count: int, chunks: Iterator[list[str]]
    ) -> tuple[RowChunk, int]:
        """Parse any rows, and return them with the number of lines consumed.

        No record is started in the last `reserved_count` lines, where it could be incomplete. A
        record that is even longer extends `lines` from `chunks`.
        """
        width = len(self._header)
        separator = self._layout.separator
        fields = self._binding.fields
        rows: list[int] = []
        numbers = []
        errors: dict[int, str] = {}
        total_rows = set()
        texts: dict[str, list[str]] = {role: [] for role in self._binding.role_indices}
        caches: list[dict[str, float]] = [{} for _ in fields]
        mark = "" if self._is_point_ambiguous else self._decimal_mark or "."
        is_numeric = self._binding.is_numeric  # codes repeat, so `caches` is faster for them
        line_index = 0
        end_index = max(len(lines) - reserved_count, 1)
        while line_index < end_index:
            row = first_row + line_index
            line = lines[line_index]
            if '"' in line or len(line) > MAX_ROW_CHARACTERS:
                cells, line_count, error = read_record(
                    lines, line_index, separator, self._is_row, chunks
                )
            else:
                cells, line_count, error = line.split(separator), 1, None
            line_index += line_count
            if not error and (not "".join(cells).strip() or self._is_repeated_header(cells)):
                continue
            values = [np.nan] * len(fields)
            label = self._find_summary_label(cells)
            if not error and (label or self._is_summary_without_id(cells)):
                error = _SUMMARY_ERROR
                if label and is_total_label(label):
                    total_rows.add(len(rows))
            if not error and (len(cells) < width or "".join(cells[width:]).strip()):
                error = ErrorMessage(
                    f"{width} cells were expected, and it has {len(cells)}", ErrorCode.INVALID_VALUE
                )
            if error:
                errors[len(rows)] = error
                cells += [""] * width
            elif is_numeric and (
                parsed := parse_ungrouped_numbers([cells[i] for i in self._field_indices], mark)
            ):
                values = parsed
            else:
                for column, (field, cache) in enumerate(zip(fields, caches, strict=True)):
                    try:
                        if (cell := cells[field.index]) not in cache:
                            cache[cell] = self._parse_cell(cell, field)
                        values[column] = cache[cell]
                    except ValueError as cause:
                        add_value_error(errors, len(rows), f"{field.name} {cause}")
            # Column names fail to parse as numbers, so only a failed row can be a header.
            may_be_header = len(rows) in errors or not fields
            if may_be_header and self._binding.aliases.count_matches(cells) > 1:
                errors.pop(len(rows), None)
                self._second_header_row = row
                break
            rows.append(row)
            numbers.append(values)
            for role, index in self._binding.role_indices.items():
                texts[role].append(cells[index].strip())
        case_count = len(rows)
        while not reserved_count and case_count - 1 in total_rows:
            case_count -= 1
            del errors[case_count]
        table = np.array(numbers).reshape(len(rows), len(fields))[:case_count]
        texts = {role: cells[:case_count] for role, cells in texts.items()}
        return RowChunk(rows[:case_count], table, texts, errors, rows[case_count:]), line_index

    def _find_summary_label(self, cells: list[str]) -> str | None:
        """Return the row's label if it names a statistic, and is not a field's category."""
        for index in self._label_indices:
            if index < len(cells) and (label := cells[index].strip()):
                return label if self._is_summary_cell(index, label) else None
        return None

    def _is_summary_cell(self, index: int, cell: str) -> bool:
        is_data_column = (
            index != self._binding.role_indices.get("id")
            and index < len(self._header)
            and self._header[index] not in _UNNAMED_COLUMNS
        )
        if is_data_column and cell.rstrip().endswith("%"):  # a measurement, not a percentile
            return False
        fields = (field for field in self._binding.fields if field.index == index)
        return is_summary_label(cell) and all(
            find_label(cell, field.category_labels) is None for field in fields
        )

    def _is_summary_without_id(self, cells: list[str]) -> bool:
        """Return whether the row's id is empty, and any other cell names a statistic."""
        index = self._binding.role_indices.get("id", len(cells))
        if index >= len(cells) or cells[index].strip():
            return False
        return any(map(self._is_summary_cell, range(len(cells)), cells, strict=True))

    def _parse_cell(self, cell: str, field: TableField) -> float:
        # A measurement's range check would detect it, and a label is not a number.
        if self._is_point_ambiguous and not (field.measurement or field.has_internal_codes):
            reject_ambiguous_point(cell)
        return field.parse_cell(cell, self._decimal_mark)

    def _is_repeated_header(self, cells: list[str]) -> bool:
        """Concatenated files repeat the header."""
        width = len(self._header)
        if len(cells) < width or normalize_name(cells[width - 1]) != self._header[-1]:
            return False
        return [normalize_name(cell) for cell in cells[:width]] == self._header
