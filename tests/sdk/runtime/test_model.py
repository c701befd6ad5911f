"""`bcsdk.load` and the documented methods of `Model`."""

import dataclasses
import inspect
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.special import softmax

import bcsdk
from bcsdk.loading import LoadOptions
from bcsdk_export.data.wdbc import COLUMNS
from bcsdk_export.synthetic import stained_tissue
from support.bundles import WEIGHTS, write_image_bundle
from support.tables import WDBC

TISSUE = stained_tissue(120, 80, 0)


@pytest.fixture(scope="module")
def bundle_path(tmp_path_factory):
    return write_image_bundle(tmp_path_factory.mktemp("model") / "color.bcsdk")


def test_shipped_model_smoke_test_on_training_rows(wdbc):
    probabilities = wdbc.predict_proba(WDBC.data)
    assert probabilities.shape == (569, 2)
    assert np.mean(probabilities.argmax(axis=1) == 1 - WDBC.target) > 0.97


def test_predict_matches_batch_path_for_every_row_form(wdbc):
    frame = pd.DataFrame(WDBC.data[::7], columns=WDBC.feature_names)
    expected = wdbc.predict_proba(frame[frame.columns[::-1]])[:, 1]
    batch = list(wdbc.predict_many(frame))
    for index, row in enumerate(WDBC.data[::7]):
        named = dict(zip(COLUMNS, row.tolist(), strict=True))
        text = {name.upper(): str(value) for name, value in reversed(named.items())}
        for case in (row, row[None], row.tolist(), named, text, frame.iloc[index]):
            result = wdbc.predict(case)
            assert result.probability == pytest.approx(expected[index], abs=1e-5)
            assert (result.label, result.reasons) == (batch[index].label, batch[index].reasons)
    assert {result.review for result in batch} == {False, True}


def test_predict_single_row_accepts_only_complete_rows_in_training_range(wdbc):
    row = WDBC.data[0]
    named = dict(zip(COLUMNS, row.tolist(), strict=True))
    for case in (row, row.tolist(), tuple(row), named):
        assert wdbc.predict_single_row(case).label == "malignant"
    for case in (row * 1000, row * np.nan, row[1:], row.astype(int), list(map(str, row)), None):
        assert wdbc.predict_single_row(case) is None


def test_predict_accepts_only_one_row_data_frame(wdbc):
    frame = pd.DataFrame(WDBC.data[:2], columns=COLUMNS).assign(id=["a", "b"])
    result = wdbc.predict(frame[1:])
    assert result.id == "b"
    assert result.probability == pytest.approx(wdbc.predict(WDBC.data[1]).probability)
    with pytest.raises(bcsdk.InputError, match="2 rows is not one case"):
        wdbc.predict(frame)


def test_result_is_frozen_and_matches_its_json(wdbc):
    result = wdbc.predict({"id": 7, **dict(zip(COLUMNS, WDBC.data[0], strict=True))})
    assert json.loads(result.to_json()) == dataclasses.asdict(result)
    assert (result.id, result.status, result.profile) == ("7", "ok", "exact")
    assert result.model == {
        "name": "wdbc",
        "version": "1",
        "digest": wdbc.digest,
        "rule": "stack",
        "operating_point": "standard",
    }
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.label = "benign"


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ([1.0] * 29, "30 values; got 29"),
        (np.full(30, np.nan), "radius_mean is missing"),
        ([None] * 30, "radius_mean is missing"),
        (["x"] * 30, "radius_mean must be a number"),
        ([10**400] * 30, "radius_mean must be a number"),
        ({"radius_mean": 1}, "missing columns: texture_mean"),
        ("slide.png", "a case is a mapping, or a row of 30 numbers; got str"),
        (None, "got NoneType"),
    ],
)
def test_invalid_case_raises_in_predict_and_is_error_result_in_predict_many(wdbc, case, message):
    with pytest.raises(bcsdk.InputError, match=message):
        wdbc.predict(case)
    results = list(wdbc.predict_many([WDBC.data[0], case, WDBC.data[20]]))
    assert [result.label for result in results] == ["malignant", None, "benign"]
    assert message in results[1].error


def test_predict_proba_rejects_invalid_rows(wdbc):
    rows = WDBC.data.copy()
    rows[300, 1] = np.nan
    with pytest.raises(bcsdk.InputError, match="row 300: texture_mean is missing"):
        wdbc.predict_proba(rows)
    with pytest.raises(bcsdk.InputError, match=r"shape \(cases, 30\)"):
        wdbc.predict_proba(rows[:, 1:])
    assert wdbc.predict_proba(rows[:0]).shape == (0, 2)


