"""Parsing by chunk or by row gives the same result as parsing by cell."""

import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bcsdk
from bcsdk.inputs.files import read_paths
from bcsdk.inputs.tables import rows
from bcsdk.inputs.tables.values import parse_number, parse_ungrouped_numbers
from bcsdk_kernels.rows import parse_lines
from support.tables import create_wdbc_cells, to_csv


@given(st.text("019.,-+eE _'", max_size=7), st.sampled_from(".,"))
def test_row_parser_matches_cell_parser(cell, mark):
    if actual := parse_ungrouped_numbers([cell], mark):
        assert actual == [parse_number(cell, {}, mark)]


@given(
    st.text("019.,-+eE _'nax()", max_size=7) | st.floats(allow_infinity=False).map(repr),
    st.sampled_from(".,"),
)
def test_kernel_matches_cell_parser(cell, mark):
    if actual := parse_lines((f"1;{cell}",), ";", mark, 2, [1, 0], []):
        np.testing.assert_array_equal(actual[0], [[parse_number(cell, {}, mark), 1]])


@given(st.text('aé,"', max_size=9))
def test_kernel_splits_cells_as_csv_module_does(text):
    line = f"1,{text}"
    if actual := parse_lines((line,), ",", ".", 3, [0], [1, 2]):
        _, *expected = next(csv.reader([line], strict=True))
        assert not any(expected[2:])
        # Doubled quotes stay doubled: the reader parses a quote in a used cell by cell.
        assert [cells[0].replace('"', "") for cells in actual[1].values()] == [
            cell.replace('"', "") for cell in expected[:2]
        ]


def test_kernel_parses_quotes_missing_values_and_trailing_separators():
    numbers, texts = parse_lines(('"a,b",+1.5, 2e1 ', 'é,,"-3",,'), ",", ".", 3, [2, 1], [0])
    np.testing.assert_array_equal(numbers, [[20, 1.5], [-3, np.nan]])
    assert texts == {0: ["a,b", "é"]}


@pytest.mark.parametrize(
    "line", ["", "a,,", "a,1", "a,1,2,3", '"a,1,2', '"a"b,1,2', "a,1,x", "a,1,1e999", "\ud800,1,2"]
)
def test_kernel_rejects_irregular_line(line):
    assert parse_lines(("a,1,2", line), ",", ".", 3, [1, 2], [0]) is None


@given(st.text("ab\n", max_size=12), st.integers(1, 5))
def test_lines_are_independent_of_chunk_size(text, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "CHUNK_CHARACTERS", size)
        stream = io.StringIO(text)
        lines = [line for chunk in iter(lambda: rows.read_lines(stream), []) for line in chunk]
    assert lines == text.splitlines()


@pytest.mark.parametrize("area", ["1001", "1.001", "1.001,0"])
def test_decimal_commas_do_not_change_ids(tmp_path, area):
    header, *cases = create_wdbc_cells()
    expected = np.array([case[1:] for case in cases], float)
    cases = [[cell.replace(".", ",") for cell in case] for case in cases]
    cases[0][0] = "Smith, J. 1.2"
    cases[0][4] = area
    expected[0, 3] = 1001
    (tmp_path / "cases.csv").write_text(to_csv([header, *cases], ";"))
    (actual,) = read_paths([str(tmp_path / "cases.csv")], bcsdk.load("wdbc").parser)
    assert actual.ids[0] == "Smith, J. 1.2" and not actual.errors
    np.testing.assert_array_equal(actual.table, expected)
