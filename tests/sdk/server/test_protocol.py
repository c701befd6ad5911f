"""The Open Inference Protocol, as a client sees it."""

import base64
import gzip
import json
import operator
import socket

import numpy as np
import pytest
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families

import bcsdk
from bcsdk import wire
from bcsdk.bundle.input_spec import BinnedMeasurement, Column, ImageInput, InputSpec, TableInput
from support.bundles import create_png, write_image_bundle, write_self_test_bundle
from support.server import start_server
from support.tables import WDBC


def encode_json_request(name, datatype, shape, data, **fields):
    tensor = {"name": name, "datatype": datatype, "shape": shape, "data": data}
    return json.dumps({"inputs": [tensor], **fields})


def create_triton_input(name, array, binary=True):
    tensor = triton.InferInput(name, list(array.shape), wire.DATATYPES[array.dtype])
    return tensor.set_data_from_numpy(array, binary)


@pytest.fixture
def triton_client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def test_tritonclient_reads_health_and_metadata(triton_client):
    assert triton_client.is_server_live()
    assert triton_client.is_server_ready()
    assert triton_client.is_model_ready("colour", "1")
    assert not triton_client.is_model_ready("colour", "2")
    extensions = triton_client.get_server_metadata()["extensions"]
    assert extensions == ["binary_tensor_data", "classification", "model_configuration"]
    metadata = triton_client.get_model_metadata("wdbc")
    assert metadata["inputs"] == [{"name": "rows", "datatype": "FP64", "shape": [-1, 30]}]
    assert metadata["parameters"]["digest"] == bcsdk.load("wdbc").digest
    with pytest.raises(triton.InferenceServerException, match="no such model"):
        triton_client.get_model_metadata("other")


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_tritonclient_sends_files(triton_client, color_bundle, compression):
    files = [create_png(1), b"not an image", create_png(8)]
    inputs = [create_triton_input("image", wire.to_bytes_tensor(files))]
    response = triton_client.infer(
        "colour", inputs, request_id="7", request_compression_algorithm=compression
    )
    expected = list(bcsdk.load(color_bundle).predict_many(files))
    assert [text.decode() for text in response.as_numpy("result")] == [
        r.to_json() for r in expected
    ]
    probabilities = response.as_numpy("probabilities")
    assert probabilities[::2, 1].tolist() == [r.probability for r in expected[::2]]
    assert np.isnan(probabilities[1]).all()
    assert response.get_response()["id"] == "7"


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("count", [1, 569])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tritonclient_sends_rows(triton_client, binary, count, dtype):
    rows = WDBC.data[:count].astype(dtype)
    outputs = [triton.InferRequestedOutput("probabilities", binary)]
    response = triton_client.infer(
        "wdbc", [create_triton_input("rows", rows, binary)], "1", outputs
    )
    expected = bcsdk.load("wdbc").predict_proba(rows)
    np.testing.assert_allclose(response.as_numpy("probabilities"), expected, atol=1e-6)
    assert response.as_numpy("result") is None


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_json_value_gives_same_result_as_binary(triton_client, value):
    rows = WDBC.data[:2].copy()
    rows[0, 3] = value
    from_json, from_binary = (
        triton_client.infer(
            "wdbc", [create_triton_input("rows", rows, binary)], request_id='NaN \\"Infinity'
        )
        for binary in (False, True)
    )
    assert from_json.as_numpy("result").tolist() == from_binary.as_numpy("result").tolist()
    assert from_json.get_response()["id"] == from_binary.get_response()["id"]
    assert json.loads(from_json.as_numpy("result")[1])["status"] == "ok"


