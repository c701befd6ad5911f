import os
from pathlib import Path

import pytest
from hypothesis import settings

import bcsdk  # noqa: F401  (disables usage reporting before any test imports an engine)
import bcsdk_kernels

pytest_plugins = ["support.fast_fixtures", "support.fog_fixtures"]

os.environ.pop("BCSDK_TRUSTED_KEYS", None)  # the developer's keys would reject every test bundle
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that use the `real_data` fixture, so that `-m real_data` selects them."""
    for item in items:
        if "real_data" in item.fixturenames:
            item.add_marker(pytest.mark.real_data)


@pytest.fixture(params=bcsdk_kernels.supported_isas())
def isa(request):
    """Run a test once on each instruction set of this CPU."""
    original_isa = bcsdk_kernels.isa()
    bcsdk_kernels.set_isa(request.param)
    yield request.param
    bcsdk_kernels.set_isa(original_isa)


@pytest.fixture(scope="session")
def real_data():
    """The directory of public data sets that BCSDK_DATA names."""
    if not os.environ.get("BCSDK_DATA"):
        pytest.skip("BCSDK_DATA is not set")
    return Path(os.environ["BCSDK_DATA"])


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep cache entries out of the developer's cache directory."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
