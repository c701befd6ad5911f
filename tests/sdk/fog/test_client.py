"""How a node handles a URL that is unsafe, and a server that rejects it or fails."""

import shutil
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import bcsdk
from bcsdk.fog.circuit_breaker import RetryPolicy
from bcsdk.fog.client import TOKEN_VARIABLE, HttpClient, _create_tls_context
from bcsdk.loading import LoadOptions, load_model
from bcsdk.system import network
from support.fault_proxy import FaultProxy, start_fault_proxy
from support.server import wait_until

UNAVAILABLE_RESPONSE = 503, {}, b'{"error": "stopping"}'


def load_node(bundle_path, proxy, max_cooldown_seconds=60, **options):
    """Load a model that sends to `proxy`, with a short backoff."""
    policy = RetryPolicy(initial_backoff_seconds=0.001, max_cooldown_seconds=max_cooldown_seconds)
    return load_model(bundle_path, LoadOptions(cloud=proxy.url, **options), retry_policy=policy)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("http://server.invalid", "unencrypted"),
        ("http://192.0.2.1:8000", "unencrypted"),
        ("http://127.0.0.1.invalid", "unencrypted"),
        ("http://localhost.invalid", "unencrypted"),
        ("https://node:secret@server.invalid", "no password"),
        ("https://server.invalid/?token=secret", "no password, query"),
        ("server.invalid:8000", "must look like"),
        ("file:///etc", "must look like"),
        ("", "must look like"),
    ],
)
def test_load_rejects_unsafe_url(url, message):
    """Loading only parses the URL. It opens no connection."""
    with pytest.raises(bcsdk.UsageError, match=message) as raised:
        bcsdk.load("wdbc", cloud=url)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"placement": "edge"}, "one of split"),
        ({"timeout": 0}, "timeout must be above 0"),
        ({"retries": -1}, "retries must be an integer"),
        ({"ca_file": "ca.pem"}, "requires an https:// URL"),
    ],
)
def test_load_rejects_invalid_server_option(fault_proxy, options, message):
    with pytest.raises(bcsdk.UsageError, match=message):
        bcsdk.load("wdbc", cloud=fault_proxy.url, **options)


def test_token_file_overrides_environment(fault_proxy, tmp_path, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "first")
    (token_file := tmp_path / "token").write_text("second\n")
    HttpClient(fault_proxy.url).send_request("/v2")
    HttpClient(fault_proxy.url, token_file=token_file).send_request("/v2")
    actual = [headers["authorization"] for _, headers, _ in fault_proxy.requests]
    assert actual == ["Bearer first", "Bearer second"]


def test_rejection_message_omits_token_and_control_characters(fault_proxy, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "secret")
    fault_proxy.script = [(401, {}, b""), (403, {}, b'{"error": "secret is revoked\\u001b[2J"}')]
    with pytest.raises(bcsdk.UsageError, match=r"^http\S+ rejected the token"):
        load_node("wdbc", fault_proxy).executor.remote_model.verify_model_identity()
    with pytest.raises(bcsdk.UsageError, match=r"403: \.\.\. is revoked\[2J$"):
        HttpClient(fault_proxy.url).send_request("/v2")


def test_token_with_line_break_is_rejected(fault_proxy, tmp_path):
    (token_file := tmp_path / "token").write_text("secret\r\nx-other: header")
    with pytest.raises(bcsdk.UsageError, match=r"^the token file must contain one token"):
        HttpClient(fault_proxy.url, token_file=token_file)


def test_redirect_is_not_followed(full_bundle, fault_proxy, fog_server, image_paths):
    with start_fault_proxy(fog_server.url) as target:
        fault_proxy.script = [None, (307, {"location": target.url + "/v2"}, b"")]
        with pytest.raises(bcsdk.UsageError, match="never followed"):
            load_node(full_bundle, fault_proxy).predict(image_paths[0])
        assert not target.requests


