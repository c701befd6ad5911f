"""The patient file: the hashes stay out of the bundle, and the tools find them."""

import json
import shutil
import stat
from pathlib import Path

import pytest

import bcsdk
from bcsdk.bundle.archive import Bundle
from bcsdk_export.bundling.patient_file import read_manifest_with_patients

TRAINED_WARNING = "was trained on the patients of 100 of these"


def get_patient_path(bundle_path):
    return Path(f"{bundle_path}.patients.json")


def read_training_record(bundle_path):
    with Bundle(bundle_path) as bundle:
        return read_manifest_with_patients(bundle).card.training


@pytest.fixture
def copied_bundle(fast_bundle, tmp_path):
    """A copy of `fast_bundle` in a directory without a patient file."""
    return shutil.copy(fast_bundle, tmp_path / "copy.bcsdk")


def test_optimize_moves_hashes_out_of_the_card(exact_bundle, fast_bundle):
    expected = bcsdk.load(exact_bundle).manifest.card.training["patients"]
    with Bundle(fast_bundle) as bundle:
        text = bundle.manifest_bytes.decode()
    private_values = expected["salt"], *expected["trained"], *expected["reserved"]
    assert [value for value in private_values if value in text] == []
    assert stat.S_IMODE(get_patient_path(fast_bundle).stat().st_mode) == 0o600
    assert read_training_record(fast_bundle)["patients"] == expected


def test_file_of_renamed_bundle_is_found(run_evaluate, fast_bundle, copied_bundle, ensemble_data):
    shutil.copy(get_patient_path(fast_bundle), copied_bundle.parent)
    assert TRAINED_WARNING in str(run_evaluate(copied_bundle, ensemble_data)["warnings"])


@pytest.mark.parametrize("content", [None, b"\xff{", b"[]", b'{"other": {}}'])
def test_missing_or_invalid_file_causes_warning(
    run_evaluate, copied_bundle, ensemble_data, content
):
    if content:
        get_patient_path(copied_bundle).write_bytes(content)
    assert "patient file is missing" in str(run_evaluate(copied_bundle, ensemble_data)["warnings"])


def test_edited_list_is_not_used(fast_bundle, copied_bundle, caplog):
    lists = json.loads(get_patient_path(fast_bundle).read_text())
    next(iter(lists.values()))["trained"].pop()
    get_patient_path(copied_bundle).write_text(json.dumps(lists))
    assert "patients" not in read_training_record(copied_bundle)
    assert "copy.bcsdk.patients.json is missing" in caplog.text


def test_recalibration_writes_both_lists_beside_its_output(
    run_evaluate, fast_bundle, ensemble_data, tmp_path
):
    output_path = tmp_path / "site.bcsdk"
    get_patient_path(output_path).touch(0o644)
    run_evaluate(fast_bundle, ensemble_data, "--recalibrate", "-o", output_path)
    with Bundle(output_path) as bundle:
        assert b'"salt"' not in bundle.manifest_bytes
    assert stat.S_IMODE(get_patient_path(output_path).stat().st_mode) == 0o600
    warnings = str(run_evaluate(output_path, ensemble_data)["warnings"])
    assert TRAINED_WARNING in warnings
    assert "was recalibrated on the patients of at least 160" in warnings
