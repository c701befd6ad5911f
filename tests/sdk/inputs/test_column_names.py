"""Other spellings of WDBC's columns, and --column."""

import json

import numpy as np
import pytest

import bcsdk
from bcsdk.bundle import ImageInput, InputSpec, TableInput
from bcsdk.errors import UsageError
from bcsdk.inputs.parser import CaseParser
from bcsdk.inputs.tables.reader import read_table
from bcsdk_export.data.bcsc import PREDICTORS
from support.cli import run_cli
from support.tables import create_wdbc_cells, to_csv

MODEL = bcsdk.load("wdbc", threads=1)
HEADER, *ROWS = create_wdbc_cells()
VALUES = np.array([row[1:] for row in ROWS], float)
RISK_SPEC = InputSpec(
    ImageInput(subject="histology", color=True), TableInput(columns=PREDICTORS, allow_missing=True)
)


@pytest.fixture
def read_cells(tmp_path):
    def read_cells(cells, input_spec=MODEL.manifest.inputs, **column_headers):
        (tmp_path / "t.csv").write_text(to_csv(cells))
        parser = CaseParser(input_spec, list(column_headers.items()))
        (batch,) = read_table(str(tmp_path / "t.csv"), parser.aliases)
        return batch

    return read_cells


@pytest.mark.parametrize(
    ("templates", "points", "dimension"),
    [
        ("{}_mean {}_se {}_worst", "points", "dimension"),
        ("x.{}_mean x.{}_se x.{}_worst", "concave_pts", "fractal_dim"),
        ("{}_mean {}_se {}_extreme", "Nconcave", "Fractaldim"),
        ("Mean{} StdErr{} Largest{}", "ConcavePoints", "FractalDimension"),
        ("avg_{} sd_{} max_{}", "concave", "fractal"),
        ("{} {}SE Worst{}", "ConcavePoints", "FractalDimension"),
        ("{}(mean) {}(std.error) {}(worst)", "concave points", "fractal dimension"),
    ],
)
def test_published_spellings_bind(read_cells, templates, points, dimension):
    names = ["radius", "texture", "perimeter", "area", "smoothness", "compactness", "concavity"]
    names += [points, "symmetry", dimension]
    header = ["id", *(template.format(name) for template in templates.split() for name in names)]
    batch = read_cells([row[::-1] for row in [header, *ROWS]])
    np.testing.assert_array_equal(batch.table, VALUES)


@pytest.mark.parametrize("name", ["radius_min", "radius_ratio", "log_radius_mean"])
def test_error_lists_unmatched_names(read_cells, name):
    message = read_cells([["id", name, *HEADER[2:]], *ROWS]).errors[0]
    assert f"missing columns: radius_mean; unmatched columns: '{name}'; " in message
    assert "--column NAME=HEADER" in message


def test_mapping_overrides_names(read_cells):
    cells = [["#", *HEADER], *([str(i), *row] for i, row in enumerate(ROWS))]
    batch = read_cells(cells, id="#", radius_mean="Texture Mean", texture1="radius_mean")
    assert batch.ids == list("012345")
    np.testing.assert_array_equal(batch.table[:, :2], VALUES[:, 1::-1])


def test_mapping_takes_roles_and_measurements(read_cells):
    cells = [["path", "Bild", "Alter", "Status"], ["old.png", "a.png", "52", "post"]]
    batch = read_cells(cells, RISK_SPEC, image="Bild", age="Alter", menopause="Status")
    assert (batch.ids, batch.errors, batch.table[0, [0, 7]].tolist()) == (["a.png"], {}, [6, 2])


def test_absent_header_is_an_error(read_cells):
    batch = read_cells([["bmi", "Alter"], ["22", "52"]], RISK_SPEC, age="Altre")
    assert "the table has no column 'Altre'" in batch.errors[0]


@pytest.mark.parametrize(
    "pairs", [[("agee", "a")], [("age", "a"), ("bmi", "a")], [("age", "a"), ("age_years", "b")]]
)
def test_invalid_mapping_is_a_usage_error(pairs):
    with pytest.raises(UsageError, match="--column"):
        CaseParser(RISK_SPEC, pairs)


def test_commands_accept_mapping(tmp_path):
    labels = ["M" if value > 0.5 else "B" for value in MODEL.predict_proba(VALUES)[:, 1]]
    cells = [["No.", "r", *HEADER[2:], "dx"], *([*r, x] for r, x in zip(ROWS, labels, strict=True))]
    (path := tmp_path / "t.csv").write_text(to_csv(cells))
    (first_path := tmp_path / "first.csv").write_text(to_csv(cells[:2]))
    options = ["--column", "id=No.", "--column", "radius_mean=r"]
    for command in (["infer"], ["explain", "--no-shap", "-o", tmp_path / "out"]):
        completed = run_cli(*command, "wdbc", first_path, *options)
        assert (completed.returncode, json.loads(completed.stdout)["id"]) == (0, "c0")
    completed = run_cli("evaluate", "wdbc", path, *options, "--column", "label=dx", "--by", "r")
    assert completed.returncode == 0, completed.stderr
