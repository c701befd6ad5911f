"""Parsing of optional, coded columns, and of the image and box columns next to them."""

import numpy as np
import pandas as pd
import pytest

from bcsdk.bundle.input_spec import ImageInput, InputSpec, TableInput
from bcsdk.errors import InputError
from bcsdk.inputs.parser import CaseParser
from bcsdk.inputs.tables.reader import read_table
from bcsdk_export.data.bcsc import PREDICTORS

COLUMNS = PREDICTORS[:-1]
NAMES = [column.name for column in COLUMNS]
INPUT_SPEC = InputSpec(
    ImageInput(subject="histology", color=True), TableInput(columns=COLUMNS, allow_missing=True)
)


def get_known_codes(row):
    return {name: code for name, code in zip(NAMES, row, strict=True) if not np.isnan(code)}


def read_csv_text(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    (batch,) = read_table(str(tmp_path / "t.csv"), CaseParser(INPUT_SPEC).aliases)
    return batch


@pytest.fixture(params=["mapping", "table"])
def parse_case(request, tmp_path):
    """A function that returns one case's known codes, or its error."""

    def parse_case(case):
        if request.param == "mapping":
            batch = CaseParser(INPUT_SPEC).parse_cases([case])
        else:
            cells = ",".join(map(str, case.values()))
            batch = read_csv_text(tmp_path, f"id,image,{','.join(case)}\na,,{cells}\n")
        return batch.errors.get(0) or get_known_codes(batch.table[0])

    return parse_case


# The expected codes are from the consortium's documentation of the table.
@pytest.mark.parametrize(
    ("name", "column", "codes"),
    [
        ("age", "age_group_5_years", {18: 1, 29.9: 1, 30: 2, 52: 6, 65: 9, 69: 9, 85: 13, 99: 13}),
        ("age_group_5_years", "age_group_5_years", {9: 9, "13": 13}),
        ("BMI (kg/m²)", "bmi_group", {24.99: 1, 25: 2, 30: 3, 34.99: 3, 35: 4}),
        ("age_at_menarche", "age_menarche", {9: 2, 11.5: 2, 12: 1, 13: 1, 14: 0}),
        ("age_at_first_birth", "age_first_birth", {19: 0, 20: 1, 29: 2, 30: 3, "Nulliparous": 4}),
        ("Density", "BIRADS_breast_density", {"A": 1, "d": 4, 2: 2, "heterogeneously dense": 3}),
        ("family history", "first_degree_hx", {"Yes": 1, "no": 0, True: 1, False: 0, "none": 0}),
        ("menopaus", "menopaus", {1: 1, "post": 2, "yes": 2}),
        ("menopaus", "menopaus", {True: 2, False: 1}),
        ("menopause", "menopaus", {True: 2, "no": 1, "surgical": 3}),
        ("race", "race_eth", {"Black": 2, "Hispanic": 5}),
    ],
)
def test_labels_and_measurements_are_decoded(parse_case, name, column, codes):
    for value, code in codes.items():
        assert parse_case({name: value}) == {column: code}, value


@pytest.mark.parametrize("cell", ["", " ", None, "NA", "unknown", float("nan"), 9, "9"])
def test_missing_values_and_unknown_code_are_nan(parse_case, cell):
    assert parse_case({"age": 50, "density": cell, "bmi_group": cell}) == {"age_group_5_years": 6}


@pytest.mark.parametrize(
    ("case", "fragments"),
    [
        ({"density": 5}, ["density", "1, 2, 3, 4, 9 (unknown), A", "got 5"]),
        ({"density": "E"}, ["density", "1, 2, 3, 4, 9 (unknown), A", "got 'E'"]),
        ({"density": 2.5}, ["density", "got 2.5"]),
        ({"density": True}, ["density", "True"]),
        ({"age_group_5_years": 52}, ["1, 2, 3", "in the column age)"]),
        ({"age": 9}, ["from 18 to 120", "age_group_5_years"]),
        ({"bmi": 9}, ["from 10 to 90", "bmi_group"]),
        ({"bmi": 999}, ["from 10 to 90"]),
        ({"age_menarche": 13}, ["0, 1, 2, 9 (unknown)", "age_at_menarche"]),
        ({"age_at_first_birth": 0}, ["nulliparous"]),
        ({"menopause": 1}, ["pre", "codes go in the column menopaus"]),
        ({"race": 2}, ["white", "race_eth"]),
        ({"age": 50, "age_group_5_years": 2}, ["age_group_5_years contradicts age"]),
        ({"age": 50, "desnity": "A"}, ["'desnity'", "looks like density"]),
        ({"bim": 22}, ["looks like bmi"]),
        ({"age_menarch": 1}, ["looks like age_menarche"]),
    ],
)
def test_ambiguous_or_invalid_value_is_an_error(parse_case, case, fragments):
    message = parse_case(case)
    assert all(fragment in message for fragment in fragments), message


def test_misspelled_image_column_is_an_error():
    assert (
        "looks like image"
        in CaseParser(INPUT_SPEC).parse_cases([{"imgae": "a.png", "age": 50}]).errors[0]
    )


def test_unknown_columns_are_ignored_with_warning(parse_case, caplog):
    case = {"age": 50, "age_group_5_years": 6, "stage": 2, "birads": 4, "biophx": 1, "year": 2020}
    assert parse_case(case) == {"age_group_5_years": 6}
    assert "treated as unknown" in caplog.text


def test_nine_among_years_is_ambiguous(tmp_path):
    errors = read_csv_text(tmp_path, "id,age_menarche\na,12\nb,9\nc,14\n").errors
    assert sorted(errors) == [0, 1, 2]
    assert "ambiguous" in errors[1]
    assert sorted(read_csv_text(tmp_path, "id,age_at_menarche\na,1\nb,9\nc,0\n").errors) == [
        0,
        1,
        2,
    ]


def test_one_invalid_code_fails_only_its_row(tmp_path):
    assert list(read_csv_text(tmp_path, "id,age_menarche\na,1\nb,9\nc,12\nd,0\n").errors) == [2]


def test_r_and_pandas_missing_values_mean_no_image(tmp_path):
    assert list(read_csv_text(tmp_path, "image,age\nNA,50\na.png,50\n").images) == [1]
    batch = CaseParser(INPUT_SPEC).parse_cases([{"image": pd.NA, "age": 50, "bmi": pd.NA}])
    assert (batch.images, batch.errors) == ({}, {})


def test_matrix_with_image_column_is_rejected():
    frame = pd.DataFrame({"image": ["a.png"], "age": [50]})
    with pytest.raises(InputError, match="predict_many"):
        list(CaseParser(INPUT_SPEC).parse_matrix(frame, 10))


def test_table_and_mapping_give_same_boxes(tmp_path, caplog):
    batch = read_csv_text(
        tmp_path, "Image file;ROI\na;1,2,30,40\nb;[1, 2, 30, 40]\nc;NA\nd;1,2,30\n"
    )
    assert [image.box for image in batch.images.values()] == [(1, 2, 30, 40)] * 2 + [None]
    assert "a box needs" in batch.errors[3]
    named = read_csv_text(tmp_path, "path,roi,x,y,width,height\na,lesion 1,1,2,30,40\n")
    mapping = CaseParser(INPUT_SPEC).parse_cases([{"image": "a", "ROI": [1, 2, 30, 40]}])
    assert named.images[0].box == mapping.images[0].box == (1, 2, 30, 40)
    assert not caplog.text


def test_case_above_header_is_rejected(tmp_path):
    assert "row 1 is a case above" in read_csv_text(tmp_path, "a.png\npath\nz.png\n").errors[0]
    assert "row 1 is a case above" in read_csv_text(tmp_path, "54,B\nage,density\n61,C\n").errors[0]
    assert not read_csv_text(tmp_path, "Clinic,2024\n1,2\nage,density\n61,C\n").errors


def test_missing_id_defaults_to_image_path(tmp_path):
    assert read_csv_text(tmp_path, "id,path\n7,a.png\n,b.png\n").ids == ["7", "b.png"]


@pytest.mark.parametrize(
    "table",
    [
        "path,Left,Top,Width,Height\na,1,1200,30,40",
        "path,bbox_x,bbox_y,bbox_w,bbox_h\na,1,1200,30,40",
        "filename,width,height,xmin,ymin,xmax,ymax\na,3000,4000,1,1200,31,1240",
        "path,left,top,right,bottom\na,1,1200,31,1240",
        "path;x;y;width;height\na;1;1\N{NO-BREAK SPACE}200;30;40",
    ],
)
def test_annotation_tool_box_formats_are_parsed(tmp_path, table):
    assert read_csv_text(tmp_path, table).images[0].box == (1, 1200, 30, 40)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("path,x_center,y_center,width,height\na,9,9,4,4", "xcenter seems to belong to a box"),
        ("path,xmin,ymin,width,height\na,9,9,4,4", "xmin seems to belong to a box"),
        ("path;bbox\na;1,2,3,4", "bbox seems to belong to a box"),
        ("path,x,box x,y,w,h\na,1,2,3,4,5", "two columns give the box's x"),
        ("path;x;y;width;height\na;1;1.200;30;40", "could mark decimals or thousands"),
    ],
)
def test_ambiguous_box_is_an_error(tmp_path, table, message):
    assert message in read_csv_text(tmp_path, table).errors[0]


def test_laterality_and_image_size_are_not_a_box(tmp_path):
    batch = read_csv_text(tmp_path, "path;left;right;width;height;bmi\na;1;0;30;40;24.531")
    assert (batch.images[0].box, batch.errors) == (None, {})


def test_batches_group_boxes_of_one_file_without_reading_ahead():
    def generate_cases():
        yield from ({"image": name, "roi": (0, 0, 9, 9)} for name in "aaab")
        yield "c"
        raise AssertionError("read too far")

    batches = CaseParser(INPUT_SPEC).iter_batches(generate_cases(), 256, 1)
    assert [len(next(batches)) for _ in range(3)] == [3, 1, 1]
