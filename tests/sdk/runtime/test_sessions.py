"""Lazy loading, and how a session pool drives a GPU."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bcsdk
from bcsdk.engines import onnxruntime
from bcsdk.engines.base import RuntimeOptions, Session
from bcsdk.system.cache import get_cache_path
from support.bundles import (
    LARGE_BUNDLE_IMAGES,
    assert_large_bundle_predictions,
    compute_large_bundle_probabilities,
    forbid_calls,
    list_cache_entries,
    write_large_bundle,
)


def is_network_loaded(model):
    (session,) = model.executor.sessions.lazy_sessions.values()
    return session.is_loaded


@pytest.mark.parametrize("is_cached", [False, True])
def test_network_loads_lazily_after_bundle_and_cache_are_replaced(large_bundle, is_cached):
    if is_cached:
        bcsdk.load(large_bundle).warm_up()
    # The native engine's first load runs the self-test, which loads the network.
    model = bcsdk.load(large_bundle, engine="auto" if is_cached else "onnxruntime")
    assert not is_network_loaded(model)
    write_large_bundle(large_bundle, seed=1)  # in place, as `cp` writes
    shutil.rmtree(get_cache_path())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_large_bundle_predictions, [model] * 4))
    assert is_network_loaded(model)
    assert_large_bundle_predictions(bcsdk.load(large_bundle), seed=1)


def test_fill_cache_compiles_without_loading(large_bundle, monkeypatch):
    model = bcsdk.load(large_bundle, engine="onnxruntime")
    model.executor.sessions.fill_cache()
    assert len(list_cache_entries()) == 1
    assert not is_network_loaded(model)
    forbid_calls(monkeypatch, "bcsdk.bundle.archive.Bundle.read_file")
    assert_large_bundle_predictions(model)


def test_cuda_session_loads_eagerly_and_runs_one_full_batch_at_a_time(large_bundle, monkeypatch):
    """The CPU substitutes for the GPU here. test_cuda.py uses a real one."""
    batch_sizes = []
    running = threading.Lock()

    def open_session(graph, options, open_cpu_session=onnxruntime.open_session):
        session = open_cpu_session(graph, RuntimeOptions(1))

        def run(batch):
            assert options.device == "cuda" and running.acquire(blocking=False)
            batch_sizes.append(len(batch))
            outputs = session.run(batch)
            running.release()
            return outputs

        return Session(run, session.input_type, session.shape)

    monkeypatch.setattr(onnxruntime, "open_session", open_session)
    model = bcsdk.load(large_bundle, device="cuda", threads=1)
    assert batch_sizes == [32]
    assert model.worker_count == 2
    actual = [result.probability for result in model.predict_many(LARGE_BUNDLE_IMAGES * 20)]
    np.testing.assert_allclose(actual, np.tile(compute_large_bundle_probabilities(), 20), atol=1e-5)
    assert sorted(batch_sizes[1:]) == [12, 32, 32, 32, 32]
    assert list_cache_entries() == []
