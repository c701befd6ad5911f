"""The balanced profile at run time: its rechecks, and when it runs."""

import numpy as np
import pytest
from msgspec.structs import replace

import bcsdk
from bcsdk.bundle import BalancedProfile, Bundle, OperatingPoint
from bcsdk.engines import native
from bcsdk.engines.base import RuntimeOptions, Session
from bcsdk.inputs.batch import CaseBatch, ImageReference
from bcsdk.runtime.early_exit.balanced import BalancedRunner
from bcsdk.runtime.pipeline import ExactRunner, Pipeline
from bcsdk.runtime.sessions import SessionPool
from bcsdk.stages import BuildContext, FeatureOutlier, Fuse, Network
from bcsdk.system.memory import MemoryBudgetError
from bcsdk_bench.agreement import measure_agreement
from support.bundle_edits import rewrite_bundle
from support.cli import run_cli
from support.server import start_server

pytestmark = pytest.mark.usefixtures("fast_int16")

MARGIN = 0.02
CASE_COUNT = 4000
NETWORK_NAMES = ("light", "heavy")


def compute_softmax(logits):
    odds = np.exp(logits)
    return odds / odds.sum(axis=1, keepdims=True)


class SimulatedNetworks:
    """Builds networks with random outputs, whose INT16 errors reach 0.6 of MARGIN.

    A case's "image" is its index. `fp32_runs` lists the (network, case) pairs that ran in FP32.
    """

    def __init__(self, class_count):
        rng = np.random.default_rng(0)
        shape = len(NETWORK_NAMES), CASE_COUNT, class_count
        self.logits = rng.normal(0, 1, shape)
        self.errors = rng.uniform(-0.3 * MARGIN, 0.3 * MARGIN, shape)
        self.scores = rng.normal(0, 0.5, (CASE_COUNT, 1))
        self.fp32_runs = []

    def create_builder(self, is_int16):
        def build_stage(stage):
            if isinstance(stage, FeatureOutlier):
                return lambda features: features
            if not isinstance(stage, Network):
                return stage.build(BuildContext(RuntimeOptions(1), bytes))
            index = NETWORK_NAMES.index(stage.name)

            def run_network(cases):
                errors = self.errors[index, cases] if is_int16 else np.zeros((1, 1))
                self.fp32_runs += [] if is_int16 else [(stage.name, case) for case in cases]
                probabilities = compute_softmax(self.logits[index, cases] + errors)
                return probabilities, self.scores[cases] + errors[:, :1]

            return run_network

        return build_stage


@pytest.fixture(scope="module")
def simulated_manifest(exact_bundle):
    """Two networks with a review for their spread, and an outlier score from the first."""
    with Bundle(exact_bundle) as bundle:
        manifest = bundle.manifest
    resize, *networks = manifest.stages[:3]
    decision = replace(
        manifest.decisions["sum"], probabilities="fused", max_spread=0.2, flags={"score": "outlier"}
    )
    margins = {"light": {"light": MARGIN, "score": MARGIN}, "heavy": {"heavy": MARGIN}}
    return replace(
        manifest,
        stages=(
            resize,
            *(replace(n, outputs=(n.name, f"{n.name}_features")) for n in networks),
            FeatureOutlier(inputs=("light_features",), outputs=("score",), file=""),
            Fuse(inputs=NETWORK_NAMES, outputs=("fused",), rule="sum"),
        ),
        decisions={"fused": decision},
        balanced=BalancedProfile(margins=margins),
    )


def simulate_profiles(manifest, networks, operating_point=None):
    """Return the balanced results, the FP32 runs that they needed, and the exact results."""
    images = {i: ImageReference.from_prepared({"small": i}) for i in range(CASE_COUNT)}
    batch = CaseBatch([None] * CASE_COUNT, images=images)
    exact_runner = ExactRunner(manifest, networks.create_builder(False), None, operating_point)
    runner = BalancedRunner(exact_runner, networks.create_builder(True))
    results = Pipeline(runner).predict_batch(batch)
    return results, [*networks.fp32_runs], Pipeline(exact_runner).predict_batch(batch)


def assert_promise_holds(actual, expected):
    assert actual.labels.tolist() == expected.labels.tolist()
    assert actual.reasons == expected.reasons
    np.testing.assert_allclose(
        actual.malignant_probabilities, expected.malignant_probabilities, atol=0.01
    )


