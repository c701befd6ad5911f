"""Reads a table file as batches of cases."""

import itertools
import os
import re
from collections.abc import Iterator

from bcsdk.errors import ErrorCode, InputError, log_warning, prefix_message
from bcsdk.inputs.batch import CaseBatch, ImageReference
from bcsdk.inputs.tables.binding import ColumnAliases, ColumnBinding, format_names
from bcsdk.inputs.tables.containers import iter_tables, wrap_read_errors
from bcsdk.inputs.tables.fields import add_value_error
from bcsdk.inputs.tables.layout import SEPARATORS, detect_layout, diagnose_missing_layout
from bcsdk.inputs.tables.rows import RowChunk, RowReader, read_lines
from bcsdk.inputs.tables.values import MISSING_TOKENS, format_cell

_REPLACEMENT_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_CELL_ERROR_PATTERN = r"#[A-Z/_]+0?[!?]"  # as spreadsheets write #REF! and #DIV/0!


def read_table(path: str, aliases: ColumnAliases) -> Iterator[CaseBatch]:
    """Yield the rows of every table in a file. An error in a whole table is one failed case."""
    case_numbers = itertools.count(1)
    directory = os.path.dirname(path)
    has_table = False
    largest_lines: list[str] = []  # of the tables that have no known layout
    try:
        for name, stream in iter_tables(path):
            try:
                with wrap_read_errors():
                    lines = read_lines(stream)
                    layout = detect_layout(lines, aliases)
                    if layout is None:
                        if name != path and any(line.strip(SEPARATORS) for line in lines):
                            log_warning("%s: skipped, as it has no known header", name)
                        largest_lines = max(largest_lines, lines, key=len)
                        continue  # probably notes next to the table, in a zip or a workbook
                    has_table = True
                    has_rows = False
                    binding = _bind_header(name, aliases, layout.header)
                    for chunk in RowReader(layout, binding).iter_chunks(lines, stream):
                        for row in chunk.summary_rows:
                            log_warning("%s, row %d: skipped, as it is a summary row", name, row)
                        if chunk.row_numbers:
                            has_rows = True
                            yield _create_batch(chunk, binding, name, directory, case_numbers)
                    if not has_rows:
                        raise InputError(
                            "the table has a header and no rows", ErrorCode.INVALID_TABLE
                        )
            except InputError as error:
                has_table = True
                yield CaseBatch.from_error(name, prefix_message(f"{name}: ", error.message))
        if not has_table:
            raise InputError(diagnose_missing_layout(largest_lines, aliases))
    except InputError as error:
        yield CaseBatch.from_error(path, prefix_message(f"{path}: ", error.message))


def _bind_header(name: str, aliases: ColumnAliases, header: list[str]) -> ColumnBinding:
    aliases.validate_mapped_headers(header)
    binding = ColumnBinding(aliases, header)
    if missing := [role for role in aliases.required_roles if role not in binding.role_indices]:
        raise InputError(
            f"missing column: {' or '.join(aliases.roles[missing[0]])}", ErrorCode.INVALID_TABLE
        )
    if 0 < len(binding.missing_columns) < len(aliases.columns):
        log_warning(
            "%s: missing columns are treated as unknown: %s",
            name,
            format_names(binding.missing_columns),
        )
    return binding


def _create_batch(
    chunk: RowChunk, binding: ColumnBinding, name: str, directory: str, case_numbers: Iterator[int]
) -> CaseBatch:
    texts = dict(chunk.texts)
    errors = chunk.errors
    for role, cells in texts.items():
        text = "".join(cells)
        if _REPLACEMENT_CHARACTER in text or "#" in text:
            for row, cell in enumerate(cells):
                if _REPLACEMENT_CHARACTER in cell:
                    message = f"the {role} is not UTF-8; save the table as CSV UTF-8"
                    add_value_error(errors, row, message)
                elif re.fullmatch(_CELL_ERROR_PATTERN, cell):
                    add_value_error(errors, row, f"the {role} is invalid: {format_cell(cell)}")
    id_cells = texts.pop("id", None)
    rois = texts.pop("roi", None)
    ids: list[str | None] = list(
        id_cells or map(str, itertools.islice(case_numbers, len(chunk.row_numbers)))
    )
    images = {}
    for row, path in enumerate(texts.pop("image", ())):
        if path.casefold() not in MISSING_TOKENS:
            try:
                box = binding.get_box(chunk.numbers[row], rois and rois[row])
                # Paths are relative to the table, which may have been written on Windows.
                images[row] = ImageReference(os.path.join(directory, path.replace("\\", "/")), box)
            except InputError as error:
                errors.setdefault(row, error.message)
            if not (id_cells and id_cells[row]):
                ids[row] = images[row].format_id(path) if row in images else path
    table = binding.decode_table(chunk.numbers, errors, same_file=True)
    return CaseBatch(ids, table, images, errors, name, chunk.row_numbers, texts)
