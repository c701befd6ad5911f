"""Resolve the input columns of a tabular model, and recognize the columns of WDBC."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace
from sklearn.datasets import load_breast_cancer

from bcsdk.bundle.input_spec import Column, TableInput
from bcsdk.inputs.tables.binding import format_names
from bcsdk.inputs.tables.values import normalize_name
from bcsdk.types import Array
from bcsdk_export.data import wdbc
from bcsdk_export.importers.categories import Categories, create_categorical_column
from bcsdk_export.importers.spec import SpecError

_MIN_WDBC_ACCURACY = 0.9  # to conclude that a model without column names was trained on WDBC


@functools.cache
def load_wdbc() -> tuple[Array, Array]:
    """Return WDBC's rows, and whether each is malignant, which is class 0 in scikit-learn."""
    rows, labels = load_breast_cancer(return_X_y=True)
    return rows, labels == 0


def get_column_key(name: str) -> int | str:
    """Return a key that is equal for every spelling of `name`: its index, if it is in WDBC."""
    return _get_wdbc_indices().get(normalize_name(name), normalize_name(name))


def select_wdbc_columns(names: Sequence[str]) -> Array | None:
    """Return WDBC's rows with the columns `names`, or None if any name is not in WDBC."""
    indices = [_get_wdbc_indices().get(normalize_name(name)) for name in names]
    return None if None in indices else load_wdbc()[0][:, np.array(indices)]


def compute_wdbc_accuracy(predictions: Array) -> float:
    """Return the accuracy of `predictions` for WDBC's rows, under the better class order."""
    accuracy = float(np.mean(predictions == load_wdbc()[1]))
    return max(accuracy, 1 - accuracy)


def is_wdbc_model(predict_proba: Callable[[Array], Array], column_count: int) -> bool:
    """Return whether a model takes WDBC's columns in their published order."""
    rows, _ = load_wdbc()
    return (
        column_count == rows.shape[1]
        and compute_wdbc_accuracy(predict_proba(rows).argmax(axis=1)) >= _MIN_WDBC_ACCURACY
    )


def resolve_column_names(
    spec_names: Sequence[str] | None, column_count: int, model_names: Sequence[str] = ()
) -> list[str]:
    """Validate and return `spec_names`, or else `model_names`. A `column_count` of 0 is dynamic."""
    names = list(wdbc.COLUMNS if spec_names == "wdbc" else spec_names or model_names)
    if not names:
        raise SpecError("table.columns")
    if column_count not in (0, len(names)):
        raise SpecError(
            "table.columns", f"has {len(names)} names, but the model takes {column_count}"
        )
    keys = list(map(get_column_key, names))
    if model_names and keys != list(map(get_column_key, model_names)):
        raise SpecError(
            "table.columns",
            f"differs from the model's columns, which are {format_names(model_names)}",
            "remove the key",
        )
    key_counts = Counter(keys)
    if duplicates := [name for name in names if key_counts[get_column_key(name)] > 1]:
        raise SpecError(
            "table.columns",
            f"has names that differ only in case or punctuation: {format_names(duplicates)}",
            "train the model with distinct names",
        )
    return names


def create_columns(names: Sequence[str], categories: Categories) -> list[Column]:
    """Return a column per name."""
    return [
        create_categorical_column(name, categories[index])
        if index in categories
        else Column(name=name)
        for index, name in enumerate(names)
    ]


def create_table_input(
    columns: Sequence[Column], allow_missing: bool, training_rows: Array | None = None
) -> TableInput:
    """Add WDBC's aliases to its columns, and each column's range in `training_rows` if given."""
    wdbc_input = wdbc.create_table_input()
    completed = []
    for index, column in enumerate(columns):
        if isinstance(key := get_column_key(column.name), int):
            spellings = wdbc_input.columns[key].name, *wdbc_input.columns[key].aliases
            aliases = [
                name for name in spellings if normalize_name(name) != normalize_name(column.name)
            ]
            column = replace(column, aliases=(*column.aliases, *aliases))
        values = None if training_rows is None or column.codes else training_rows[:, index]
        if values is not None and column.unknown_code is not None:
            values = np.where(values == column.unknown_code, np.nan, values)
        if values is not None and not np.isnan(values).all():
            column = replace(column, training_range=wdbc.compute_training_range(values))
        completed.append(column)
    is_wdbc = all(isinstance(get_column_key(column.name), int) for column in columns)
    return TableInput(
        columns=tuple(completed),
        allow_missing=allow_missing,
        headerless_layouts=wdbc_input.headerless_layouts if is_wdbc else (),
    )


@functools.cache
def _get_wdbc_indices() -> dict[str, int]:
    return {
        normalize_name(name): index
        for index, column in enumerate(wdbc.create_table_input().columns)
        for name in (column.name, *column.aliases)
    }
