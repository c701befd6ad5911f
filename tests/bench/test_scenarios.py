import dataclasses
import itertools
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from bcsdk.engines.base import IMAGE_BATCH_SIZES
from bcsdk.inputs import image_validation
from bcsdk.loading import LoadOptions, load_model
from bcsdk_bench.kernels.synthetic_images import create_stained_tissue
from bcsdk_bench.scenarios.latency import measure_single_stream
from bcsdk_bench.scenarios.poisson import generate_arrival_times, measure_poisson_load
from bcsdk_bench.scenarios.stage_profile import StageProfiler
from bcsdk_bench.scenarios.target import open_target
from bcsdk_bench.scenarios.throughput import measure_throughput
from support.bundles import write_image_bundle
from support.tables import WDBC


class FakeClock:
    """Each reading advances the time by a nanosecond, so that a busy-wait terminates."""

    now = 0.0

    def get_time(self):
        self.now += 1e-9
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def simulate_poisson_load(service_seconds, rate, duration_seconds):
    clock = FakeClock()
    timers = {"timer": clock.get_time, "sleep": clock.sleep, "spin_seconds": 0}
    return measure_poisson_load(clock.sleep, [service_seconds], rate, duration_seconds, 1, **timers)


@pytest.fixture
def image_target(tmp_path):
    Image.fromarray(create_stained_tissue(40, 60)).save(tmp_path / "valid.png")
    (tmp_path / "invalid.png").write_text("not an image")
    bundle_path = str(write_image_bundle(tmp_path / "color.bcsdk"))
    with open_target(bundle_path, [str(tmp_path)], LoadOptions(threads=1), 1) as target:
        yield target


def test_workload_skips_invalid_images(image_target):
    (error,) = image_target.workload.errors
    assert "invalid.png" in error
    assert len(image_target.workload.images) == 1


def test_throughput_decodes_image_for_every_case(image_target, monkeypatch):
    read_picture = mock.Mock(wraps=image_validation.read_picture)
    monkeypatch.setattr(image_validation, "read_picture", read_picture)
    monkeypatch.setitem(IMAGE_BATCH_SIZES, "cpu", 32)  # as on a GPU, where images are batched
    measure_throughput(image_target.model, image_target.workload, 0)
    assert read_picture.call_count == 1 + 4  # the first call is the warm-up


def test_stage_profile_includes_image_stages(image_target):
    names = [stage.name for stage in image_target.measure_stages(0)]
    assert names == ["read", "small", "net", "decide"]


def test_stage_profile_attributes_time_to_each_stage():
    clock = FakeClock()
    profiler = StageProfiler(clock.get_time)
    expected = {}

    def add_delay(stage, function):
        expected[stage.name] = len(expected) + 1

        def run_stage(*inputs):
            clock.sleep(expected[stage.name])
            return function(*inputs)

        return profiler.wrap_stage(stage, run_stage)

    model = load_model("wdbc", LoadOptions(threads=1), wrap_stage=add_delay)
    actual = {stage.name: stage.seconds for stage in profiler.measure_stages(model, WDBC.data, 0)}
    assert actual == pytest.approx({"read": 0, **expected, "decide": 0}, abs=1e-6)


def test_stage_profile_loads_no_second_model_under_memory_budget(monkeypatch):
    # The budget would count pytest's own memory.
    monkeypatch.setattr("bcsdk.runtime.sessions.MemoryBudget", lambda _: None)
    with open_target("wdbc", [], LoadOptions(threads=1, max_memory_mb=500), 1) as target:
        monkeypatch.delattr("bcsdk_bench.scenarios.target.load_model")
        names = [stage.name for stage in target.measure_stages(0)]
    assert names == ["read", *(stage.name for stage in target.model.manifest.stages), "decide"]


def test_single_stream_detects_changed_result():
    model = load_model("wdbc", LoadOptions(threads=1))
    counter = itertools.count()

    def predict_inconsistently(case):
        return dataclasses.replace(model.predict(case), probability=next(counter))

    stream = measure_single_stream(predict_inconsistently, WDBC.data[:8], 0.01)
    assert not stream.stability.is_deterministic


def test_single_stream_reports_slowdown_and_slowest_case():
    clock = FakeClock()

    def predict_with_throttling(seconds):
        clock.sleep(seconds * (2 if clock.now > 30 else 1))

    cases = [0.01, 0.01, 0.07]
    latency, stability, case_seconds = measure_single_stream(
        predict_with_throttling, cases, 60, clock.get_time
    )
    assert stability.latency_drift == pytest.approx(1, abs=1e-3)
    first, *_, last = stability.timeline
    assert (first.mean_seconds, last.mean_seconds) == pytest.approx((0.03, 0.06), rel=0.1)
    assert (len(stability.timeline), last.seconds) == pytest.approx((60, 60), abs=0.15)
    assert (latency.mean_seconds, latency.max_seconds) == pytest.approx((0.04, 0.14), rel=0.01)
    assert case_seconds == pytest.approx(np.array(cases) * 4 / 3, rel=0.01)


def test_arrival_intervals_are_exponential():
    intervals = np.diff(generate_arrival_times(50, 100))
    assert len(intervals) == 4999
    assert stats.kstest(intervals, "expon", (0, 1 / 50)).pvalue > 0.01


def test_poisson_latency_matches_queueing_theory():
    rate = 50
    service_seconds = 0.01
    result = simulate_poisson_load(service_seconds, rate, 400)
    utilization = rate * service_seconds
    # The Pollaczek-Khinchine formula for an M/D/1 queue.
    queue_seconds = utilization * service_seconds / (2 * (1 - utilization))
    assert result.latency.mean_seconds == pytest.approx(service_seconds + queue_seconds, rel=0.03)
    assert (result.latency.call_count, result.pending_count) == (20_000, 0)


def test_poisson_overload_stops_and_counts_pending_cases():
    result = simulate_poisson_load(0.4, 1000, 1)
    assert result.pending_count == 1000 - 8
    assert result.latency.p50_seconds == pytest.approx(3.2 - 0.5, abs=0.1)


def test_poisson_workers_process_each_arrival_once():
    processed = []
    result = measure_poisson_load(processed.append, range(100), 1e4, 0.01, 3, grace_seconds=60)
    assert result.pending_count == 0
    assert sorted(processed) == list(range(100))
