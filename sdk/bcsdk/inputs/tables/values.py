"""Parses single cells: names, missing values, and numbers with either decimal mark."""

import functools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from bcsdk.inputs.adapters import is_null

MISSING_TOKENS = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "unknown", "?", "-"})
UNCALCULATED_FORMULA = "#UNCALCULATED!"  # stands for a workbook's formula that has no stored value

_DECISIVE_VOTE_MARGIN = 50
_ASCII_SIGNS = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{EM DASH}": "-", "≤": "<=", "≥": ">=", "_": " "}
)
_NAME_PUNCTUATION_PATTERN = re.compile(r"[^\w<>+=-]+|(?<![<>])=|-(?!$)")
_LETTER = r"[^\W\d]"
# Short words stay apart, so that the stages I-II and III differ.
_LABEL_PUNCTUATION_PATTERN = (
    rf"(?<={_LETTER})(?:[ /-](?={_LETTER}{{4}})| / | (?=\d)|\.$)|(?<=\d) (?!\d)| (?=\W)|(?<=\W) "
)
_FLOAT_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_OTHER_MARK = {".": ",", ",": "."}


def normalize_name(name: object) -> str:
    """Return `name` case-folded, without whitespace or any punctuation but signs, as in ER-."""
    return _NAME_PUNCTUATION_PATTERN.sub("", str(name).casefold().translate(_ASCII_SIGNS).strip())


def normalize_label(label: str) -> str:
    """Return a category label without case and spacing. Signs count, and numbers match by value."""
    text = " ".join(label.casefold().translate(_ASCII_SIGNS).split())
    if _FLOAT_PATTERN.fullmatch(text):
        return repr(float(text))
    return re.sub(_LABEL_PUNCTUATION_PATTERN, "", text)


def find_label(text: str, category_labels: Mapping[str, float]) -> float | None:
    """Return the code of `text`, as written or else normalized, or None if it is no label."""
    if not category_labels:
        return None
    code = category_labels.get(text, category_labels.get(text.strip()))
    return category_labels.get(normalize_label(text)) if code is None else code


def is_missing(cell: Any) -> bool:
    """Return whether `cell` is empty text, NaN or null."""
    if isinstance(cell, str):
        return not cell.strip()
    return math.isnan(cell) if isinstance(cell, float) else is_null(cell)


def parse_number(
    cell: Any,
    category_labels: Mapping[str, float],
    decimal_mark: str | None = ".",
    allowed: str = "a number",
) -> float:
    """Return a cell's value, or NaN if it is missing. `decimal_mark` is None if it is unknown.

    Raise ValueError with a message that is meant to follow the column's name.
    """
    if not isinstance(cell, str):
        try:
            return math.nan if is_null(cell) else float(cell)
        except TypeError, ValueError, OverflowError:
            raise ValueError(f"must be {allowed}; got {format_cell(cell)}") from None
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
    mark = decimal_mark or "."
    if mark == "." and _FLOAT_PATTERN.fullmatch(text):
        return float(text)
    if (code := find_label(text, category_labels)) is not None:
        return code
    if text.casefold() in MISSING_TOKENS:
        return math.nan
    if (decimal_mark or _OTHER_MARK[mark] not in text) and _compile_grouped_pattern(mark).fullmatch(
        text
    ):
        return float(re.sub(rf"[^\d+\-{mark}]", "", text).replace(",", "."))
    if not _FLOAT_PATTERN.fullmatch(text.replace(",", ".")):
        raise ValueError(f"must be {allowed}; got {format_cell(text)}")
    if _OTHER_MARK[mark] in text:
        raise ValueError(
            f"is ambiguous: {format_cell(text)} has '{_OTHER_MARK[mark]}' where the decimal mark "
            f"is '{mark}'; write every number with the same mark"
        )
    return float(text.replace(",", "."))


def parse_ungrouped_numbers(cells: list[str], decimal_mark: str) -> list[float] | None:
    """Parse a row fast. Return None unless every cell is a number without digit grouping."""
    if "".join(cells).strip("0123456789+-eE " + decimal_mark):
        return None
    try:
        return [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        return None


def reject_ambiguous_point(cell: str) -> None:
    """Raise ValueError for a cell such as 1.234, in a table whose decimal mark is unknown."""
    if "." in cell and _compile_grouped_pattern(",").fullmatch(cell.strip()):
        raise ValueError(
            f"is ambiguous: the point in {format_cell(cell)} could mark decimals or thousands; "
            "save the table without digit grouping, or with commas between its cells"
        )


def detect_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the mark that most `cells` use. 1,234 and 1.234 are ambiguous, and do not count."""
    votes = {".": 0, ",": 0}
    for cell in map(str.strip, cells):
        for mark, other in _OTHER_MARK.items():
            if mark in cell and not _compile_grouped_pattern(other).fullmatch(cell):
                is_float = other not in cell and _FLOAT_PATTERN.fullmatch(cell.replace(",", "."))
                votes[mark] += bool(is_float or _compile_grouped_pattern(mark).fullmatch(cell))
        if abs(votes["."] - votes[","]) == _DECISIVE_VOTE_MARGIN:
            break
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def format_cell(cell: object) -> str:
    """Return the `repr` of `cell`, truncated for a message."""
    if isinstance(cell, str) and cell == UNCALCULATED_FORMULA:
        return "a formula with no stored value (open the workbook and save it again)"
    text = repr(cell)
    return text if len(text) <= 40 else text[:37] + "..."


@functools.cache
def _compile_grouped_pattern(decimal_mark: str) -> re.Pattern[str]:
    """Match a number with thousands separators, such as 1,234.5."""
    separator = f"[{_OTHER_MARK[decimal_mark]} '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"
    return re.compile(rf"[+-]?[1-9]\d{{0,2}}({separator}\d{{3}})+([{decimal_mark}]\d*)?", re.ASCII)
