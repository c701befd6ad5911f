"""Batching, the bounded queue, and replacing a bundle while requests arrive."""

import contextlib
import io
import shutil
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import bcsdk
from bcsdk import wire
from bcsdk.bundle import signing
from bcsdk.bundle.archive import Bundle
from bcsdk.cli.main import main
from bcsdk.engines.base import ROW_BATCH_SIZE
from bcsdk.server import app
from support.bundles import create_png, write_image_bundle, write_self_test_bundle
from support.server import start_server, wait_until
from support.tables import WDBC


def create_image_inputs(seed):
    return {"image": wire.to_bytes_tensor([create_png(seed)])}


@contextlib.contextmanager
def block_worker(server, name, inputs):
    """Block the only worker on a request. Yields a pool of clients, and the batch sizes."""
    model = server.app.registry.get_model(name).model
    release_event, batch_sizes = threading.Event(), []
    predict_batch = model.predict_batch

    def predict_after_release(cases, exact):
        batch_sizes.append(len(cases))
        release_event.wait()
        if cases.table is not None and (cases.table == -1).any():
            raise RuntimeError("engine failure")
        return predict_batch(cases, exact=exact)

    model.predict_batch = predict_after_release
    with ThreadPoolExecutor(12) as pool:
        try:
            pool.submit(server.get_results, name, inputs)
            wait_until(lambda: batch_sizes)
            yield pool, batch_sizes
        finally:
            release_event.set()


@pytest.mark.parametrize("has_failing_request", [False, True])
def test_queued_requests_are_batched_and_get_their_own_results(has_failing_request):
    requests_rows = [WDBC.data[17 * i : 18 * i + 2].copy() for i in range(6)]
    requests_rows[0][0, 0] = -1 if has_failing_request else 15
    row_count, model = sum(map(len, requests_rows)), bcsdk.load("wdbc")
    with start_server("wdbc", max_queue=8) as server:
        with block_worker(server, "wdbc", {"rows": WDBC.data[:2]}) as (pool, batch_sizes):
            first = pool.submit(server.infer, "wdbc", {"rows": requests_rows[0]})
            futures = [
                pool.submit(server.get_results, "wdbc", {"rows": rows})
                for rows in requests_rows[1:]
            ]
            fullness = row_count / (8 * ROW_BATCH_SIZE)
            wait_until(lambda: server.get_metric("bcsdk_queue_fullness") == fullness)
        assert batch_sizes[:2] == [2, row_count]
        assert first.result().status == (500 if has_failing_request else 200)
        for rows, future in zip(requests_rows[1:], futures, strict=True):
            actual = [result.probability for result in future.result()]
            assert actual == pytest.approx(model.predict_proba(rows)[:, 1], abs=1e-6)


def test_full_queue_rejects_new_requests_and_completes_queued_ones(color_bundle):
    with start_server(color_bundle, max_queue=3) as server:
        with block_worker(server, "colour", create_image_inputs(0)) as (pool, _):
            futures = [
                pool.submit(server.get_results, "colour", create_image_inputs(seed))
                for seed in (1, 2, 3)
            ]
            wait_until(lambda: server.get_metric("bcsdk_queue_fullness") == 1)
            rejection = server.infer("colour", create_image_inputs(4))
            assert (rejection.status, rejection.headers["retry-after"]) == (429, "1")
        expected = bcsdk.load(color_bundle).predict_many(map(create_png, (1, 2, 3)))
        assert [future.result()[0] for future in futures] == list(expected)
        assert server.infer("colour", create_image_inputs(4)).status == 200


def test_buffered_bytes_are_bounded_and_released(server):
    request_headers = (
        b"POST /v2/models/wdbc/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1048576\r\n\r\n"
    )

    def get_status():
        return server.infer("wdbc", {"rows": WDBC.data[:2]}).status

    with contextlib.ExitStack() as stack:
        for _ in range(4):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            connection.sendall(request_headers + bytes(2**20 - 1))
        wait_until(lambda: server.app._inference._buffered_bytes == 4 * (2**20 - 1))
        assert get_status() == 429
    wait_until(lambda: server.app._inference._buffered_bytes == 0)
    assert get_status() == 200


