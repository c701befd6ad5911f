"""Compiled models against `bcsdk infer`: natively, under the sanitizers, and on aarch64."""

import json
from pathlib import Path

import pytest

import bcsdk
from support.cli import run_cli
from support.compiled import EMULATORS, assert_same_results, build_project, run_predict


def run_infer(project, *options):
    arguments = project.bundle_path, project.cases_path, "--format", "jsonl", "--threads", 1
    lines = run_cli("infer", *arguments, *options, in_process=True).stdout.splitlines()
    return [bcsdk.Result(**json.loads(line)) for line in lines]


def get_codes(results):
    return {code for result in results for code in (*result.reason_codes, result.error_code)}


EXPECTED_CODES = {
    "wdbc": {"borderline", "value_outlier", "invalid_value"},
    "histology": {
        *(
            "no_image",
            "value_outlier",
            "stain_outlier",
            "feature_outlier",
            "drift",
            "other",
            "borderline",
        ),
        *("invalid_value", "invalid_box", "missing_input", "unsuitable_image", "blank_image"),
    },
    "mammography": {"members_disagree", "size_outlier", "unsuitable_image", "blank_image"},
    "opencv": {"unsuitable_image"},
}


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((name, target) for name in ("wdbc", "histology", "mammography") for target in EMULATORS),
        ("opencv", "native"),
    ],
)
def test_exact_profile_matches_infer(get_project, tmp_path, name, target):
    if name == "opencv" and not any(Path("/usr/include").glob("opencv*/opencv2/imgproc.hpp")):
        pytest.skip("needs libopencv-imgproc-dev")
    project = get_project(name)
    build_directory = build_project(project.directory, tmp_path / "build", target)
    completed = run_predict(build_directory, "--self-test", project.cases_path, target=target)
    assert "The self-test passed" in completed.stderr
    assert completed.returncode == 1  # some cases are invalid
    expected = run_infer(project, "--engine", "onnxruntime", "--profile", "exact")
    assert get_codes(expected) >= EXPECTED_CODES[name]
    assert_same_results(completed.results, expected)


@pytest.mark.parametrize("target", EMULATORS)
def test_balanced_profile_rechecks_cases_that_python_does(get_project, tmp_path, target):
    project = get_project("histology", "balanced")
    build_directory = build_project(project.directory, tmp_path / "build", target)
    results = run_predict(build_directory, "--self-test", project.cases_path, target=target).results
    exact = run_infer(project, "--engine", "native", "--profile", "exact")
    assert_same_results(results, exact, tolerance=0.01)
    assert {result["profile"] for result in results if result["status"] == "ok"} == {"balanced"}
    if target == "native":  # the same instruction set as Python, so only INT16 changes a bit

        def find_rechecks(probabilities):
            return [
                abs(probability - result.probability) < 1e-12
                for probability, result in zip(probabilities, exact, strict=True)
                if result.status == "ok" and result.members["biopsy"] is not None
            ]

        balanced = run_infer(project, "--engine", "native", "--profile", "balanced")
        rechecks = find_rechecks([result["probability"] for result in results])
        assert rechecks == find_rechecks([result.probability for result in balanced])
        assert any(rechecks) and not all(rechecks)
