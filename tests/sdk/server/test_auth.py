"""Tokens, TLS, browsers, slow clients, signals and the audit log."""

import contextlib
import hashlib
import hmac
import http.client
import json
import os
import signal
import socket
import subprocess
import sys

import pytest
import trustme
import urllib3

import bcsdk
from bcsdk import wire
from bcsdk.cli.main import main
from bcsdk.server import app, tokens, transport
from bcsdk.server.auth import validate_exposure
from support.bundles import create_png
from support.cli import BCSDK_COMMAND
from support.server import ServerClient, start_server, wait_until
from support.tables import WDBC

ROW_INPUTS = {"rows": WDBC.data[:1]}
POST_PREFIX = b"POST /v2/models/wdbc/infer HTTP/1.1\r\nHost: localhost\r\n"


def create_auth_header(token):
    return {"authorization": f"Bearer {token}"}


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::", "192.0.2.1", "localhost.example"])
def test_non_loopback_host_requires_tls_and_tokens(host):
    for has_tls, has_tokens in ((False, False), (True, False), (False, True)):
        with pytest.raises(bcsdk.UsageError, match="needs TLS and tokens"):
            validate_exposure(host, has_tls, has_tokens)
    validate_exposure(host, True, True)


def test_serve_rejects_exposed_host_before_binding(monkeypatch, capsys):
    monkeypatch.setattr(transport, "bind_socket", None)
    assert main(["serve", "wdbc", "--host", "0.0.0.0"]) == 2
    assert "needs TLS and tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"sec-fetch-site": "none"}, 200),
        ({"host": "rebound.example"}, 403),
        ({"host": "127.0.0.1.example"}, 403),
        ({"origin": "http://localhost"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
    ],
)
def test_browser_requests_are_rejected(server, headers, status):
    assert server.infer("wdbc", ROW_INPUTS, headers).status == status
    assert server.get("/v2/models/wdbc/bundle", **headers).status == status


def test_token_changes_apply_while_server_runs(tmp_path, capsys):
    path, token_path = tmp_path / "tokens.jsonl", tmp_path / "a.token"

    def run_token_command(*argv):
        return main(["token", *map(str, argv), "--tokens", str(path)]), capsys.readouterr().out

    assert run_token_command("add", "a", "-o", token_path) == (0, "")
    first_token = token_path.read_text().strip()
    assert first_token not in path.read_text()
    assert path.stat().st_mode & 0o777 == token_path.stat().st_mode & 0o777 == 0o600
    for invalid_argv in (
        ["add", "a"],
        ["add", "b c"],
        ["add", "b", "-o", token_path],
        ["revoke", "b"],
        ["add"],
    ):
        assert run_token_command(*invalid_argv)[0] == 2
    with start_server("wdbc", tokens_path=str(path)) as server:
        assert server.get("/v2/health/ready").status == 200
        for route in ("/v2", "/metrics", "/v2/models/wdbc", "/v2/models/wdbc/bundle", "/other"):
            assert server.get(route).status == 401
        for invalid_token in ("", first_token[:-1], read_json_lines(path)[0]["sha256"]):
            assert server.infer("wdbc", ROW_INPUTS, create_auth_header(invalid_token)).status == 401
        second_token = run_token_command("add", "b")[1].strip()
        assert server.infer("wdbc", ROW_INPUTS, create_auth_header(first_token)).status == 200
        run_token_command("revoke", "a")
        assert server.infer("wdbc", ROW_INPUTS, create_auth_header(first_token)).status == 401
        assert server.infer("wdbc", ROW_INPUTS, create_auth_header(second_token)).status == 200
        _, listing = run_token_command("list")
        assert [line.split()[0] for line in listing.splitlines()] == ["node", "b"]
        path.write_text("damaged")
        assert server.infer("wdbc", ROW_INPUTS, create_auth_header(second_token)).status == 401


