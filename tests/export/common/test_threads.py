import os

import pytest
from threadpoolctl import threadpool_info

from bcsdk_export.common.threads import get_thread_limit, limit_threads


def get_pool_sizes():
    return {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}


def test_limit_threads_limits_libraries_separately_and_nests():
    with limit_threads(3, library_thread_count=1):
        assert set(get_pool_sizes().values()) == {1}
        with limit_threads(2):
            assert (get_thread_limit(), os.environ["OMP_NUM_THREADS"]) == (2, "2")
        assert (get_thread_limit(), os.environ["OMP_NUM_THREADS"]) == (3, "1")


def test_limit_threads_restores_state_after_error(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    expected = dict(os.environ), get_thread_limit(), get_pool_sizes()
    with pytest.raises(ZeroDivisionError), limit_threads(1):
        raise ZeroDivisionError
    assert (dict(os.environ), get_thread_limit(), get_pool_sizes()) == expected
