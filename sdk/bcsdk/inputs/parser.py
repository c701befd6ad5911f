"""Parses the cases that a program passes (paths, bytes, arrays, mappings) into batches."""

import functools
import itertools
import operator
import os
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bcsdk.bundle.input_spec import Column, InputSpec
from bcsdk.errors import ErrorCode, ErrorMessage, InputError, log_warning
from bcsdk.inputs.adapters import CaseRecord, get_frame_header, iter_cases, to_matrix, to_record
from bcsdk.inputs.batch import CaseBatch, ImageReference, escape_surrogates
from bcsdk.inputs.tables.binding import ColumnAliases, ColumnBinding, format_names
from bcsdk.inputs.tables.fields import add_value_error, to_label_if_boolean
from bcsdk.inputs.tables.values import format_cell, is_missing, normalize_name
from bcsdk.types import Array

_IMAGE_TYPES = (str, os.PathLike, bytes, bytearray, memoryview, np.ndarray)

type _RecordOrError = CaseRecord | tuple[str, tuple[()]]  # an error message replaces the header


class CaseParser:
    """Parses cases for a bundle with the inputs `input_spec`. See also `ColumnAliases`."""

    def __init__(
        self, input_spec: InputSpec, column_headers: Sequence[tuple[str, str]] = ()
    ) -> None:
        self.aliases = ColumnAliases(input_spec, column_headers=column_headers)
        self.column_names = tuple(column.name for column in self.aliases.columns)
        self._has_images = input_spec.image is not None
        self._has_internal_codes = any(c.has_internal_codes for c in self.aliases.columns)
        # Programs pass the same keys on every call.
        self.bind_columns = functools.lru_cache(64)(self._create_binding)

    def parse_cases(self, cases: Sequence[Any]) -> CaseBatch:
        """Return one batch of `cases`. An invalid case is recorded in its `errors`."""
        return self._parse_records(map(self._to_record, cases))

    def iter_batches(
        self, cases: Iterable[Any], max_rows: int, max_files: int
    ) -> Iterator[CaseBatch]:
        """Yield each batch as soon as it is full. Consecutive boxes of one file stay together."""
        records: list[_RecordOrError] = []
        file_count = 0
        previous_path = None
        for case in iter_cases(cases):
            record = self._to_record(_copy_buffers(case))
            has_image, boxed_path = self._find_image(record)
            if not (records and boxed_path and boxed_path == previous_path):
                if file_count == max_files:
                    yield self._parse_records(records)
                    records = []
                    file_count = 0
                file_count += has_image
            previous_path = boxed_path
            records.append(record)
            if len(records) == max_rows or (file_count == max_files and not boxed_path):
                yield self._parse_records(records)
                records = []
                file_count = 0
        if records:
            yield self._parse_records(records)

    def parse_matrix(self, rows: Any, batch_size: int) -> Iterator[CaseBatch]:
        """Yield batches from a data frame, or from an array in the order of `column_names`.

        A data frame holds category labels, as a table does. An array holds their codes.
        """
        if not self.column_names:
            raise InputError("this model takes images; use predict or predict_many")
        header = get_frame_header(rows)
        binding = self.bind_columns(self.column_names if header is None else header)
        if "image" in binding.role_indices:
            raise InputError("predict_proba would ignore the image column; use predict_many")
        if header is not None and binding.has_internal_codes:
            for number, records in enumerate(
                itertools.batched(iter_cases(rows), batch_size, strict=False)
            ):
                row_numbers = range(number * batch_size, number * batch_size + len(records))
                yield replace(self.parse_cases(records), origin="rows", row_numbers=row_numbers)
            return
        matrix = to_matrix(rows, (field.index for field in binding.fields))
        if matrix.ndim != 2 or matrix.shape[1] != len(binding.fields):
            raise InputError(
                f"rows must have the shape (cases, {len(self.column_names)}); got {matrix.shape}",
                ErrorCode.INVALID_TABLE,
            )
        for start in range(0, len(matrix), batch_size):
            chunk = matrix[start : start + batch_size].astype(np.float64, copy=False)
            errors: dict[int, str] = {}
            table = binding.decode_table(chunk, errors)
            row_numbers = range(start, start + len(chunk))
            yield CaseBatch([None] * len(chunk), table, {}, errors, "rows", row_numbers)

    def _create_binding(self, header: tuple[Any, ...]) -> ColumnBinding:
        binding = ColumnBinding(self.aliases, header)
        if binding.unknown_columns and binding.missing_columns:
            log_warning(
                "ignored: %s; treated as unknown: %s",
                format_names([format_cell(name) for name in binding.unknown_columns]),
                format_names(binding.missing_columns),
            )
        return binding

    def _is_positional(self, field_names: Sequence[str]) -> bool:
        """Return whether a named tuple's fields are the model's columns, in order.

        A data frame's tuples have _1, _2 and so on in place of names that are not identifiers.
        """
        return len(field_names) == len(self.column_names) and all(
            name == f"_{index}"
            or self.aliases.numeric_columns.get(normalize_name(name)) == (index, None)
            for index, name in enumerate(field_names)
        )

    def _to_record(self, case: Any) -> _RecordOrError:
        column_count = len(self.column_names)
        try:
            if record := to_record(case, self._is_positional):
                return record
        except InputError as error:
            return error.message, ()
        if isinstance(case, np.ndarray) and case.shape == (1, column_count):
            case = case[0]
        is_row = isinstance(case, list | tuple) or (isinstance(case, np.ndarray) and case.ndim == 1)
        if column_count and is_row:
            if len(case) != column_count:
                message = f"a row needs {column_count} values; got {len(case)}"
                return ErrorMessage(message, ErrorCode.INVALID_VALUE), ()
            return self.column_names, self._to_cells(case) if isinstance(case, np.ndarray) else case
        if self._has_images and isinstance(case, _IMAGE_TYPES):
            return ("image",), [case]
        image_form = ", or an image's path, bytes or array" if self._has_images else ""
        row_form = f", or a row of {column_count} numbers" if column_count else ""
        return f"a case is a mapping{image_form}{row_form}; got {type(case).__name__}", ()

    def _to_cells(self, row: Array) -> Sequence[Any]:
        """A numeric array cannot hold category labels, so it holds their codes."""
        if not self._has_internal_codes or row.dtype.kind not in "fiu":
            return list(row.tolist())
        return list(map(Column.to_cell, self.aliases.columns, row.tolist(), strict=True))

    def _find_image(self, record: _RecordOrError) -> tuple[bool, str | None]:
        """Return whether `record` has an image, and the image's path if it may have a box."""
        header, cells = record
        if not self._has_images or isinstance(header, str):
            return False, None
        try:
            binding = self.bind_columns(header)
        except InputError:  # an image without its required columns still counts as a file
            return header == ("image",), None
        index = binding.role_indices.get("image")
        if index is None or is_missing(cells[index]):
            return False, None
        return True, ImageReference(cells[index]).path if binding.has_box else None

    def _parse_records(self, records: Iterable[_RecordOrError]) -> CaseBatch:
        batches = []
        for header, group in itertools.groupby(records, operator.itemgetter(0)):
            rows = [cells for _, cells in group]
            if isinstance(header, str):
                batches += [CaseBatch.from_error(None, header) for _ in rows]
            else:
                batches.append(self._parse_rows(header, rows))
        return batches[0] if len(batches) == 1 else CaseBatch.from_batches(batches)

    def _parse_rows(self, header: tuple[Any, ...], rows: list[Sequence[Any]]) -> CaseBatch:
        try:
            binding = self.bind_columns(header)
        except InputError as error:
            ids = [parse_case_id(dict(zip(header, row, strict=True)).get("id")) for row in rows]
            return CaseBatch(ids, errors=dict.fromkeys(range(len(rows)), error.message))
        errors: dict[int, str] = {}
        numbers = _parse_numbers(binding, rows, errors)
        id_index, image_index, roi_index = map(binding.role_indices.get, ("id", "image", "roi"))
        ids = [None if id_index is None else parse_case_id(row[id_index]) for row in rows]
        images = {}
        for index, row in enumerate(rows):
            if image_index is not None and not is_missing(source := row[image_index]):
                try:
                    box = binding.get_box(
                        numbers[index], None if roi_index is None else row[roi_index]
                    )
                    images[index] = image = ImageReference(source, box)
                    if not ids[index]:
                        ids[index] = image.path and escape_surrogates(image.format_id(image.path))
                except InputError as error:
                    errors.setdefault(index, error.message)
        return CaseBatch(ids, binding.decode_table(numbers, errors), images, errors)


