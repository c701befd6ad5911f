"""Runs `bcsdk listen`, and sends data sets to it on loopback."""

import contextlib
import json
import os
import shutil
import subprocess
import sysconfig

import pytest
from pydicom import uid
from pynetdicom import AE

from bcsdk.listener import spool
from support.bundles import write_release
from support.cli import start_command
from support.images import PATIENT_NAME, encode_dataset, make_dicom_dataset, make_noise
from support.server import wait_until

SOP_CLASS = uid.SecondaryCaptureImageStorage


def create_dataset(number, side=32, seed=None, **attributes):
    pixels = make_noise((side, side, 3), seed=number if seed is None else seed)
    return make_dicom_dataset(
        pixels, **{"SOPClassUID": SOP_CLASS, "SOPInstanceUID": f"2.25.{number}"} | attributes
    )


def write_datasets(directory, *datasets):
    paths = [directory / f"{index}.dcm" for index in range(len(datasets))]
    for path, dataset in zip(paths, datasets, strict=True):
        path.write_bytes(encode_dataset(dataset))
    return paths


def start_storescu(port, *argv, ae_title="PACS"):
    # pynetdicom puts a program of the same name beside Python.
    directories = [path for path in os.get_exec_path() if path != sysconfig.get_path("scripts")]
    if not (program := shutil.which("storescu", path=os.pathsep.join(directories))):
        pytest.skip("DCMTK is not installed")
    command = [program, "-v", "-R", "-aet", ae_title, "127.0.0.1", *map(str, (port, *argv))]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def send_with_storescu(port, *argv, **options):
    """Return the number of acknowledged images."""
    return start_storescu(port, *argv, **options).communicate()[0].count("Store Response (Success)")


def send_datasets(port, *datasets):
    """Return the C-STORE status of each."""
    entity = AE("PACS")
    for context in {(item.SOPClassUID, item.file_meta.TransferSyntaxUID) for item in datasets}:
        entity.add_requested_context(*context)
    association = entity.associate("127.0.0.1", port)
    status_codes = [association.send_c_store(dataset).Status for dataset in datasets]
    association.release()
    return status_codes


@contextlib.contextmanager
def start_listener(directory, *argv, bundle="model.bcsdk"):
    if not (directory / bundle).exists():
        write_release(directory / bundle, "1")
    argv = "listen", bundle, "--allow", "PACS", "--port", 0, "--threads", 1, *argv
    with start_command(
        directory / "log", *argv, ready_pattern=r"port (\d+)\n", cwd=directory
    ) as process:
        process.port = int(process.ready_match[1])
        yield process
    logged_text = "".join((directory / n).read_text() for n in ("log", "bcsdk-spool/audit.jsonl"))
    assert PATIENT_NAME not in logged_text
    assert "2.25." not in logged_text


def wait_for_results(directory):
    """Return the results by UID, once no image is waiting."""
    wait_until(lambda: not spool.list_files(directory / "bcsdk-spool/waiting"))
    paths = (directory / "bcsdk-spool/results").iterdir()
    return {path.stem: json.loads(path.read_text()) for path in paths}
