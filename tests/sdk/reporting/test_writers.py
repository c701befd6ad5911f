"""Number formatting and escaping in the result writers."""

import numpy as np
import pytest

from bcsdk.reporting.writers import format_probability_rows
from bcsdk.system.spreadsheets import escape_formula


def test_probability_rows_match_python_formatting():
    values = np.random.default_rng(0).random((500, 3)) ** 9
    values[0] = 0, 1, 0.9999996
    values[1, 1] = np.nan
    expected = ["".join(f"{value:.6f},".replace("nan", "") for value in row) for row in values]
    assert format_probability_rows(values) == expected


@pytest.mark.parametrize("cell", ["=A1", "@SUM(A1)", "+A1", "-1+A1", "\t1"])
def test_formula_is_escaped(cell):
    assert escape_formula(cell) == "'" + cell


@pytest.mark.parametrize("cell", ["", "case=1", "-1.5", "+3"])
def test_text_and_signed_numbers_are_not_escaped(cell):
    assert escape_formula(cell) == cell
