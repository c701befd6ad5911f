"""The file beside a bundle that holds its patient hashes and their salts.

With a salt, anyone can test whether a record number is listed, so a bundle stores only the SHA-256
of each list. The file maps that checksum to the list. A card of format 1 contains the lists.
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from bcsdk.bundle import Bundle, Manifest
from bcsdk.errors import log_warning
from bcsdk.system.files import atomic_write

PATIENT_FILE_SUFFIX = ".patients.json"
# Keys of `card.training`. Its recalibration record has the last two as well.
RECALIBRATION_KEY = "recalibration"
_LIST_KEY = "patients"
_CHECKSUM_KEY = "patients_sha256"

type _Record = dict[str, Any]


def extract_patient_lists(manifest: Manifest) -> tuple[Manifest, dict[str, Any]]:
    """Return `manifest` with checksums in place of its patient lists, and those lists."""
    lists = {}

    def extract_list(record: _Record) -> None:
        if patients := record.pop(_LIST_KEY, None):
            record[_CHECKSUM_KEY] = checksum = _compute_checksum(patients)
            lists[checksum] = patients

    return _edit_records(manifest, extract_list), lists


def write_patient_file(lists: dict[str, Any], bundle_path: str | os.PathLike[str]) -> None:
    """Write `lists` beside `bundle_path` with mode 600, unless there are none."""
    if lists:
        with atomic_write(os.fspath(bundle_path) + PATIENT_FILE_SUFFIX) as file:
            os.fchmod(file.fileno(), 0o600)
            file.write(msgspec.json.encode(lists))


def read_manifest_with_patients(bundle: Bundle) -> Manifest:
    """Return the bundle's manifest with its patient lists. Warn if one of them is not found."""

    def restore_list(record: _Record) -> None:
        checksum = record.get(_CHECKSUM_KEY)
        if checksum and bundle.path and (patients := _find_list(Path(bundle.path), checksum)):
            record[_LIST_KEY] = patients

    manifest = _edit_records(bundle.manifest, restore_list)
    if is_patient_list_missing(manifest):
        log_warning(
            "warning: %s is missing, unreadable or from another bundle, so the patients that the "
            "bundle was fitted on cannot be recognized; copy that file with the bundle",
            bundle.origin + PATIENT_FILE_SUFFIX,
        )
    return manifest


def is_patient_list_missing(manifest: Manifest) -> bool:
    """Return whether the card refers to a patient list that it does not contain."""
    records = _get_records(manifest.card.training)
    return any(_CHECKSUM_KEY in record and _LIST_KEY not in record for record in records)


def _get_records(training: _Record) -> list[_Record]:
    return [training, training.get(RECALIBRATION_KEY, {})]


def _edit_records(manifest: Manifest, edit_record: Callable[[_Record], None]) -> Manifest:
    """Return a copy of `manifest`, after `edit_record` has changed each record in place."""
    training = dict(manifest.card.training)
    if RECALIBRATION_KEY in training:
        training[RECALIBRATION_KEY] = dict(training[RECALIBRATION_KEY])
    for record in _get_records(training):
        edit_record(record)
    return replace(manifest, card=replace(manifest.card, training=training))


def _find_list(bundle_path: Path, checksum: str) -> Any:
    """Search the bundle's own file, then the others in its directory. Return None if none matches.

    The search finds the file of a renamed or signed copy, and that of a symbolic link's target.
    """
    paths = [Path(f"{bundle_path}{PATIENT_FILE_SUFFIX}")]
    for directory in dict.fromkeys((bundle_path.parent, bundle_path.resolve().parent)):
        paths += directory.glob(f"*{PATIENT_FILE_SUFFIX}")
    for path in filter(os.path.isfile, paths):
        try:
            patients = msgspec.json.decode(path.read_bytes(), type=dict[str, Any]).get(checksum)
        except OSError, ValueError, msgspec.DecodeError:
            continue
        if _compute_checksum(patients) == checksum:
            return patients
    return None


def _compute_checksum(patients: object) -> str:
    return hashlib.sha256(msgspec.json.encode(patients, order="sorted")).hexdigest()
