"""Signatures, trusted keys and thin bundles."""

import base64
import json
import os
import stat
import subprocess
import sys
import zipfile

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

import bcsdk
from bcsdk.bundle import trust
from bcsdk.bundle.archive import Bundle
from bcsdk.bundle.verification import verify_files_cached
from bcsdk.cli.main import main
from bcsdk.stages import Network, Resize
from support.bundles import create_color_graph, write_image_bundle
from support.tables import WDBC


@pytest.fixture
def run_main(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_main(*argv):
        return main([*map(str, argv)]), *capsys.readouterr()

    return run_main


@pytest.fixture
def keys_path(run_main, tmp_path, monkeypatch):
    """This device trusts `release.key`, which signed `signed.bcsdk`, and not `other.key`."""
    path = tmp_path / "trusted-keys"
    path.write_text("# comment\n\n" + run_main("sign", "--new-key", "release.key")[1])
    monkeypatch.setenv("BCSDK_TRUSTED_KEYS", str(path))
    assert run_main("sign", "--new-key", "other.key")[0] == 0
    assert run_main("sign", "wdbc", "--key", "release.key", "-o", "signed.bcsdk")[0] == 0
    return path


def edit_archive(path, **edits):
    with zipfile.ZipFile(path) as source:
        content = {name: source.read(name) for name in source.namelist()}
    with zipfile.ZipFile(path, "w") as copy:
        for name, data in content.items():
            copy.writestr(name, edits.get(name.partition(".")[0], bytes)(data))


def test_signing_preserves_digest_and_results(keys_path, monkeypatch):
    signed = bcsdk.load("signed.bcsdk").predict(WDBC.data[0])
    monkeypatch.delenv("BCSDK_TRUSTED_KEYS")
    assert signed == bcsdk.load("wdbc").predict(WDBC.data[0])


def test_independent_library_verifies_documented_message(keys_path):
    with Bundle("signed.bcsdk") as bundle:
        (entry,) = json.loads(bundle.signatures)
    key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(entry["key"].removeprefix("ed25519:")))
    signature = base64.b64decode(entry["signature"])
    key.verify(signature, f"bcsdk bundle {bundle.digest} {entry['time']}".encode())


@pytest.mark.parametrize(
    "argv",
    [
        ("infer", "wdbc", "x.csv"),
        ("inspect", "wdbc"),
        ("tune", "wdbc"),
        ("thin", "wdbc", "-o", "x"),
    ],
)
def test_commands_reject_unsigned_bundle(keys_path, run_main, argv):
    status, output, error = run_main(*argv)
    assert (status, output) == (2, "")
    assert "it is not signed" in error


def test_only_trusted_signatures_are_accepted(keys_path, run_main):
    run_main("sign", "wdbc", "--key", "other.key", "-o", "other.bcsdk")
    with pytest.raises(
        bcsdk.BundleError, match=run_main("sign", "--key", "other.key")[1].split()[0]
    ):
        bcsdk.load("other.bcsdk")
    for _ in range(2):
        run_main("sign", "other.bcsdk", "--key", "release.key")
    signers = json.loads(run_main("inspect", "other.bcsdk", "--json")[1])["signers"]
    assert [(s["valid"], s["trusted"], s["name"]) for s in signers] == [
        (True, False, None),
        (True, True, "release"),
    ]
    assert "release, ed25519:" in run_main("inspect", "other.bcsdk")[1]


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"manifest": lambda text: text.replace(b"benign", b"Benign")}, "changed after"),
        ({"members/forest": lambda data: data[::-1]}, "does not match its checksum"),
        ({"signatures": lambda text: text[:-9]}, "signatures are damaged"),
        ({"signatures": lambda text: b"[]"}, "not signed"),
    ],
)
def test_change_after_signing_is_rejected(keys_path, edits, message):
    edit_archive("signed.bcsdk", **edits)
    with pytest.raises(bcsdk.BundleError, match=message):
        bcsdk.load("signed.bcsdk")


def test_inspect_reports_invalid_signature(keys_path, run_main, monkeypatch):
    monkeypatch.delenv("BCSDK_TRUSTED_KEYS")
    edit_archive("signed.bcsdk", manifest=lambda text: text + b" ")
    assert "NOT VALID" in run_main("inspect", "signed.bcsdk")[1]


@pytest.mark.parametrize(
    "defect", ["missing", "directory", "empty", "binary", "secret", "dangling"]
)
def test_unreadable_trusted_keys_reject_every_bundle(keys_path, tmp_path, monkeypatch, defect):
    valid = keys_path.read_bytes()
    secret = (tmp_path / "release.key").read_bytes()
    keys_path.unlink()
    if defect == "directory":
        keys_path.mkdir()
    elif defect == "dangling":
        keys_path.symlink_to("nowhere")
        monkeypatch.delenv("BCSDK_TRUSTED_KEYS")
        monkeypatch.setattr(trust, "DEFAULT_TRUSTED_KEYS_PATH", str(keys_path))
    elif defect != "missing":
        keys_path.write_bytes(
            {"empty": b"", "binary": b"\xff\xfe", "secret": valid + secret}[defect]
        )
    with pytest.raises(bcsdk.BundleError, match="every bundle is rejected") as raised:
        bcsdk.load("signed.bcsdk")
    assert secret.decode()[-20:-1] not in str(raised.value)


def test_secret_key_is_private_and_never_overwritten(keys_path, run_main, tmp_path):
    key = tmp_path / "release.key"
    before = key.read_bytes()
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    assert run_main("sign", "--new-key", key)[0] == 2
    assert run_main("sign", "wdbc", "--key", key, "-o", key)[0] == 2
    assert "not a secret key" in run_main("sign", "signed.bcsdk", "--key", keys_path)[2]
    assert key.read_bytes() == before


def test_nacl_is_not_imported_without_trusted_keys(keys_path, monkeypatch):
    monkeypatch.delenv("BCSDK_TRUSTED_KEYS")
    code = "import bcsdk, sys; bcsdk.load('signed.bcsdk'); sys.exit('nacl' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_thin_bundle_keeps_digest_and_signature_and_requires_server(keys_path, run_main):
    large = create_color_graph()
    large.doc_string = "weights " * 200_000
    stages = (
        Resize(inputs=("image",), outputs=("small",), width=16, height=16),
        Network(inputs=("small",), outputs=("net",), file="net.onnx"),
        Network(inputs=("small",), outputs=("head",), file="head.onnx"),
    )
    files = {"head.onnx": create_color_graph().SerializeToString()}
    write_image_bundle("full.bcsdk", large, files, stages=stages)
    run_main("sign", "full.bcsdk", "--key", "release.key")
    assert run_main("thin", "full.bcsdk", "-o", "full.bcsdk")[0] == 2
    assert "without net.onnx" in run_main("thin", "full.bcsdk", "-o", "thin.bcsdk")[1]
    assert os.path.getsize("thin.bcsdk") < 5000
    with Bundle("full.bcsdk") as full, Bundle("thin.bcsdk", allow_thin=True) as thin:
        verify_files_cached(thin)
        assert (thin.digest, thin.signatures) == (full.digest, full.signatures)
        assert (thin.omitted_files, thin.read_file("head.onnx")) == (
            {"net.onnx"},
            files["head.onnx"],
        )
    assert "thin, without net.onnx" in run_main("inspect", "thin.bcsdk")[1]
    with pytest.raises(bcsdk.BundleError, match=r"thin bundle.*--cloud"):
        bcsdk.load("thin.bcsdk")
