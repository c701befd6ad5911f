import os

import numpy as np
import pytest

import bcsdk
from bcsdk_bench.measurement.affinity import pin_threads
from bcsdk_bench.measurement.process import measure_process


def test_peak_memory_excludes_parent_process():
    parent_allocation = np.ones(300_000_000, np.uint8)
    small_mb, large_mb = (
        measure_process(["-c", f"b'x' * {size}"]).peak_memory_mb for size in (1, 100_000_000)
    )
    assert small_mb < 50 < parent_allocation.nbytes / 1e6
    assert large_mb - small_mb == pytest.approx(100, abs=10)


def test_measure_process_raises_error_of_failed_process():
    with pytest.raises(bcsdk.Error, match="ZeroDivisionError"):
        measure_process(["-c", "1 / 0"])


def test_pin_threads_uses_last_core_and_restores_affinity():
    allowed_cores = os.sched_getaffinity(0)
    with pin_threads(1):
        assert os.sched_getaffinity(0) == {max(allowed_cores)}
    assert os.sched_getaffinity(0) == allowed_cores
