"""The fast profile at run time: its results, and when it falls back to the exact profile."""

from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import bcsdk
from bcsdk.engines.base import RuntimeOptions
from bcsdk.loading import LoadOptions, load_model
from bcsdk.runtime.early_exit import eligibility
from bcsdk.stages import Network
from bcsdk.stages.outliers import FEATURE_OUTLIER_REASON
from support.bundle_edits import rewrite_bundle, rewrite_fast_profile
from support.cli import run_cli


@pytest.fixture
def edited_path(tmp_path):
    return tmp_path / "edited.bcsdk"


def get_exit_indices(model, cases):
    return model.predict_batch(model.parser.parse_cases(cases)).exit_indices


def load_with_call_log(path, **options):
    """Return the model, and a list to which each stage that runs after loading is appended."""
    calls = []

    def wrap_stage(stage, function):
        return lambda *inputs: calls.append(stage) or function(*inputs)

    model = load_model(path, LoadOptions(profile="fast", **options), wrap_stage=wrap_stage)
    calls.clear()  # of the self-test's calls
    return model, calls


def test_exact_profile_of_optimized_bundle_is_unchanged(fast_bundle, exact_bundle, held_out_images):
    actual = list(bcsdk.load(fast_bundle, profile="exact").predict_many(held_out_images))
    expected = bcsdk.load(exact_bundle).predict_many(held_out_images)
    assert [r.probabilities for r in actual] == [r.probabilities for r in expected]
    assert {result.profile for result in actual} == {"exact"}


def test_results_match_acceptance_test_and_report_members_that_ran(fast_bundle, held_out_images):
    model = bcsdk.load(fast_bundle, threads=2, profile="fast")
    fast = list(model.predict_many(held_out_images))
    exact = list(bcsdk.load(fast_bundle, profile="exact").predict_many(held_out_images))
    assert {result.profile for result in fast} == {"fast"}
    gate = model.manifest.card.training["gate"]
    assert gate["agreeing"] == sum(a.label == b.label for a, b in zip(fast, exact, strict=True))
    assert sum(r.members["heavy"] is None for r in fast) == gate["exits"][0] > len(fast) / 2
    no_exit_indices = np.flatnonzero(np.isnan(get_exit_indices(model, held_out_images)))
    assert len(no_exit_indices) == gate["cases"] - sum(gate["exits"]) > 0
    for index in no_exit_indices:
        assert fast[index].probabilities == exact[index].probabilities
        assert fast[index].members == exact[index].members


def test_outlier_takes_no_exit_and_needs_review(fast_bundle):
    outlier = np.random.default_rng(0).integers(0, [60, 255, 90], (64, 64, 3), np.uint8)
    actual = bcsdk.load(fast_bundle, profile="fast").predict(outlier)
    expected = bcsdk.load(fast_bundle, profile="exact").predict(outlier)
    assert FEATURE_OUTLIER_REASON in expected.reasons
    assert (actual.reasons, actual.members) == (expected.reasons, expected.members)


def test_invalid_cases_fail_as_under_exact(fast_bundle, held_out_images):
    cases = [b"no image", np.full((64, 64, 3), 9, np.uint8), held_out_images[0], "missing.png", {}]
    actual, expected = (
        [result.error for result in bcsdk.load(fast_bundle, profile=profile).predict_many(cases)]
        for profile in ("fast", "exact")
    )
    assert actual == expected
    assert actual.count(None) == 1


def test_fast_runs_only_on_request(fast_bundle, held_out_images, caplog):
    model = bcsdk.load(fast_bundle)
    assert model.manifest.fast.agreement_bound >= 0.97
    assert (model.predict(held_out_images[0]).profile, model.fallback) == ("exact", None)
    assert not caplog.text


def test_fast_of_format_1_bundle_runs_only_on_request():
    path = Path(__file__).parents[2] / "compatibility/released/fast.bcsdk"
    model = bcsdk.load(path)
    assert model.manifest.card.notes[-1].endswith("It is the default.")
    assert model.profile == "exact"
    assert "It is the default" not in run_cli("inspect", path, in_process=True).stdout


@pytest.mark.parametrize("options", [{"rule": "product"}, {"operating_point": "screening"}])
def test_other_rule_or_operating_point_falls_back_with_warning(
    fast_bundle, held_out_images, options, caplog
):
    model = bcsdk.load(fast_bundle, profile="fast", **options)
    assert model.predict(held_out_images[0]).profile == "exact"
    assert "passed its gate for the rule sum" in model.fallback
    assert model.fallback in caplog.text


