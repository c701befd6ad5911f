"""The balanced profile's test, tabulated for a decision that reads one network and two classes.

A network evicts NumPy's code from the CPU cache, so the full test of a lone image would add several
percent to the time of a small network.
"""

import functools
import math

import numpy as np

from bcsdk.runtime.early_exit.criterion import ExitCriterion
from bcsdk.runtime.early_exit.margins import MAX_PROBABILITY_ERROR
from bcsdk.types import Array

_MAX_LOG_ODDS = 20.0
_MIN_STEP = 0.02


class StabilityTable:
    """Whether the result is stable on a grid of log odds, whose step is at least `margin`."""

    def __init__(self, criterion: ExitCriterion, margin: float) -> None:
        self._criterion = criterion
        self._step = max(margin, _MIN_STEP)

    def is_stable(self, first: float, second: float) -> bool:
        """Return True if the grid points on both sides of two class probabilities are stable."""
        if not (0 < first <= 1 and 0 < second <= 1):
            return False
        index = math.floor((math.log(second / first) + _MAX_LOG_ODDS) / self._step)
        return index >= 0 and self._points[index : index + 2] == b"\1\1"

    @functools.cached_property
    def _points(self) -> bytes:
        log_odds = np.arange(-_MAX_LOG_ODDS, _MAX_LOG_ODDS, self._step)
        errors = np.array([0, self._step, -self._step])
        odds, factors = map(_convert_to_odds, (log_odds, errors))
        return self._criterion.find_stable_cases({}, odds, factors, MAX_PROBABILITY_ERROR).tobytes()


def _convert_to_odds(log_odds: Array) -> Array:
    """Return the unnormalized probabilities of two classes, with the shape (len, 1, 2)."""
    return np.asarray(np.exp(log_odds[:, None, None] * [0, 1]))
