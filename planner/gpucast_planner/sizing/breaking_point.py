"""The load at which pools stop holding their SLO, found by replay."""

import math
from collections.abc import Sequence
from dataclasses import replace

from gpucast_data.readers.traces.requests import MAX_REQUESTS
from gpucast_planner.simulation.pools import Pool, parts_of, replay
from gpucast_planner.simulation.summary import latencies
from gpucast_planner.sizing.pool_sizes import PoolSizes
from gpucast_planner.spec.plan import Plan

_MOST_GROWTH = 32
_FIRST_STRIDE, _PRECISION = 1.15, 1.02


def most_growth(plan: Plan, pools: Sequence[Pool]) -> float:
    """The largest multiple of their traffic that one workload's pools hold with headroom. 0 if none."""
    workload = pools[0].workload
    sizes = PoolSizes(plan, workload, [1])

    def holds(scale: float) -> bool:
        plan.tell_progress()
        grown = [replay(replace(pool, level=pool.level * scale), headroom=True) for pool in pools]
        return latencies(grown)["slo_attainment"] >= workload.slo.attainment

    overloaded = min(part.replicas / max(sizes.saturated_load(part), 1e-9) for part in parts_of(pools))
    low, high = 1.0, min(max(overloaded, 1), MAX_REQUESTS / len(workload.traffic.requests()), _MOST_GROWTH)
    while not holds(low):
        low, high = low / 2, low
        if low < 1 / _MOST_GROWTH:
            return 0
    # A fleet is sized to just hold, so the search goes out from there: large multiples are slow to replay.
    stride = _FIRST_STRIDE
    while high > low * _PRECISION:
        scale = min(low * stride, math.sqrt(low * high))
        low, high, stride = (scale, high, stride**2) if holds(scale) else (low, scale, stride)
    return low
