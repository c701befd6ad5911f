"""Every row of a table gets one result, and nothing else does."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bcsdk
from bcsdk.bundle import Column, ImageInput, InputSpec, TableInput
from bcsdk.errors import ErrorCode, get_error_code
from bcsdk.inputs.batch import CaseBatch
from bcsdk.inputs.tables import rows as row_reader
from bcsdk.inputs.tables.binding import ColumnAliases
from bcsdk.inputs.tables.reader import read_table
from bcsdk.inputs.tables.records import MAX_ROW_CHARACTERS
from bcsdk.inputs.tables.summary import has_summary_label, is_summary_label
from support.tables import create_wdbc_cells, to_csv

WDBC_ALIASES = bcsdk.load("wdbc", threads=1).parser.aliases
AGE_ALIASES = ColumnAliases(InputSpec(table=TableInput(columns=(Column(name="age"),))))
IMAGE_ALIASES = ColumnAliases(InputSpec(ImageInput(subject="any", color=True)))
HEADER, *ROWS = create_wdbc_cells()
IDS = [row[0] for row in ROWS]


@pytest.fixture(scope="module")
def read_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "cases.csv"

    def read_text(text, aliases=WDBC_ALIASES):
        path.write_text(text)
        return CaseBatch.from_batches(list(read_table(str(path), aliases)))

    return read_text


def add_notes(notes, index=99, separator=","):
    rows = zip([HEADER, *ROWS], ["note", *notes], strict=True)
    return to_csv([[*row[:index], note, *row[index:]] for row, note in rows], separator)


@pytest.mark.parametrize("separator", ",\t;")
@pytest.mark.parametrize("index", [0, 5, 99])
@pytest.mark.parametrize(
    "notes",
    [
        ["left", '"', '"', "right", '"', '"'],
        ['"', "", "", "", "", '"'],
        ["a", '"large', "b", "c", 'about 2"', "d"],
        ["a", "b", "c", "d", '"large', 'about 2"'],
        ['"', '"', '"', '"', '"', "a"],
    ],
)
def test_stray_quotes_hide_no_row(read_text, notes, index, separator):
    cases = read_text(add_notes(notes, index, separator))
    assert (cases.ids, cases.errors) == (IDS, {})


@pytest.mark.parametrize("names", [["a.png", "b.png", "c.png"], ["IM0001", "IM0002", "IM0003"]])
def test_stray_quotes_hide_no_image(read_text, names):
    assert read_text('image,note\n{},"\n{},"\n{},x\n'.format(*names), IMAGE_ALIASES).ids == names


def test_stray_quotes_far_apart_hide_no_row(read_text):
    lines = [f"p{i},50," + '"' * (i in (3, 700)) for i in range(800)]
    cases = read_text("\n".join(["id,age,note", *lines]), AGE_ALIASES)
    assert (len(cases), cases.errors) == (800, {})


def test_ditto_mark_in_used_column_is_an_error(read_text):
    cases = read_text('id,age\na,50\nb,"\nc,"\nd,"\ne,70\n', AGE_ALIASES)
    assert (cases.ids, list(cases.errors)) == (list("abcde"), [1, 2, 3])
    assert "age must be a number" in cases.errors[1]


def test_stray_quote_in_header_is_an_error(read_text):
    cases = read_text('id,age,"note\na,50,x\nb,60,2"\nc,70,y\n', AGE_ALIASES)
    assert "a quote in the header is not closed until row 3" in cases.errors[0]


def test_row_inside_text_is_an_error(read_text):
    cases = read_text('id,age,note\na,50,"one\ntwo\nb,60,x\nthree\nfour"\nc,70,\n', AGE_ALIASES)
    assert cases.ids == ["a", "c"]
    assert "row 2: a quote opens a cell that takes in the next 4 lines" in cases.errors[0]


@given(st.lists(st.text('ab "\n,', max_size=12), min_size=6, max_size=6), st.integers(0, 31))
def test_cells_written_by_csv_module_round_trip(read_text, notes, index):
    rows = zip([HEADER, *ROWS], ["note", *notes], strict=True)
    csv.writer(text := io.StringIO()).writerows([*r[:index], n, *r[index:]] for r, n in rows)
    cases = read_text(text.getvalue())
    assert (cases.ids, cases.errors) == (IDS, {})


def test_sentence_with_numbers_is_not_a_row(read_text):
    cases = read_text('id,age,note\na,50,"cysts\nsizes 12, 45, 60 mm"\n', AGE_ALIASES)
    assert (cases.ids, cases.errors) == (["a"], {})


@pytest.mark.parametrize("chunk_characters", [700, 1 << 19])
@pytest.mark.parametrize("index", [5, 99])
@pytest.mark.parametrize(
    ("note", "message"),
    [
        ('"' + "text, more\n" * 200 + '"', "201 lines, over the limit of 200"),
        ('"' + "text\n" * 50_000 + '"', "50,001 lines, over the limit of 200"),
        ("x" * MAX_ROW_CHARACTERS, "limit of 1,048,576 characters"),
        ("x" * 5 * MAX_ROW_CHARACTERS, "limit of 1,048,576 characters"),
        ('"' + 'x""' * MAX_ROW_CHARACTERS + '\nend"', "limit of 1,048,576 characters"),
        ('"' + ("x" * 20_000 + "\n") * 60 + '"', "limit of 1,048,576 characters"),
    ],
    ids=range(6),
)
def test_oversized_cell_fails_only_its_row(
    read_text, monkeypatch, note, message, index, chunk_characters
):
    monkeypatch.setattr(row_reader, "CHUNK_CHARACTERS", chunk_characters)
    cases = read_text(add_notes(["a", "b", note, "c", "d", "e"], index))
    assert (cases.ids, list(cases.errors)) == (IDS, [2])
    assert "row 4: " in cases.errors[2] and message in cases.errors[2]
    assert get_error_code(cases.errors[2]) == ErrorCode.LIMIT_EXCEEDED


@pytest.mark.parametrize(
    "text", ["x\n" * 199, "x," * 100_000, "x," * 100_000 + "\nx"], ids=range(3)
)
def test_large_cell_within_limits_is_read(read_text, text):
    cases = read_text(add_notes(["a", "b", f'"{text}"', "c", "d", "e"], 5))
    assert (cases.ids, cases.errors) == (IDS, {})


@pytest.mark.parametrize(
    "label",
    [
        *("Max", "MIN", "SD", "Avg.", "Mean (n=2)", "Std. Dev.", "std", "25%", "1st Qu.", "count"),
        *("Mean ± SD", "Standard error", "Total benign", "Mean, n = 12", "Médiane"),
    ],
)
def test_statistics_row_is_an_error(read_text, label):
    cases = read_text(to_csv([HEADER, *ROWS, [label, *ROWS[0][1:]]], "\t"))
    assert list(cases.errors) == [6]
    assert "row 8: it is a summary row" in cases.errors[6]


@pytest.mark.parametrize("label", ["Std_Dev", "mean_benign", "M Average", "Ward 3 Total"])
def test_compound_statistics_label_is_an_error(read_text, label):
    assert list(read_text(to_csv([HEADER, [label, *ROWS[0][1:]], *ROWS])).errors) == [0]


@pytest.mark.parametrize(("column", "error_indices"), [("ki67", []), ("", [0])])
def test_percentage_is_a_label_only_in_unnamed_column(read_text, column, error_indices):
    cases = read_text(to_csv([[column, *HEADER[1:]], ["25%", *ROWS[0][1:]]]))
    assert (len(cases), list(cases.errors)) == (1, error_indices)


def test_stray_quotes_hide_no_short_row(read_text):
    rows = [[*ROWS[0], "x", '"'], [*ROWS[1], '"'], [*ROWS[2], "x", "y"]]
    cases = read_text(to_csv([[*HEADER, "ward", "note"], *rows]))
    assert (cases.ids, list(cases.errors)) == ([row[0] for row in rows], [1])


def test_statistics_row_without_id_is_an_error(read_text):
    assert list(read_text("id,age,group\na,50,x\n,50,Max\n", AGE_ALIASES).errors) == [1]


@pytest.mark.parametrize(
    "label", ["SD-001", "MAX12", "Min Li", "mean.png", "n", "benign", "25", "max_1"]
)
def test_id_is_not_a_summary_label(label):
    assert not is_summary_label(label) and not has_summary_label([label])


@pytest.mark.parametrize(
    "reorder",
    [
        lambda row: ["M", *row[1:], "842"],
        lambda row: ["M", "842", *row[1:]],
        lambda row: ["842", *row[1:], "M"],
        lambda row: [row[0], *row[1:], "1"],
        lambda row: ["842", "M", *row[:0:-1]],
        lambda row: ["842", "M", "55", *row[1:-1]],
    ],
)
def test_headerless_table_in_other_order_is_rejected(read_text, reorder):
    (message,) = read_text(to_csv(map(reorder, ROWS))).errors.values()
    assert "are not in the published order" in message


def test_empty_cell_does_not_shift_headerless_columns(read_text):
    rows = [[row[0], "M", *row[1:], "0.1"] for row in ROWS]
    rows[0][-2] = ""
    assert "add a header" in read_text(to_csv(rows)).errors[0]
