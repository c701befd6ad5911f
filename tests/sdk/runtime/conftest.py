import pytest

import bcsdk
from support.bundles import write_large_bundle


@pytest.fixture(scope="module")
def wdbc():
    return bcsdk.load("wdbc")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def large_bundle(tmp_path, empty_cache):
    """A bundle whose network is large enough to be compiled into the cache."""
    return write_large_bundle(tmp_path / "large.bcsdk")
