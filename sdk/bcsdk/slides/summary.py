"""The slide's rule: one result from the results of its tiles.

A square is four tiles that abut, two by two, and its probability is the lowest of theirs. The
slide has the probability of its highest square, so it is positive only if four neighbors are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bcsdk.reasons import ReasonCode, format_reason
from bcsdk.slides.grid import TileGrid
from bcsdk.slides.records import DAMAGED, REASON_BITS, split_rows
from bcsdk.types import Array

MIN_TILE_COUNT = 25  # without overlap
MAX_OUTLIER_FRACTION = 0.25
MIN_NARROW_REGION_TILES = 6  # the length at which a positive region with no square needs review

_OUTLIER_BITS = sum(
    REASON_BITS[code]
    for code in (ReasonCode.FEATURE_OUTLIER, ReasonCode.STAIN_OUTLIER, ReasonCode.SIZE_OUTLIER)
)
# The reasons of the deciding tile that also hold for the slide.
_INHERITED_CODES = (
    ReasonCode.VALUE_OUTLIER,
    ReasonCode.BORDERLINE,
    ReasonCode.MEMBERS_DISAGREE,
    ReasonCode.RISK_LOWERS,
    ReasonCode.RISK_RAISES,
)


class SlideAggregator:
    """Receives a slide's records in row-major order, and keeps only the last rows.

    Attributes:
        deciding_tile: The record of the lowest tile of the highest square, if there is a square.
    """

    def __init__(self, grid: TileGrid, positive_labels: Sequence[int]) -> None:
        self._grid = grid
        self._positive_labels = positive_labels
        self._regions = _RegionTracker()
        self._recent_rows: dict[int, tuple[Array, Array]] = {}  # records, and minima of pairs
        self.deciding_tile: np.void | None = None
        self.tile_count = 0
        self.positive_tile_count = 0
        self.damaged_tile_count = 0
        self.outlier_tile_count = 0

    @property
    def largest_region_mm(self) -> float:
        """The longer side of the largest bounding box of connected positive tiles."""
        if not (length := self._regions.max_length):
            return 0.0
        grid = self._grid
        return round(((length - 1) * grid.stride + grid.tile_side) * grid.mpp / 1000, 3)

    def add_records(self, records: Array) -> None:
        """Add the records of whole rows."""
        predicted = records[records["label"] != DAMAGED]
        self.damaged_tile_count += len(records) - len(predicted)
        self.tile_count += len(predicted)
        self.outlier_tile_count += int(np.count_nonzero(predicted["reasons"] & _OUTLIER_BITS))
        for row in split_rows(predicted):
            self._find_squares(row)
        positive = predicted[np.isin(predicted["label"], self._positive_labels)]
        self.positive_tile_count += len(positive)
        for row in split_rows(positive):
            self._regions.add_row(int(row["row"][0]), row["column"])

    def list_review_reasons(self) -> list[str]:
        """Return why the slide needs review."""
        tile = self.deciding_tile
        step = self._grid.tile_step
        bits = 0 if tile is None else int(tile["reasons"])
        reasons = [format_reason(code) for code in _INHERITED_CODES if bits & REASON_BITS[code]]
        if tile is None or self.tile_count < MIN_TILE_COUNT * step**2:
            reasons.append(format_reason(ReasonCode.LITTLE_TISSUE, _format_count(self.tile_count)))
        if self.outlier_tile_count > MAX_OUTLIER_FRACTION * self.tile_count:
            detail = f"{self.outlier_tile_count:,} of {self.tile_count:,}"
            reasons.append(format_reason(ReasonCode.OUTLIER_TILES, detail))
        if self.damaged_tile_count:
            detail = _format_count(self.damaged_tile_count)
            reasons.append(format_reason(ReasonCode.DAMAGED_TILES, detail))
        is_positive = tile is not None and tile["label"] in self._positive_labels
        if not is_positive and self._regions.max_length > (MIN_NARROW_REGION_TILES - 1) * step:
            reasons.append(format_reason(ReasonCode.NARROW_REGION, f"{self.largest_region_mm} mm"))
        return reasons

    def _find_squares(self, records: Array) -> None:
        """Consider the squares whose lower tiles are `records`."""
        step = self._grid.tile_step
        row = int(records["row"][0])
        probabilities = np.full(self._grid.column_count + step, -1.0)  # -1 where there is no tile
        probabilities[records["column"]] = records["probability"]
        pairs = np.minimum(probabilities[:-step], probabilities[step:])
        recent = {index: item for index, item in self._recent_rows.items() if index >= row - step}
        self._recent_rows = recent | {row: (records, pairs)}
        if row - step not in recent:
            return
        upper_records, upper_pairs = recent[row - step]
        squares = np.minimum(upper_pairs, pairs)
        column = squares.argmax()
        best = self.deciding_tile
        if squares[column] > (-1 if best is None else best["probability"]):
            tiles = np.concatenate([upper_records, records])
            tiles = tiles[(tiles["column"] == column) | (tiles["column"] == column + step)]
            self.deciding_tile = tiles[tiles["probability"].argmin()]


class _Run(NamedTuple):
    start: int
    end: int  # exclusive
    region: _Region


class _Region:
    """The bounding box of connected positions, as a node of a disjoint-set forest."""

    def __init__(self, top: int, left: int, right: int) -> None:
        self.top = top
        self.left = left
        self.right = right  # exclusive
        self._parent: _Region | None = None

    def find_root(self) -> _Region:
        root = self
        while root._parent:
            root = root._parent
        return root

    def merge_into(self, other: _Region) -> None:
        """Merge two roots, of which `other` remains one."""
        if other is not self:
            other.top = min(other.top, self.top)
            other.left = min(other.left, self.left)
            other.right = max(other.right, self.right)
            self._parent = other


class _RegionTracker:
    """Measures the regions of positions that share an edge, from one row at a time."""

    def __init__(self) -> None:
        self.max_length = 0  # the longest side of a bounding box
        self._previous_row = -1
        self._previous_runs: list[_Run] = []

    def add_row(self, row: int, columns: Array) -> None:
        """Add the ascending `columns` of a row that is below all earlier ones."""
        above = self._previous_runs if row == self._previous_row + 1 else []
        gaps = np.flatnonzero(np.diff(columns) > 1)
        starts = [int(columns[0]), *columns[gaps + 1].tolist()]
        ends = [*(columns[gaps] + 1).tolist(), int(columns[-1]) + 1]
        runs = []
        first = 0  # of the runs above that can still touch one
        for start, end in zip(starts, ends, strict=True):
            region = _Region(row, start, end)
            runs.append(_Run(start, end, region))
            while first < len(above) and above[first].end <= start:
                first += 1
            index = first
            while index < len(above) and above[index].start < end:
                root = above[index].region.find_root()
                region.merge_into(root)
                region = root
                index += 1
            self.max_length = max(self.max_length, row + 1 - region.top, region.right - region.left)
        self._previous_row = row
        self._previous_runs = runs


def _format_count(tile_count: int) -> str:
    return "1 tile" if tile_count == 1 else f"{tile_count:,} tiles"
