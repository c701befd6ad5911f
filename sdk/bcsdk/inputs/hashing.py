"""Hashes the content of cases, so that a resumed run detects those that have changed.

The hashes detect accidental changes, and are not cryptographic: SHA-256 would take several percent
of an image's time, and more than the prediction of a row.
"""

import contextlib
import functools
import hashlib
from dataclasses import replace

import numpy as np

from bcsdk.errors import InputError
from bcsdk.images.reader import open_source
from bcsdk.inputs.batch import CaseBatch
from bcsdk.types import Array

_CHUNK_BYTES = 1 << 18


def add_input_hashes(batch: CaseBatch) -> CaseBatch:
    """Return `batch` with a 64-bit hash of each case's row values, image file and box."""
    if batch.input_hashes is not None or not len(batch):
        return batch
    hashes = np.zeros(len(batch), np.uint64) if batch.table is None else _hash_rows(batch.table)
    compute_checksums = functools.lru_cache(1)(_compute_checksums)  # boxes share a file
    for index, image in batch.images.items():
        description = repr((image.path and compute_checksums(image.path), image.box)).encode()
        hashes[index] ^= np.frombuffer(hashlib.shake_128(description).digest(8), "<u8")[0]
    return replace(batch, input_hashes=hashes.astype(">u8").tobytes().hex(" ", 8).split(" "))


def _hash_rows(table: Array) -> Array:
    """Compute a multilinear hash of 32-bit words. A row of missing values hashes to 0."""
    words = np.ascontiguousarray(table, "<f8").view("<u4")
    multipliers, missing_hash = _get_multipliers(table.shape[1])
    return np.asarray(np.einsum("ij,j->i", words, multipliers) - missing_hash)


@functools.cache
def _get_multipliers(column_count: int) -> tuple[Array, Array]:
    multipliers = np.frombuffer(hashlib.shake_128(b"bcsdk").digest(16 * column_count), "<u8")
    return multipliers, np.full((1, column_count), np.nan, "<f8").view("<u4") @ multipliers


def _compute_checksums(path: str) -> tuple[int, int, int] | None:
    """Return a file's size, CRC-32 and Adler-32, or None if it cannot be read as an image."""
    from isal import isal_zlib

    # A CRC alone is weak for formats that embed CRCs of their own data, as PNG does.
    with contextlib.suppress(InputError, OSError), open_source(path) as file:
        crc = 0
        adler = 1
        while chunk := file.read(_CHUNK_BYTES):
            crc = isal_zlib.crc32(chunk, crc)
            adler = isal_zlib.adler32(chunk, adler)
        return file.tell(), crc, adler
    return None
