"""Finds the columns of a bounding box, and parses the box in one row."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bcsdk.errors import ErrorCode, InputError
from bcsdk.inputs.tables.values import MISSING_TOKENS, format_cell, is_missing, parse_number
from bcsdk.types import Array, Box

BOX_NAMES = ("x", "y", "width", "height")
_SIZE_FORMATS = (BOX_NAMES, ("left", "top", "width", "height"), ("x", "y", "w", "h"))
# These take precedence: next to them, width and height are the image's.
_CORNER_FORMATS = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("left", "top", "right", "bottom"),
    ("x0", "y0", "x1", "y1"),
    ("x1", "y1", "x2", "y2"),
)
_PREFIX_PATTERN = re.compile("^(b?box|roi)(?=.)")
# "left" is excluded: alone, it is a laterality.
_COORDINATE_PATTERN = re.compile(
    "[xy](min|max|[012]|cent(er|re))?|(c|min|cent(er|re))[xy]|top|bbox|boundingbox"
)


def find_box_columns(keys: Sequence[str]) -> tuple[list[int], bool]:
    """Return the indices of a box's four columns, if any, and whether they are its corners."""
    names = [key if key == "bbox" else _PREFIX_PATTERN.sub("", key) for key in keys]
    for box_format in (*_CORNER_FORMATS, *_SIZE_FORMATS):
        if all(name in names for name in box_format):
            if duplicates := [name for name in box_format if names.count(name) > 1]:
                raise InputError(
                    f"two columns give the box's {duplicates[0]}; keep one", ErrorCode.INVALID_TABLE
                )
            return [names.index(name) for name in box_format], box_format in _CORNER_FORMATS
    for key, name in zip(keys, names, strict=True):
        if _COORDINATE_PATTERN.fullmatch(name):
            raise InputError(
                f"the column {key} seems to belong to a box, which needs all of "
                f"{', '.join(BOX_NAMES)}, or of {', '.join(_CORNER_FORMATS[0])}; "
                "add or rename columns",
                ErrorCode.INVALID_TABLE,
            )
    return [], False


def parse_box(coordinates: Array, has_corners: bool, roi: Any) -> Box | None:
    """Return the box from a row's box columns, `coordinates`, or from its `roi` cell."""
    is_empty = bool(np.isnan(coordinates).all())
    if not is_missing(roi) and not (isinstance(roi, str) and roi.casefold() in MISSING_TOKENS):
        roi_coordinates = _parse_roi(roi)
        if is_empty:
            coordinates = roi_coordinates
            has_corners = False
        elif not np.isnan(roi_coordinates).any():  # otherwise `roi` is the box's name
            raise InputError(
                "the box is given twice; keep either roi or x, y, width, height",
                ErrorCode.INVALID_BOX,
            )
    elif is_empty:
        return None
    if not (np.abs(coordinates) < 2**31).all():
        actual = format_cell(coordinates.tolist() if is_missing(roi) else roi)
        raise InputError(
            f"a box needs all of x, y, width and height, in pixels; got {actual}",
            ErrorCode.INVALID_BOX,
        )
    x, y, width, height = (round(value) for value in coordinates.tolist())
    return (x, y, width - x, height - y) if has_corners else (x, y, width, height)


def _parse_roi(roi: Any) -> Array:
    """Return four numbers from a sequence, a mapping or comma-separated text; NaN if invalid."""
    if isinstance(roi, Mapping):
        roi = [roi.get(name) for name in BOX_NAMES]
    elif isinstance(roi, np.ndarray):
        roi = roi.tolist()
    elif isinstance(roi, str):
        roi = roi.strip("[]() ").split(",")
    if isinstance(roi, list | tuple) and len(roi) == len(BOX_NAMES):
        with contextlib.suppress(ValueError):
            return np.array([parse_number(value, {}) for value in roi])
    return np.full(len(BOX_NAMES), np.nan)
