"""Detects a table's separator, header and decimal mark from its first lines."""

import itertools
import re
from collections.abc import Sequence

from msgspec import Struct

from bcsdk.errors import ErrorCode, ErrorMessage
from bcsdk.inputs.tables.binding import RENAME_ADVICE, ColumnAliases, format_names
from bcsdk.inputs.tables.records import LONG_ROW_ERROR, MAX_ROW_CHARACTERS, split_record
from bcsdk.inputs.tables.values import detect_decimal_mark, format_cell, parse_ungrouped_numbers

SEPARATORS = ",;\t|"
MAX_HEADER_ROW = 50
_MAX_SAMPLE_CELLS = 1000
_MAX_OUTLIER_FRACTION = 0.1
_HEADERLESS_LABEL = "diagnosis"
_ARFF_ATTRIBUTE_PATTERN = r"""(?i)\s*@attribute\s+(?:'([^']*)'|"([^"]*)"|([^\s{]+))"""
_ARFF_QUOTED_PATTERN = r"'((?:[^'\\]|\\.)*)'"


class TableLayout(Struct, frozen=True):
    """How a table's text is divided into a header and cells."""

    separator: str
    header: list[str]
    first_line: int  # the index of the first data line
    has_header: bool = True
    is_arff: bool = False


def detect_layout(lines: list[str], aliases: ColumnAliases) -> TableLayout | None:
    """Find the row and separator with the most known column names, or else a headerless layout."""
    if layout := _detect_arff_layout(lines):
        return layout
    best = None
    best_count = 0
    for separator in SEPARATORS:
        for start in range(min(len(lines), MAX_HEADER_ROW)):
            if best and start >= best.first_line and len(best.header) > 1:
                break
            cells, line_count = split_record(lines, start, separator)
            if (match_count := aliases.count_matches(cells)) > best_count:
                best = TableLayout(separator, _trim_empty_cells(cells), start + line_count)
                best_count = match_count
    return best or _detect_headerless_layout(lines, aliases)


def _detect_arff_layout(lines: list[str]) -> TableLayout | None:
    """Recognize Weka's format, which declares one column per line."""
    first = next((line for line in map(str.lstrip, lines) if line[:1] not in ("", "%")), "")
    if first[:9].lower() != "@relation":
        return None
    header: list[str] = []
    for index, line in enumerate(lines):
        if line.strip().lower() == "@data":
            return TableLayout(",", header, index + 1, has_header=False, is_arff=True)
        if match := re.match(_ARFF_ATTRIBUTE_PATTERN, line):
            header.append("".join(match.groups("")))
    return None


def convert_arff_lines(lines: list[str]) -> list[str]:
    """Convert ARFF data lines to CSV. A comment becomes an empty line."""

    def convert_quotes(match: re.Match[str]) -> str:
        return '"' + re.sub(r"\\(.)", r"\1", match[1]).replace('"', '""') + '"'

    return [
        "" if line.lstrip().startswith("%") else re.sub(_ARFF_QUOTED_PATTERN, convert_quotes, line)
        for line in lines
    ]


def diagnose_missing_layout(lines: list[str], aliases: ColumnAliases) -> ErrorMessage:
    """Return the reason why `detect_layout` recognized no table in `lines`."""
    if any(len(line) > MAX_ROW_CHARACTERS for line in lines):
        return LONG_ROW_ERROR
    rows = [
        (index + 1, [cell.strip() for cell in split_record(lines, index, mark)[0] if cell.strip()])
        for index, line in enumerate(lines[:MAX_HEADER_ROW])
        for mark in SEPARATORS
        if line.replace("\t", " ").isprintable()
    ]
    width = max((len(cells) for _, cells in rows), default=0)
    number, cells = next((row for row in rows if 2 * len(row[1]) > width), (0, []))
    expected = f"the columns {aliases.format_expected_columns()}"
    message = f"no header was found in the first {MAX_HEADER_ROW} rows"
    table = aliases.input_spec.table
    if len(cells) < 2:
        message += f"; expected a CSV or TSV table with {expected}"
    elif 2 * sum(bool(parse_ungrouped_numbers([cell], ".,")) for cell in cells) < len(cells):
        message = (
            f"row {number} has no known column name: {format_names([*map(format_cell, cells)])}; "
            f"expected {expected}; {RENAME_ADVICE}"
        )
    elif table and table.headerless_layouts:
        layout = table.headerless_layouts[0]
        message += (
            f", and the {len(cells)} cells of row {number} are not in the published order of "
            f"{len(layout)} ({format_names(layout, 4)}); add a header"
        )
    else:
        message += f"; add one with {expected}"
    return ErrorMessage(message, ErrorCode.INVALID_TABLE)


