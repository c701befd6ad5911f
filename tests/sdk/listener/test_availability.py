"""The listener keeps serving after unsuitable, oversized and resent objects, and health checks."""

import contextlib
import json
import os
import socket
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
from pydicom import uid
from pynetdicom import AE
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelFind

import bcsdk
from bcsdk.bundle.input_spec import ImageInput, InputSpec
from bcsdk.listener import association, receiver, spool, worker
from bcsdk.reasons import ReasonCode, format_reason
from bcsdk.service.audit import AuditLog
from bcsdk.service.endpoint import Endpoint
from support.bundles import write_release
from support.cli import run_cli
from support.images import PATIENT_NAME, encode_dataset, make_dicom_dataset, make_noise
from support.listener import (
    SOP_CLASS,
    create_dataset,
    send_datasets,
    start_listener,
    wait_for_results,
)
from support.server import wait_until

PRIVATE_CLASS = "1.2.826.0.1.3680043.10.999.1"
RETIRED_ULTRASOUND_CLASS = "1.2.840.10008.5.1.4.1.1.6"


@pytest.fixture
def node(tmp_path):
    """A receiver in this process. `process_images` does the worker's job, and returns results."""
    model = bcsdk.load(write_release(tmp_path / "model.bcsdk", "1"))
    reloader, monitor = SimpleNamespace(model=model), model.create_drift_monitor()
    with (
        spool.open_spool(tmp_path / "bcsdk-spool", 1 << 20) as image_spool,
        contextlib.closing(AuditLog(str(tmp_path / "audit"))) as audit_log,
        receiver.start_receiver(
            image_spool, audit_log, reloader, Endpoint("127.0.0.1", 0), ["PACS"], None
        ) as port,
    ):

        def process_images():
            for waiting_uid in image_spool.list_waiting_uids():
                worker.process_image(image_spool, waiting_uid, model, audit_log, monitor)
            return wait_for_results(tmp_path)

        yield SimpleNamespace(
            port=port, spool=image_spool, reloader=reloader, process_images=process_images
        )


def create_document(number, sop_class):
    absent = dict.fromkeys(["Rows", "Columns", "PixelData"])
    return create_dataset(number, SOPClassUID=sop_class, Modality="SR", **absent)


