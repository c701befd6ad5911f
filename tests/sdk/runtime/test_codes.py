"""`source`, `error_code` and `reason_codes`, in every output and placement."""

import csv
import io
import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import bcsdk
from bcsdk import ErrorCode, InputError, ReasonCode
from bcsdk.images import Picture
from bcsdk.inputs import image_validation
from bcsdk.inputs.batch import CaseBatch, ImageReference
from bcsdk.inputs.hashing import add_input_hashes
from bcsdk.reasons import format_reason, get_reason_code
from support.cli import run_cli
from support.tables import create_wdbc_cells, to_csv
from support.tissue import make_tissue_image

SCHEMA_PAGE = Path(__file__).parents[3] / "docs/reference/result-schema.md"


@pytest.mark.parametrize(("title", "codes"), [("Error", ErrorCode), ("Reason", ReasonCode)])
def test_reference_lists_every_code(title, codes):
    section = SCHEMA_PAGE.read_text().partition(f"### {title} codes")[2].partition("\n#")[0]
    assert set(re.findall(r"^\| `(\w+)`", section, re.MULTILINE)) == set(codes)


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("the image is unlike the training data", "feature_outlier"),
        ("the stain's colours are unlike the training data", "stain_outlier"),
        ("the size is unlike the training images, which were 9 to 99 pixels long", "size_outlier"),
        ("a custom flag", "other"),
    ],
)
def test_flag_text_of_released_bundle_has_code(reason, expected):
    assert get_reason_code(reason) == expected


def test_no_reason_text_hides_another():
    codes = [code for code in ReasonCode if code != ReasonCode.OTHER]
    assert [get_reason_code(format_reason(code, "detail")) for code in codes] == codes


def test_code_survives_pickling():
    error = InputError("too large", ErrorCode.LIMIT_EXCEEDED)
    for value in error, error.message:
        assert pickle.loads(pickle.dumps(value)).code == "limit_exceeded"


def test_csv_and_json_have_same_sources_and_codes(tmp_path):
    cells = create_wdbc_cells(3)
    cells[2][4] = "1e5"
    cells[3][4] = "large"
    (path := tmp_path / "a, b.csv").write_text(to_csv(cells))
    argv = "infer", "wdbc", path, "--format"
    lines = [*map(json.loads, run_cli(*argv, "jsonl", in_process=True).stdout.splitlines())]
    rows = [*csv.DictReader(io.StringIO(run_cli(*argv, "csv", in_process=True).stdout))]
    assert [line["error_code"] for line in lines] == [None, None, "invalid_value"]
    assert lines[1]["reason_codes"][0] == "value_outlier"
    for line, row in zip(lines, rows, strict=True):
        assert (line["source"], row["source"]) == (str(path), str(path))
        assert len(line["reason_codes"]) == len(line["reasons"])
        assert row["reason_codes"] == "; ".join(line["reason_codes"])
        assert (row["error_code"] or None, row["input_hash"]) == (
            line["error_code"],
            line["input_hash"],
        )


@pytest.mark.parametrize("placement", [None, "split", "cloud"])
def test_every_placement_gives_source_and_codes(full_bundle, image_paths, fault_proxy, placement):
    options = {"cloud": fault_proxy.url, "placement": placement} if placement else {}
    model = bcsdk.load(full_bundle, threads=1, **options)
    blank = np.full((32, 32, 3), 128, np.uint8)
    image, row, failure = model.predict_many([image_paths[0], {"a": 0, "b": 0}, blank])
    assert (image.source, row.source) == (str(image_paths[0]), None)
    assert (row.reason_codes, failure.error_code) == (["borderline"], "blank_image")
    with pytest.raises(InputError) as caught:
        model.predict(blank)
    assert caught.value.code is ErrorCode.BLANK_IMAGE


@pytest.mark.parametrize("is_split", [False, True])
def test_validation_can_request_review(
    full_bundle, image_paths, fault_proxy, monkeypatch, is_split
):
    validate_image = image_validation.validate_image

    def request_review(image, box, spec, reasons):
        reasons.append(format_reason(ReasonCode.SPECIAL_VIEW, "spot compression"))
        return validate_image(image, box, spec)

    monkeypatch.setattr(image_validation, "validate_image", request_review)
    model = bcsdk.load(full_bundle, threads=1, cloud=fault_proxy.url if is_split else None)
    result = model.predict(image_paths[0])
    assert (result.review, result.reason_codes.count("special_view")) == (True, 1)


def test_input_hash_depends_on_every_value_and_its_column():
    rows = np.array(
        [[1, 2], [2, 1], [-1, -2], [1, np.nan], [1, 0], [1, np.nextafter(2, 3)], [1, 2]]
    )
    hashes = add_input_hashes(CaseBatch([None] * len(rows), rows)).input_hashes
    assert (len(set(hashes)), hashes[-1]) == (len(rows) - 1, hashes[0])


@pytest.mark.parametrize("placement", ["split", "cloud", "auto"])
def test_identifying_image_stays_on_node(full_bundle, thin_bundle, fault_proxy, placement):
    image = Picture(make_tissue_image(0.5, 0), is_identifying=True)
    results = []
    for bundle in full_bundle, thin_bundle:
        model = bcsdk.load(bundle, threads=1, cloud=fault_proxy.url, placement=placement)
        results += model.predict_batch(CaseBatch([None], images={0: ImageReference(image)}))
    actual = [(result.judged, result.error_code) for result in results]
    assert actual == [("node", None), ("node", "privacy_restricted")]
    assert not fault_proxy.posts
