"""Recognizes the labels of the summary rows that spreadsheets and statistics packages add."""

import re
from collections.abc import Iterable

_TOTALS = (
    *("total", "totals", "subtotal", "grand total", "sum", "average", "mean", "median"),
    *("summe", "gesamt", "ergebnis", "mittelwert", "somme", "moyenne", "totale", "totaal"),
)
_STATISTICS = frozenset(
    {
        *_TOTALS,
        *("sums", "subtotals", "averages", "means", "avg", "overall", "summary", "count", "mode"),
        *("min", "max", "minimum", "maximum", "range", "iqr", "quartile", "qu", "percentile", "%"),
        *("sd", "std", "stdev", "stddev", "stderr", "deviation", "sem", "variance", "var"),
        *("skewness", "kurtosis", "anzahl", "durchschnitt", "standardabweichung", "stabw"),
        *("gesamtergebnis", "médiane", "écart", "media", "mediana", "promedio", "gemiddelde"),
    }
)
_QUALIFIERS = frozenset(
    {
        *("grand", "sub", "standard", "st", "nd", "rd", "th", "dev", "error", "se", "type", "n"),
        *("of", "all", "column", "group", "cohort", "cases", "patients", "value", "values"),
        *("benign", "malignant", "lower", "upper", "weighted"),
    }
)
_IGNORED_PATTERN = re.compile(r"\(.*\)|\bn ?= ?\d+|\d+(?= ?%|st\b|nd\b|rd\b|th\b)")
_WORD_PATTERN = re.compile(r"[^\W_]+|%")
_SUBTOTAL_SUFFIXES = " total", " average"  # a spreadsheet puts the group's name before them
_MAX_LABEL_CHARACTERS = 60
_WORD_SEPARATORS = bytes(byte if chr(byte).isalpha() or byte > 127 else 32 for byte in range(256))
_STATISTIC_BYTES = frozenset(word.encode() for word in _STATISTICS)


def is_total_label(label: str) -> bool:
    """Return whether `label` is a word such as "Total", which cannot be a name or an id."""
    return label.lower().removesuffix(":") in _TOTALS


def is_summary_label(label: str) -> bool:
    """Return whether `label` only names a statistic, as "Max", "Std. Dev." and "Mean (n=2)" do."""
    if len(label) > _MAX_LABEL_CHARACTERS or label.isdigit():
        return False
    if label.lower().endswith(_SUBTOTAL_SUFFIXES):
        return True
    words = set(_WORD_PATTERN.findall(_IGNORED_PATTERN.sub(" ", label.lower())))
    return words == {"standard", "error"} or set() < words - _QUALIFIERS <= _STATISTICS


def has_summary_label(cells: Iterable[str]) -> bool:
    """Return whether `is_summary_label` holds for any cell, but faster for most columns."""
    labels = set(cells)
    text = " ".join(labels).lower()
    words = text.encode(errors="replace").translate(_WORD_SEPARATORS).split()
    is_possible = not _STATISTIC_BYTES.isdisjoint(words) or not text.isascii()
    return (is_possible or "%" in text or "error" in text) and any(map(is_summary_label, labels))
