"""Stages that rearrange or recode the columns of a batch."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta

from bcsdk.stages.base import MAX_COLUMNS, BuildContext, Stage, StageFunction
from bcsdk.types import Array
from bcsdk_kernels.stages import recode_rows

type _ColumnIndex = Annotated[int, Meta(ge=0, lt=1 << 31)]


class Select(Stage, frozen=True, kw_only=True, tag="select"):
    """Selects columns by index."""

    columns: Annotated[tuple[_ColumnIndex, ...], Meta(max_length=MAX_COLUMNS)]

    def build(self, context: BuildContext) -> StageFunction:
        columns = np.array(self.columns, np.intp)
        return lambda rows: np.take(rows, columns, axis=1)


class Recode(Stage, frozen=True, kw_only=True, tag="recode"):
    """Converts a table's values to those that an imported forest was trained on.

    Attributes:
        categories: Pairs of a column index and the values that become the codes 0, 1 and so on.
            Any other value of that column becomes NaN.
        missing: A value that then becomes NaN in every column. It is compared in float32.
    """

    categories: tuple[
        tuple[_ColumnIndex, Annotated[tuple[float, ...], Meta(min_length=1)]], ...
    ] = ()
    missing: Annotated[float, Meta(ge=-1e30, le=1e30)] | None = None

    def create_lookups(self) -> list[tuple[int, Array, Array]]:
        """Return each recoded column's index, its values in ascending order, and their codes."""
        return [
            (column, np.sort(values), np.argsort(values).astype(np.float64))
            for column, values in self.categories
        ]

    def build(self, context: BuildContext) -> StageFunction:
        lookups = self.create_lookups()
        missing_value = math.nan if self.missing is None else self.missing
        return lambda rows: recode_rows(rows, lookups, missing_value)


class Join(Stage, frozen=True, kw_only=True, tag="join"):
    """Concatenates the columns of its inputs."""

    def __post_init__(self) -> None:
        if len(set(self.inputs)) < len(self.inputs):
            raise ValueError("the inputs of a join must differ")

    def build(self, context: BuildContext) -> StageFunction:
        def join_columns(*inputs: Array) -> Array:
            rows = np.concatenate(inputs, axis=1)
            if rows.size > MAX_COLUMNS * len(rows):
                raise ValueError(f"a row may have at most {MAX_COLUMNS:,} values")
            return rows

        return join_columns
