import pytest

from support.bundles import write_self_test_bundle
from support.server import start_server


@pytest.fixture(scope="session")
def color_bundle(tmp_path_factory):
    return write_self_test_bundle(tmp_path_factory.mktemp("served") / "color.bcsdk")


@pytest.fixture(scope="module")
def server(color_bundle):
    with start_server("wdbc", color_bundle, threads=2, max_body_mb=1) as client:
        yield client
