"""The declarations of the C library's headers."""

import re
from pathlib import Path

INCLUDE_DIRECTORY = Path(__file__).parents[2] / "kernels/native/include"
SNAPSHOT = "c_api.json"


def read_declarations(path):
    """Return a header's text without comments, and with single spaces."""
    return " ".join(re.sub(r"/\*.*?\*/|//[^\n]*", " ", path.read_text(), flags=re.DOTALL).split())


def test_header_has_released_declarations(snapshot_key, expected):
    actual = read_declarations(INCLUDE_DIRECTORY / snapshot_key)
    assert [declaration for declaration in expected if declaration not in actual] == []
