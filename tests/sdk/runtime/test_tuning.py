"""`bcsdk tune`, and how later loads use its plan."""

import json
import sys

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

import bcsdk
from bcsdk.engines.base import RuntimeOptions, Session
from bcsdk.engines.tuning_plan import EngineConfig, TuningPlan, load_plan, save_plan
from bcsdk.runtime.tuning import tune_and_save
from support.bundle_edits import rewrite_bundle
from support.bundles import (
    LARGE_BUNDLE_IMAGES,
    assert_large_bundle_predictions,
    forbid_calls,
    list_cache_entries,
)
from support.cli import run_cli

pytestmark = pytest.mark.usefixtures("empty_cache")


def time_first_as_fastest(functions):
    return {key: 2.0**index for index, key in enumerate(functions)}


def time_last_as_fastest(functions):
    return {key: 2.0**-index for index, key in enumerate(functions)}


def test_tune_saves_plan_that_load_uses(large_bundle):
    report = json.loads(run_cli("tune", large_bundle, "--threads=2", "--json").stdout)
    configs = {
        (trial["config"]["engine"], trial["config"]["threads"]) for trial in report["trials"]
    }
    engines = "native", "onnxruntime", "openvino"
    assert configs == {(engine, n) for engine in engines for n in (1, 2)}
    assert report["cases_per_second"].keys() == {"1", "2"}
    model = bcsdk.load(large_bundle, threads=2)
    assert model.options.plan == msgspec.convert(report["plan"], TuningPlan)
    assert model.options.plan.configs.keys() == {"net.onnx"}
    assert model.worker_count == report["plan"]["workers"]
    assert_large_bundle_predictions(model)
    assert bcsdk.load(large_bundle, threads=3).options.plan == TuningPlan()
    assert run_cli("tune", large_bundle, "--forget").returncode == 0
    assert bcsdk.load(large_bundle, threads=2).options.plan == TuningPlan()


def test_tuning_for_onnxruntime_disables_bfloat16_in_later_loads(large_bundle, monkeypatch):
    def request_bfloat16(manifest):
        resize, network = manifest.stages
        return replace(manifest, stages=(resize, replace(network, bfloat16=True)))

    monkeypatch.setattr("bcsdk.engines.base._has_bfloat16", lambda: True)
    path = rewrite_bundle(large_bundle, large_bundle.with_name("bfloat16.bcsdk"), request_bfloat16)
    plan = tune_and_save(path, RuntimeOptions(1, "onnxruntime"), time_first_as_fastest).plan
    assert RuntimeOptions(1).get_bfloat16_options("net.onnx")
    assert not RuntimeOptions(1, plan=plan).get_bfloat16_options("net.onnx")


@pytest.fixture
def planned_digest(large_bundle):
    """The digest of `large_bundle`, with a saved plan that selects OpenVINO on one thread."""
    digest = bcsdk.load(large_bundle, engine="onnxruntime").digest
    save_plan(TuningPlan({"net.onnx": EngineConfig("openvino", 1)}), digest, "cpu", 1)
    assert_large_bundle_predictions(bcsdk.load(large_bundle, threads=1))
    assert [entry.suffix for entry in list_cache_entries()] == [".openvino"]
    return digest


@pytest.mark.parametrize("options", [{"engine": "onnxruntime"}, {"max_memory_mb": 500}])
def test_explicit_engine_or_memory_budget_overrides_plan(
    large_bundle, planned_digest, monkeypatch, options
):
    forbid_calls(monkeypatch, "bcsdk.engines.openvino.open_compiled")
    assert_large_bundle_predictions(bcsdk.load(large_bundle, threads=1, **options))


def test_default_engine_runs_if_planned_engine_is_missing(
    large_bundle, planned_digest, monkeypatch
):
    monkeypatch.setitem(sys.modules, "bcsdk.engines.openvino", None)
    assert_large_bundle_predictions(bcsdk.load(large_bundle, threads=1))


def test_plan_from_another_cpu_is_ignored(planned_digest, monkeypatch):
    monkeypatch.setattr("bcsdk.system.cache._get_installation_info", lambda: "another CPU")
    assert load_plan(planned_digest, "cpu", 1) == TuningPlan()


def test_corrupt_plan_is_ignored(planned_digest):
    (entry,) = list_cache_entries("tuned")
    entry.write_bytes(entry.read_bytes().replace(b"1", b"9"))
    assert load_plan(planned_digest, "cpu", 1) == TuningPlan()


@pytest.mark.parametrize("fault", [None, "always", "on the self-test"])
def test_faster_engine_is_selected_only_if_correct(large_bundle, monkeypatch, fault):
    from bcsdk.engines import openvino

    def open_faulty_session(*arguments, open_compiled=openvino.open_compiled):
        session = open_compiled(*arguments)

        def run(batch):
            is_self_test = np.array_equal(batch[0], LARGE_BUNDLE_IMAGES[0])
            is_wrong = fault == "always" or (fault and is_self_test)
            return [np.float32([[0, 1]])] if is_wrong else session.run(batch)

        return Session(run, session.input_type, session.shape)

    monkeypatch.setattr(openvino, "open_compiled", open_faulty_session)
    report = tune_and_save(large_bundle, RuntimeOptions(1), time_last_as_fastest)
    assert report.plan.configs["net.onnx"].engine == ("onnxruntime" if fault else "openvino")
    assert ("off by" in (report.trials[-1].rejection_reason or "")) == bool(fault)


@pytest.mark.parametrize("timer", [time_first_as_fastest, time_last_as_fastest])
def test_int16_is_kept_only_if_faster(balanced_bundle, fast_int16, timer):
    tune_and_save(balanced_bundle, RuntimeOptions(1, "native"), timer)
    expected = "balanced" if timer is time_first_as_fastest else "exact"
    assert bcsdk.load(balanced_bundle, threads=1).profile == expected


def test_tuning_covers_int8_members(fast_bundle, held_out_images):
    untuned = bcsdk.load(fast_bundle, threads=1, profile="fast")
    expected = [r.label for r in untuned.predict_many(held_out_images)]
    plan = tune_and_save(fast_bundle, RuntimeOptions(1), time_last_as_fastest).plan
    assert any("int8" in key for key in plan.configs)
    model = bcsdk.load(fast_bundle, threads=1, profile="fast")
    assert model.profile == "fast"
    assert [result.label for result in model.predict_many(held_out_images)] == expected


@pytest.mark.parametrize("is_faster", [True, False])
def test_bfloat16_is_kept_only_if_faster(exact_bundle, run_optimizer, tmp_path, is_faster):
    if not RuntimeOptions(1).get_bfloat16_options():
        pytest.skip("this CPU has no bfloat16")
    path = tmp_path / "bfloat16.bcsdk"
    assert run_optimizer(exact_bundle, path, light_bfloat16=2, heavy_bfloat16=9)
    timer = time_first_as_fastest if is_faster else time_last_as_fastest
    tune_and_save(path, RuntimeOptions(1), timer)
    fast, exact = (bcsdk.load(path, threads=1, profile=name) for name in ("fast", "exact"))
    assert fast.profile == "fast"
    assert ("light.onnx in bfloat16" in fast.executor.sessions.lazy_sessions) == is_faster
    assert exact.executor.sessions.lazy_sessions.keys() == {"light.onnx", "heavy.onnx"}
