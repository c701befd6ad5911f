"""Maps a table's header to a bundle's columns, and validates the values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bcsdk.bundle.input_spec import BinnedMeasurement, Column, InputSpec
from bcsdk.errors import ErrorCode, InputError, UsageError
from bcsdk.inputs.tables.fields import (
    TableField,
    add_code_errors,
    add_value_error,
    convert_to_codes,
    create_field,
    create_row_checker,
)
from bcsdk.inputs.tables.spellings import respell_wdbc_keys
from bcsdk.inputs.tables.values import format_cell, normalize_name
from bcsdk.types import Array, Box
from bcsdk_kernels.rows import CELL_ERRORS, CELL_INVALID_CODE, CELL_MISSING, CELL_TOO_LARGE

# In order of precedence, for a table that has several.
ID_NAMES = ("id", "case_id", "id_number", "sample_id", "case", "sample", "patient_id")
IMAGE_NAMES = (
    *("image", "path", "image_path", "file", "filename", "file_path"),
    *("image_file", "image_name", "img"),
)
RENAME_ADVICE = "rename them, or map them with --column NAME=HEADER"

_BOX_KEYS = ("x", "y", "width", "height", "xmin", "ymin", "xmax", "ymax")
_MIN_SIMILARITY = 0.8  # difflib's ratio: "densty" matches "density", but "stage" not "age"


class ColumnAliases:
    """All column names that a bundle recognizes.

    A role is a text column, such as "id" or "image". `extra_roles` adds roles, such as a label,
    with their accepted names. A table file must have a column for each of `required_roles`.
    `column_headers` pairs the name of a column or role with the header that a table has for it.

    Attributes:
        numeric_columns: Normalized name -> index in `columns`, and the measurement if the name is
            a measurement's.
        spellings: Normalized input name -> its spelling in the manifest.
    """

    def __init__(
        self,
        input_spec: InputSpec,
        extra_roles: Mapping[str, Sequence[str]] | None = None,
        required_roles: Sequence[str] = (),
        column_headers: Sequence[tuple[str, str]] = (),
    ) -> None:
        self.input_spec = input_spec
        self.required_roles = required_roles
        image_roles = {"image": IMAGE_NAMES, "roi": ("roi",)} if input_spec.image else {}
        self.roles = {"id": ID_NAMES, **image_roles, **(extra_roles or {})}
        self.columns = input_spec.table.columns if input_spec.table else ()
        self.numeric_columns: dict[str, tuple[int, BinnedMeasurement | None]] = {}
        self.spellings = {normalize_name(name): name for name in self.roles.get("image", ())[:1]}
        for index, column in enumerate(self.columns):
            aliases: dict[str, BinnedMeasurement | None] = dict.fromkeys(
                (column.name, *column.aliases, *column.label_aliases)
            )
            if measurement := column.measurement:
                aliases |= dict.fromkeys((measurement.name, *measurement.aliases), measurement)
            for name, measurement in aliases.items():
                self.numeric_columns[normalize_name(name)] = index, measurement
                self.spellings[normalize_name(name)] = name
        self._input_keys = {
            *self.numeric_columns,
            *map(normalize_name, self.roles.get("image", ())),
        }
        self._role_keys = {normalize_name(name) for names in self.roles.values() for name in names}
        self.column_headers = column_headers
        self._mapped_keys: dict[str, str] = {}  # a header's key -> the key of its name
        for name, header in column_headers:
            self._map_header(name, header)

    def _map_header(self, name: str, header: str) -> None:
        key = normalize_name(name)
        roles = (role for role, names in self.roles.items() if key in map(normalize_name, names))
        role = key if key in self.roles else next(roles, None)
        if key not in self.numeric_columns:
            if role:
                key = normalize_name(self.roles[role][0])
            elif not (self.input_spec.image and key in _BOX_KEYS):
                names = [*self.roles, *(column.name for column in self.columns)]
                raise UsageError(
                    f"--column {name}={header}: NAME must be one of {format_names(names)}; "
                    f"got {name!r}"
                )
        targets = map(self._get_target, self._mapped_keys.values())
        if _get_header_key(header) in self._mapped_keys or self._get_target(key) in targets:
            raise UsageError(f"--column {name}={header}: give each NAME and each HEADER once")
        self._mapped_keys[_get_header_key(header)] = key

    def _get_target(self, key: str) -> object:
        """Return a value that is equal for all aliases of a column."""
        return self.numeric_columns.get(key, key)

    def resolve_keys(self, header: Sequence[object]) -> list[str]:
        """Return the normalized name that each cell of `header` stands for."""
        keys = [normalize_name(name) for name in header]
        table = self.input_spec.table
        known_count = sum(key in self.numeric_columns for key in keys)
        if table and table.headerless_layouts and known_count < len(self.columns):  # WDBC's columns
            keys = [
                new if key not in self.numeric_columns and new in self.numeric_columns else key
                for key, new in zip(keys, respell_wdbc_keys(keys), strict=True)
            ]
        if not self._mapped_keys:
            return keys
        mapped = [self._mapped_keys.get(_get_header_key(name)) for name in header]
        replaced = {self._get_target(key) for key in mapped if key}
        return [
            new or ("" if self._get_target(key) in replaced else key)
            for key, new in zip(keys, mapped, strict=True)
        ]

    def validate_mapped_headers(self, header: Sequence[str]) -> None:
        """Raise InputError if `header` has neither side of a pair in `column_headers`."""
        targets = set(map(self._get_target, self.resolve_keys(header)))
        for name, text in self.column_headers:
            if self._get_target(self._mapped_keys[_get_header_key(text)]) not in targets:
                raise InputError(
                    f"--column {name}={text}: the table has no column {text!r}; its columns are "
                    f"{format_names([*map(format_cell, header)])}",
                    ErrorCode.INVALID_TABLE,
                )

    def count_matches(self, header: Sequence[str]) -> int:
        """Return the number of known names in `header`, or 0 if none of them is an input."""
        keys = set(self.resolve_keys(header))
        return len(keys & (self._input_keys | self._role_keys)) if keys & self._input_keys else 0

    def format_expected_columns(self) -> str:
        """Format the input columns for a message."""
        return format_names([*self.roles.get("image", ())[:1], *(c.name for c in self.columns)])


class ColumnBinding:
    """A header, resolved. Raises InputError if a column is missing, duplicated or misspelled.

    Attributes:
        fields: The header's numeric columns: the model's inputs, followed by a box's, if any.
        role_indices: Role -> index in the header.
        is_numeric: Whether all columns are present and need only reordering, without decoding.
        has_internal_codes: Whether any field takes labels only, so that no number is a value as is.
    """

    def __init__(self, aliases: ColumnAliases, header: Sequence[object]) -> None:
        self.aliases = aliases
        columns = aliases.columns
        self._table_spec = aliases.input_spec.table
        keys = aliases.resolve_keys(header)
        bound_indices: dict[object, int] = {}

        def bind_once(target: object, index: int) -> None:
            if (first := bound_indices.setdefault(target, index)) != index:
                raise InputError(
                    f"the columns {header[first]!r} and {header[index]!r} mean the same; keep one",
                    ErrorCode.INVALID_TABLE,
                )

        self.fields: list[TableField] = []
        for index, key in enumerate(keys):
            if key in aliases.numeric_columns:
                column, measurement = aliases.numeric_columns[key]
                bind_once((column, bool(measurement)), index)
                name = str(header[index]).strip()
                field = create_field(index, name, key, column, columns[column], measurement)
                self.fields.append(field)
        self._input_count = len(self.fields)
        self._column_indices = [field.column_index or 0 for field in self.fields]
        allow_missing = self._table_spec is not None and self._table_spec.allow_missing
        self._checker = create_row_checker(
            (
                Column(name=field.name) if field.needs_conversion else columns[index]
                for field, index in zip(self.fields, self._column_indices, strict=True)
            ),
            allow_missing,
        )

        self.role_indices: dict[str, int] = {}
        for role, names in aliases.roles.items():
            if match := next((key for key in map(normalize_name, names) if key in keys), None):
                for index in (i for i, key in enumerate(keys) if key == match):
                    bind_once(role, index)
                    self.role_indices[role] = index

        box_indices: list[int] = []
        self._has_corners = False
        if "image" in self.role_indices:
            from bcsdk.inputs.tables.boxes import find_box_columns  # deferred for start-up time

            other_keys = ["" if key in aliases.numeric_columns else key for key in keys]
            box_indices, self._has_corners = find_box_columns(other_keys)
        self.fields += [TableField(i, str(header[i]).strip(), None, None, {}) for i in box_indices]
        self.has_box = bool(box_indices) or "roi" in self.role_indices

        present = {field.column_index for field in self.fields}
        self.missing_columns = [column.name for i, column in enumerate(columns) if i not in present]
        used = {*self.role_indices.values(), *(field.index for field in self.fields)}
        self.unknown_columns = [name for index, name in enumerate(header) if index not in used]
        if self.missing_columns and not allow_missing:
            message = f"missing columns: {format_names(self.missing_columns)}"
            if unmatched := [format_cell(name) for name in self.unknown_columns if name != ""]:
                message += f"; unmatched columns: {format_names(unmatched)}; {RENAME_ADVICE}"
            raise InputError(message, ErrorCode.INVALID_TABLE)
        if self.unknown_columns and allow_missing:
            provided = {key for key, (i, _) in aliases.numeric_columns.items() if i in present}
            absent = sorted(aliases.spellings.keys() - provided - self.role_indices.keys())
            _reject_misspellings(self.unknown_columns, {k: aliases.spellings[k] for k in absent})
        self.has_internal_codes = any(field.has_internal_codes for field in self.fields)
        self.is_numeric = not (
            self.missing_columns or any(column.codes or column.measurement for column in columns)
        )
        self._needs_conversion = any(field.needs_conversion for field in self.fields)

    def decode_table(
        self, numbers: Array, errors: dict[int, str], same_file: bool = False
    ) -> Array | None:
        """Convert the fields' `numbers` to the model's columns, and add invalid rows to `errors`.

        With `same_file`, the rows are assumed to share their units, which exposes ambiguous codes.
        """
        if self._table_spec is None:
            return None
        values = numbers[:, : self._input_count]
        decoded, statuses, row_statuses = self._checker.check_rows(values, not self.is_numeric)
        has_errors = np.bitwise_or.reduce(row_statuses) & CELL_ERRORS
        if has_errors:
            for row, index in np.argwhere(statuses & (CELL_MISSING | CELL_TOO_LARGE)).tolist():
                is_missing = statuses[row, index] == CELL_MISSING
                cause = "is missing" if is_missing else f"is too large: {values[row, index]:g}"
                add_value_error(errors, row, f"{self.fields[index].name} {cause}")
        if not self.is_numeric and (has_errors or self.missing_columns or self._needs_conversion):
            return self._merge_fields(values, decoded, statuses, errors, same_file)
        is_ordered = self._column_indices == sorted(self._column_indices)
        return decoded if is_ordered else decoded.take(np.argsort(self._column_indices), 1)

    def _merge_fields(
        self,
        values: Array,
        decoded: Array,
        statuses: Array,
        errors: dict[int, str],
        same_file: bool,
    ) -> Array:
        """Build the table one field at a time, given the checker's outputs for `values`."""
        table = np.full((len(values), len(self.aliases.columns)), np.nan)
        first_names: dict[int, str] = {}  # a column can have two fields: a code and a measurement
        for position, index in enumerate(self._column_indices):
            field = self.fields[position]
            column = self.aliases.columns[index]
            field_values = values[:, position]
            codes = decoded[:, position]
            if field.needs_conversion:
                codes = convert_to_codes(field, column, field_values)
                invalid = np.isnan(codes) & ~np.isnan(field_values)
                add_code_errors(field, column, field_values, invalid, errors, same_file)
            elif column.codes:
                invalid = (statuses[:, position] & (CELL_INVALID_CODE | CELL_TOO_LARGE)) > 0
                add_code_errors(field, column, field_values, invalid, errors, same_file)
            if index in first_names:
                for row in np.flatnonzero(np.abs(codes - table[:, index]) > 0).tolist():
                    add_value_error(errors, row, f"{field.name} contradicts {first_names[index]}")
                codes = np.fmax(table[:, index], codes)
            first_names.setdefault(index, field.name)
            table[:, index] = codes
        return table

    def get_box(self, numbers: Array, roi: Any = None) -> Box | None:
        """Return the box in one row of the fields' `numbers`, or in that row's `roi` cell."""
        if not self.has_box:
            return None
        from bcsdk.inputs.tables.boxes import parse_box

        return parse_box(numbers[self._input_count :], self._has_corners, roi)


def _get_header_key(header: object) -> str:
    """Normalize `header`, unless it is only punctuation, such as #."""
    return normalize_name(header) or str(header).strip()


def _reject_misspellings(unknown_columns: Sequence[object], absent: Mapping[str, str]) -> None:
    """If columns are optional, a misspelled one would silently be treated as missing."""
    import difflib

    for name in unknown_columns:
        key = normalize_name(name)
        anagrams = [candidate for candidate in absent if sorted(candidate) == sorted(key)]
        if matches := anagrams or difflib.get_close_matches(key, absent, 1, _MIN_SIMILARITY):
            suggestion = absent[matches[0]]
            raise InputError(
                f"the column {format_cell(name)} is not known, and looks like {suggestion}; rename "
                f"it, or if it means something else add a column {suggestion}, which may be empty",
                ErrorCode.INVALID_TABLE,
            )


def format_names(names: Sequence[str], max_count: int = 12) -> str:
    """Join up to `max_count` names, followed by the number of the rest."""
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix
