"""Keeps text from being evaluated when a spreadsheet opens a CSV file."""

import re

_FORMULA_PREFIX = re.compile(r"[=@\t\r]|[+-](?![\d.]+$)")


def escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return "'" + cell if _FORMULA_PREFIX.match(cell) else cell