def parse_case_id(value: Any) -> str | None:
    """Convert an id of any type to text, or to None if it is missing."""
    if isinstance(value, float) and value.is_integer():  # a data frame's row casts ids to floats
        value = int(value)
    return None if is_missing(value) else escape_surrogates(str(value))


def _copy_buffers(case: Any) -> Any:
    """Copy the mutable parts of `case`: a caller may reuse a buffer while the case is queued."""
    if isinstance(case, Mapping):
        return {
            key: value if isinstance(value, float | int | str) else _copy_buffers(value)
            for key, value in case.items()
        }
    if isinstance(case, bytearray | memoryview):
        return bytes(case)
    return case.copy() if isinstance(case, np.ndarray | list) else case


def _parse_numbers(
    binding: ColumnBinding, rows: list[Sequence[Any]], errors: dict[int, str]
) -> Array:
    numbers = np.full((len(rows), len(binding.fields)), np.nan)
    cell_indices = [field.index for field in binding.fields]
    pack_into = struct.Struct(f"{len(cell_indices)}d").pack_into
    for index, row in enumerate(rows):
        if not binding.is_numeric:
            row = [*map(to_label_if_boolean, row)]
        if not binding.has_internal_codes:
            try:  # struct accepts only numbers, whereas NumPy would parse text by its own rules
                pack_into(numbers.data, index * numbers.strides[0], *[row[i] for i in cell_indices])
                continue
            except struct.error, TypeError, OverflowError:
                pass
        for column, field in enumerate(binding.fields):
            try:
                numbers[index, column] = field.parse_cell(row[field.index], None)
            except ValueError as error:
                add_value_error(errors, index, f"{field.name} {error}")
    return numbers
