"""90% intervals, and the conformal rule that sets one from held-out errors."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpucast_models.stats.arrays import Mask
from gpucast_models.stats.errors import rounded

_TAIL = 0.05
_LEAST_ROWS = 30


class Interval(NamedTuple):
    """The 5th and 95th percentiles of log(measured / predicted): numbers, arrays or values being compiled."""

    low: Any
    high: Any

    def hull(self, other: "Interval") -> "Interval":
        return Interval(min(self.low, other.low), max(self.high, other.high))

    def widened(self, *doubts: float) -> "Interval":
        """With independent doubts, each a logarithm, added to both ends in quadrature."""
        return Interval(-math.hypot(self.low, *doubts), math.hypot(self.high, *doubts))

    def covers(self, errors: ArrayLike) -> Mask:
        logs = np.asarray(errors, float)
        return np.asarray((self.low <= logs) & (logs <= self.high))


UNSCORED = Interval(-0.7, 0.7)
"""A factor of two each way, for a model that had too few held-out rows to be scored."""


SHORT_MS, LONG_MS = 0.01, 0.1


def by_runtime(short: Interval, long: Interval, runtime_ms: Any) -> Interval:
    """``short`` up to SHORT_MS, ``long`` from LONG_MS, and a blend between them."""
    share = np.minimum(np.maximum(np.log(LONG_MS / runtime_ms) / math.log(LONG_MS / SHORT_MS), 0), 1)
    return Interval(*(end + share * (other - end) for end, other in zip(long, short, strict=True)))


def conformal(
    errors: ArrayLike, groups: ArrayLike, otherwise: Interval = UNSCORED, *, symmetric: bool = False
) -> Interval:
    """The interval for a new group's rows, from each held-out row's error (or NaN) and its group.

    Rows of one group are near copies, so the sample size that counts is the number of groups. With few of
    them, a new one falls outside their percentiles more often, and the tails are cut further out.
    ``symmetric`` is for groups so few that the side on which they fell says little about the next one.
    """
    logs = np.asarray(errors, float)
    measured = ~np.isnan(logs)
    count, logs = len(set(np.asarray(groups)[measured].tolist())), logs[measured]
    if symmetric:
        logs = np.concatenate([logs, -logs])
    if len(logs) < _LEAST_ROWS or count < 2:
        return otherwise
    tail = _TAIL * (count - 1) / (count + 1)
    low, high = np.quantile(logs, [tail, 1 - tail])
    return Interval(rounded(min(low, 0)), rounded(max(high, 0)))
