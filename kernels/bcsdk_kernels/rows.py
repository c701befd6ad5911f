"""The runtime's kernels for table rows: parsing, validation and the decision.

They are bound directly, because a Python wrapper would take longer than they do on one row.
`_native.pyi` documents them.
"""

from bcsdk_kernels._native import (
    CELL_ERRORS,
    CELL_INVALID_CODE,
    CELL_MISSING,
    CELL_OUTLIER,
    CELL_TOO_LARGE,
    MAX_MAGNITUDE,
    ROW_EMPTY,
    Classifier,
    RowChecker,
    RowProgram,
    find_invalid_probabilities,
    parse_lines,
)

__all__ = [
    "CELL_ERRORS", "CELL_INVALID_CODE", "CELL_MISSING", "CELL_OUTLIER", "CELL_TOO_LARGE",
    "MAX_MAGNITUDE", "ROW_EMPTY", "Classifier", "RowChecker", "RowProgram",
    "find_invalid_probabilities", "parse_lines",
]  # fmt: skip