@pytest.mark.parametrize(
    ("host_name", "has_ca_file"), [("127.0.0.1", True), ("127.0.0.1", False), ("other", True)]
)
def test_certificate_is_verified(fog_server, tmp_path, host_name, has_ca_file):
    authority = pytest.importorskip("trustme").CA()
    authority.cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")
    authority.issue_cert(host_name).configure_cert(tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    with FaultProxy(fog_server.url) as proxy:
        proxy.socket = tls.wrap_socket(proxy.socket, server_side=True)
        (thread := threading.Thread(target=proxy.handle_request)).start()
        url = proxy.url.replace("http", "https")
        client = HttpClient(url, ca_file=ca_file if has_ca_file else None)
        if has_ca_file and host_name == "127.0.0.1":
            assert b"bcsdk" in client.send_request("/v2")[0]
        else:
            remedy = "subjectAltName" if has_ca_file else "--ca-file"
            with pytest.raises(bcsdk.UsageError, match=f"is not trusted.*{remedy}"):
                client.send_request("/v2")
            assert not proxy.requests
        thread.join()


def test_transient_errors_are_retried(thin_bundle, fault_proxy, image_paths):
    fault_proxy.script = [UNAVAILABLE_RESPONSE, None, "drop", (429, {"retry-after": "0"}, b"")]
    assert load_node(thin_bundle, fault_proxy).predict(image_paths[0]).judged == "cloud"
    assert len(fault_proxy.posts) == 3


def test_backoff_doubles_honors_retry_after_and_is_capped():
    policy = RetryPolicy()
    assert 0.25 <= policy.compute_backoff_seconds(0, 0) <= 0.5
    assert 1 <= policy.compute_backoff_seconds(2, 0) <= 2
    assert policy.compute_backoff_seconds(0, 5) == 5
    assert policy.compute_backoff_seconds(99, 0) == policy.compute_backoff_seconds(0, 99) == 8


def test_rejected_body_fails_only_its_case(thin_bundle, fault_proxy, image_paths):
    fault_proxy.script = [None, (413, {}, b'{"error": "too large"}')]
    first, second = load_node(thin_bundle, fault_proxy).predict_many(image_paths[:2])
    assert first.error == f"{image_paths[0]}: {fault_proxy.url} returned HTTP 413: too large"
    assert second.status == "ok"


@pytest.mark.parametrize(
    "action",
    [
        (200, {}, b"<html>"),
        lambda body: body[:-5],
        lambda body: body.replace(b'"benign"', b'"bening"'),
    ],
)
def test_malformed_response_raises_link_error(thin_bundle, fault_proxy, image_paths, action):
    fault_proxy.script = [None, action]
    with pytest.raises(bcsdk.LinkError, match="does not have a valid result"):
        load_node(thin_bundle, fault_proxy).predict(image_paths[0])


@pytest.mark.parametrize("placement", ["split", "cloud"])
def test_timeout_opens_circuit_and_falls_back(full_bundle, fault_proxy, image_paths, placement):
    fault_proxy.default_action = "hang"
    node = load_node(full_bundle, fault_proxy, placement=placement, timeout=0.05, retries=1)
    results = list(node.predict_many(image_paths * 4))
    assert {result.judged for result in results} == {"fallback"}
    expected = bcsdk.load(full_bundle).predict_many(image_paths * 4)
    assert [r.probability for r in results] == [r.probability for r in expected]
    assert sum("health" not in line for line, _, _ in fault_proxy.requests) <= 2


def test_thin_bundle_raises_link_error_during_outage(thin_bundle, fault_proxy, image_paths):
    fault_proxy.default_action = UNAVAILABLE_RESPONSE
    with pytest.raises(bcsdk.LinkError, match="503: stopping, and this thin bundle"):
        load_node(thin_bundle, fault_proxy).predict(image_paths[0])


def test_circuit_closes_when_server_recovers(full_bundle, fault_proxy, image_paths):
    fault_proxy.default_action = UNAVAILABLE_RESPONSE
    node = load_node(full_bundle, fault_proxy, max_cooldown_seconds=0.01)
    assert node.predict(image_paths[0]).judged == "fallback"
    fault_proxy.default_action = None
    wait_until(lambda: node.predict(image_paths[0]).judged == "cloud")


def test_authority_with_openssl_defaults_is_trusted_by_client_and_server(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    (tmp_path / "extensions").write_text("subjectAltName=IP:127.0.0.1")
    for arguments in (
        "req -x509 -newkey rsa:2048 -nodes -keyout ca.key -out ca.pem -subj /CN=authority",
        "req -newkey rsa:2048 -nodes -keyout hub.key -out hub.csr -subj /CN=hub",
        "x509 -req -in hub.csr -CA ca.pem -CAkey ca.key -out hub.pem -extfile extensions",
        "verify -CAfile ca.pem hub.pem",
    ):
        subprocess.run(["openssl", *arguments.split()], cwd=tmp_path, check=True)
    ca_path, *key_pair = (str(tmp_path / name) for name in ("ca.pem", "hub.pem", "hub.key"))
    server_context = network.create_tls_context(*key_pair)
    server_context.verify_mode = ssl.CERT_REQUIRED
    server_context.load_verify_locations(ca_path)
    client_context = _create_tls_context(ca_path)
    client_context.load_cert_chain(*key_pair)
    server_socket, client_socket = socket.socketpair()
    with ThreadPoolExecutor(1) as executor:
        handshake = executor.submit(server_context.wrap_socket, server_socket, server_side=True)
        with (
            client_context.wrap_socket(client_socket, server_hostname="127.0.0.1") as connection,
            handshake.result() as accepted_connection,
        ):
            assert connection.getpeercert() == accepted_connection.getpeercert()
