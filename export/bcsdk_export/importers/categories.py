"""Find the categorical columns of a tree model, and map their categories to table values."""

import itertools
import math
import re
from collections.abc import Collection, Sequence
from typing import Any

from bcsdk.bundle.input_spec import Column
from bcsdk.errors import UsageError
from bcsdk.inputs.tables.binding import format_names
from bcsdk_export.importers.spec import SpecError

# By column index, the categories in the order of the model's codes.
type Categories = dict[int, list[Any]]

_NUMBER_PATTERN = re.compile(r"[+-]?\d+(\.\d+)?", re.ASCII)


def parse_numeric_categories(categories: Sequence[Any]) -> tuple[float, ...] | None:
    """Return the categories as numbers, or None unless they all are distinct numbers."""
    if any(isinstance(value, str) and not _NUMBER_PATTERN.fullmatch(value) for value in categories):
        return None
    numbers = [float(value) for value in categories]
    if len(set(numbers)) < len(numbers) or not all(map(math.isfinite, numbers)):
        return None
    return tuple(int(number) if number.is_integer() else number for number in numbers)


def create_categorical_column(name: str, categories: Sequence[Any]) -> Column:
    """Return a column that holds a numeric category itself, and the code of any other."""
    if numbers := parse_numeric_categories(categories):
        return Column(name=name, codes=tuple(sorted(numbers)))
    labels: dict[str, float] = {str(label): code for code, label in enumerate(categories)}
    if len(labels) < len(categories):
        raise UsageError(f"the categories of {name} must differ as text; got {list(categories)}")
    return Column(name=name, codes=tuple(range(len(labels))), category_labels=labels)


def decode_xgboost_categories(encoder: dict[str, list[int]]) -> list[Any]:
    """Return a column's categories, or an empty list if it is not categorical.

    Numbers are stored as a list. Strings are stored as Arrow's offsets and bytes, which XGBoost 3.5
    names `utf8_bytes`; earlier releases name them `values`, and store them as signed.
    """
    if "offsets" not in encoder:
        return encoder["values"]
    text = bytes(value % 256 for value in encoder.get("utf8_bytes", encoder.get("values", [])))
    return [
        text[start:end].decode(errors="replace")
        for start, end in itertools.pairwise(encoder["offsets"])
    ]


def assign_lightgbm_categories(
    category_lists: Sequence[list[Any]],
    column_names: Sequence[str],
    training_ranges: Sequence[tuple[float, float] | None],
    unordered_indices: Collection[int],
    spec_names: Sequence[str] | None,
) -> Categories:
    """Find the column of each list of pandas categories, which LightGBM's file does not record.

    The lists are in column order, and a column's training values were codes of its list.

    Args:
        training_ranges: The minimum and maximum of each column; None if it was constant.
        unordered_indices: The columns that LightGBM split by category, and not by threshold.
        spec_names: The spec's `table.categorical`, which limits the candidates.
    """
    if spec_names is not None and len(spec_names) != len(category_lists):
        raise SpecError(
            "table.categorical",
            f"has {len(spec_names)} names, but the file has {len(category_lists)} category lists",
        )
    # For each number of lists, the best score and up to two assignments that reach it.
    best: dict[int, tuple[int, list[tuple[int, ...]]]] = {0: (0, [()])}
    for index, (name, bounds) in enumerate(zip(column_names, training_ranges, strict=True)):
        if spec_names is not None and name not in {text.replace(" ", "_") for text in spec_names}:
            continue
        for count, (score, assignments) in list(best.items()):
            if count == len(category_lists):
                continue
            gain = _score_column(bounds, len(category_lists[count]), index in unordered_indices)
            if gain is None:
                continue
            extended = [(*assignment, index) for assignment in assignments]
            best_score, ties = best.get(count + 1, (-1, []))
            if score + gain > best_score:
                best[count + 1] = score + gain, extended
            elif score + gain == best_score:
                best[count + 1] = best_score, [*ties, *extended][:2]
    _, assignments = best.get(len(category_lists), (0, []))
    if len(assignments) != 1:
        lists = "; ".join(format_names(list(map(str, values))) for values in category_lists)
        problem = "names columns that do not fit" if spec_names else "is missing, for"
        raise SpecError("table.categorical", f"{problem} the file's categories ({lists})")
    return dict(zip(assignments[0], category_lists, strict=True))


def _score_column(
    bounds: tuple[float, float] | None, category_count: int, is_unordered: bool
) -> int | None:
    """Score the evidence that a column held the codes of a list. Return None if it cannot have."""
    if bounds and not all(bound in range(category_count) for bound in bounds):
        return None
    score = 3 if is_unordered else 0
    if bounds:
        score += 2 if bounds == (0, category_count - 1) else 1
    return score