def create_volume(number, side):
    sop_class = uid.BreastTomosynthesisImageStorage
    return create_dataset(number, side, SOPClassUID=sop_class, Rows=side // 2, NumberOfFrames=2)


def create_windowed_image(window_center, syntax=None, **attributes):
    dataset = make_dicom_dataset(
        make_noise((32, 32), 4095),
        BitsStored=12,
        WindowCenter=window_center,
        WindowWidth=2000,
        **attributes,
    )
    if syntax:
        dataset.compress(syntax, generate_instance_uid=False)
    return encode_dataset(dataset)


def test_unsuitable_objects_are_acknowledged_and_not_stored(tmp_path):
    datasets = [
        create_volume(0, 700),  # larger than the spool
        create_document(1, uid.MammographyCADSRStorage),
        create_document(2, uid.HangingProtocolStorage),
        create_document(3, PRIVATE_CLASS),
        create_dataset(4, SOPClassUID=PRIVATE_CLASS),
        create_dataset(5, SOPClassUID=RETIRED_ULTRASOUND_CLASS),
    ]
    with start_listener(tmp_path, "--max-spool-mb", 1) as node:
        assert send_datasets(node.port, *datasets) == [0] * 6
        results = wait_for_results(tmp_path)
    actual = [(result["status"], result["error_code"]) for _, result in sorted(results.items())]
    assert actual == [("skipped", "unsuitable_image")] * 4 + [("ok", None)] * 2
    for path in (tmp_path / "bcsdk-spool").glob("*/*"):
        assert PATIENT_NAME.encode() not in path.read_bytes()
    completed = run_cli("results", "--format", "csv", cwd=tmp_path)
    assert (completed.returncode, completed.stdout.count(",skipped,")) == (0, 4)


def test_mammography_model_skips_raw_images_until_header_is_corrected(node, tmp_path):
    inputs = InputSpec(ImageInput(subject="mammogram", color=False))
    manifest = SimpleNamespace(inputs=inputs)
    node.reloader.model = SimpleNamespace(manifest=manifest, metadata=node.reloader.model.metadata)
    raw_image = create_dataset(0, PresentationIntentType="FOR PROCESSING")
    assert send_datasets(node.port, raw_image, create_dataset(1, Modality="US")) == [0, 0]
    assert {result["status"] for result in node.process_images().values()} == {"skipped"}
    assert send_datasets(node.port, create_dataset(0)) == [0]
    assert node.process_images()["2.25.0"]["status"] == "ok"
    assert send_datasets(node.port, create_dataset(0, seed=9, Modality="US")) == [0x0111]
    assert send_datasets(node.port, raw_image) == [0]
    assert node.process_images()["2.25.0"]["status"] == "skipped"


def test_only_storage_classes_are_accepted_and_lossless_syntax_is_preferred(node):
    entity = AE("PACS")
    for sop_class in PRIVATE_CLASS, StudyRootQueryRetrieveInformationModelFind:
        entity.add_requested_context(sop_class, [uid.JPEGBaseline8Bit, uid.ExplicitVRLittleEndian])
    connection = entity.associate("127.0.0.1", node.port)
    actual = [
        (item.abstract_syntax, *item.transfer_syntax) for item in connection.accepted_contexts
    ]
    connection.release()
    assert actual == [(PRIVATE_CLASS, uid.ExplicitVRLittleEndian)]


def test_oversized_object_affects_no_other_in_its_association(node, monkeypatch):
    monkeypatch.setattr(association, "MAX_FILE_BYTES", 200_000)
    monkeypatch.setattr(association, "_MAX_PDU_OVERHEAD_BYTES", 200_000)
    datasets = create_dataset(0, 700), create_volume(1, 700), create_dataset(2)
    assert send_datasets(node.port, *datasets) == [0xC000, 0, 0]
    actual = {name: result["status"] for name, result in node.process_images().items()}
    assert actual == {"2.25.1": "skipped", "2.25.2": "ok"}


@pytest.mark.parametrize("is_processed", [False, True])
def test_image_in_another_lossless_syntax_is_acknowledged(node, is_processed):
    assert send_datasets(node.port, create_dataset(0)) == [0]
    expected = node.process_images() if is_processed else None
    same_image, other_image = create_dataset(0), create_dataset(0, seed=9)
    for dataset in same_image, other_image:
        dataset.compress(uid.RLELossless, generate_instance_uid=False)
    assert send_datasets(node.port, same_image, other_image) == [0, 0x0111]
    assert node.spool.list_waiting_uids() == ([] if is_processed else ["2.25.0"])
    assert expected in (None, node.process_images())


@pytest.mark.parametrize("state", ["waiting", "running", "processed"])
def test_corrected_header_replaces_result(node, state):
    model = node.reloader.model
    original, corrected = create_dataset(0), create_dataset(0, PlanarConfiguration=1)
    assert send_datasets(node.port, original) == [0]
    if state == "processed":
        node.process_images()
    elif state == "running":
        image = node.spool.read_waiting_image("2.25.0")
    assert send_datasets(node.port, corrected) == [0]
    if state == "running":
        node.spool.store_result("2.25.0", image, model.predict(image), None)
    assert spool.read_result(node.spool.directory, "2.25.0") is None
    expected, stale = (model.predict(encode_dataset(d)).probability for d in (corrected, original))
    assert node.process_images()["2.25.0"]["probability"] == expected != stale


def test_corrected_window_replaces_waiting_image_only_in_same_encoding(node):
    node.spool.add_image("2.25.1", create_windowed_image(1000))
    node.spool.add_image("2.25.1", corrected := create_windowed_image(3000))
    with pytest.raises(spool.DuplicateUidError):
        node.spool.add_image("2.25.1", create_windowed_image(2000, uid.RLELossless))
    assert node.spool.read_waiting_image("2.25.1") == corrected


def test_result_without_display_hash_or_codes_is_read_and_replaced_on_resend(node):
    assert send_datasets(node.port, create_dataset(0)) == [0]
    record = node.process_images()["2.25.0"] | {"reasons": [format_reason(ReasonCode.BORDERLINE)]}
    for name in [
        "source",
        "error_code",
        "reason_codes",
        "warning_codes",
        "input_hash",
        "display_sha256",
    ]:
        del record[name]
    (node.spool.directory / "results/2.25.0.json").write_text(json.dumps(record))
    completed = run_cli(
        "results", "--spool", node.spool.directory, "--format", "csv", in_process=True
    )
    assert (completed.returncode, ",borderline," in completed.stdout) == (0, True)
    assert send_datasets(node.port, create_dataset(0, seed=9), create_dataset(0)) == [0x0111, 0]
    assert node.process_images()["2.25.0"]["display_sha256"]


@pytest.mark.parametrize("payload", [b"", b"\1", b"GET / HTTP/1.0\r\n\r\n"])
def test_health_checks_occupy_no_association(node, payload):
    with contextlib.ExitStack() as stack:
        for _ in range(receiver.MAX_ASSOCIATIONS + 2):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", node.port)))
            client.sendall(payload)
        assert send_datasets(node.port, create_dataset(0)) == [0]
    # pynetdicom's timeout is 30 s.
    wait_until(lambda: not any("Acceptor" in thread.name for thread in threading.enumerate()), 20)


def test_concurrent_associations_are_limited(node):
    entity = AE("PACS")
    entity.add_requested_context(SOP_CLASS)
    count = receiver.MAX_ASSOCIATIONS
    connections = [entity.associate("127.0.0.1", node.port) for _ in range(count + 1)]
    actual = [connection.is_established for connection in connections]
    entity.shutdown()
    assert actual == [True] * count + [False]


def test_failed_images_expire(tmp_path):
    (failed_directory := tmp_path / "bcsdk-spool/failed").mkdir(parents=True)
    for number, age_days in enumerate([8, 6]):
        (path := failed_directory / f"2.25.{number}.dcm").write_bytes(b"image")
        os.utime(path, (0, time.time() - age_days * 86400))
    with start_listener(tmp_path):
        wait_until(lambda: os.listdir(failed_directory) == ["2.25.1.dcm"])


def test_worker_passes_every_result_to_one_drift_monitor(node, monkeypatch):
    model, reason = node.reloader.model, format_reason(ReasonCode.DRIFT)
    monitor = SimpleNamespace(update=lambda results: results.add_reason(0, reason))
    monkeypatch.setattr(model, "create_drift_monitor", mock.Mock(return_value=monitor))
    assert send_datasets(node.port, create_dataset(0), create_dataset(1)) == [0, 0]
    reloader = mock.Mock(model=model, **{"poll_file.side_effect": [None, None, KeyboardInterrupt]})
    with pytest.raises(KeyboardInterrupt):
        worker._run_worker(node.spool, reloader, mock.Mock())
    model.create_drift_monitor.assert_called_once()
    actual = [result["reason_codes"][-1] for result in node.process_images().values()]
    assert actual == ["drift", "drift"]