@pytest.mark.parametrize("operating_point", ["standard", "screening"])
@pytest.mark.parametrize("rule", ["sum", "product", "majority"])
@pytest.mark.parametrize("classes", [("benign", "malignant"), ("a", "b", "c", "malignant", "d")])
def test_errors_within_margins_change_no_result(simulated_manifest, classes, rule, operating_point):
    *stages, fusion = simulated_manifest.stages
    manifest = replace(
        simulated_manifest,
        classes=classes,
        malignant=classes[len(classes) // 2 + len(classes) % 2 :],
        stages=(*stages, replace(fusion, rule=rule)),
    )
    networks = SimulatedNetworks(len(classes))
    actual, fp32_runs, expected = simulate_profiles(manifest, networks, operating_point)
    assert_promise_holds(actual, expected)
    rechecked = sorted({case for _, case in fp32_runs})
    assert np.flatnonzero(np.isnan(actual.exit_indices)).tolist() == rechecked
    assert 0 < len(rechecked) < 0.2 * CASE_COUNT
    assert len(rechecked) < len(set(fp32_runs)) == len(fp32_runs) < 2 * len(rechecked)


def test_lone_images_get_the_rechecks_of_a_batch(simulated_manifest):
    """They take a shortcut where the decision reads one network."""
    calibration = Fuse(inputs=("light",), outputs=("single",), rule="logistic", weights=(1.5,))
    decision = replace(
        simulated_manifest.get_decision(), probabilities="single", members={}, max_spread=None
    )
    manifest = replace(
        simulated_manifest,
        stages=(*simulated_manifest.stages, calibration),
        decisions={"single": decision},
    )
    networks = SimulatedNetworks(2)
    expected_runs = simulate_profiles(manifest, networks)[1]
    networks.fp32_runs = []
    exact_runner = ExactRunner(manifest, networks.create_builder(False))
    pipeline = Pipeline(BalancedRunner(exact_runner, networks.create_builder(True)))
    for index in range(CASE_COUNT):
        image = ImageReference.from_prepared({"small": index})
        pipeline.predict_batch(CaseBatch([None], images={0: image}))
    assert networks.fp32_runs == expected_runs != []


def test_simulated_errors_change_results_without_margins(simulated_manifest):
    margins = {"light": {"light": 1e-9, "score": 1e-9}, "heavy": {"heavy": 1e-9}}
    manifest = replace(simulated_manifest, balanced=BalancedProfile(margins=margins))
    actual, _, expected = simulate_profiles(manifest, SimulatedNetworks(2))
    assert actual.reasons != expected.reasons
    assert actual.labels.tolist() != expected.labels.tolist()


def test_steep_calibration_is_rechecked_far_from_thresholds(simulated_manifest):
    calibration = Fuse(inputs=("fused",), outputs=("steep",), rule="logistic", weights=(30.0,))
    decision = replace(
        simulated_manifest.get_decision(),
        probabilities="steep",
        operating_points={"standard": OperatingPoint(0.001, (0.001, 0.001))},
    )
    manifest = replace(
        simulated_manifest,
        stages=(*simulated_manifest.stages, calibration),
        decisions={"steep": decision},
    )
    actual, _, expected = simulate_profiles(manifest, SimulatedNetworks(2))
    assert_promise_holds(actual, expected)


def test_nan_output_is_rechecked(simulated_manifest):
    networks = SimulatedNetworks(2)
    networks.errors[1, 7] = np.nan
    actual, fp32_runs, expected = simulate_profiles(simulated_manifest, networks)
    assert ("heavy", 7) in fp32_runs
    assert_promise_holds(actual, expected)


def test_network_with_unbounded_path_to_decision_is_rejected(simulated_manifest):
    balanced = BalancedProfile(margins={"light": {"light": MARGIN}})
    with pytest.raises(bcsdk.BundleError, match="lacks a margin for light"):
        simulate_profiles(replace(simulated_manifest, balanced=balanced), SimulatedNetworks(2))


@pytest.mark.parametrize("rule", ["sum", "product"])
def test_default_profile_agrees_with_exact(balanced_bundle, held_out_images, rule):
    model = bcsdk.load(balanced_bundle, threads=1, rule=rule)
    assert (model.profile, model.fallback) == ("balanced", None)
    assert model.predict(held_out_images[0]).profile == "balanced"
    agreement = measure_agreement(model, [model.parser.parse_cases(held_out_images)])
    assert agreement.case_count == len(held_out_images) > 4 * agreement.recheck_count
    assert (agreement.label_mismatch_count, agreement.review_mismatch_count) == (0, 0)
    assert 0 < agreement.max_probability_difference < 0.01


def edit_balanced_profile(source_path, directory, **changes):
    return rewrite_bundle(
        source_path,
        directory / "edited.bcsdk",
        lambda manifest: replace(manifest, balanced=replace(manifest.balanced, **changes)),
    )


@pytest.mark.parametrize("cause", ["cpu", "rechecks"])
def test_slower_profile_runs_only_on_request(balanced_bundle, tmp_path, monkeypatch, cause):
    fraction = 0.5 if cause == "rechecks" else 0.0
    path = edit_balanced_profile(balanced_bundle, tmp_path, recheck_fraction=fraction)
    monkeypatch.setattr("bcsdk_kernels.network.has_fast_int16", lambda: cause != "cpu")
    model = bcsdk.load(path)
    assert (model.profile, model.fallback) == ("exact", None)
    assert bcsdk.load(path, profile="balanced").profile == "balanced"
    assert "exact (the default); balanced on" in run_cli("inspect", path, in_process=True).stdout


def test_other_engine_runs_exact(balanced_bundle):
    assert bcsdk.load(balanced_bundle, engine="onnxruntime").fallback is None
    model = bcsdk.load(balanced_bundle, engine="onnxruntime", profile="balanced")
    assert model.profile == "exact"
    assert "needs the native engine" in model.fallback


def test_fast_profile_runs_on_top_of_balanced(
    exact_bundle, run_optimizer, held_out_images, tmp_path
):
    path = tmp_path / "fast.bcsdk"
    assert run_optimizer(exact_bundle, path, balanced=True)
    model = bcsdk.load(path, threads=1, profile="fast")
    assert model.profile == "fast"
    assert "light.onnx in INT16" in model.executor.sessions.lazy_sessions
    batch = model.parser.parse_cases(held_out_images)
    actual = model.predict_batch(batch)
    expected = bcsdk.load(path, threads=1).predict_batch(batch)
    indices = np.flatnonzero(np.isnan(actual.exit_indices))
    assert 0 < len(indices) < len(batch)
    assert actual.probabilities[indices].tolist() == expected.probabilities[indices].tolist()
    assert bcsdk.load(path, profile="fast", rule="product").profile == "balanced"


def test_missing_profile_is_an_error(exact_bundle):
    with pytest.raises(bcsdk.UsageError, match="no balanced profile"):
        bcsdk.load(exact_bundle, profile="balanced")


def test_device_with_larger_int16_error_runs_exact(balanced_bundle, empty_cache, monkeypatch):
    def open_faulty_session(buffer, options, open_compiled=native.open_compiled):
        session = open_compiled(buffer, options)
        factors = np.float32([1, 2 if options.int16 else 1])
        return Session(lambda batch: [session.run(batch)[0] * factors], np.uint8, session.shape)

    monkeypatch.setattr(native, "open_compiled", open_faulty_session)
    model = bcsdk.load(balanced_bundle)
    assert model.profile == "exact"
    assert "balanced fails its self-test on this device" in model.fallback
    assert run_cli("inspect", balanced_bundle, "--check", in_process=True).returncode == 2


def test_fp32_network_is_not_loaded_until_needed(large_bundle):
    path = rewrite_bundle(
        large_bundle,
        large_bundle.with_name("balanced.bcsdk"),
        lambda manifest: replace(manifest, balanced=BalancedProfile(margins={"net": {"net": 0.1}})),
    )
    bcsdk.load(path)  # runs the self-tests
    model = bcsdk.load(path)
    model.warm_up()
    sessions = model.executor.sessions.lazy_sessions
    assert {key: session.is_loaded for key, session in sessions.items()} == {
        "net.onnx": False,
        "net.onnx in INT16": True,
    }


@pytest.mark.parametrize(
    ("server_profile", "node_profile", "expected"),
    [(None, None, "balanced"), (None, "exact", "exact"), ("exact", "balanced", "exact")],
)
def test_server_keeps_promise_of_requested_profile(
    balanced_bundle, held_out_images, server_profile, node_profile, expected
):
    with start_server(balanced_bundle, profile=server_profile) as client:
        model = bcsdk.load(balanced_bundle, cloud=client.url, profile=node_profile)
        result = model.predict(held_out_images[0])
    local_result = bcsdk.load(balanced_bundle, profile=expected).predict(held_out_images[0])
    assert (result.judged, result.profile) == ("cloud", expected)
    assert result.probabilities == local_result.probabilities


def test_budget_too_small_for_both_precisions_runs_exact(balanced_bundle, monkeypatch):
    def apply_budget(sessions, apply_memory_budget=SessionPool.apply_memory_budget):
        if len(sessions.lazy_sessions) > len(NETWORK_NAMES):
            raise MemoryBudgetError("too small")
        apply_memory_budget(sessions)

    assert bcsdk.load(balanced_bundle, max_memory_mb=500).profile == "balanced"
    monkeypatch.setattr(SessionPool, "apply_memory_budget", apply_budget)
    assert "memory budget" in bcsdk.load(balanced_bundle, max_memory_mb=500).fallback
    with pytest.raises(bcsdk.UsageError, match="too small"):
        bcsdk.load(balanced_bundle, max_memory_mb=500, profile="balanced")
