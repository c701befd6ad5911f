"""`bcsdk listen`, its spool, and `bcsdk results`."""

import csv
import json
import os
import socket
import warnings

import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

import bcsdk
from bcsdk.bundle.input_spec import ImageInput, InputSpec
from bcsdk.cli.main import main
from bcsdk.listener import spool, worker
from bcsdk.service.audit import AuditLog
from support.bundles import write_release
from support.cli import run_cli
from support.fault_proxy import start_fault_proxy
from support.images import PATIENT_NAME, encode_dataset
from support.listener import (
    create_dataset,
    send_datasets,
    send_with_storescu,
    start_listener,
    start_storescu,
    wait_for_results,
    write_datasets,
)
from support.server import start_server, wait_until


@pytest.fixture(scope="module")
def processed_directory(tmp_path_factory):
    """A listener's directory after two valid images, an invalid one, and a rejected client."""
    directory = tmp_path_factory.mktemp("listener")
    datasets = create_dataset(0), create_dataset(1), create_dataset(2, Rows=99)
    paths = write_datasets(directory, *datasets)
    with start_listener(directory) as node:
        assert send_with_storescu(node.port, *paths, ae_title="UNKNOWN") == 0
        assert send_with_storescu(node.port, *paths) == 3
        wait_for_results(directory)
    assert node.returncode == 0
    return directory


def test_listen_writes_result_per_image(processed_directory):
    results = wait_for_results(processed_directory)
    model = bcsdk.load(processed_directory / "model.bcsdk")
    for number in 0, 1:
        expected = model.predict(processed_directory / f"{number}.dcm").probability
        assert results[f"2.25.{number}"]["probability"] == expected
    failed = results["2.25.2"]
    assert (failed["status"], failed["error_code"]) == ("error", "corrupt_file")


def test_spool_is_private_and_keeps_only_failed_images(processed_directory):
    spool_directory = processed_directory / "bcsdk-spool"
    assert [path.name for path in spool_directory.glob("*/*.dcm")] == ["2.25.2.dcm"]
    assert spool_directory.stat().st_mode & 0o077 == 0


def test_listen_logs_rejected_ae_title(processed_directory):
    assert "rejected 'UNKNOWN'" in (processed_directory / "log").read_text()


def test_results_prints_every_image(processed_directory, monkeypatch):
    monkeypatch.chdir(processed_directory)
    completed = run_cli("results", "--format", "csv", in_process=True)
    rows = csv.DictReader(completed.stdout.splitlines())
    expected = [("2.25.0", "ok"), ("2.25.1", "ok"), ("2.25.2", "error")]
    assert sorted((row["id"], row["status"]) for row in rows) == expected
    assert completed.returncode == 1


def test_results_selects_by_uid(processed_directory, monkeypatch, capsys):
    monkeypatch.chdir(processed_directory)
    assert main(["results", "2.25.1"]) == 0
    assert json.loads(capsys.readouterr().out) == wait_for_results(processed_directory)["2.25.1"]
    assert (main(["results", "2.25.7"]), main(["results", "../audit"])) == (1, 2)


def test_resent_uid_replaces_only_failed_image(tmp_path):
    with start_listener(tmp_path) as node:
        send_datasets(node.port, create_dataset(0), create_dataset(1), create_dataset(2, Rows=99))
        original = wait_for_results(tmp_path)
        assert main(["results", "--spool", str(tmp_path / "bcsdk-spool")]) == 1  # while it runs
        same_pixels = create_dataset(0, PatientName="Corrected")
        other_pixels, repaired = create_dataset(1, seed=9), create_dataset(2)
        assert send_datasets(node.port, same_pixels, other_pixels, repaired) == [0, 0x0111, 0]
        actual = wait_for_results(tmp_path)
    assert actual == original | {"2.25.2": actual["2.25.2"] | {"status": "ok"}}
    assert not list(tmp_path.glob("bcsdk-spool/*/*.dcm"))


def test_listen_reloads_only_valid_bundle(tmp_path):
    with start_listener(tmp_path) as node:
        write_release(tmp_path / "model.bcsdk", "2", error=0.1)
        wait_until(lambda: "keeping the bundle in use" in (tmp_path / "log").read_text())
        write_release(tmp_path / "model.bcsdk", "3")
        wait_until(lambda: "version 3" in (tmp_path / "log").read_text())
        assert send_datasets(node.port, create_dataset(3)) == [0]
        assert wait_for_results(tmp_path)["2.25.3"]["model"]["version"] == "3"


