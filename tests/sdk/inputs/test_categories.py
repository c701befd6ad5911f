"""Category labels and booleans, in tables, mappings, data frames and arrays."""

import numpy as np
import pandas as pd
import pytest

from bcsdk.bundle import Column, InputSpec, TableInput
from bcsdk.inputs.parser import CaseParser
from bcsdk.inputs.tables.reader import read_table

SIZES = ["<2", "2-5", ">5"]
GRADES = ["G1", "G2", "G3"]


def create_column(labels):
    codes = {label: code for code, label in enumerate(labels)}
    return Column(name="x", codes=tuple(codes.values()), category_labels=codes)


def create_parser(*columns):
    return CaseParser(InputSpec(table=TableInput(columns=columns, allow_missing=True)))


@pytest.fixture(params=["table", "mapping", "list", "frame"])
def parse_cell(request, tmp_path):
    """A function that returns the model's value for one cell, or its error."""

    def parse_cell(column, cell):
        parser = create_parser(column, Column(name="age"))
        if request.param == "table":
            (tmp_path / "t.csv").write_text(f"x,age\n{cell},50\n")
            (batch,) = read_table(str(tmp_path / "t.csv"), parser.aliases)
        elif request.param == "frame":
            (batch,) = parser.parse_matrix(pd.DataFrame({"x": [cell], "age": [50]}), 10)
        else:
            case = [cell, 50] if request.param == "list" else {"x": cell, "age": 50}
            batch = parser.parse_cases([case])
        return batch.errors.get(0) or batch.table[0, 0]

    return parse_cell


@pytest.mark.parametrize(
    ("labels", "cell", "expected"),
    [
        (SIZES, "> 5", 2),
        (SIZES, "2 \N{EN DASH} 5", 1),
        (["<=2", "<2"], "≤2", 0),
        (["ER+", "ER-"], "er \N{MINUS SIGN}", 1),
        (["+", "-"], "-", 1),
        (["+", "-"], "", np.nan),
        (["Some", "None"], "None", 1),
        (["Some", "None"], float("nan"), np.nan),
        (["a", "A"], "A", 1),
        (GRADES, "g 2", 1),
        (GRADES, "NA", np.nan),
        (["1", "2", "3+"], 2, 1),
        (["1", "2", "3+"], 1.0, 0),
        (["round", "ill-defined"], "Ill defined", 1),
        (["maybe", "True"], True, 1),
    ],
)
def test_label_gives_its_code(parse_cell, labels, cell, expected):
    np.testing.assert_equal(parse_cell(create_column(labels), cell), expected)


@pytest.mark.parametrize(
    ("labels", "cell"),
    [
        *((SIZES, cell) for cell in ("<5", ">2", ">=5", "25", "2.5", 2, 5)),
        *((GRADES, cell) for cell in (2, 0, 1.0, "2", True, "G2+", "G-2")),
        (["ER+", "ER-"], "ER"),
        (["1", "2", "3+"], 0),
        (["1", "2", "3+"], 3),
        (["I", "II", "III"], "I-II"),
        (["T1.5", "T2"], "T15"),
    ],
)
def test_other_cell_is_an_error(parse_cell, labels, cell):
    assert f"x must be one of {', '.join(labels)}; got" in parse_cell(create_column(labels), cell)


@pytest.mark.parametrize("codes", [(), (0, 1)])
@pytest.mark.parametrize("cell", [True, False, np.True_])
def test_boolean_is_one_or_zero(parse_cell, codes, cell):
    assert parse_cell(Column(name="x", codes=codes), cell) == int(cell)


def test_numeric_array_holds_codes():
    parser = create_parser(create_column(["1", "2", "3+"]))
    (batch,) = parser.parse_matrix(np.array([[2.0], [1.0]]), 10)
    assert (batch.table.tolist(), batch.errors) == ([[2], [1]], {})
    assert parser.parse_cases([np.array([1.0])]).table.tolist() == [[1]]


def test_stored_row_is_converted_to_labels():
    input_spec = create_parser(create_column(GRADES), Column(name="age")).aliases.input_spec
    assert input_spec.to_case({"x": 2.0, "age": 2.0}) == {"x": "G3", "age": 2.0}


def test_signs_distinguish_column_names():
    parser = create_parser(*(Column(name=name) for name in ("er_ER+", "er_ER-", "<5", ">5")))
    batch = parser.parse_cases([{"> 5": "TRUE", "<5": "false", "ER ER-": 3, "er_er+": 4}])
    assert batch.table.tolist() == [[4, 3, 0, 1]]