def test_predict_many_is_lazy_and_ordered(wdbc):
    def generate_cases():
        case = {}
        for index in itertools.count():
            case.update(zip(COLUMNS, WDBC.data[index % 569], strict=True), id=index)
            yield case

    results = itertools.islice(wdbc.predict_many(generate_cases()), 2000)
    assert [result.id for result in results] == [str(index) for index in range(2000)]


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_predict_is_thread_safe(engine, wdbc):
    model = bcsdk.load("wdbc", engine=engine)
    with ThreadPoolExecutor(8) as pool:
        actual = [result.probability for result in pool.map(model.predict, WDBC.data)]
    np.testing.assert_allclose(actual, wdbc.predict_proba(WDBC.data)[:, 1], atol=1e-4)


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_every_image_form_gives_same_probability(bundle_path, tmp_path, engine):
    path = tmp_path / "slide.png"
    path_16_bit = tmp_path / "16-bit.png"
    Image.fromarray(TISSUE).save(path)
    cv2.imwrite(path_16_bit, TISSUE[..., ::-1].astype(np.uint16) * 257)
    resized = cv2.resize(TISSUE, (16, 16), interpolation=cv2.INTER_LINEAR_EXACT)
    expected = softmax(resized.mean(axis=(0, 1)) @ WEIGHTS)[1]
    cases = [path, str(path), path.read_bytes(), TISSUE, path_16_bit, {"Image": path, "id": "a"}]
    results = list(bcsdk.load(bundle_path, engine=engine).predict_many(cases))
    assert [r.probability for r in results] == pytest.approx([expected] * 6, abs=1e-5)
    assert [r.id for r in results] == [str(path), str(path), None, None, str(path_16_bit), "a"]


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (np.full((64, 64, 3), (200, 90, 160), np.uint8), "blank"),
        (np.random.default_rng(0).integers(232, 250, (64, 64, 3), np.uint8), "no tissue"),
        (TISSUE[..., 1], "grayscale, but this model requires color"),
        (TISSUE[..., [1, 1, 1]], "grayscale, but this model requires color"),
        (TISSUE[:4], "the minimum size is 8x8"),
    ],
)
def test_predict_rejects_invalid_image(bundle_path, pixels, message):
    with pytest.raises(bcsdk.InputError, match=message):
        bcsdk.load(bundle_path).predict(pixels)


def test_operating_point_changes_label_but_not_probability(bundle_path):
    bluish = TISSUE // np.array([2, 1, 1], np.uint8)
    standard = bcsdk.load(bundle_path).predict(bluish)
    screening = bcsdk.load(bundle_path, operating_point="screening").predict(bluish)
    assert (standard.label, screening.label) == ("benign", "malignant")
    assert standard.probability == screening.probability


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "tvm"}, "auto, native, onnxruntime, openvino"),
        ({"rule": "sum"}, "must be one of stack"),
        ({"operating_point": "x"}, "standard, screening, confirming"),
        ({"threads": 0}, "at least 1"),
        ({"threads": 10**12}, "at most 1024"),
        ({"profile": "fast"}, "no fast profile"),
        ({"placement": "split"}, "--placement .* give its URL"),
        ({"token_file": "token"}, "--token-file .* give its URL"),
    ],
)
def test_load_rejects_invalid_option(options, message):
    with pytest.raises(bcsdk.UsageError, match=message):
        bcsdk.load("wdbc", **options)


def test_wrong_argument_types_raise_usage_error(wdbc):
    with pytest.raises(bcsdk.UsageError, match="must be a path"):
        bcsdk.load(b"PK")
    with pytest.raises(bcsdk.UsageError, match="got NoneType"):
        wdbc.predict_many(None)


def test_load_options_match_keywords_of_load():
    _, *keywords = inspect.signature(bcsdk.load).parameters.values()
    assert {p.name: p.default for p in keywords} == dataclasses.asdict(LoadOptions())


@pytest.mark.parametrize("form", ["mapping", "bytearray", "memoryview"])
def test_predict_many_copies_reused_buffer(bundle_path, form):
    model = bcsdk.load(bundle_path, threads=2)
    images = [stained_tissue(120, 80, seed) // (1 + seed % 2) for seed in range(5)]

    def generate_frames():
        array = np.empty_like(TISSUE)
        encoded = bytearray()
        for image in images:
            array[:] = image
            encoded[:] = cv2.imencode(".bmp", image[..., ::-1])[1].tobytes()
            yield {"mapping": {"image": array}, "bytearray": encoded}.get(form, memoryview(encoded))

    expected = [model.predict(image).probability for image in images]
    assert [result.probability for result in model.predict_many(generate_frames())] == expected


def test_named_tuple_binds_by_field_names(wdbc):
    row = WDBC.data[0]
    (reversed_row,) = pd.DataFrame([row[::-1]], columns=COLUMNS[::-1]).itertuples(index=False)
    (unnamed_row,) = pd.DataFrame([row]).itertuples(index=False)
    kaggle_names = [name.replace("concave_", "concave ") for name in COLUMNS]
    (kaggle_row,) = pd.DataFrame([row], columns=kaggle_names).itertuples(index=False)
    for case in (reversed_row, unnamed_row, kaggle_row):
        assert wdbc.predict(case).probability == pytest.approx(wdbc.predict(row).probability)


def test_masked_value_is_missing(wdbc):
    rows = np.ma.array(WDBC.data[:2].copy())
    assert np.array_equal(wdbc.predict_proba(rows), wdbc.predict_proba(rows.data))
    rows[1, 0] = np.ma.masked
    with pytest.raises(bcsdk.InputError, match="row 1: radius_mean is missing"):
        wdbc.predict_proba(rows)


@pytest.mark.parametrize("bit_depth", [8, 12, 14])
def test_predict_rejects_unscaled_data_in_16_bit_image(bundle_path, bit_depth):
    with pytest.raises(bcsdk.InputError, match=f"as if it held {bit_depth}-bit data"):
        bcsdk.load(bundle_path).predict(TISSUE.astype(np.uint16) << (bit_depth - 8))
