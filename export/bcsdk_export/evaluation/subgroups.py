"""Assignment of cases to subgroups by the values of a column."""

import contextlib
import unicodedata
from collections.abc import Sequence

import numpy as np

from bcsdk.errors import UsageError
from bcsdk.inputs.tables.values import MISSING_TOKENS, detect_decimal_mark, parse_number

MAX_SUBGROUP_COUNT = 100

_MAX_DISTINCT_NUMBERS = 15
_MISSING_SUBGROUP = "(missing)"
_MISSING_CELLS = MISSING_TOKENS - {"none"}  # "none" is a value in a column such as calcifications


def assign_subgroups(column: str, cells: Sequence[str]) -> list[str]:
    """Return the subgroup of each case. A column of many distinct numbers is cut into quartiles."""
    names = {cell: _to_subgroup_name(cell) for cell in set(cells)}
    present_cells = sorted(cell for cell in names if cell.casefold() not in MISSING_TOKENS)
    decimal_mark = detect_decimal_mark(present_cells)
    numbers = {}
    for cell in present_cells:
        with contextlib.suppress(ValueError):  # a cell such as ">89" stays its own subgroup
            numbers[cell] = parse_number(cell, {}, decimal_mark)
    if len(numbers) > _MAX_DISTINCT_NUMBERS:
        values = np.array([numbers[cell] for cell in cells if cell in numbers])
        edges = np.quantile(values, [0.25, 0.5, 0.75], method="lower")
        quartiles = edges.searchsorted(values)
        ranges = {
            quartile: "{:g} to {:g}".format(*np.sort(values[quartiles == quartile])[[0, -1]])
            for quartile in np.unique(quartiles)
        }
        indices = edges.searchsorted(list(numbers.values()))
        names |= {cell: ranges[index] for cell, index in zip(numbers, indices, strict=True)}
    if (count := len(set(names.values()))) > MAX_SUBGROUP_COUNT:
        raise UsageError(
            f"--by takes a numeric column, or one with at most {MAX_SUBGROUP_COUNT} distinct "
            f"values; {column} has {count:,}. Add a column that groups them"
        )
    return [names[cell] for cell in cells]


def _to_subgroup_name(cell: str) -> str:
    """Normalize Unicode and whitespace, so that cells that look equal form one subgroup."""
    if cell.casefold() in _MISSING_CELLS:
        return _MISSING_SUBGROUP
    return " ".join(unicodedata.normalize("NFC", cell).split())
