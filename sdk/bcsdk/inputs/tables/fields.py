"""Decodes one column of an input table from codes, labels or measurements to the model's values."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from msgspec import Struct

from bcsdk.bundle.input_spec import BinnedMeasurement, Column
from bcsdk.errors import ErrorCode, ErrorMessage
from bcsdk.inputs.tables.values import (
    MISSING_TOKENS,
    find_label,
    format_cell,
    is_missing,
    normalize_label,
    normalize_name,
    parse_number,
)
from bcsdk.types import Array
from bcsdk_kernels.rows import RowChecker

# In a field whose numbers are not codes, a label is parsed as its code plus this offset, which is
# far from any measurement.
_LABEL_OFFSET = -(2.0**40)
_BOOLEAN_LABELS = {"false": 0.0, "true": 1.0, "False": 0.0, "True": 1.0}


class TableField(Struct, frozen=True):
    """A numeric column of an input table."""

    index: int  # in the table's header
    name: str
    column_index: int | None  # in the model's columns; None for a box coordinate
    measurement: BinnedMeasurement | None
    category_labels: Mapping[str, float]
    labels_only: bool = False
    allowed: str = "a number"  # the valid values, for messages
    has_internal_codes: bool = False

    @property
    def needs_conversion(self) -> bool:
        """Whether the field's numbers are anything but the column's own values."""
        return self.measurement is not None or self.labels_only

    def parse_cell(self, cell: Any, decimal_mark: str | None) -> float:
        """Return a cell's number or code, or NaN if it is missing. See `parse_number`."""
        if not self.has_internal_codes:
            return parse_number(cell, self.category_labels, decimal_mark, self.allowed)
        text = "" if is_missing(cell) else str(cell)
        if (code := find_label(text, self.category_labels)) is not None:
            return code
        if text.strip().casefold() in MISSING_TOKENS:
            return math.nan
        raise ValueError(f"must be {self.allowed}; got {format_cell(cell)}")


def add_value_error(errors: dict[int, str], row: int, message: str) -> None:
    """Record an invalid cell in `row`, unless the row has already failed."""
    errors.setdefault(row, ErrorMessage(message, ErrorCode.INVALID_VALUE))


def create_field(
    index: int,
    name: str,
    key: str,
    column_index: int,
    column: Column,
    measurement: BinnedMeasurement | None,
) -> TableField:
    """Create the field for the header cell `name`, which stands for the alias `key` of `column`."""
    labels_only = key in map(normalize_name, column.label_aliases)
    offset = _LABEL_OFFSET if measurement or labels_only else 0
    labels = {text: code + offset for text, code in _index_labels(column).items()}
    if not (labels or offset) and set(column.codes) <= {0, 1}:
        labels = _BOOLEAN_LABELS
    allowed = _format_allowed_values(column, measurement, labels_only)
    has_internal_codes = column.has_internal_codes
    return TableField(
        index, name, column_index, measurement, labels, labels_only, allowed, has_internal_codes
    )


def _index_labels(column: Column) -> dict[str, float]:
    """Map each label to its code, and so each normalized label that has only one code."""
    codes: dict[str, set[float]] = {}
    for label, code in column.category_labels.items():
        codes.setdefault(normalize_label(label), set()).add(code)
    unique = {key: matches.pop() for key, matches in codes.items() if key and len(matches) == 1}
    return unique | column.category_labels


def create_row_checker(columns: Iterable[Column], allow_missing: bool) -> RowChecker:
    """Create the kernel that validates rows of `columns`, and finds their outliers."""
    limits = [
        (
            *(column.training_range or (-math.inf, math.inf)),
            column.codes,
            math.nan if column.unknown_code is None else column.unknown_code,
        )
        for column in columns
    ]
    return RowChecker(limits, allow_missing)


def convert_to_codes(field: TableField, column: Column, values: Array) -> Array:
    """Return the code of each label or measurement in `values`, and NaN for any other value."""
    codes = np.where(_is_code(values - _LABEL_OFFSET, column.codes), values - _LABEL_OFFSET, np.nan)
    if measurement := field.measurement:
        in_range = _is_in_range(values, measurement)
        bins = np.searchsorted(measurement.edges, values[in_range], side="right")
        codes[in_range] = np.take(measurement.codes, bins)
    return codes


def decode_cell(field: TableField, column: Column, cell: Any) -> float:
    """Return the number that a program's `cell` stands for. Raise ValueError if there is none."""
    value = field.parse_cell(to_label_if_boolean(cell), None)
    if not field.needs_conversion or math.isnan(value):
        return value
    if math.isnan(code := convert_to_codes(field, column, np.array([value])).item()):
        raise ValueError(f"must be {field.allowed}; got {value:g}")
    return float(code)


def to_label_if_boolean(cell: Any) -> Any:
    """In a coded column True is a label, whose code need not be 1."""
    return str(cell) if isinstance(cell, bool | np.bool_) else cell


def add_code_errors(
    field: TableField,
    column: Column,
    values: Array,
    invalid: Array,
    errors: dict[int, str],
    same_file: bool,
) -> None:
    """Add the rows of the mask `invalid` to `errors`, and with `same_file` the ambiguous ones."""
    if not invalid.any():
        return
    for row in np.flatnonzero(invalid).tolist():
        add_value_error(errors, row, f"{field.name} must be {field.allowed}; got {values[row]:g}")
    if same_file and column.measurement:
        # Some values are valid by coincidence, such as a 9 among ages in years in a coded column.
        ambiguous = _is_code(values, column.codes) | (values == column.unknown_code)
        ambiguous &= _is_in_range(values, column.measurement)
        if invalid.sum() > (~(invalid | ambiguous | np.isnan(values))).sum():
            for row in np.flatnonzero(ambiguous).tolist():
                add_value_error(
                    errors,
                    row,
                    f"{field.name} is ambiguous: {values[row]:g} could be a code or a measurement, "
                    f"as most of the column is not {field.allowed}",
                )


def _format_allowed_values(
    column: Column, measurement: BinnedMeasurement | None, labels_only: bool
) -> str:
    labels = [f"one of {', '.join(column.category_labels)}"] if column.category_labels else []
    if measurement or labels_only:
        forms = [measurement.format_range(), *labels] if measurement else labels
        return f"{' or '.join(forms)} (codes go in the column {column.name})"
    if not column.codes:
        return " or ".join(["a number", *labels])
    hint = column.measurement and f" (measurements go in the column {column.measurement.name})"
    return column.format_allowed_values() + (hint or "")


def _is_code(values: Array, codes: tuple[float, ...]) -> Array:
    matches: Array = (values == np.array(codes, np.float64)[:, None]).any(axis=0)
    return matches


def _is_in_range(values: Array, measurement: BinnedMeasurement) -> Array:
    return (values >= measurement.low) & (values <= measurement.high)
