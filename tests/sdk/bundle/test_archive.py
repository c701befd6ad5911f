"""Loading modified and corrupt bundle files."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from onnx.external_data_helper import set_external_data

import bcsdk
from bcsdk.bundle.archive import Bundle, resolve_bundle_path
from bcsdk.engines.base import RuntimeOptions
from bcsdk.runtime.self_test import run_self_test
from support.bundles import WEIGHTS, create_color_graph, write_image_bundle
from support.tables import WDBC

SHIPPED_PATH = Path(resolve_bundle_path("wdbc"))


def write_modified_bundle(path, edit=None, **files):
    with zipfile.ZipFile(SHIPPED_PATH) as source, zipfile.ZipFile(path, "w") as copy:
        content = {name: source.read(name) for name in source.namelist()}
        manifest = json.loads(content["manifest.json"])
        if edit:
            edit(manifest)
        for name, data in {**content, "manifest.json": json.dumps(manifest), **files}.items():
            if data is not None:
                copy.writestr(name, data)
    return path


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(format_version=3, more=1), "version is 3, .* 1 to 2; a newer bcsdk"),
        (lambda m: m.update(format_version=0), "version is 0, .* it is damaged"),
        (lambda m: m.pop("classes"), "missing required field `classes`"),
        (lambda m: m.update(surprise=1), "unknown field `surprise`"),
        (lambda m: m["stages"][0].update(kind="python"), "Invalid value 'python'"),
        (lambda m: m["stages"].reverse(), "nothing before it provides"),
        (lambda m: m["stages"][1].update(file="../x"), "does not list it"),
        (lambda m: m["stages"][1].update(file=m["stages"][0]["file"]), "boosting is not valid"),
        (lambda m: m["stages"][-1].update(rule="best"), "stack is not valid"),
        (lambda m: m["files"]["members/forest.forest"].update(size=2**40), "the limit is"),
        (lambda m: m.update(malignant=["other"]), "malignant must list"),
    ],
)
def test_invalid_manifest_is_rejected_with_reason(tmp_path, edit, message):
    with pytest.raises(bcsdk.BundleError, match=f"cannot use .*x.bcsdk: .*{message}"):
        bcsdk.load(write_modified_bundle(tmp_path / "x.bcsdk", edit))


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"other", "does not match its checksum"), (None, "has no entry"), (bytes(10**7), "at most")],
    ids=["changed", "missing", "larger"],
)
def test_modified_file_is_rejected(tmp_path, data, message):
    with pytest.raises(bcsdk.BundleError, match=message):
        bcsdk.load(write_modified_bundle(tmp_path / "x.bcsdk", **{"members/forest.forest": data}))


def test_corruption_is_rejected_or_has_no_effect(tmp_path):
    original = SHIPPED_PATH.read_bytes()
    path = tmp_path / "x.bcsdk"
    expected = bcsdk.load("wdbc").predict(WDBC.data[0])
    rng = np.random.default_rng(0)
    rejected_count = 0
    # The zip's central directory has the most fields, so half of the offsets are in it.
    for offset in [*rng.integers(0, len(original), 100), *rng.integers(-300, 0, 100)]:
        data = bytearray(original)
        data[offset] ^= 1 << rng.integers(8)
        path.write_bytes(data[:offset] if offset % 10 == 0 else data)
        try:
            assert bcsdk.load(path).predict(WDBC.data[0]) == expected
        except bcsdk.BundleError:
            rejected_count += 1
    assert rejected_count > 100


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_graph_cannot_read_file_outside_bundle(tmp_path, monkeypatch, engine):
    monkeypatch.chdir(tmp_path)
    Path("weights.bin").write_bytes(WEIGHTS.tobytes())
    graph = create_color_graph()
    set_external_data(graph.graph.initializer[0], "weights.bin")
    graph.graph.initializer[0].ClearField("raw_data")
    with pytest.raises(bcsdk.BundleError):
        bcsdk.load(write_image_bundle(tmp_path / "x.bcsdk", graph), engine=engine)


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_shipped_bundle_passes_self_test(engine, isa):
    with Bundle("wdbc") as bundle:
        assert run_self_test(bundle, RuntimeOptions(1, engine)) < 1e-4


def test_self_test_detects_wrong_prediction(tmp_path):
    path = write_modified_bundle(
        tmp_path / "x.bcsdk", lambda m: m["stages"][-1].update(bias=[0, 1])
    )
    with Bundle(path) as bundle, pytest.raises(bcsdk.BundleError, match="off by"):
        run_self_test(bundle, RuntimeOptions(1))