def test_listen_rejects_invalid_requests_and_images_beyond_capacity(tmp_path):
    with start_listener(tmp_path, "--max-spool-mb", 1) as node:
        original_paths = set(tmp_path.rglob("*"))
        with warnings.catch_warnings(action="ignore"):
            names = "../../" + PATIENT_NAME, str(tmp_path)[:50] + "/x", "..", "2.25.1/2"
            invalid_datasets = [create_dataset(0, SOPInstanceUID=name) for name in names]
            assert send_datasets(node.port, *invalid_datasets) == [0x0117] * len(names)
        assert set(tmp_path.rglob("*")) == original_paths

        with socket.create_connection(("127.0.0.1", node.port), 120) as client:
            client.sendall(b"\1\0\xff\xff\xff\xff")  # announces a request of 4 GB
            assert client.recv(1) == b""

        # This image fails, so it stays in the spool until another needs the capacity.
        assert send_datasets(node.port, create_dataset(1, 500, Rows=999)) == [0]
        wait_for_results(tmp_path)
        assert send_datasets(node.port, create_dataset(3, 600)) == [0xA700]
        assert (failed_path := tmp_path / "bcsdk-spool/failed/2.25.1.dcm").exists()
        assert send_datasets(node.port, create_dataset(2, 500)) == [0]
        assert not failed_path.exists()
        assert wait_for_results(tmp_path)["2.25.2"]["status"] == "ok"

        with (
            pytest.raises(bcsdk.UsageError, match="another `bcsdk listen`"),
            spool.open_spool(tmp_path / "bcsdk-spool", 1),
        ):
            pass


def test_every_acknowledged_image_has_one_result_after_sigkill(tmp_path):
    paths, acknowledged_numbers = write_datasets(tmp_path, *map(create_dataset, range(40))), set()
    for first, count in (0, 1), (5, 4), (20, 9):
        with start_listener(tmp_path) as node, start_storescu(node.port, *paths[first:]) as sender:
            number = first
            for line in sender.stdout:
                if "Store Response (Success)" in line:
                    acknowledged_numbers.add(number)
                    number += 1
                    if number == first + count:
                        node.kill()
    with start_listener(tmp_path):
        results, model = wait_for_results(tmp_path), bcsdk.load(tmp_path / "model.bcsdk")
    assert len(acknowledged_numbers) >= 14
    assert results.keys() >= {f"2.25.{number}" for number in acknowledged_numbers}
    for name, result in results.items():
        assert result["probability"] == model.predict(paths[int(name[5:])]).probability


def test_thin_node_keeps_images_until_server_is_available(tmp_path):
    full_bundle = write_release(tmp_path / "full.bcsdk", "1", large=True)
    assert main(["thin", str(full_bundle), "-o", str(tmp_path / "model.bcsdk")]) == 0
    with start_server(full_bundle) as server, start_fault_proxy(server.url) as proxy:
        proxy.default_action = "drop"
        with start_listener(tmp_path, "--cloud", proxy.url, "--retries", 0) as node:
            assert send_datasets(node.port, create_dataset(0), create_dataset(1)) == [0, 0]
            wait_until(lambda: "images are waiting" in (tmp_path / "log").read_text())
            assert not list(tmp_path.glob("bcsdk-spool/results/*"))
            proxy.default_action = None
            results = wait_for_results(tmp_path)
    expected = bcsdk.load(full_bundle).predict(encode_dataset(create_dataset(1))).probability
    assert (results["2.25.1"]["judged"], results["2.25.1"]["probability"]) == ("cloud", expected)
    assert len(results) == 2
    assert PATIENT_NAME not in repr(proxy.requests)
    assert "2.25." not in repr(proxy.requests)