@pytest.mark.parametrize(("class_count", "expected_count"), [(1, 1), (2, 2), (9, 2)])
def test_tritonclient_requests_top_classes(triton_client, class_count, expected_count):
    rows = WDBC.data[[0, 20, 1]]
    rows[2, 0] = np.inf
    inputs = [create_triton_input("rows", rows)]
    outputs = [triton.InferRequestedOutput("probabilities", class_count=class_count)]
    actual = triton_client.infer("wdbc", inputs, outputs=outputs).as_numpy("probabilities")
    first, second = bcsdk.load("wdbc").predict_proba(rows[:2])
    expected = [
        [b"%f:1:malignant" % first[1], b"%f:0:benign" % first[0]],
        [b"%f:0:benign" % second[0], b"%f:1:malignant" % second[1]],
        [b"", b""],
    ]
    assert actual.tolist() == [row[:expected_count] for row in expected]


def test_unsupported_output_parameter_is_rejected(triton_client):
    shared_output = triton.InferRequestedOutput("probabilities")
    shared_output.set_shared_memory("region", 16)
    inputs = [create_triton_input("rows", WDBC.data[:1])]
    for output, cause in [
        (triton.InferRequestedOutput("result", class_count=1), "only to probabilities"),
        (shared_output, "shared memory"),
    ]:
        with pytest.raises(triton.InferenceServerException, match=cause):
            triton_client.infer("wdbc", inputs, outputs=[output])


def test_model_config_is_valid_and_agrees_with_metadata(triton_client):
    from google.protobuf.json_format import ParseDict
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    for name, version in ("wdbc", ""), ("colour", "1"):
        config = ParseDict(triton_client.get_model_config(name, version), ModelConfig())
        metadata = triton_client.get_model_metadata(name, version)
        assert (config.name, config.max_batch_size > 0) == (name, True)
        assert [(t.name, [-1, *t.dims]) for t in (*config.input, *config.output)] == [
            (t["name"], t["shape"]) for t in metadata["inputs"] + metadata["outputs"]
        ]


@pytest.mark.parametrize(
    ("method", "path", "status", "allowed_methods", "cause"),
    [
        ("GET", "/v2/models/wdbc/infer", 405, "POST", "takes POST"),
        ("PUT", "/v2/models/wdbc/versions/1/infer", 405, "POST", "takes POST"),
        ("POST", "/v2/models/wdbc", 405, "GET, HEAD", "takes GET"),
        ("DELETE", "/v2/health/live", 405, "GET, HEAD", "takes GET"),
        ("GET", "/v2/models/wdbc/stats", 404, None, "no such route"),
        ("POST", "/v2/models/wdbc/versions/1/explain", 404, None, "no such route"),
        ("GET", "/v2/models/other/infer", 404, None, "no such model"),
    ],
)
def test_wrong_method_or_route_is_named(server, method, path, status, allowed_methods, cause):
    response = server.http.request(method, server.url + path)
    assert (response.status, response.headers.get("allow")) == (status, allowed_methods)
    assert cause in response.json()["error"]


@pytest.mark.parametrize("protocol", ["h2c", "websocket"])
@pytest.mark.parametrize("is_chunked", [False, True])
def test_upgrade_header_is_ignored(server, protocol, is_chunked):
    body = encode_json_request("rows", "FP64", [569, 30], WDBC.data.tolist()).encode()
    expected = server.post("wdbc", body).json()["outputs"]
    for connection in "Upgrade, HTTP2-Settings", "Upgrade, close":
        headers = {"connection": connection, "upgrade": protocol, "http2-settings": "AAEAAEAA"}
        response = server.post("wdbc", iter([body]) if is_chunked else body, headers)
        assert response.json()["outputs"] == expected


def test_pipelined_upgrade_requests_each_get_response(server):
    body = encode_json_request("rows", "FP64", [1, 30], WDBC.data[0].tolist())
    first, last = (
        "POST /v2/models/wdbc/infer HTTP/1.1\r\nHost: localhost\r\nUpgrade: h2c\r\n"
        f"Connection: {connection}\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        for connection in ("Upgrade", "Upgrade, close")
    )
    with socket.create_connection(("127.0.0.1", server.port), 120) as client:
        client.sendall((first + first + last).encode())
        with client.makefile("rb") as stream:
            assert stream.read().count(b"HTTP/1.1 200") == 3


