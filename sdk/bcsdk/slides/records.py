"""The results of tiles, as NumPy records."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from bcsdk.reasons import ReasonCode
from bcsdk.types import Array

DAMAGED = -1  # the label of a tile that could not be read or predicted
REASON_BITS = {code.value: 1 << index for index, code in enumerate(ReasonCode)}


def create_record_type(class_count: int, member_count: int) -> np.dtype[np.void]:
    """Return the type of one tile's record."""
    return np.dtype(
        [
            ("row", "<i4"),
            ("column", "<i4"),
            ("label", "<i2"),  # a class index, or DAMAGED
            ("location", "u1"),  # where it was computed; the predictor defines the values
            ("reasons", "<u4"),  # a sum of REASON_BITS
            ("probability", "<f8"),  # of malignancy
            ("probabilities", "<f8", (class_count,)),
            ("members", "<f8", (member_count,)),
        ]
    )


def iter_bands(blocks: Iterable[Array], block_side: int) -> Iterator[Array]:
    """Merge the records of each row of blocks, and sort them by row and column."""
    for _, band in itertools.groupby(
        filter(len, blocks), lambda records: records["row"][0] // block_side
    ):
        records = np.concatenate(list(band))
        yield records[np.lexsort((records["column"], records["row"]))]


def split_rows(records: Array) -> list[Array]:
    """Split sorted records into those of each row."""
    return np.split(records, np.flatnonzero(np.diff(records["row"])) + 1) if len(records) else []
