"""Reading tables in the formats that spreadsheets and scripts write."""

import csv
import gzip
import io
import zipfile

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bcsdk
from bcsdk.inputs.files import read_paths
from bcsdk.inputs.tables import rows as row_reader
from bcsdk.inputs.tables.values import detect_decimal_mark, parse_number
from support.tables import WDBC, create_wdbc_cells, to_csv

MODEL = bcsdk.load("wdbc", threads=1)
CELLS = create_wdbc_cells()
HEADER, *ROWS = CELLS
CLEAN_CSV = to_csv(CELLS)


def predict_path(path):
    return [
        r for batch in MODEL.predict_batches(read_paths([str(path)], MODEL.parser)) for r in batch
    ]


@pytest.fixture
def predict_content(tmp_path):
    def predict_content(content, name="cases.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return predict_path(tmp_path / name)

    return predict_content


def to_quoted_csv(cells):
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(cells)
    return text.getvalue()


def create_zip(**files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


def create_workbook():
    book = openpyxl.Workbook()
    data = io.BytesIO()
    book.active.append(["Notes"])
    sheet = book.create_sheet("cases")
    for row in [["Export"], [], HEADER, *([r[0], *map(float, r[1:])] for r in ROWS)]:
        sheet.append(row)
    book.save(data)
    return data.getvalue()


def replace_cell(row, column, text):
    cells = [list(cells) for cells in CELLS]
    cells[row][column] = text
    return to_csv(cells)


EQUIVALENT_TABLES = {
    "tabs": to_csv(CELLS, "\t"),
    "semicolons and decimal commas": to_csv(CELLS, ";").replace(".", ","),
    "quoted decimal commas": to_quoted_csv(CELLS).replace(".", ","),
    "spaces after commas": to_csv(CELLS, ", "),
    "windows": ("\ufeff" + CLEAN_CSV.replace("\n", "\r\n")),
    "old mac": CLEAN_CSV.replace("\n", "\r"),
    "utf-16": to_csv(CELLS, "\t").encode("utf-16"),
    "latin-1 title": ("Résumé\n" + CLEAN_CSV).encode("cp1252"),
    "title and blank rows": "Export, 2024\n\n" + CLEAN_CSV.replace("\n", "\n,,,\n\n"),
    "upper case": to_csv([[name.upper().replace("_", " ") for name in HEADER], *ROWS]),
    "scikit-learn names": to_csv([["ID", *WDBC.feature_names], *ROWS]),
    "reversed": to_csv([row[::-1] for row in CELLS]),
    "trailing comma in the header": to_csv([[*HEADER, ""], *ROWS]),
    "trailing commas": to_csv([[*row, "", ""] for row in CELLS]),
    "notes over two lines": to_quoted_csv([[*HEADER, "note"], *([*r, 'a,\n"b"'] for r in ROWS)]),
    "a stray quote": to_csv([[*HEADER, "note"], *([*r, '"open'] for r in ROWS)]),
    "joined files": to_csv([*CELLS[:3], HEADER, *CELLS[3:]]),
    "no header": to_csv([[row[0], "M", *row[1:]] for row in ROWS]),
    "no header, a title": "Cases"
    + "," * 32
    + "\n"
    + to_csv([["", r[0], "B", *r[1:]] for r in ROWS]),
    "totals": to_csv([*CELLS, [], ["Total", *ROWS[0][1:]], ["Average:", "", "3"]]),
    "a full row of totals": to_csv([*CELLS, ["TOTAL", *ROWS[0][1:]]]),
    "no last newline": CLEAN_CSV.rstrip(),
    "zip": create_zip(**{"a.csv": CLEAN_CSV, "readme.txt": "hello", "__MACOSX/._a.csv": "x"}),
    "gzip": gzip.compress(CLEAN_CSV.encode("utf-16")),
    "arff": "% A comment\n@RELATION cases\n"
    + "".join(f"@attribute '{name}' numeric\n" for name in HEADER)
    + "@data\n% Another\n"
    + to_csv([[f"'{row[0]}'", *row[1:]] for row in ROWS]),
    "xlsx": create_workbook(),
}


@pytest.mark.parametrize("variant", EQUIVALENT_TABLES)
def test_table_variants_give_same_results(predict_content, variant):
    expected = predict_content(CLEAN_CSV)
    assert [result.status for result in expected] == ["ok"] * 6
    actual = predict_content(EQUIVALENT_TABLES[variant])
    assert [vars(r) | {"source": None} for r in actual] == [
        vars(r) | {"source": None} for r in expected
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("abc", "row 3: texture_mean must be a number; got 'abc'"),
        ("1_0", "row 3: texture_mean must be a number"),
        ("", "row 3: texture_mean is missing"),
        ("nan", "row 3: texture_mean is missing"),
        ("inf", "row 3: texture_mean is too large"),
        ("1e99", "row 3: texture_mean is too large"),
        ('"17,5"', "row 3: texture_mean is ambiguous"),
        ("17,5", "row 3: 31 cells were expected, and it has 32"),
    ],
)
def test_invalid_cell_fails_only_its_row(predict_content, text, message):
    expected = predict_content(CLEAN_CSV)
    results = predict_content(replace_cell(2, 2, text))
    failed = results.pop(1)
    assert (failed.id, failed.status, failed.label, failed.probability) == (
        "c1",
        "error",
        None,
        None,
    )
    assert f"cases.csv, {message}" in failed.error
    assert [r.probability for r in results] == pytest.approx(
        [r.probability for r in expected if r.id != "c1"], abs=1e-6
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (to_csv([row[:3] + row[4:] for row in CELLS]), "missing columns: perimeter_mean"),
        (replace_cell(0, 0, "Mean Radius"), "'Mean Radius' and 'radius_mean' mean the same"),
        (to_csv([HEADER]), "a header and no rows"),
        ("", "no header was found"),
        (b"\x89PNG\r\n\0\0", "no header was found"),
        (to_csv([[row[0], "M", *row[1:]][:-1] for row in ROWS]), "no header was found"),
        (
            to_csv([[f"v{i}" for i in range(32)], *([r[0], "M", *r[1:]] for r in ROWS)]),
            "row 1 has no known column name: 'v0', 'v1'",
        ),
        (create_zip(**{"a.csv": CLEAN_CSV})[:-30], "the zip cannot be read"),
        ("x" * 3_000_000, "a row is longer than the limit"),
    ],
    ids=range(9),
)
def test_invalid_table_is_one_failed_case(predict_content, content, message):
    (result,) = predict_content(content)
    assert "cases.csv" in result.error
    assert message in result.error


