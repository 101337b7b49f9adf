"""A history's demand: more or less of the same work, its trend, and the plan that ``plan buy`` takes."""

import math
from collections import Counter
from collections.abc import Mapping
from statistics import NormalDist

import numpy as np
import pandas as pd

from gpucast_data.io.periods import DAY_S, HOUR_S, HOURS_A_YEAR, WEEK_S
from gpucast_data.readers.cluster.inventory import known_gpu
from gpucast_data.readers.prices import Prices
from gpucast_data.schema.answers import ENDS, Estimate, divided_by, estimate_of
from gpucast_data.schema.errors import InputError
from gpucast_models.stats.arrays import Floats
from gpucast_planner.cluster.forecast_answers import BatchDemand
from gpucast_planner.cluster.forecast_options import WhatifOptions
from gpucast_planner.cluster.replay_nodes import ReplayNodes

MAX_JOBS = 3_000_000
_QUARTER_S = HOURS_A_YEAR / 4 * HOUR_S
_LEAST_TREND_WEEKS, _MOST_TREND_WEEKS = 12, 52
# plan buy looks this far beyond its first quarter, by default.
_QUARTERS_AHEAD = 7
# A plan keeps the cluster as full as it has lately been, within what queues usually reach.
_UTILISATIONS = (0.5, 0.95)


def with_demand(jobs: pd.DataFrame, demand: float) -> pd.DataFrame:
    """Work comes in bursts, so what is dropped, or copied to another week, is a user's whole day."""
    if len(jobs) * max(demand, 1) > MAX_JOBS:
        message = f"A replay has at most {MAX_JOBS:,} jobs. Give a shorter history, or less demand."
        raise InputError("demand" if demand > 1 else "jobs", message, "too_large")
    draw = np.random.default_rng(0)
    first_s, span_s = jobs.arrival_s.min(), np.ptp(jobs.arrival_s) + 1
    bursts = (
        jobs.groupby([jobs.user, jobs.account, jobs.arrival_s // DAY_S], observed=True).ngroup().to_numpy()
    )
    work = (jobs.gpus * jobs.runtime_s).to_numpy(float)
    # Whole weeks, or days, keep the rhythm of the load.
    step_s = next((step for step in (WEEK_S, DAY_S) if span_s >= 2 * step), span_s / 24)
    steps = math.ceil(span_s / step_s)
    copies = []
    for copy in range(math.ceil(demand)):
        order = np.argsort(draw.permutation(bursts.max() + 1)[bursts], kind="stable")
        taken = order[np.cumsum(work[order]) - work[order] / 2 <= (demand - copy) * work.sum()]
        since_s = jobs.arrival_s.to_numpy(float) - first_s
        if copy:
            # Each stays within the history's span, which may end within a step.
            room = np.ceil((span_s - since_s % step_s) / step_s)
            since_s = (since_s + draw.integers(1, steps, bursts.max() + 1)[bursts] * step_s) % (room * step_s)
        copies.append(jobs.assign(arrival_s=first_s + since_s).iloc[np.sort(taken)])
    return pd.concat(copies, ignore_index=True) if any(map(len, copies)) else jobs.iloc[:1]


def batch_demand(jobs: pd.DataFrame, gpu: str, gpu_hours: Floats, options: WhatifOptions) -> BatchDemand:
    """``gpu_hours`` are what each job would take of ``gpu``."""
    last_s = jobs.arrival_s.max()
    ago_s = last_s - jobs.arrival_s.to_numpy(float)
    span_s = ago_s.max()
    if span_s < WEEK_S:  # Work that arrives in a moment still takes its time.
        span_s = max((jobs.start_s + jobs.runtime_s).max() - jobs.arrival_s.min(), 1)
    hours = gpu_hours[ago_s <= _QUARTER_S].sum() * _QUARTER_S / min(span_s, _QUARTER_S)
    weeks = min(int(ago_s.max() // WEEK_S), _MOST_TREND_WEEKS)
    weekly = np.bincount((ago_s // WEEK_S).astype(int), gpu_hours)[:weeks][::-1]
    trend = _trend(weekly * _QUARTER_S / WEEK_S / hours) if weeks >= _LEAST_TREND_WEEKS and hours else None
    growth = options.growth_per_quarter
    if growth is None:
        # A plan compounds its growth and the trend is a line, so the two are made to meet at the plan's end.
        rise = trend["value"] if trend and trend["low"] > 0 else 0.0
        growth = round((1 + _QUARTERS_AHEAD * rise) ** (1 / _QUARTERS_AHEAD) - 1, 3)
    return {
        "gpu": gpu,
        "gpu_hours_per_quarter": float(hours * options.demand),
        "trend_per_quarter": trend,
        "growth_per_quarter": growth,
    }


def _trend(weekly: Floats) -> Estimate:
    """A line through the weeks: what it rises by in a quarter."""
    (slope, _), covariance = np.polyfit(np.arange(len(weekly)), weekly, 1, cov=True)
    doubt = NormalDist().inv_cdf(0.95) * math.sqrt(covariance[0, 0])
    return estimate_of(float((slope + off) * _QUARTER_S / WEEK_S) for off in (0, -doubt, doubt))


def buy_plan(
    demand: BatchDemand,
    cluster: ReplayNodes,
    slowdowns: Mapping[str, Estimate],
    busy_share: float,
    prices: Prices,
) -> dict[str, object] | None:
    """Nodes that stay are owned, and added types are on offer. ``slowdowns`` are against the demand's GPU.

    ``busy_share`` is how full the cluster has been. That allows for its downtime, so the plan has no spares.
    """
    kept = ReplayNodes(cluster.nodes[: len(cluster.nodes) - cluster.added]).gpus_by_type()
    servers, rents = {}, {}
    for name, slowdown in slowdowns.items():
        if not (gpu := known_gpu(name)):
            return None
        ((each, _),) = Counter(node.gpus for node in cluster.nodes if node.gpu == name).most_common(1)
        price, speed = prices.of(gpu), divided_by(1, slowdown)
        servers[name] = {"gpus": each, "owned": kept[name] // each, "usd": None, "rentable": bool(price)} | {
            f"batch_speed{'' if end == 'value' else f'_{end}'}": round(speed[end], 4) for end in ENDS
        }
        # A plan lists its GPUs by their rents, even those that are not rentable.
        rents[name] = price.usd_per_gpu_hour if price else 1
    return {
        "prices": rents,
        "buy": {
            "servers": servers,
            "batch_gpu": demand["gpu"],
            "batch_gpu_hours": round(demand["gpu_hours_per_quarter"], 1),
            "batch_utilisation": math.ceil(100 * np.clip(busy_share + 0.001, *_UTILISATIONS)) / 100,
            "spares": 0,
            "growth_per_quarter": demand["growth_per_quarter"],
        },
    }
