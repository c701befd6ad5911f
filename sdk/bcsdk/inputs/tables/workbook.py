"""Converts the visible sheets of an .xlsx workbook to CSV text.

calamine reads the values. It reports neither number formats nor formulas without a value, so a
sheet that may have either is also scanned as XML.
"""

import csv
import io
import re
import zipfile
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TextIO

import python_calamine as calamine

from bcsdk.errors import ErrorCode, InputError, log_warning
from bcsdk.inputs.tables.values import UNCALCULATED_FORMULA

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

MAX_WORKBOOK_BYTES = 256 << 20  # uncompressed; a workbook cannot be streamed
MAX_SHEET_CELLS = 10_000_000  # from A1 to the last used cell: empty cells also take memory

_USED_CELL_PATTERN = rb'c r="([A-Z]{1,3})([0-9]{1,12})"[^<>/]{0,80}>'
_FORMULA_PATTERN = rb"[<:]f[ >/]"
_LITERAL_PATTERN = r'"[^"]*"|\\.|[- ]'
# A format that pads an id, such as 000000, "P"000 or 000-00. One that ends in a unit is not.
_PADDING_PATTERN = rf"(?:{_LITERAL_PATTERN}|0)*00"

type _Position = tuple[int, int]  # a row index and a column index


def iter_sheets(path: str, archive: zipfile.ZipFile) -> Iterator[tuple[str, TextIO]]:
    """Yield the name and CSV text of each visible sheet of the workbook at `path`."""
    try:
        has_formulas = _scan_sheets(archive)
        with open(path, "rb") as file:
            workbook = calamine.CalamineWorkbook.from_filelike(file)
        formats = _read_padding_formats(archive)
        for metadata in workbook.sheets_metadata:
            name = f"{path}/{metadata.name}"
            if metadata.visible != calamine.SheetVisibleEnum.Visible:
                log_warning("%s: skipped, as the sheet is hidden", name)
            elif metadata.typ == calamine.SheetTypeEnum.WorkSheet:
                sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=True)
                rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
                if has_formulas or formats:
                    _set_cells(rows, _iter_corrections(archive, metadata.name, formats))
                _fill_merged_rows(rows, sheet.merged_cell_ranges)
                stream = io.StringIO(newline=None)
                csv.writer(stream).writerows(map(_to_cell, row) for row in rows)
                stream.seek(0)
                yield name, stream
    except InputError:
        raise
    except (calamine.CalamineError, SyntaxError, KeyError, ValueError) as error:
        raise InputError(f"the workbook cannot be read: {error}", ErrorCode.CORRUPT_FILE) from None


def _scan_sheets(archive: zipfile.ZipFile) -> bool:
    """Raise InputError if the workbook is too large. Return whether it may have formulas."""
    if sum(entry.file_size for entry in archive.filelist) > MAX_WORKBOOK_BYTES:
        raise InputError(
            f"the workbook unpacks to more than {MAX_WORKBOOK_BYTES >> 20} MiB; save it as CSV",
            ErrorCode.LIMIT_EXCEEDED,
        )
    has_formulas = False
    for name in (name for name in archive.namelist() if name.startswith("xl/worksheets/")):
        columns = {b"A"}
        row_count = 1
        xml = b""
        with archive.open(name) as sheet:
            while chunk := sheet.read(1 << 20):
                cells = re.findall(_USED_CELL_PATTERN, xml := xml[-128:] + chunk)
                columns.update(column for column, _ in cells)
                row_count = max([row_count, *(int(row) for _, row in cells)])
                has_formulas = has_formulas or bool(re.search(_FORMULA_PATTERN, xml))
        _validate_sheet_size(row_count, max(_parse_column(name.decode()) for name in columns) + 1)
    return has_formulas


def _validate_sheet_size(row_count: int, column_count: int) -> None:
    if row_count * column_count > MAX_SHEET_CELLS:
        raise InputError(
            f"a sheet extends to {_format_column(column_count)}{row_count}, over the limit of "
            f"{MAX_SHEET_CELLS:,} cells; delete cells outside the table, or save it as CSV",
            ErrorCode.LIMIT_EXCEEDED,
        )


def _parse_column(reference: str) -> int:
    """Return the column index of a reference such as "AB12"."""
    letters = reference.rstrip("0123456789")
    return sum((ord(letter) - 64) * 26**i for i, letter in enumerate(letters[::-1])) - 1


def _format_column(number: int) -> str:
    """Return the letters of the 1-based column `number`."""
    prefix, index = divmod(number - 1, 26)
    return (_format_column(prefix) if prefix else "") + chr(ord("A") + index)