def test_id_in_legacy_encoding_is_an_error(predict_content):
    results = predict_content(replace_cell(1, 0, "Müller").encode("cp1252"))
    assert "save the table as CSV UTF-8" in results[0].error
    assert results[1].status == "ok"


def test_ids_stay_text_and_default_to_case_number(predict_content):
    assert predict_content(replace_cell(1, 0, "007"))[0].id == "007"
    assert [result.id for result in predict_content(to_csv([row[1:] for row in CELLS]))] == list(
        "123456"
    )


def test_value_outside_training_range_is_flagged_for_review(predict_content):
    result = predict_content(replace_cell(1, 4, "90000"))[0]
    assert result.review
    assert "far outside the training range: area_mean" in result.reasons


@pytest.mark.parametrize("characters", [3000, 20_011, 90_000])
def test_results_are_independent_of_chunk_size(predict_content, monkeypatch, characters):
    header, *rows = create_wdbc_cells(500)
    rows = [[*row, "one\ntwo" if i % 97 == 0 else "x"] for i, row in enumerate(rows)]
    rows[321][5] = "oops"
    text = to_quoted_csv([[*header, "note"], *rows])
    unchunked = predict_content(text)
    monkeypatch.setattr(row_reader, "CHUNK_CHARACTERS", characters)
    chunked = predict_content(text)
    assert [r.id for r in chunked] == [row[0] for row in rows]
    assert [(r.label, r.error) for r in chunked] == [(r.label, r.error) for r in unchunked]
    assert "row 327:" in chunked[321].error


@given(st.floats(-1e9, 1e9), st.sampled_from(".,"), st.booleans())
def test_numbers_round_trip_with_either_decimal_mark(value, mark, grouped):
    text = f"{value:,.4f}" if grouped else f"{value:.4f}"
    text = text.translate(str.maketrans(".,", ",.")) if mark == "," else text
    assert detect_decimal_mark([text]) == mark
    assert parse_number(text, {}, mark) == float(f"{value:.4f}")


def test_comma_before_three_digits_is_ambiguous():
    assert detect_decimal_mark(["1,001", "12"]) is None
    with pytest.raises(ValueError, match="ambiguous"):
        parse_number("1,001", {}, None)


def test_published_files_match_scikit_learn(real_data):
    expected = MODEL.predict_proba(WDBC.data)[:, 1]
    for name in ("data.csv", "wdbc.data"):
        results = predict_path(real_data / "wdbc" / name)
        assert results[0].id == "842302"
        np.testing.assert_allclose([r.probability for r in results], expected, atol=1e-6)


def test_second_header_in_other_order_is_an_error(predict_content):
    swapped = [[*row[:2], row[3], row[2], *row[4:]] for row in CELLS]
    *first, last = predict_content(to_csv([*CELLS, *swapped]))
    assert [result.status for result in first] == ["ok"] * len(ROWS)
    assert f"row {len(CELLS) + 1} is a header with other columns" in last.error


def test_case_above_header_is_rejected(predict_content):
    (result,) = predict_content(to_csv([*ROWS[:2], HEADER, *ROWS[2:]]))
    assert "row 1 is a case above the header" in result.error


def test_skipped_tables_are_reported(predict_content, tmp_path, caplog):
    results = predict_content(create_zip(**{"a.csv": CLEAN_CSV, "b.csv": "1,2,3\n"}), "cases.zip")
    assert len(results) == len(ROWS)
    assert "cases.zip/b.csv: skipped" in caplog.text
    (tmp_path / "old.xls").write_bytes(b"\xd0\xcf\x11\xe0")
    assert "old.xls" in predict_path(tmp_path)[-1].error


def test_summary_rows_are_reported_and_not_predicted(predict_content, caplog):
    named = [
        ["name", *HEADER[1:]],
        ROWS[0],
        ["Sum", *ROWS[1][1:]],
        ROWS[2],
        ["Total", *ROWS[3][1:]],
    ]
    first, middle, last = predict_content(to_csv(named))
    assert first.status == last.status == "ok"
    assert "row 3: it is a summary row" in middle.error
    assert "row 5: skipped" in caplog.text
    surgery = [["surgery", *HEADER], *(["total", *row] for row in ROWS)]
    assert predict_content(to_csv(surgery)) == predict_content(CLEAN_CSV)