def test_every_image_form_gives_same_result(server, color_bundle):
    model, pixels = bcsdk.load(color_bundle), bcsdk.read_image(create_png(3))
    prepared = model.executor.exact_runner.graph.prepare_image(pixels)["small"]
    expected = [model.predict(pixels)]
    assert (
        server.get_results("colour", {"image": wire.to_bytes_tensor([create_png(3)])}) == expected
    )
    assert server.get_results("colour", {"pixels": pixels[None]}) == expected
    assert server.get_results("colour", {"pixels": pixels[None] * np.uint16(257)}) == expected
    assert server.get_results("colour", {"prepared:small": prepared[None]}) == expected
    text = encode_json_request("image", "BYTES", [1], [base64.b64encode(create_png(3)).decode()])
    assert wire.decode_response(server.post("colour", text).data, None).decode_results() == expected


def test_box_crops_image(server, color_bundle):
    model, boxes = (
        bcsdk.load(color_bundle),
        np.array([[4, 8, 32, 24], [0, 0, 0, 0], [0, 0, 9999, 9]]),
    )
    cropped, uncropped, outside = server.get_results(
        "colour", {"image": wire.to_bytes_tensor([create_png(3)] * 3), "box": boxes}
    )
    assert cropped == model.predict(bcsdk.read_image(create_png(3))[8:32, 4:36])
    assert uncropped == model.predict(create_png(3))
    assert ("does not lie inside" in outside.error, outside.error_code) == (True, "invalid_box")


def test_invalid_or_outlier_row_matches_in_process_result(server):
    rows = WDBC.data[:3].copy()
    rows[0, 0], rows[1, 1] = 1e6, np.nan
    for part in (rows, rows[:1], rows[1:2]):
        actual, expected = (
            server.get_results("wdbc", {"rows": part}),
            bcsdk.load("wdbc").predict_many(part),
        )
        get_fields = operator.attrgetter("label", "reasons", "reason_codes", "error", "error_code")
        assert [*map(get_fields, actual)] == [*map(get_fields, expected)]


def test_named_columns_accompany_image(tmp_path):
    age = BinnedMeasurement(name="age", low=18, high=120, edges=(50,), codes=(1, 2))
    columns = (
        Column(name="group", codes=(1, 2), measurement=age),
        Column(name="size", training_range=(0, 9)),
    )
    input_spec = InputSpec(ImageInput(subject="histology", color=True), TableInput(columns=columns))
    with start_server(write_image_bundle(tmp_path / "both.bcsdk", inputs=input_spec)) as server:
        files = {"image": wire.to_bytes_tensor([create_png(1), create_png(2)])}
        column_inputs = {"Age": np.array([61, 5]), "size": wire.to_bytes_tensor([b"12", b"1"])}
        large, young = server.get_results("colour", files | column_inputs)
        assert "far outside the training range: size" in large.reasons
        assert young.status == "error"
        assert (
            server.get_results("colour", files | {"rows": np.array([[2, 12], [1, 1]])})[0] == large
        )


def test_request_cannot_name_file(server, tmp_path):
    (path := tmp_path / "slide.png").write_bytes(create_png(1))
    (result,) = server.get_results("colour", {"image": wire.to_bytes_tensor([bytes(path)])})
    assert "is not a PNG" in result.error
    for name in ("image", "path", "file", "Image", "pixels", "prepared:small"):
        assert (
            server.post("colour", encode_json_request(name, "BYTES", [1], [str(path)])).status
            == 400
        )


