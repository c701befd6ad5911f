"""`bcsdk update`, on a device that trusts the signing key "key" but not "other"."""

import http.server
import json
import os
import threading
from pathlib import Path

import pytest

import bcsdk
from bcsdk.bundle.archive import Bundle
from bcsdk.bundle.input_spec import ImageInput, InputSpec
from bcsdk.server.tokens import issue_token
from support.bundles import write_release
from support.cli import run_cli
from support.server import start_server, wait_until


@pytest.fixture(autouse=True)
def trusted_key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("trusted").write_text(run_cli("sign", "--new-key", "key", in_process=True).stdout)
    run_cli("sign", "--new-key", "other", in_process=True)
    monkeypatch.setenv("BCSDK_TRUSTED_KEYS", str(tmp_path / "trusted"))


def run_command(*argv, expected_status=0):
    """Run bcsdk, check its exit status, and return its stdout and stderr."""
    completed = run_cli(*argv, in_process=True)
    assert completed.returncode == expected_status, completed.stderr
    return completed.stdout + completed.stderr


def update_node(*argv, expected_status=0):
    return run_command("update", "node.bcsdk", *argv, expected_status=expected_status)


def publish_release(version, path="hub.bcsdk", key="key", **changes):
    unsigned_path = write_release(Path("unsigned.bcsdk"), version, **changes)
    run_command("sign", unsigned_path, "--key", key, "-o", path)
    return Path(path).absolute()


def read_version(path="node.bcsdk"):
    with Bundle(path, allow_thin=True) as bundle:
        bundle.verify_files()
        return bundle.manifest.version


def wait_for_version(server, version):
    wait_until(lambda: server.get("/v2/models/colour").json()["versions"] == [version])


def test_first_update_requires_name_and_token():
    Path("token").write_text(issue_token("tokens", "clinic"))
    with start_server(publish_release("1"), tokens_path="tokens") as hub:
        cloud = "--cloud", hub.url
        assert "--name" in update_node(*cloud, "--token-file", "token", expected_status=2)
        assert "requires a token" in update_node(*cloud, "--name", "colour", expected_status=2)
        update_node(*cloud, "--token-file", "token", "--name", "colour")
        assert "up to date" in update_node(*cloud, "--token-file", "token")


def test_running_server_follows_update_and_rollback():
    node_path = publish_release("1", "node.bcsdk")
    with start_server(publish_release("2")) as hub, start_server(node_path) as local_server:
        update_node("--cloud", hub.url)
        assert read_version() == "2"
        wait_for_version(local_server, "2")
        update_node("--rollback")
        assert read_version() == "1"
        wait_for_version(local_server, "1")


def test_rolled_back_version_is_skipped_until_next_release():
    publish_release("1", "node.bcsdk")
    with start_server(publish_release("2")) as hub:
        update_node("--cloud", hub.url)
        update_node("--rollback")
        assert "rolled back" in update_node("--cloud", hub.url)
        update_node("--rollback", expected_status=2)
        assert read_version() == "1"
        publish_release("3")
        wait_for_version(hub, "3")
        update_node("--cloud", hub.url)
    assert (read_version(), read_version("node.bcsdk.previous")) == ("3", "1")


def test_corrupt_bundle_is_replaced_without_overwriting_backup():
    node_path = publish_release("1", "node.bcsdk")
    with start_server(publish_release("2")) as hub:
        update_node("--cloud", hub.url)
        node_path.write_bytes(node_path.read_bytes().replace(b"net.onnx", b"net.onnX", 1))
        update_node("--cloud", hub.url)
    assert (read_version(), read_version("node.bcsdk.previous")) == ("2", "1")


def test_downgrade_requires_new_signature():
    publish_release("1")
    publish_release("2", "node.bcsdk")
    with start_server("hub.bcsdk") as hub:
        assert "sign it again" in update_node("--cloud", hub.url, expected_status=2)
    assert read_version() == "2"
    run_command("sign", "hub.bcsdk", "--key", "key")
    with start_server("hub.bcsdk") as hub:
        update_node("--cloud", hub.url)
    assert read_version() == "1"


def test_thin_node_stays_thin_and_self_tests_through_server():
    run_command("thin", publish_release("1", large=True), "-o", "node.bcsdk")
    with start_server(publish_release("2", large=True), audit_path="audit") as hub:
        assert "thin" in update_node("--cloud", hub.url).rpartition("digest")[2]
        assert read_version() == "2"
        assert os.path.getsize("node.bcsdk") < 10_000
        assert "up to date" in update_node("--cloud", hub.url)
        update_node("--cloud", hub.url, "--no-thin")
    assert bcsdk.load("node.bcsdk").manifest.version == "2"
    events = [json.loads(line)["event"] for line in Path("audit").read_text().splitlines()]
    assert events == ["load", "download", "case", "download"]


@pytest.mark.parametrize(
    ("changes", "max_body_bytes", "message"),
    [
        ({"key": "other"}, None, "accepts only bundles signed"),
        ({"error": 0.1}, None, "a probability is off"),
        ({"name": "another"}, None, "contains the model another"),
        ({"inputs": InputSpec(ImageInput(subject="any", color=True))}, None, "input mismatch"),
        ({}, 500, "the link"),
    ],
)
def test_invalid_update_changes_nothing(changes, max_body_bytes, message):
    original = publish_release("1", "node.bcsdk").read_bytes()
    update_path = publish_release("2", **changes)
    with Bundle(update_path, verify_signature=False) as bundle:
        metadata = json.dumps({"parameters": {"digest": bundle.digest}}).encode()

    class UnvalidatedBundleHandler(http.server.BaseHTTPRequestHandler):
        """Offers a bundle that `bcsdk serve` would reject, or truncates the response."""

        def do_GET(self):
            body = update_path.read_bytes() if self.path.endswith("/bundle") else metadata
            self.send_response(200)
            self.send_header("content-length", len(body))
            self.end_headers()
            self.wfile.write(body[:max_body_bytes])

    with http.server.HTTPServer(("127.0.0.1", 0), UnvalidatedBundleHandler) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        try:
            output = update_node(
                "--cloud", f"http://127.0.0.1:{hub.server_port}", expected_status=2
            )
        finally:
            hub.shutdown()
    assert message in output
    assert ".offered" not in output
    assert Path("node.bcsdk").read_bytes() == original
    assert {path.name for path in Path().glob("node*")} == {"node.bcsdk", "node.bcsdk.lock"}


def test_update_requires_trusted_keys(monkeypatch):
    with start_server(publish_release("1")) as hub:
        monkeypatch.delenv("BCSDK_TRUSTED_KEYS")
        output = update_node("--cloud", hub.url, "--name", "colour", expected_status=2)
    assert "no trusted keys" in output
    assert not Path("node.bcsdk").exists()
