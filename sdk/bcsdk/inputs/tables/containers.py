"""Opens each table in a text file, a gzip file, a zip archive or a workbook as a text stream."""

import contextlib
import io
import sys
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, TextIO

from bcsdk.errors import ErrorCode, InputError, log_warning

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".data", ".arff")
# The last two are unsupported. They are listed so that a directory scan reports them as errors.
TABLE_SUFFIXES = (*TEXT_SUFFIXES, ".zip", ".xlsx", ".xlsm", ".xls", ".ods")

_ZIP_SIGNATURE = b"PK\3\4"
_GZIP_SIGNATURE = b"\x1f\x8b"
# zipfile has imported lzma, unless Python was built without it.
_LZMA_ERROR: type[Exception] = getattr(sys.modules.get("lzma"), "LZMAError", zlib.error)
_UNSUPPORTED_SIGNATURES = {
    b"\xd0\xcf\x11\xe0": "the workbook is an .xls or has a password; save it as unprotected .xlsx "
    "or CSV",
    b"PAR1\x15": "the file is in the Parquet format; save it as CSV",
    **dict.fromkeys(
        (b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf"),
        "the file is compressed, but not with gzip or zip; decompress it",
    ),
    **dict.fromkeys((_ZIP_SIGNATURE, _GZIP_SIGNATURE), "the archive contains another; extract it"),
}


def iter_tables(path: str) -> Iterator[tuple[str, TextIO]]:
    """Yield the name and stream of a text file, each table in a zip, or each visible sheet."""
    with wrap_read_errors(), open(path, "rb") as file:
        if file.peek(4).startswith(_GZIP_SIGNATURE):
            import gzip

            yield path, _open_text(gzip.GzipFile(fileobj=file))
        elif not file.peek(4).startswith(_ZIP_SIGNATURE):
            yield path, _open_text(file)
        else:
            with zipfile.ZipFile(file) as archive:
                if "xl/workbook.xml" in archive.NameToInfo:
                    from bcsdk.inputs.tables.workbook import iter_sheets

                    yield from iter_sheets(path, archive)
                    return
                for name in _list_table_entries(path, archive):
                    yield f"{path}/{name}", _open_text(archive.open(name), validate_format=False)


@contextlib.contextmanager
def wrap_read_errors() -> Iterator[None]:
    """Convert I/O and decompression errors in the block to InputError."""
    try:
        yield
    except OSError as error:
        code = ErrorCode.FILE_UNREADABLE if error.errno else ErrorCode.CORRUPT_FILE
        raise InputError(str(error.strerror or error), code) from None
    except (zlib.error, EOFError) as error:
        raise InputError(
            f"the compressed data is truncated or corrupt: {error}", ErrorCode.CORRUPT_FILE
        ) from None
    except (zipfile.BadZipFile, _LZMA_ERROR, RuntimeError) as error:
        raise InputError(f"the zip cannot be read: {error}", ErrorCode.CORRUPT_FILE) from None


def _list_table_entries(path: str, archive: zipfile.ZipFile) -> list[str]:
    if "content.xml" in archive.NameToInfo:
        raise InputError(
            "the file is in the OpenDocument format; save it as .xlsx or CSV",
            ErrorCode.UNSUPPORTED_FORMAT,
        )
    visible = [name for name in archive.namelist() if not name.rpartition("/")[2].startswith(".")]
    names = sorted(name for name in visible if name.lower().endswith(TEXT_SUFFIXES))
    if not names:
        raise InputError(
            "the zip contains no CSV or TSV file; extract it, and pass its contents",
            ErrorCode.UNSUPPORTED_FORMAT,
        )
    for name in sorted(set(visible).difference(names)):
        if name.lower().endswith((*TABLE_SUFFIXES, ".gz", ".jsonl")):
            log_warning("%s/%s: skipped, as only text tables are read from a zip", path, name)
    return names


def _open_text(file: Any, validate_format: bool = True) -> TextIO:
    start = file.peek(8)
    for signature, message in _UNSUPPORTED_SIGNATURES.items():
        if validate_format and start.startswith(signature):
            raise InputError(message, ErrorCode.UNSUPPORTED_FORMAT)
    encoding = "utf-8"
    if not start.isascii() or b"\0" in start:
        import json  # deferred for start-up time

        encoding = json.detect_encoding(start[:4])
    # Undecodable bytes matter only in a cell that is used, and are reported for that cell.
    return io.TextIOWrapper(file, encoding, errors="replace")