def test_serve_with_tls_finishes_requests_on_sigterm(tmp_path):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    token = tokens.issue_token(str(tmp_path / "tokens"), "clinic")
    argv = ["serve", "wdbc", "--port", "0", "--tls-cert", pem, "--tokens", tmp_path / "tokens"]
    env = os.environ | {"XDG_STATE_HOME": str(tmp_path)}
    with subprocess.Popen(
        [*BCSDK_COMMAND, *argv], stderr=subprocess.PIPE, text=True, env=env
    ) as process:
        try:
            url = next(line for line in process.stderr if "listening" in line).split()[-1]
            with pytest.raises(urllib3.exceptions.SSLError):
                ServerClient(url).get("/v2/health/live")
            server = ServerClient(url, ca_cert_data=authority.cert_pem.bytes().decode())
            body, headers = wire.encode_request(ROW_INPUTS, wire.RequestParameters())

            def is_port_closed():
                with contextlib.suppress(ConnectionError):
                    return socket.create_connection(("127.0.0.1", server.port)).close()
                return True

            def iter_body_with_sigterm():
                yield body[:9]
                assert server.get("/v2/health/live").status == 200  # so the first part has arrived
                process.send_signal(signal.SIGTERM)
                wait_until(is_port_closed)
                yield body[9:]

            headers |= create_auth_header(token)
            with server.http:
                assert server.post("wdbc", iter_body_with_sigterm(), headers).status == 200
            assert process.wait(120) == 0
        finally:
            process.kill()
        assert process.stderr.read() == ""
    assert read_json_lines(tmp_path / "bcsdk" / "audit.jsonl")[-1]["caller"] == "clinic"


@pytest.fixture(scope="module")
def short_timeout_server():
    limits = transport.ConnectionLimits(
        slow_client_timeout_seconds=0.05, idle_timeout_seconds=0.05, check_interval_seconds=0.05
    )
    with start_server("wdbc", limits=limits) as client:
        yield client


def is_disconnected(connection, repeated_bytes=b""):
    connection.settimeout(0.01)
    try:
        connection.sendall(repeated_bytes)
        return not connection.recv(1 << 16)
    except TimeoutError:
        return False
    except ConnectionError:
        return True


@pytest.mark.parametrize(
    ("initial_bytes", "repeated_bytes"),
    [
        (b"", b""),
        (b"", b"\r\n"),
        (POST_PREFIX + b"X: ", b"x"),
        (POST_PREFIX + b"Content-Length: 99999\r\n\r\n", b" "),
        # This body is rejected, but the client keeps sending it.
        (POST_PREFIX + b"Content-Length: 99999999999\r\n\r\n", b" " * 4096),
        (b"GET /v2 HTTP/1.1\r\nHost: localhost\r\n\r\n", b"\r\n"),
    ],
)
def test_slow_client_is_disconnected(short_timeout_server, initial_bytes, repeated_bytes):
    with socket.create_connection(("127.0.0.1", short_timeout_server.port)) as connection:
        connection.sendall(initial_bytes)
        wait_until(lambda: is_disconnected(connection, repeated_bytes), 60)


def test_unauthenticated_clients_cannot_exhaust_connections(tmp_path):
    limits = transport.ConnectionLimits(max_connections=8, max_unauthenticated_connections=4)
    tokens_path = str(tmp_path / "tokens")
    token = create_auth_header(tokens.issue_token(tokens_path, "clinic"))
    with (
        start_server("wdbc", tokens_path=tokens_path, limits=limits) as server,
        contextlib.ExitStack() as stack,
    ):

        def send_request(path, headers, connection=None):
            connection = connection or http.client.HTTPConnection("127.0.0.1", server.port)
            stack.callback(connection.close)
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            assert (response.status, bool(response.read())) == (200, True)
            return connection

        node = send_request("/v2/health/live", {}, send_request("/v2", token))
        oldest, *_ = (send_request("/v2/health/live", {}) for _ in range(12))
        assert oldest.sock.recv(1) == b""
        send_request("/v2", token, node)
        send_request("/v2", token)