@pytest.mark.parametrize(
    ("model", "inputs", "status", "message"),
    [
        ("wdbc", {"rows": np.ones((1, 29))}, 400, "(cases, 30)"),
        ("wdbc", {"rows": np.ones(30)}, 400, "(cases, 30)"),
        ("wdbc", {"rows": np.ones((4097, 30))}, 413, "4096"),
        ("wdbc", {"image": wire.to_bytes_tensor([b"x"])}, 400, "takes rows"),
        ("wdbc", {}, 400, "send rows"),
        ("wdbc/versions/9", {"rows": np.ones((1, 30))}, 404, "wdbc (version 1)"),
        ("colour", {"image": wire.to_bytes_tensor([b"x"] * 65)}, 413, "64"),
        ("colour", {"image": wire.to_bytes_tensor([b"x" * 2**20])}, 413, "--max-body-mb"),
        (
            "colour",
            {"image": wire.to_bytes_tensor([b"x"]), "box": np.ones((2, 4), int)},
            400,
            "first axis",
        ),
        (
            "colour",
            {"image": wire.to_bytes_tensor([b"x"]), "pixels": np.ones((1, 9, 9))},
            400,
            "one form",
        ),
        ("colour", {"pixels": np.full((1, 9, 9), b"x", object)}, 400, "UINT8 or UINT16"),
        ("colour", {"prepared:small": np.ones((1, 16, 17, 3), np.uint8)}, 400, "[16, 16, 3]"),
    ],
)
def test_invalid_request_gets_status_and_cause(server, model, inputs, status, message):
    response = server.infer(model, inputs)
    assert response.status == status
    assert message in response.json()["error"]


def test_body_limit_applies_to_chunked_and_compressed_bodies(server):
    assert server.post("wdbc", iter([b" " * 2**16] * 17)).status == 413
    compressed = gzip.compress(b" " * 2**22)
    assert server.post("wdbc", compressed, {"content-encoding": "gzip"}).status == 413
    assert server.post("wdbc", compressed[:30], {"content-encoding": "gzip"}).status == 400
    assert server.post("wdbc", b"{}", {"content-encoding": "br"}).status == 415


@pytest.mark.parametrize("field", ["digest", "rule", "operating_point", "profile"])
def test_identity_mismatch_is_rejected(server, field):
    served_value = server.get("/v2/models/wdbc").json()["parameters"][field]
    rows = {"rows": WDBC.data[:1]}
    rejection = server.infer("wdbc", rows, **{field: "fast"})
    assert (rejection.status, served_value in rejection.json()["error"]) == (409, True)
    actual = wire.decode_response(
        server.infer("wdbc", rows, **{field: served_value}).data, None
    ).parameters
    assert wire.RequestParameters(**{field: served_value}).find_mismatch(actual) is None
    assert served_value in wire.RequestParameters(**{field: "fast"}).find_mismatch(actual)


def test_route_selects_model_version(color_bundle, tmp_path):
    second_bundle = write_self_test_bundle(tmp_path / "second.bcsdk", version="2")
    with start_server(color_bundle, second_bundle) as server:
        assert server.get("/v2/models/colour").json()["versions"] == ["1", "2"]
        for path, version in (("colour", "2"), ("colour/versions/1", "1")):
            (result,) = server.get_results(path, {"image": wire.to_bytes_tensor([create_png(1)])})
            assert result.model["version"] == version
    with (
        pytest.raises(bcsdk.BundleError, match="serve one of them"),
        start_server(color_bundle, color_bundle),
    ):
        pass


def test_metrics_count_cases_and_rejections(server):
    def get_samples():
        families = text_string_to_metric_families(server.get("/metrics").data.decode())
        return [sample for family in families for sample in family.samples]

    def sum_samples(name, **labels):
        return sum(
            s.value for s in get_samples() if s.name == name and labels.items() <= s.labels.items()
        )

    case_count, rejection_count = (
        sum_samples("bcsdk_cases_total"),
        sum_samples("bcsdk_refusals_total", status="404"),
    )
    server.get_results("wdbc", {"rows": WDBC.data[:7]})
    server.infer("unknown-model", {"rows": WDBC.data[:7]})
    assert sum_samples("bcsdk_cases_total") == case_count + 7
    assert sum_samples("bcsdk_refusals_total", status="404") == rejection_count + 1
    assert sum_samples("bcsdk_model_info", digest=bcsdk.load("wdbc").digest) == 1
    assert "unknown-model" not in str(get_samples())
