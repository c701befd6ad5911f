"""The fast path for one row without an image, which builds no batch.

It handles only the common case. For anything else it returns None, and the caller uses the batch
path, which reports errors and adds review reasons for outliers.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bcsdk.inputs.parser import CaseParser, parse_case_id
from bcsdk.inputs.tables.binding import ColumnBinding
from bcsdk.inputs.tables.fields import decode_cell
from bcsdk.runtime.pipeline import Pipeline
from bcsdk.runtime.results import Result
from bcsdk.runtime.row_program import compile_row_program
from bcsdk.stages.graph import StageGraph
from bcsdk_kernels.rows import RowProgram

_MAX_CACHED_HEADERS = 64
_MAX_CACHED_CELLS = 1024  # per field


class _RowReader(NamedTuple):
    """How to read the cases that have one header."""

    read_row: Callable[[Any], Sequence[Any]]  # returns a number for each of the model's columns
    id_key: Any
    takes_codes: bool  # whether a numeric array is a row as it is


class SingleRowPredictor:
    """Predicts what `pipeline` would, for a model that `supports_single_row` accepts."""

    def __init__(self, parser: CaseParser, pipeline: Pipeline, graph: StageGraph) -> None:
        self._parser = parser
        self._pipeline = pipeline
        self._graph = graph
        self._create_result = pipeline.metadata.create_result
        self._run_program: Callable[[Any], Any] = self._compile_and_run
        # A program passes the same keys in every call.
        self._get_dict_reader = functools.lru_cache(_MAX_CACHED_HEADERS)(
            functools.partial(_create_dict_reader, parser)
        )

    def predict(self, case: Any) -> Result | None:
        """Predict a dict, list, tuple or 1-D float array, or return None."""
        case_id = None
        row: object
        try:
            if type(case) is np.ndarray and self._sequence_reader.takes_codes:
                row = case
            elif type(case) is dict:
                read_row, id_key, _ = self._get_dict_reader(tuple(case))
                case_id = None if id_key is None else parse_case_id(case[id_key])
                row = read_row(case)
            elif type(case) in (list, tuple) and len(case) == len(self._parser.column_names):
                row = self._sequence_reader.read_row(case)
            else:
                return None
            outcome = self._run_program(row)
        except Exception:  # the batch path raises it again, with the name of its column or stage
            return None
        return outcome and self._create_result(case_id, *outcome)

    @functools.cached_property
    def _sequence_reader(self) -> _RowReader:
        binding = self._parser.bind_columns(self._parser.column_names)
        reader = _create_reader(binding, range(len(self._parser.column_names)))
        return reader._replace(read_row=tuple) if binding.is_numeric else reader

    def _compile_and_run(self, row: Any) -> Any:
        """Replace `_run_program` with the program that the first valid row traces."""
        checker = self._pipeline.row_checker
        policy = self._pipeline.runner.policy
        if (sample_row := RowProgram(checker, policy.classifier).decode_row(row)) is None:
            return None
        self._run_program = compile_row_program(self._graph, checker, policy, sample_row).run
        return self._run_program(row)


def supports_single_row(pipeline: Pipeline) -> bool:
    """Return whether the fast path applies. The fast profile reports other members."""
    return pipeline.metadata.profile != "fast" and pipeline.runner.manifest.inputs.table is not None


def _create_dict_reader(parser: CaseParser, keys: tuple[Any, ...]) -> _RowReader:
    return _create_reader(parser.bind_columns(keys), keys)


def _create_reader(binding: ColumnBinding, keys: Sequence[Any]) -> _RowReader:
    """Create the reader of cases whose cells have `keys`. Raise ValueError if they need a batch."""
    columns = binding.aliases.columns
    fields = {field.column_index or 0: field for field in binding.fields}
    if "image" in binding.role_indices or len(fields) < len(binding.fields):
        raise ValueError("the case has an image, or two fields for one column")
    id_key = keys[binding.role_indices["id"]] if "id" in binding.role_indices else None
    takes_codes = not any(field.needs_conversion for field in binding.fields)
    if binding.is_numeric and len(fields) > 1:
        read_cells = operator.itemgetter(*(keys[fields[index].index] for index in sorted(fields)))
        return _RowReader(read_cells, id_key, takes_codes)

    # Labels, codes and measurements repeat, so each distinct cell is decoded once.
    cache = functools.lru_cache(_MAX_CACHED_CELLS, typed=True)
    decoders = [
        (
            index,
            keys[field.index],
            cache(functools.partial(decode_cell, field, columns[index]))
            if columns[index].codes or field.needs_conversion
            else None,
        )
        for index, field in fields.items()
    ]

    def read_row(case: Any) -> list[Any]:
        row = [math.nan] * len(columns)
        for index, key, decode in decoders:
            cell = case[key]
            row[index] = decode(cell) if decode and cell == cell else cell  # NaN is no cache key
        return row

    return _RowReader(read_row, id_key, takes_codes)
