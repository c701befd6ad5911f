from pathlib import Path

import pytest
import threadpoolctl
from lightgbm import LGBMClassifier
from sklearn.ensemble import RandomForestClassifier
from xgboost import XGBClassifier

from bcsdk_bench import kernels
from bcsdk_bench.kernels import convolution, macenko
from bcsdk_bench.kernels.benchmark import KernelBenchmark, run_benchmark
from bcsdk_bench.kernels.registry import FAMILIES
from support.tables import WDBC


def test_every_benchmark_module_is_registered():
    paths = Path(kernels.__path__[0]).glob("*.py")
    actual = {path.stem for path in paths if "def create_benchmarks(" in path.read_text()}
    assert actual == set(FAMILIES)


def test_peers_run_with_limited_thread_pools(run_bench, monkeypatch):
    pool_sizes = set()

    def run_peer():
        pool_sizes.update(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
        return 1.5

    benchmark = KernelBenchmark("demo", "one", lambda: 1.0, {"other": run_peer}, target_speedup=2)
    monkeypatch.setattr(macenko, "create_benchmarks", lambda thread_count, with_peers: [benchmark])
    exit_status, report = run_bench("kernels", "macenko", "--peers", "--json")
    assert exit_status == 0 and pool_sizes == {1}
    (result,) = report["kernels"]
    assert (result["peer"], result["error"], result["target"]) == ("other", 0.5, 2)
    assert result["passed"] == (result["ratio"] >= 2)
    assert "fastest peer" in run_bench("kernels", "macenko", "--peers")[1]


@pytest.mark.parametrize(
    ("kernel_seconds", "tolerance_seconds", "expected_passed"),
    [(1.0, 0, True), (1.1, 0, False), (2.1, 0.2, True), (2.3, 0.2, False)],
)
def test_kernel_is_compared_with_fastest_peer(kernel_seconds, tolerance_seconds, expected_passed):
    durations = []

    def create_call(seconds):
        return lambda: durations.append(seconds) or 0

    peer_calls = {"slow": create_call(9.0), "fast": create_call(2.0)}
    benchmark = KernelBenchmark(
        "demo", "one", create_call(kernel_seconds), peer_calls, 2, tolerance_seconds
    )
    result = run_benchmark(benchmark, timer=lambda: sum(durations))
    assert (result.peer, result.passed) == ("fast", expected_passed)
    assert result.speedup == pytest.approx(2.0 / kernel_seconds)


@pytest.mark.parametrize(
    ("library", "model"),
    [
        ("LightGBM", LGBMClassifier(n_estimators=2, n_jobs=1, verbose=-1)),
        ("XGBoost", XGBClassifier(n_estimators=2, n_jobs=1)),
        ("scikit-learn", RandomForestClassifier(2, max_depth=3, random_state=0)),
    ],
)
def test_forest_peers_match_training_library(library, model):
    pytest.importorskip("tl2cgen")
    from bcsdk_bench.kernels.forest_peers import create_peer_calls

    rows = WDBC.data.astype("float32")
    expected = model.fit(rows, WDBC.target).predict_proba(rows[:20])[:, 1]
    calls = create_peer_calls(model, library, rows[:20], 1)
    assert list(calls) == [library, "ONNX Runtime", "TL2cgen"]
    for call in calls.values():
        assert call().reshape(20, -1)[:, -1] == pytest.approx(expected, abs=1e-5)


def test_convolutions_match_onnxruntime_and_report_peak_fraction(run_bench, monkeypatch):
    small_cases = [case._replace(side=7) for case in convolution._CASES if case.channel_count < 100]
    monkeypatch.setattr(convolution, "_CASES", small_cases)
    monkeypatch.setattr(convolution, "measure_peak_rate", lambda int16: 1e9)
    monkeypatch.setattr(
        "bcsdk_bench.kernels.benchmark.time_calls", lambda calls, timer: dict.fromkeys(calls, 1.0)
    )
    results = run_bench("kernels", "convolution", "--peers", "--json")[1]["kernels"]
    assert all(result["peer"] == "ONNX Runtime" and result["error"] < 0.01 for result in results)
    assert results[0]["peak_fraction"] == pytest.approx(8 * 7 * 7 * 64 * 256 / 1e9)
    assert "of peak" in run_bench("kernels", "convolution")[1]
