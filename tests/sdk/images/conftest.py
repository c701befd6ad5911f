import pytest


@pytest.fixture(autouse=True)
def assert_no_output(capfd):
    """Fail any test in which a decoder writes to stdout or stderr."""
    yield
    assert capfd.readouterr() == ("", "")
