"""How wrong the answers were: daily tallies of the errors, and the report from them.

Reports read only the tallies, so their time does not grow with the history.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Annotated, Any, TypedDict

import numpy as np
from sqlalchemy import Connection, func, select

from gpucast_data.io.periods import DAY_S
from gpucast_data.kernels.base import Value
from gpucast_data.stores.observations.database import Database
from gpucast_data.stores.observations.observation import Observation
from gpucast_data.stores.observations.tables import TALLIES

LABELS = ("model_version", "op", "gpu", "reading")
_SUMS = ("observations", "covered", "error_sum", "log_ratio_sum")
_BINS_PER_DOUBLING = 8
_LEAST_ERROR, _MOST_ERROR = 2.0**-10, 2.0**6


class DriftGroup(TypedDict):
    """The errors of one reading, for one op on one GPU under one model."""

    model_version: str
    op: str
    gpu: str
    reading: str
    observations: Annotated[int, "How many observations had this reading."]
    mean_error: Annotated[float, "The mean of |predicted - measured| / measured."]
    median_error: Annotated[
        float, "The median of |predicted - measured| / measured, to within a tenth of itself."
    ]
    p90_error: Annotated[
        float, "The 90th percentile of |predicted - measured| / measured, to within a tenth of itself."
    ]
    bias: Annotated[
        float, "The geometric mean of predicted / measured, less 1. Below 0, answers are too low."
    ]
    coverage: Annotated[float, "The share of readings that were inside their 90% interval."]


def relative_error(predicted: Value, measured: Value) -> Value:
    return abs(predicted - measured) / measured


def tally(database: Database, connection: Connection, new: Iterable[Observation], unix_s: float) -> None:
    sums: dict[tuple[Any, ...], Any] = defaultdict(lambda: np.zeros(len(_SUMS)))
    for one in new:
        labels = (int(unix_s // DAY_S), one.model_version, one.query["op"], one.gpu)
        for reading, measured in one.measured.items():
            estimate = one.predicted[reading]
            error = relative_error(estimate["value"], measured)
            error_bin = math.ceil(_BINS_PER_DOUBLING * math.log2(min(max(error, _LEAST_ERROR), _MOST_ERROR)))
            covered = estimate["low"] <= measured <= estimate["high"]
            log_ratio = math.log(max(estimate["value"] / measured, 1e-9))
            sums[*labels, reading, error_bin] += (1, covered, error, log_ratio)
    if sums:
        insert = database.insert(TALLIES)
        added = {name: TALLIES.c[name] + insert.excluded[name] for name in _SUMS}
        # Writers that lock rows in the same order cannot deadlock.
        rows = [
            dict(zip(TALLIES.c.keys(), (*key, int(count), int(covered), *map(float, rest)), strict=True))
            for key, (count, covered, *rest) in sorted(sums.items())
        ]
        connection.execute(insert.on_conflict_do_update(index_elements=TALLIES.primary_key, set_=added), rows)


def drift(database: Database, days: int) -> list[DriftGroup]:
    """The errors over today and the ``days`` whole days before it, in UTC."""
    keys = [TALLIES.c[name] for name in (*LABELS, "error_bin")]
    query = (
        select(*keys, *(func.sum(TALLIES.c[name]) for name in _SUMS))
        .where(TALLIES.c.unix_day >= int(time.time() // DAY_S) - days)
        .group_by(*keys)
        .order_by(*keys)
    )
    with database.transaction() as connection:
        rows = connection.execute(query).all()
    return [
        _group(labels, [row[len(keys) :] for row in bins])
        for labels, bins in groupby(rows, lambda row: row[: len(LABELS)])
    ]


def _group(labels: Sequence[str], bins: Sequence[Sequence[float]]) -> DriftGroup:
    counts, covered, errors, log_ratios = np.array(bins, dtype=np.float64).T
    total = counts.sum()
    median, p90 = (errors / counts)[counts.cumsum().searchsorted([0.5 * total, 0.9 * total])]
    return {
        "model_version": labels[0],
        "op": labels[1],
        "gpu": labels[2],
        "reading": labels[3],
        "observations": int(total),
        "mean_error": float(errors.sum() / total),
        "median_error": float(median),
        "p90_error": float(p90),
        "bias": math.expm1(log_ratios.sum() / total),
        "coverage": float(covered.sum() / total),
    }