def _parse_part(archive: zipfile.ZipFile, name: str) -> Element:
    from xml.etree import ElementTree

    return ElementTree.fromstring(archive.read(name))


def _read_padding_formats(archive: zipfile.ZipFile) -> dict[str, str]:
    """Map the index of each cell style that pads integers with zeros to its number format."""
    if "xl/styles.xml" not in archive.NameToInfo:
        return {}
    styles = _parse_part(archive, "xl/styles.xml")
    codes = {
        element.get("numFmtId"): element.get("formatCode", "").partition(";")[0]
        for element in styles.iterfind("{*}numFmts/{*}numFmt")
    }
    return {
        str(index): code
        for index, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
        if re.fullmatch(_PADDING_PATTERN, code := codes.get(style.get("numFmtId"), ""))
    }


def _iter_corrections(
    archive: zipfile.ZipFile, sheet_name: str, formats: Mapping[str, str]
) -> Iterator[tuple[_Position, str]]:
    """Yield the text of each padded integer, and a marker for each uncalculated formula."""
    from xml.etree import ElementTree

    workbook = _parse_part(archive, "xl/workbook.xml")
    relationships = _parse_part(archive, "xl/_rels/workbook.xml.rels")
    targets = {element.get("Id"): element.attrib["Target"] for element in relationships}
    sheet = {e.get("name"): e for e in workbook.iterfind("{*}sheets/{*}sheet")}[sheet_name]
    (target,) = (targets[value] for key, value in sheet.items() if key.endswith("}id"))
    # XlsxWriter stores 0 for every formula, and asks the application to calculate on load.
    has_placeholders = any(
        e.get("fullCalcOnLoad") in ("1", "true") for e in workbook.iterfind("{*}calcPr")
    )
    row_index = -1
    with archive.open("xl/" + target.lstrip("/").removeprefix("xl/")) as part:
        for _, row in ElementTree.iterparse(part):
            if not row.tag.endswith("}row"):
                continue
            namespace = row.tag.removesuffix("row")
            row_index = int(row.get("r", row_index + 2)) - 1
            reference, offset = "A", -1  # a cell without a reference follows the previous one
            for cell in row:
                reference, offset = (
                    (cell.attrib["r"], 0) if cell.get("r") else (reference, offset + 1)
                )
                value = cell.findtext(namespace + "v")
                kind = cell.get("t", "n")
                is_empty = value is None if kind == "str" else not value and kind != "inlineStr"
                is_placeholder = has_placeholders and value == "0"
                if (is_empty or is_placeholder) and cell.find(namespace + "f") is not None:
                    text = UNCALCULATED_FORMULA
                elif kind == "n" and value and (code := formats.get(cell.get("s", "0"))):
                    if not (digits := value.removesuffix(".0")).isdecimal():
                        continue
                    text = _format_padded(digits, code)
                else:
                    continue
                yield (row_index, _parse_column(reference) + offset), text
            row.clear()


def _format_padded(digits: str, code: str) -> str:
    """Fill the zeros of the number format `code` from the right. The first takes any excess."""
    tokens = re.findall(f"{_LITERAL_PATTERN}|0", code)
    digits = digits.zfill(tokens.count("0"))
    first_length = len(digits) - tokens.count("0") + 1
    groups = iter([digits[:first_length], *digits[first_length:]])
    return "".join(next(groups) if token == "0" else token.strip('"\\') for token in tokens)


def _set_cells(rows: list[list[Any]], cells: Iterator[tuple[_Position, str]]) -> None:
    """Assign `cells`, extending `rows`: calamine's range omits formulas without a value."""
    width = len(rows[0]) if rows else 0
    for (row, column), text in cells:
        width = max(width, column + 1)
        _validate_sheet_size(max(len(rows), row + 1), width)
        rows += ([] for _ in range(row + 1 - len(rows)))
        rows[row] += [""] * (width - len(rows[row]))
        rows[row][column] = text
    for cells_of_row in rows:
        cells_of_row += [""] * (width - len(cells_of_row))


def _fill_merged_rows(rows: list[list[Any]], ranges: list[tuple[_Position, _Position]]) -> None:
    """Give every row of a merged cell its value, which only the first row stores."""
    for (top, left), (bottom, _) in ranges:
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row) and any(cell != "" for cell in row):
                row[left] = rows[top][left]


def _to_cell(value: object) -> object:
    if isinstance(value, float):  # a workbook stores every number as a float, including ids
        return int(value) if value.is_integer() else value
    return value.value if isinstance(value, calamine.CellError) else value