def test_oversized_headers_are_rejected(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(POST_PREFIX + b"X: " + b"x" * transport.MAX_HEADER_BYTES)
        assert connection.recv(1 << 16).startswith(b"HTTP/1.1 400")


def test_audit_log_has_each_prediction_and_no_identifier(color_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(app, "POLL_SECONDS", 0.02)
    log_path, tokens_path = tmp_path / "audit.jsonl", str(tmp_path / "tokens")
    log_path.write_text('{"time":"20')
    token = tokens.issue_token(tokens_path, "clinic")
    with start_server(
        color_bundle, "wdbc", audit_path=str(log_path), tokens_path=tokens_path
    ) as server:
        files = {"image": wire.to_bytes_tensor([create_png(1), b"Jane Doe"])}
        result, _ = server.get_results(
            "colour", files, create_auth_header(token), placement="cloud"
        )
        cells = [
            {"name": name, "datatype": "BYTES", "shape": [1], "data": ["Jane Doe"]}
            for name in bcsdk.load("wdbc").columns
        ]
        body = json.dumps({"id": "Jane Doe", "inputs": cells})
        assert b"Jane" in server.post("wdbc", body, create_auth_header(token)).data
        log_path.rename(rotated_path := tmp_path / "audit.1")
        wait_until(log_path.exists)
        server.get("/v2/models/colour/bundle", **create_auth_header(token))
    text = rotated_path.read_text()
    assert not any(secret in text for secret in ("Jane", token, "127.0.0.1"))
    _, *complete_lines = text.splitlines()
    load_record, _, case_record, *error_records = map(json.loads, complete_lines)
    assert load_record["digest"] == case_record["digest"] == result.model["digest"]
    assert case_record["input"] == hashlib.sha256(create_png(1)).hexdigest()
    fields = [case_record[key] for key in ("caller", "placement", "form", "label", "probability")]
    assert fields == ["clinic", "cloud", "image", result.label, result.probability]
    assert [line["status"] for line in error_records] == ["error", "error"]
    assert [(line["event"], line["caller"]) for line in read_json_lines(log_path)] == [
        ("download", "clinic")
    ]


def test_audit_log_never_appends_to_unrelated_file(tmp_path):
    tokens.issue_token(path := str(tmp_path / "tokens"), "clinic")
    with (
        pytest.raises(bcsdk.UsageError, match="not an audit log"),
        start_server("wdbc", audit_path=path),
    ):
        pass
    assert list(tokens.read_active_tokens(path)) == ["clinic"]


def test_request_is_rejected_if_audit_write_fails(tmp_path, monkeypatch):
    log_path, write = tmp_path / "audit.jsonl", os.write
    with start_server("wdbc", audit_path=str(log_path)) as server:
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", lambda file, data: write(file, data[:9]))
            assert server.infer("wdbc", ROW_INPUTS).status == 503
        assert server.infer("wdbc", ROW_INPUTS).status == 200
    assert json.loads(log_path.read_text().splitlines()[-1])["label"] == "malignant"


def test_readiness_follows_audit_log_without_further_requests(tmp_path, monkeypatch):
    monkeypatch.setattr(app, "POLL_SECONDS", 0.02)
    paths = "/v2/health/live", "/v2/health/ready", "/v2/models/wdbc/ready"
    with start_server("wdbc", audit_path=str(tmp_path / "audit.jsonl")) as server:
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", lambda file, data: 0)
            assert server.infer("wdbc", ROW_INPUTS).status == 503
            assert [server.get(path).status for path in paths] == [200, 503, 503]
        wait_until(lambda: [server.get(path).status for path in paths] == [200, 200, 200])
        full_disk = os.statvfs_result((4096, 4096, 1000, 0, 0, 0, 0, 0, 0, 255))
        monkeypatch.setattr(os, "fstatvfs", lambda _: full_disk)
        assert server.get("/v2/health/ready").json()["ready"] is False
    assert read_json_lines(tmp_path / "audit.jsonl")[-1]["event"] == "resume"


def test_audit_hash_of_row_is_keyed_per_log(tmp_path):
    for name in "first", "first", "second":
        with start_server("wdbc", audit_path=str(tmp_path / name)) as server:
            server.get_results("wdbc", ROW_INPUTS)
    original, restarted, other = (
        record["input"]
        for name in ("first", "second")
        for record in read_json_lines(tmp_path / name)
        if record["event"] == "case"
    )
    key_path = tmp_path / "first.key"
    expected = hmac.digest(key_path.read_bytes(), WDBC.data[0].tobytes(), "sha256").hex()
    assert original == restarted == expected != other
    assert key_path.stat().st_mode & 0o077 == 0
    key_path.write_text("short")
    with (
        pytest.raises(bcsdk.UsageError, match="has 5 bytes"),
        start_server("wdbc", audit_path=str(tmp_path / "first")),
    ):
        pass


def test_serve_survives_sighup_while_it_starts():
    # The first signal arrives before the command's module is imported.
    code = (
        "import os, signal, sys; from bcsdk.__main__ import start;"
        "sys.addaudithook(lambda event, arguments: event == 'import'"
        " and arguments[0] in ('click', 'uvicorn') and os.kill(os.getpid(), signal.SIGHUP));"
        "start()"
    )
    argv = [sys.executable, "-c", code, "serve", "wdbc", "--port", "0", "--no-audit"]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("listening" in line for line in process.stderr)
        finally:
            process.terminate()