def test_recalibrated_bundle_falls_back(fast_bundle, edited_path):
    def lower_threshold(manifest):
        decision = manifest.decisions["sum"]
        points = {"standard": replace(decision.operating_points["standard"], threshold=0.4)}
        return replace(manifest, decisions={"sum": replace(decision, operating_points=points)})

    model = bcsdk.load(rewrite_bundle(fast_bundle, edited_path, lower_threshold), profile="fast")
    assert model.profile == "exact"
    assert "has changed" in model.fallback


def test_failed_self_test_falls_back(fast_bundle, held_out_images, edited_path):
    last_exit = bcsdk.load(fast_bundle).manifest.fast.exits[-1]
    shifted = tuple(value + 3 * last_exit.tolerance for value in last_exit.expected)
    rewrite_fast_profile(
        fast_bundle, edited_path, lambda e: replace(e, expected=shifted) if e == last_exit else e
    )
    for _ in range(2):  # a failure must not be cached as a pass
        model = bcsdk.load(edited_path, profile="fast")
        assert "fails its self-test" in model.fallback
        assert model.predict(held_out_images[0]).profile == "exact"
    completed = run_cli("inspect", edited_path, "--check", in_process=True)
    assert completed.returncode == 2
    assert "fails its self-test" in completed.stderr


def test_inspect_check_passes_for_valid_fast_profile(fast_bundle):
    completed = run_cli("inspect", fast_bundle, "--check", in_process=True)
    assert completed.returncode == 0
    assert "exact (the default); fast on request" in completed.stdout


def test_self_test_runs_once_per_cpu_and_engine(fast_bundle, empty_cache, monkeypatch):
    calls = []
    original = eligibility.find_self_test_failure
    monkeypatch.setattr(
        eligibility, "find_self_test_failure", lambda *args: calls.append(1) or original(*args)
    )
    for engine in ("auto", "auto", "onnxruntime"):
        assert bcsdk.load(fast_bundle, engine=engine, profile="fast").profile == "fast"
    assert len(calls) == 2
    monkeypatch.setattr("bcsdk.system.cache._get_installation_info", lambda: "another CPU")
    bcsdk.load(fast_bundle, profile="fast")
    assert len(calls) == 3


def test_disabled_exit_is_never_taken(fast_bundle, held_out_images, edited_path):
    rewrite_fast_profile(fast_bundle, edited_path, lambda e: replace(e, disabled=True))
    model, calls = load_with_call_log(edited_path)
    assert len(model.manifest.fast.exits) > 1
    assert np.isnan(get_exit_indices(model, held_out_images[:20])).all()
    names = {stage.name for stage in calls}
    assert {"light", "heavy"} <= names
    assert "heavy_int8" not in names


def test_error_samples_of_wrong_size_are_rejected(fast_bundle, edited_path):
    rewrite_fast_profile(
        fast_bundle, edited_path, lambda e: replace(e, error_samples=((0.1,) * 7,))
    )
    with pytest.raises(bcsdk.BundleError, match="each estimate and class"):
        bcsdk.load(edited_path, profile="fast")


def test_outlier_score_of_wrong_shape_fails_self_test(fast_bundle, edited_path):
    rewrite_fast_profile(fast_bundle, edited_path, lambda e: replace(e, outlier_score="light"))
    assert "have the shapes" in bcsdk.load(edited_path, profile="fast").fallback


def test_bfloat16_stages_run_once_in_fp32_without_support(
    exact_bundle, run_optimizer, held_out_images, edited_path
):
    if not RuntimeOptions(1).get_bfloat16_options():
        pytest.skip("this CPU has no bfloat16")
    assert run_optimizer(exact_bundle, edited_path, light_bfloat16=2, heavy_bfloat16=9)
    model, calls = load_with_call_log(edited_path, engine="onnxruntime")
    stages = model.manifest.stages
    assert sum(isinstance(stage, Network) and stage.bfloat16 for stage in stages) == 2
    files = {stage.name: stage.files for stage in stages}
    assert files[model.manifest.fast.exits[0].outlier_score] != files["unfamiliar"]
    outlier = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)
    expected = bcsdk.load(exact_bundle).predict(outlier)
    assert model.predict(outlier).probabilities == expected.probabilities
    called_files = [file for stage in calls for file in stage.files]
    assert (called_files.count("light.onnx"), called_files.count("heavy.onnx")) == (1, 1)
    assert np.isnan(get_exit_indices(model, held_out_images[:40])).mean() < 0.2


def test_bench_measures_fast_profile(fast_bundle, held_out_images):
    options = "--json", "--profile=fast", "--duration", "1", "--threads", "1"
    completed = run_cli("bench", fast_bundle, *held_out_images[:4], *options, in_process=True)
    assert completed.returncode == 0
    assert '"fast"' in completed.stdout