def _detect_headerless_layout(lines: list[str], aliases: ColumnAliases) -> TableLayout | None:
    """Recognize a published layout by its width, its decimals and the position of its label."""
    table = aliases.input_spec.table
    for separator, header in itertools.product(
        SEPARATORS, table.headerless_layouts if table else ()
    ):
        rows = [split_record(lines, i, separator)[0] for i in range(len(lines[:MAX_HEADER_ROW]))]
        filled = [[cell for cell in row if cell.strip()] for row in rows]
        full_index = next((i for i, cells in enumerate(filled) if len(cells) == len(header)), None)
        if full_index is None:
            continue
        pairs = list(zip(filled[full_index], header, strict=True))
        inputs = [cell for cell, name in pairs if aliases.count_matches([name])]
        labels = [cell for cell, name in pairs if name == _HEADERLESS_LABEL]
        # An empty cell is a spacer only if its whole column is empty; otherwise it is a value.
        gaps = [i for i, cell in enumerate(_trim_empty_cells(rows[full_index])) if not cell.strip()]
        full_rows = (
            row for row, cells in zip(rows, filled, strict=True) if len(cells) >= len(header)
        )
        has_shift = any("".join(row[i : i + 1]).strip() for row in full_rows for i in gaps)
        is_labeled = any(cell.strip().isalpha() for cell in labels)
        mark = detect_decimal_mark(inputs)
        votes = [
            mark is not None and _is_plausible(cells, header, aliases, mark)
            for cells in filled
            if len(cells) == len(header)
        ]
        if is_labeled and not has_shift and 2 * sum(votes) >= len(votes):
            # Earlier rows that are more than half full are also data, even if they are invalid.
            first_line = next(i for i, cells in enumerate(filled) if 2 * len(cells) > len(header))
            names = iter(header)
            aligned = [
                next(names) if c.strip() else "" for c in _trim_empty_cells(rows[full_index])
            ]
            return (
                TableLayout(separator, aligned, first_line, has_header=False)
                if detect_decimal_mark(filled[first_line])
                else None
            )
    return None


def _is_plausible(
    cells: list[str], header: Sequence[str], aliases: ColumnAliases, mark: str
) -> bool:
    """Return whether few `cells` are outside their training range, as many are if reordered."""
    outlier_count = 0
    for cell, key in zip(cells, aliases.resolve_keys(header), strict=True):
        if key in aliases.numeric_columns and (values := parse_ungrouped_numbers([cell], mark)):
            bounds = aliases.columns[aliases.numeric_columns[key][0]].training_range
            outlier_count += bool(bounds and not bounds[0] <= values[0] <= bounds[1])
    return outlier_count <= _MAX_OUTLIER_FRACTION * len(aliases.columns)


def sample_decimal_mark(lines: list[str], separator: str, indices: list[int]) -> str | None:
    """Detect the decimal mark from the first cells of the columns at `indices`."""
    rows = (split_record(lines, start, separator)[0] for start in range(len(lines)))
    cells = (row[index] for row in rows for index in indices if index < len(row))
    return detect_decimal_mark(itertools.islice(cells, _MAX_SAMPLE_CELLS))


def _trim_empty_cells(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells
