"""A workbook is read as a spreadsheet application displays it."""

import zipfile

import numpy as np
import openpyxl
import pytest

from bcsdk.bundle import Column, InputSpec, TableInput
from bcsdk.inputs.batch import CaseBatch
from bcsdk.inputs.tables.binding import ColumnAliases
from bcsdk.inputs.tables.reader import read_table

TABLE = TableInput(columns=(Column(name="age"), Column(name="size")), allow_missing=True)


@pytest.fixture
def book():
    book = openpyxl.Workbook()
    for row in (["id", "age", "size"], [7, 50, 2], [8, 60, 3]):
        book.active.append(row)
    return book


@pytest.fixture
def read_book(tmp_path):
    def read_book(book, replacements=()):
        """Read `book`, after `replacements` in its XML that other applications would write."""
        book.save(tmp_path / "saved.xlsx")
        path = tmp_path / "cases.xlsx"
        with zipfile.ZipFile(tmp_path / "saved.xlsx") as saved, zipfile.ZipFile(path, "w") as copy:
            for name in saved.namelist():
                xml = saved.read(name).decode().replace("<v></v>", "<v/>").replace(" />", "/>")
                for old, new in replacements:
                    xml = xml.replace(old, new)
                copy.writestr(name, xml)
        aliases = ColumnAliases(InputSpec(table=TABLE))
        return CaseBatch.from_batches(list(read_table(str(path), aliases)))

    return read_book


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_hidden_sheet_is_skipped(book, read_book, state, caplog):
    book.copy_worksheet(book.active).sheet_state = state
    assert read_book(book).ids == ["7", "8"]
    assert "the sheet is hidden" in caplog.text


@pytest.mark.parametrize(
    ("number_format", "value", "expected"),
    [
        ("000000", 7, "000007"),
        ("00", 1234, "1234"),
        ('"P"000', 7, "P007"),
        (r"00\-000;@", 123456, "123-456"),
        ("#,##0.00", 1234, "1234"),
    ],
)
def test_id_keeps_its_padding(book, read_book, number_format, value, expected):
    book.active["A2"] = value
    book.active["A2"].number_format = number_format
    book.active["B2"].number_format = "000"
    book.active["C2"].number_format = '00" mm"'
    cases = read_book(book)
    assert (cases.ids, cases.table[0].tolist()) == ([expected, "8"], [50, 2])


@pytest.mark.parametrize("reference", ["A3", "C3"])
@pytest.mark.parametrize(
    "value", ["#DIV/0!", "#REF!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!", "=B3"]
)
def test_cell_error_fails_its_row(book, read_book, reference, value):
    book.active[reference] = value
    errors = read_book(book).errors
    assert list(errors) == [1]
    assert ("no stored value" if value == "=B3" else value) in errors[1]


def test_row_of_uncalculated_formulas_fails(book, read_book):
    book.active.append(["=A3", "=B3", "=C3"])
    assert list(read_book(book).errors) == [2]


def test_cell_error_in_unused_column_is_ignored(book, read_book):
    for reference, value in {"D1": "ratio", "D2": "#DIV/0!", "D3": "=B3/C3"}.items():
        book.active[reference] = value
    assert not read_book(book).errors


@pytest.mark.parametrize(
    ("stored", "expected"),
    [('"><f>B3</f><v>60</v>', 60), ('"><f>B3</f><v>0</v>', 0), ('" t="str"><f>B3</f><v/>', np.nan)],
)
def test_formula_gives_its_stored_value(book, read_book, stored, expected):
    book.active["C3"] = "=B3"
    cases = read_book(book, [('"><f>B3</f><v/>', stored), (' fullCalcOnLoad="1"', "")])
    assert not cases.errors
    np.testing.assert_equal(cases.table[1, 1], expected)


def test_placeholder_zero_of_xlsxwriter_fails_its_row(book, read_book):
    book.active["C3"] = "=B3"
    assert "no stored value" in read_book(book, [("<v/>", "<v>0</v>")]).errors[1]


def test_merged_cell_applies_to_each_row(book, read_book):
    book.active.merge_cells("B2:B3")
    assert read_book(book).table.tolist() == [[50, 2], [50, 3]]