def test_tls_requires_trusted_client_certificate(tmp_path):
    trusted_ca, untrusted_ca = trustme.CA(), trustme.CA()
    trusted_ca.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    for name, authority in ("node", trusted_ca), ("pacs", trusted_ca), ("untrusted", untrusted_ca):
        certificate = authority.issue_cert("127.0.0.1")
        certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / name)
    paths = write_datasets(tmp_path, create_dataset(0))
    with (
        start_listener(tmp_path, "--tls-cert", "node", "--caller-ca", ca) as node,
        socket.create_connection(("127.0.0.1", node.port)),  # silent; must block no other client
    ):
        for tls_options in [], ["+tla"], ["+tls", tmp_path / "untrusted", tmp_path / "untrusted"]:
            ca_options = ["+cf", ca] if tls_options else []
            assert send_with_storescu(node.port, *paths, *tls_options, *ca_options) == 0
        pacs = tmp_path / "pacs"
        assert send_with_storescu(node.port, *paths, "+tls", pacs, pacs, "+cf", ca) == 1


def test_listen_rejects_invalid_settings_at_start(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    crop = InputSpec(ImageInput(subject="mammogram", color=False, framing="crop"))
    write_release(tmp_path / "crop.bcsdk", "1", inputs=crop)
    for argv, cause in [
        (["crop.bcsdk"], "it takes lesion crops"),
        (["wdbc"], "it takes tables"),
        (["wdbc", "--host", "0.0.0.0"], "other machines may reach"),
        (["wdbc", "--host", "", "--tls-cert", "node.pem"], "--caller-ca"),
    ]:
        assert main(["listen", "--allow", "PACS", *argv]) == 2
        assert cause in capsys.readouterr().err
    assert os.listdir() == ["crop.bcsdk"]


def test_worker_recovers_from_crash_between_steps(tmp_path):
    model = bcsdk.load(write_release(tmp_path / "model.bcsdk", "1"))
    audit_log, monitor = AuditLog(str(tmp_path / "audit")), model.create_drift_monitor()
    with spool.open_spool(tmp_path, 1 << 20) as image_spool:
        image_spool.add_image("2.25.0", data := encode_dataset(create_dataset(0)))
        worker.process_image(image_spool, "2.25.0", model, audit_log, monitor)
        result = (tmp_path / "results/2.25.0.json").stat()
        (tmp_path / "waiting/2.25.0.dcm").write_bytes(data)  # has a result, but was not deleted
        worker.process_image(image_spool, "2.25.0", model, audit_log, monitor)
        assert (tmp_path / "results/2.25.0.json").stat().st_ino == result.st_ino

        image_spool.add_image("2.25.1", encode_dataset(create_dataset(1)))
        (tmp_path / "attempts").write_text("2.25.1\n" * worker.MAX_CRASH_COUNT)
        worker.process_image(image_spool, "2.25.1", model, audit_log, monitor)
        assert "crashed 5 times" in spool.read_result(tmp_path, "2.25.1")["error"]
        assert image_spool.list_waiting_uids() == []
        assert os.listdir(tmp_path / "failed") == ["2.25.1.dcm"]
    audit_log.close()


def test_spool_is_scanned_only_near_capacity(tmp_path, monkeypatch):
    scanned_directories, list_files = [], spool.list_files
    monkeypatch.setattr(
        spool,
        "list_files",
        lambda directory: scanned_directories.append(directory) or list_files(directory),
    )
    datasets = [encode_dataset(create_dataset(number)) for number in range(5)]
    with spool.open_spool(tmp_path, sum(map(len, datasets[:4]))) as image_spool:
        for number in range(4):
            image_spool.add_image(f"2.25.{number}", datasets[number])
        assert scanned_directories.count(tmp_path / "failed") == 1
        with pytest.raises(spool.SpoolFullError):
            image_spool.add_image("2.25.4", datasets[4])
        (tmp_path / "waiting/2.25.0.dcm").rename(tmp_path / "failed/2.25.0.dcm")
        image_spool.add_image("2.25.0", datasets[0])  # replaces the failed one
        with pytest.raises(spool.SpoolFullError):
            image_spool.add_image("2.25.4", datasets[4])


@given(st.text("0123456789./\\\n\0 \u0661-", max_size=70))
def test_is_uid_accepts_only_dotted_digits(text):
    parts = text.split(".")
    expected = len(text) <= 64 and all(part.isascii() and part.isdigit() for part in parts)
    assert spool.is_uid(text) == expected
