"""Under every placement, a case gets the result that the full bundle gives locally."""

import csv
import io
import json
import subprocess
import sys

import numpy as np
import pytest

import bcsdk
from bcsdk import wire
from bcsdk.loading import PLACEMENTS
from support.bundles import write_image_bundle
from support.cli import run_cli
from support.images import encode_dicom
from support.tables import WDBC


def get_fields_without_location(result):
    return {name: value for name, value in vars(result).items() if name != "judged"}


def get_sent_tensor_names(proxy):
    return {
        name
        for headers, body in proxy.posts
        for name in wire.decode_request(body, headers.get(wire.JSON_LENGTH_HEADER)).inputs
    }


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_results_and_errors_match_local_model(
    full_bundle, thin_bundle, fault_proxy, image_paths, placement
):
    cases = [
        *image_paths[:3],
        {"image": image_paths[3], "a": 1, "b": 2, "id": "Zebedee"},
        {"image": image_paths[4], "roi": "8,8,40,40"},
        {"image": image_paths[4], "roi": "8,8,400,400"},
        {"image": image_paths[4], "roi": "0,0,0,0"},
        {"a": 0.5, "b": -1},
        {"a": "many"},
        {},
        bcsdk.read_image(image_paths[5]),
        image_paths[6].read_bytes(),
        image_paths[6].read_bytes()[:500],
        np.full((30, 30, 3), 200, np.uint8),
        "missing.png",
    ]
    node = bcsdk.load(thin_bundle, threads=1, cloud=fault_proxy.url, placement=placement)
    results = list(node.predict_many(cases))
    expected = [vars(result) for result in bcsdk.load(full_bundle).predict_many(cases)]
    assert [get_fields_without_location(result) for result in results] == expected
    assert [result.judged for result in results[:5]] == ["cloud"] * 5
    assert results[7].judged == ("node" if placement == "auto" else "cloud")
    assert json.loads(results[-1].to_json())["judged"] == "node"
    assert "Zebedee" not in repr(fault_proxy.requests)
    expected_names = {"image", "pixels", "box"} if placement == "cloud" else {"prepared:small"}
    assert get_sent_tensor_names(fault_proxy) - {wire.ROWS} == expected_names


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_image_with_burned_in_text_stays_on_node(
    full_bundle, thin_bundle, fault_proxy, image_paths, placement
):
    cases = [encode_dicom(bcsdk.read_image(image_paths[0]), BurnedInAnnotation="YES")]
    full_result, thin_result = (
        next(iter(bcsdk.load(path, cloud=fault_proxy.url, placement=placement).predict_many(cases)))
        for path in (full_bundle, thin_bundle)
    )
    assert (full_result.status, full_result.judged) == ("ok", "node")
    assert thin_result.error_code == "privacy_restricted"
    assert not fault_proxy.posts


def test_table_model_sends_rows_unless_placement_is_auto(fault_proxy):
    node = bcsdk.load("wdbc", cloud=fault_proxy.url)
    rows = np.tile(WDBC.data, (2, 1))
    expected = bcsdk.load("wdbc").predict_proba(rows)
    assert node.predict_proba(rows) == pytest.approx(expected, abs=1e-6)
    assert node.predict(rows[0]).judged == "cloud"
    remote_model = node.executor.remote_model
    assert 0 < remote_model.server_seconds < remote_model.round_trip_seconds
    auto_node = bcsdk.load("wdbc", cloud=fault_proxy.url, placement="auto")
    assert auto_node.predict(rows[0]).judged == "node"


@pytest.mark.parametrize("options", [{"rule": "product"}, {"operating_point": "screening"}, {}])
def test_identity_mismatch_is_rejected_before_any_case_is_sent(
    full_bundle, fault_proxy, image_paths, tmp_path, options
):
    bundle_path = full_bundle if options else write_image_bundle(tmp_path / "same name.bcsdk")
    field_name = next(iter(options), "digest").replace("_", " ")
    with pytest.raises(bcsdk.UsageError, match=f"the server's {field_name} is"):
        bcsdk.load(bundle_path, cloud=fault_proxy.url, **options).predict(image_paths[0])
    assert not fault_proxy.posts


def test_response_with_other_digest_is_rejected(thin_bundle, fault_proxy, image_paths):
    node = bcsdk.load(thin_bundle, cloud=fault_proxy.url)
    fault_proxy.script = [None, lambda body: body.replace(node.digest.encode(), b"0" * 64)]
    with pytest.raises(bcsdk.UsageError, match="digest is 000"):
        node.predict(image_paths[0])


def test_csv_and_table_output_include_location(thin_bundle, fault_proxy, image_paths):
    argv = "infer", thin_bundle, image_paths[0], "missing.png", "--cloud", fault_proxy.url
    sent, failed = csv.DictReader(io.StringIO(run_cli(*argv, "--format", "csv").stdout))
    assert (sent["judged"], sent["profile"]) == ("cloud", "exact")
    assert (failed["judged"], failed["profile"]) == ("node", "exact")
    assert sent["member_net"] and not sent["member_risk"]
    assert "missing" in failed["error"]
    assert run_cli(*argv, "--format", "table").stdout.splitlines()[1].split()[3] == "cloud"


def test_local_inference_imports_no_fog_module():
    names = [
        "bcsdk.fog",
        "bcsdk.wire",
        "bcsdk.inputs.prepared",
        "bcsdk.jobs.forwarder",
        "urllib3",
        "sqlite3",
    ]
    code = f"""if True:
        import sys
        from bcsdk.cli.main import main
        assert main(["infer", "wdbc", "-"]) == 0
        assert not sys.modules.keys() & {names}"""
    subprocess.run([sys.executable, "-c", code], input=b"", check=True)
