"""The figures of a replay, from the table of its jobs."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from gpucast_data.io.periods import HOUR_S
from gpucast_data.readers.cluster.inventory import known_gpu
from gpucast_data.schema.answers import ENDS, Estimate, divided_by, estimate_of
from gpucast_models.stats.arrays import Floats
from gpucast_planner.cluster.forecast_answers import (
    Fidelity,
    Replayed,
    SizeChange,
    SpeedBasis,
    SpeedUsed,
    TypeUse,
    Waits,
)
from gpucast_planner.cluster.job_speeds import SAME
from gpucast_planner.cluster.like_jobs import SHORTEST_S, closeness
from gpucast_planner.cluster.replay_nodes import ReplayNodes

_SIZES = {"1": 1, "2-4": 4, "5-8": 8, "9-32": 32, "33+": math.inf}
_REALLY_WAITED_S = 600


def wait_closeness(jobs: pd.DataFrame) -> Floats:
    return closeness(*_at_least_a_minute(jobs))


def fidelity_of(jobs: pd.DataFrame) -> Fidelity:
    replayed_s, real_s = _at_least_a_minute(jobs)
    is_near, waited = closeness(replayed_s, real_s) >= 0.5, real_s > _REALLY_WAITED_S
    return {
        "mean_wait_ratio": float(replayed_s.mean() / real_s.mean()),
        "within_2x": float(is_near.mean()),
        "within_2x_of_waiting": float(is_near[waited].mean()) if waited.any() else None,
        "sizes": [
            {
                "gpus": size,
                "jobs": len(own),
                "real": _waits(own.start_s - own.arrival_s),
                "replayed": _waits(own.wait_s),
            }
            for size, own in (("all", jobs), *_by_size(jobs))
        ],
    }


def summary_of(
    replays: Sequence[pd.DataFrame], cluster: ReplayNodes, unplaced: int, cap_w: float | None
) -> Replayed:
    """The first replay is at the expected speeds, and any others at the ends of their intervals."""

    def spanning(values: Iterator[float]) -> Estimate:
        figures = [float(value) for value in values]
        return estimate_of((figures[0], min(figures), max(figures)))

    types = cluster.gpus_by_type()
    limits_w = [count * gpu.limit_under(cap_w) for name, count in types.items() if (gpu := known_gpu(name))]
    return {
        "gpus": types.total(),
        "jobs": len(replays[0]),
        "unplaced_jobs": unplaced,
        "mean_wait_s": spanning(jobs.wait_s.mean() for jobs in replays),
        "median_wait_s": spanning(jobs.wait_s.median() for jobs in replays),
        "p90_wait_s": spanning(float(jobs.wait_s.quantile(0.9)) for jobs in replays),
        "mean_turnaround_s": spanning((jobs.wait_s + jobs.ran_s).mean() for jobs in replays),
        "gpu_limit_kw": sum(limits_w) / 1000 if len(limits_w) == len(types) else None,
        "types": [_use_of(replays[0], gpu, gpus) for gpu, gpus in types.items()],
    }


def size_changes(before: pd.DataFrame, after: pd.DataFrame) -> list[SizeChange]:
    was, will_be = (
        {size: float(own.wait_s.mean()) for size, own in _by_size(jobs)} for jobs in (before, after)
    )
    return [
        {"gpus": size, "mean_wait_before_s": was.get(size), "mean_wait_after_s": will_be.get(size)}
        for size in _SIZES
        if size in was or size in will_be
    ]


def speeds_used(jobs: pd.DataFrame) -> list[SpeedUsed]:
    slowdowns: dict[tuple[str, str, SpeedBasis], list[Estimate]] = defaultdict(list)
    for gpu, way in zip(jobs.gpu, jobs.way, strict=True):
        if gpu != way.gpu or way.slowdown != SAME:
            slowdowns[gpu, way.gpu, way.move.basis].append(way.slowdown)
    return [
        {
            "from_gpu": from_gpu,
            "to_gpu": to_gpu,
            "basis": basis,
            "jobs": len(own),
            "speed": divided_by(1, estimate_of(sum(it[end] for it in own) / len(own) for end in ENDS)),
        }
        for (from_gpu, to_gpu, basis), own in sorted(slowdowns.items())
    ]


def _use_of(jobs: pd.DataFrame, gpu: str, gpus: int) -> TypeUse:
    first_s, last_s = jobs.arrival_s.min(), jobs.arrival_s.max()
    own = jobs[jobs.ran_on == gpu]
    start_s, held = own.arrival_s + own.wait_s, own.gpus * own.gpu_share
    within_s = (start_s + own.ran_s).clip(upper=last_s) - start_s.clip(upper=last_s)
    return {
        "gpu": gpu,
        "gpus": gpus,
        "jobs": len(own),
        "gpu_hours": float((held * own.ran_s).sum() / HOUR_S),
        "utilisation": float((held * within_s).sum() / gpus / max(last_s - first_s, 1)),
    }


def _at_least_a_minute(jobs: pd.DataFrame) -> list[Floats]:
    """The replayed waits and the real ones."""
    waits_s = jobs.wait_s, jobs.start_s - jobs.arrival_s
    return [np.maximum(wait_s.to_numpy(float), SHORTEST_S["wait"]) for wait_s in waits_s]


def _waits(wait_s: "pd.Series[float]") -> Waits:
    return {
        "mean_s": float(wait_s.mean()),
        "median_s": float(wait_s.median()),
        "p90_s": float(wait_s.quantile(0.9)),
    }


def _by_size(jobs: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    sizes = pd.cut(jobs.gpus, [0, *_SIZES.values()], labels=list(_SIZES))
    return ((str(size), own) for size, own in jobs.groupby(sizes, observed=True))
