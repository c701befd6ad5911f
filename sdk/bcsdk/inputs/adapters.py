"""Adapts data frames, series, masked arrays and named tuples to built-in types and arrays.

pandas is optional and slow to import, so its types are recognized by their attributes, here only.
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from bcsdk.errors import ErrorCode, InputError
from bcsdk.types import Array

type CaseRecord = tuple[tuple[Any, ...], Sequence[Any]]  # a header and its cells


def iter_cases(cases: Any) -> Iterable[Any]:
    """Return `cases`, or a data frame's rows as dicts: iterating a frame yields column names."""
    if not hasattr(cases, "itertuples"):
        return cast(Iterable[Any], cases)
    header = list(cases.columns)
    return (dict(zip(header, row, strict=True)) for row in cases.itertuples(index=False))


def to_record(case: Any, is_positional: Callable[[Sequence[str]], bool]) -> CaseRecord | None:
    """Return the header and cells of a mapping, series, named tuple or one-row data frame.

    Return None for other types, and for a named tuple whose field names pass `is_positional`.
    Raise InputError for a data frame that does not have exactly one row.
    """
    if hasattr(case, "itertuples"):
        if len(case) != 1:
            raise InputError(f"a data frame of {len(case)} rows is not one case; use predict_many")
        return tuple(case.columns), next(case.itertuples(index=False))
    if isinstance(case, tuple) and hasattr(case, "_fields"):
        return None if is_positional(case._fields) else (tuple(case._fields), case)
    if isinstance(case, Mapping) or hasattr(case, "items"):
        return tuple(case.keys()), [value for _, value in case.items()]
    return None


def get_frame_header(rows: Any) -> tuple[Any, ...] | None:
    """Return the column names of a data frame, or None for any other type."""
    return tuple(rows.columns) if hasattr(rows, "columns") else None


def to_matrix(rows: Any, frame_indices: Iterable[int]) -> Array:
    """Convert `rows`, or a data frame's columns at `frame_indices`, to a numeric array."""
    try:
        if (header := get_frame_header(rows)) is not None:
            rows = rows[[header[index] for index in frame_indices]]
        elif hasattr(rows, "filled"):  # a masked array, whose mask `asarray` would drop
            rows = np.where(rows.mask, np.nan, rows.data)
        matrix = np.asarray(rows)
        return matrix if matrix.dtype.kind in "fiub" else matrix.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"rows must hold numbers only: {error}", ErrorCode.INVALID_VALUE) from None


def is_null(cell: object) -> bool:
    """Return whether `cell` is None or `pandas.NA`."""
    return cell is None or cell is getattr(sys.modules.get("pandas"), "NA", None)
