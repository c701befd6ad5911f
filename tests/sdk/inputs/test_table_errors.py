"""Errors for unsupported and corrupt table files."""

import gzip
import io
import lzma
import zipfile

import pytest

from bcsdk.errors import InputError
from bcsdk.inputs.tables.containers import iter_tables, wrap_read_errors


def create_zip(name, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(data := io.BytesIO(), "w", method) as archive:
        archive.writestr(name, ",".join(map(str, range(999))))
    return data.getvalue()


LZMA = create_zip("a.csv", zipfile.ZIP_LZMA)
FILES = {
    "an .xls or has a password": b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(504),
    "truncated or corrupt": gzip.compress(b"id\n1\n")[:-6],
    "contains another": gzip.compress(create_zip("a.csv")),
    "not with gzip or zip": lzma.compress(b"id\n1\n"),
    "OpenDocument": create_zip("content.xml"),
    "contains no CSV": create_zip("cases.xlsx"),
    "the zip cannot be read": LZMA[:44] + b"\xff" * 30 + LZMA[74:],
}


@pytest.mark.parametrize("message", FILES)
def test_unreadable_file_reports_cause(tmp_path, message):
    (tmp_path / "table").write_bytes(FILES[message])
    with pytest.raises(InputError, match=message), wrap_read_errors():
        for _, stream in iter_tables(str(tmp_path / "table")):
            stream.read()
