"""Learn power as a share of the range from idle to the limit, and score that on each GPU left out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpucast_data.gpus import Gpu
from gpucast_models.bundle.family import Series
from gpucast_models.bundle.forest import Forest
from gpucast_models.kernels.fitting.boosting import Trees, fit_forest
from gpucast_models.kernels.fitting.rows import Rows
from gpucast_models.kernels.machine_code.program import names_of
from gpucast_models.physics.features import POWER_FEATURES, Conditions
from gpucast_models.stats.arrays import Floats
from gpucast_models.stats.intervals import Interval

# Many readings of short kernels are far too low: their loops ended before the sensor's one-second average
# caught up. None is too high. So what carries over to other GPUs follows the upper readings.
_SHARED_TREES = Trees(48, 5, 0.25, 200, quantile=0.85)
_OWN_ROWS = 50_000
_SHARED_ROWS_A_SERIES = 3000
# Fewer readings than these cannot speak for a GPU.
_LEAST_ROWS, _LEAST_SITES = 20, 3
# So few GPUs cannot rule out that the next one draws this much more, or less.
_NARROWEST = Interval(-0.25, 0.25)


@dataclass(frozen=True)
class PowerRows:
    gpu: Gpu
    samples: NDArray[np.float32]
    power_w: Floats
    runtime_ms: Floats
    sites: frozenset[int]

    @property
    def range_w(self) -> float:
        return self.gpu.limit_w - self.gpu.idle_w


def power_rows(
    series: Series, rows: Rows, columns: Sequence[str] = POWER_FEATURES, most: int = _SHARED_ROWS_A_SERIES
) -> list[PowerRows]:
    """A sample of the rows that have a reading: one item, or none."""
    rows = rows.take(~np.isnan(rows.power_w)).sample(most)
    if not len(rows):
        return []
    return [
        PowerRows(
            rows.gpu,
            rows.describe(series.rates, columns)[1],
            rows.power_w,
            rows.runtime_ms,
            frozenset(rows.site_hash),
        )
    ]


def fit_own_power(data: Sequence[tuple[Series, Rows]], trees: Trees) -> dict[Gpu, Forest]:
    """A forest for each GPU that has readings of this family."""
    unused = vars(Conditions())
    columns = [name for name in names_of(data[0][1].kind)[0] if name not in unused]
    by_gpu: dict[Gpu, list[PowerRows]] = defaultdict(list)
    for series, rows in data:
        by_gpu[series.gpu] += power_rows(series, rows, columns, _OWN_ROWS)
    return {
        gpu: _fit(parts, columns, trees)
        for gpu, parts in by_gpu.items()
        if sum(len(part.power_w) for part in parts) >= _LEAST_ROWS
        and len({site for part in parts for site in part.sites}) >= _LEAST_SITES
    }


def fit_shared_power(parts: Sequence[PowerRows]) -> Forest:
    return _fit(parts, POWER_FEATURES, _SHARED_TREES) if parts else Forest.empty()


def _fit(parts: Sequence[PowerRows], columns: Sequence[str], trees: Trees) -> Forest:
    share = np.concatenate([(part.power_w - part.gpu.idle_w) / part.range_w for part in parts])
    # Error is judged against the reading, so a watt counts for more at low power.
    weight = np.concatenate([part.range_w / part.power_w for part in parts])
    return fit_forest(
        np.concatenate([part.samples for part in parts]), share, weight / weight.mean(), columns, trees
    )