@pytest.fixture
def reloading_server(color_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(app, "POLL_SECONDS", 0.02)
    path = shutil.copy(color_bundle, tmp_path / "served.bcsdk")
    with start_server(path, threads=2) as server:
        yield server, path


def test_reload_drops_no_request(reloading_server, tmp_path):
    server, path = reloading_server
    old_model = weakref.ref(server.app.registry.get_model("colour").model)
    new_path = write_self_test_bundle(tmp_path / "new", version="2")
    expected = bcsdk.load(path).predict(create_png(5))
    inputs, versions = create_image_inputs(5), []

    def infer_until_replaced():
        while "2" not in versions:
            (result,) = server.get_results("colour", inputs)
            assert result.probability == expected.probability
            versions.append(result.model["version"])

    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(infer_until_replaced) for _ in range(3)]
        try:
            wait_until(lambda: versions)
            new_path.replace(path)
            wait_until(lambda: all(future.done() for future in futures))
        finally:
            versions.append("2")
    assert [future.exception() for future in futures] == [None] * 3
    assert server.get("/v2/models/colour/bundle").data == path.read_bytes()
    wait_until(lambda: old_model() is None)


@pytest.mark.parametrize(
    ("write_file", "cause"),
    [
        (lambda path: write_self_test_bundle(path, error=0.1), "self-test case 1 failed"),
        (lambda path: write_self_test_bundle(path, name="other"), "clients expect colour"),
        (
            lambda path: write_self_test_bundle(path, classes=("malignant", "benign")),
            "by their order",
        ),
        (write_image_bundle, "no self-test cases"),
        (lambda path: path.write_bytes(b"PK"), "damaged"),
    ],
)
def test_invalid_bundle_does_not_replace_model(
    reloading_server, tmp_path, caplog, write_file, cause
):
    server, path = reloading_server
    expected, content = server.get_results("colour", create_image_inputs(1)), path.read_bytes()
    write_file(invalid_path := tmp_path / "bad")
    invalid_path.replace(path)
    wait_until(lambda: server.get_metric('bcsdk_replacements_total{outcome="refused"}'))
    assert cause in caplog.text
    assert server.get_results("colour", create_image_inputs(1)) == expected
    assert server.get("/v2/models/colour/bundle").data == content


def test_unsigned_bundle_is_loaded_once_signed(reloading_server, tmp_path, monkeypatch, caplog):
    server, path = reloading_server
    key = signing.create_key_file(str(tmp_path / "release.key"))
    (tmp_path / "trusted").write_text(signing.format_public_key(key))
    monkeypatch.setenv("BCSDK_TRUSTED_KEYS", str(tmp_path / "trusted"))
    with monkeypatch.context() as patch:
        patch.delenv("BCSDK_TRUSTED_KEYS")
        new_path = write_self_test_bundle(tmp_path / "new", version="2")
    new_path.replace(path)
    wait_until(lambda: server.get_metric('bcsdk_replacements_total{outcome="refused"}'))
    assert "signed" in caplog.text
    assert server.get("/v2/models/colour").json()["versions"] == ["1"]
    assert main(["sign", str(path), "--key", str(tmp_path / "release.key")]) == 0
    wait_until(lambda: server.get("/v2/models/colour").json()["versions"] == ["2"])


def test_self_test_loads_no_second_model(color_bundle, monkeypatch):
    calls, initialize = [], bcsdk.Model.__init__
    monkeypatch.setattr(
        bcsdk.Model, "__init__", lambda *arguments: calls.append(initialize(*arguments))
    )
    with start_server(color_bundle):
        assert len(calls) == 1  # a second one could exceed --max-memory-mb


def test_requested_reload_tries_unchanged_file(reloading_server):
    server, _ = reloading_server
    server.app.request_reload()
    wait_until(lambda: server.get_metric('bcsdk_replacements_total{outcome="taken"}'))


def test_bundle_route_serves_loaded_file(reloading_server):
    server, path = reloading_server
    route, digest = "/v2/models/colour/bundle", bcsdk.load(path).digest
    etag = server.get(route).headers["etag"]
    assert etag == f'"{digest}"'
    assert server.get(route, **{"if-none-match": etag}).status == 304
    assert Bundle(io.BytesIO(server.get(route + "?thin=1").data)).digest == digest
    path.write_bytes(b"overwritten in place")
    assert server.get(route).status == 503
    assert server.infer("colour", create_image_inputs(1)).status == 200
