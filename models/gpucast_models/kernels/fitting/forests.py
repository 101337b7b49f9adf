"""Fit one family: rates for each series, one shared forest, then each series' own forest on top."""

from collections.abc import Sequence
from dataclasses import astuple

import numpy as np

from gpucast_data.gpus import Gpu
from gpucast_models.bundle.family import SHARED, Family, MemoryFit, Series
from gpucast_models.bundle.forest import Forest
from gpucast_models.kernels.fitting.boosting import Effort, fit_forest
from gpucast_models.kernels.fitting.rows import Rows
from gpucast_models.kernels.machine_code.program import names_of
from gpucast_models.kernels.machine_code.trees import forest_values
from gpucast_models.physics.features import POWER_ONLY_FEATURES
from gpucast_models.physics.runtime import Rates, demand_of, expected_ms
from gpucast_models.stats.arrays import Floats
from gpucast_models.stats.errors import log_errors
from gpucast_models.stats.solver import robust_fit

Measured = Sequence[tuple[Series, Rows]]

_LEAST_MEMORY_ROWS = 5
_MOST_RATE_ROWS, _NOISE = 2000, 0.1
# The least and the most of each rate, and how far its logarithm may be expected to lie from its start.
_RANGES = {
    "launch_ms": (0.001, 1, 0.2),
    "compute": (0.01, 2, 0.2),
    "memory": (0.01, 1.05, 0.1),
    "link": (0.001, 1, 1 / 3),
    "extra_passes": (1e-3, 100, 1 / 3),
    "vector_work": (1e-3, 100, 1 / 3),
    "step_ms": (1e-7, 1, 0.5),
    "wave_ms": (1e-7, 1, 0.5),
    "overlap": (1, 8, 0.1),
    "host_ms": (1e-4, 1, 2),
}


def fit_series(rows: Rows, start: Rates) -> Series:
    """All that is learned of a series but its forest and its interval."""
    rates = _fit_rates(rows, start)
    setting = rows.setting(rates)
    extents = rows.kernel.schedule(setting.dtype, setting.hardware).extents
    return Series(
        gpu=rows.gpu,
        backend=rows.backend,
        rows=len(rows),
        variants=frozenset(zip(rows.dtypes().tolist(), rows.variants().tolist(), strict=True)),
        extents={name: (float(np.min(values)), float(np.max(values))) for name, values in extents.items()},
        rates=rates,
        memory=_fit_memory(rows.take(~np.isnan(rows.memory_bytes))),
    )


def fit_family(
    name: str,
    data: Measured,
    effort: Effort,
    *,
    shared: Forest | None = None,
    own_for: Sequence[Gpu] | None = None,
) -> Family:
    """``shared`` is fitted unless given. With ``own_for``, only those GPUs get trees of their own."""
    kind = data[0][1].kind
    columns = [feature for feature in names_of(kind)[0] if feature not in POWER_ONLY_FEATURES]
    if shared is None:
        # Equal samples, so that the best measured GPU does not speak for all.
        parts = [
            _examples(series, rows.sample(effort.shared_rows // len(data)), columns) for series, rows in data
        ]
        samples, target, weight = (np.concatenate(part) for part in zip(*parts, strict=True))
        shared = fit_forest(samples, target, weight, columns, effort.shared)
    forests = {SHARED: shared}
    for series, rows in data:
        if own_for is None or series.gpu in own_for:
            samples, target, weight = _examples(series, rows.sample(effort.own_rows, seed=1), columns)
            left_over = target - forest_values(shared, samples, columns)
            forests[series.forest_name] = fit_forest(samples, left_over, weight, columns, effort.own)
        else:
            forests[series.forest_name] = Forest.empty()
    return Family(name=name, op=kind.op, series=tuple(series for series, _ in data), forests=forests)


def _examples(series: Series, rows: Rows, columns: Sequence[str]) -> tuple[np.ndarray, Floats, Floats]:
    """Features, the logarithm of device time over its physical estimate, and a weight."""
    rates = series.rates
    plain_ms, samples = rows.describe(rates, columns)
    host_ms = rows.eager * rates.host_ms
    device_ms = np.maximum(rows.runtime_ms - host_ms, rows.eager * plain_ms / 3)
    # An eager row that is mostly launch cost says little about device time.
    return samples, np.log(device_ms / plain_ms), (plain_ms / (plain_ms + host_ms)) ** 2


def _fit_memory(rows: Rows) -> MemoryFit | None:
    if len(rows) < _LEAST_MEMORY_ROWS:
        return None
    counted = rows.kernel.work(rows.setting(Rates()).dtype).memory_bytes
    slope = np.polyfit(counted, rows.memory_bytes, 1)[0] if np.ptp(counted) > 0.5 * np.max(counted) else 1
    ratio = max(1.0, float(slope))
    offsets = rows.memory_bytes - ratio * counted
    low, high = np.quantile(offsets, 0.05, method="lower"), np.quantile(offsets, 0.95, method="higher")
    return MemoryFit(ratio, (float(np.median(offsets)), float(low), float(high)))


def _fit_rates(rows: Rows, start: Rates) -> Rates:
    rows = rows.sample(_MOST_RATE_ROWS)
    kernel, setting = rows.kernel, rows.setting(start)
    demand = demand_of(kernel.schedule(setting.dtype, setting.hardware), setting.hardware)
    least, most, spread = np.transpose([_RANGES[name] for name in vars(start)])

    def errors(logs: Floats) -> Floats:
        rates = Rates.from_logs(logs)
        return log_errors(expected_ms(demand, rates) + rows.eager * rates.host_ms, rows.runtime_ms)

    bounds = np.log(least), np.log(most)
    logs = robust_fit(errors, np.log(astuple(start)), spread, noise=_NOISE, bounds=bounds)
    return Rates.from_logs(logs.round(4))
