"""Forecast each job's runtime, safe limit and wait from its precedents.

Each precedent gets a vote, by how alike it is. What makes jobs alike is learned from the history itself,
again each time that it has grown by an eighth, and only from the jobs that had ended by then.

A job that timed out had more to do, so one like it is taken to use all of its own limit.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpucast_data.schema.progress import Progress, silent
from gpucast_models.stats.arrays import Floats, Ints, Mask
from gpucast_planner.cluster.like_jobs import SHORTEST_S, Outcome, PastJobs, Precedents, closeness
from gpucast_planner.cluster.safe_limits import MOST_CUT_SHARES, LimitChooser, Rungs, rungs_for

# What each kind of likeness adds to the logarithm of a vote, for runtimes and for waits, until a history says
# otherwise. `python -m research.cluster_forecasts` fits them. Those of names, queues and GPU types
# are assumed, as its history has none.
USUAL_WEIGHTS = {
    "same_user": (0.89, -0.2),
    "same_account": (0.91, 0.17),
    "same_queue": (0.5, 1.5),
    "same_name": (1.0, 0.0),
    "same_stem": (1.5, 0.0),
    "same_gpu": (0.5, 1.5),
    "same_gpus": (-0.12, -0.49),
    "same_limit_s": (1.02, -0.78),
    "limits_apart": (-0.11, -0.77),
    "sizes_apart": (-0.68, -0.73),
    "place": (-0.32, -0.34),
    "place_among_like": (0.16, 0.2),
    "since_submit": (-0.26, -0.38),
    "since_end": (0.1, 0.31),
    "time_of_day": (0.19, 0.36),
    "daily": (0.14, 0.08),
    "hourly": (1.09, 0.01),
    "timed_out": (0.52, 0.07),
    "timed_out_sooner": (1.34, -0.13),
    "failed": (-0.45, -0.2),
    "cancelled": (-0.1, 0.12),
    "as_the_last": (0.45, 0.46),
    "same_run_before_like": (0.51, 0.49),
    "same_pause_after_like": (0.66, 0.66),
    "same_run_before_own": (0.12, 0.51),
    "same_pause_after_own": (0.39, 0.53),
    "length": (0.07, -0.01),
}
OUTCOMES: tuple[Outcome, ...] = ("runtime", "wait")
LEAST_JOBS = 200
"""Until this many jobs have ended, the usual weights hold and no limit is shortened."""
_GROWTH, _LATEST_JOBS, _JOBS_AT_ONCE = 1.125, 3000, 4096
# The usual weights count as much as some hundreds of jobs.
_FIRMNESS, _STEPS = 50.0, 3
_LEAST_CREDIT = 0.02
# Votes that are spread a little wider than those fitted forecast later jobs better.
_SOFTENING = 0.8
_UNKNOWN_RUNTIME_S = 3600.0
# Some jobs go like none of their precedents, so this much of the vote at each end leaves about 5% of jobs.
_TAIL = 0.015
_Number = TypeVar("_Number", bound=np.generic)


class _Learned(NamedTuple):
    weights: Mapping[Outcome, Floats]
    chooser: LimitChooser


def forecast(past: PastJobs, rows: Ints, progress: Progress = silent) -> pd.DataFrame:
    """A row for each of ``rows``. ``chance_cut`` is the chance that ``limit_s`` ends the job sooner."""
    refits = [0, LEAST_JOBS]
    while refits[-1] <= len(past.ended):
        refits.append(math.ceil(refits[-1] * _GROWTH))
    stages = np.array(refits)[np.searchsorted(refits, past.known[rows], side="right") - 1]
    parts, done = [], 0
    for known in np.unique(stages):
        learned, in_stage = _learn(past, past.ended[:known][-_LATEST_JOBS:]), rows[stages == known]
        prices = _prices(past, in_stage, learned)
        for some, some_prices in zip(_batches(in_stage), _batches(prices), strict=True):
            parts.append(_forecast(past, some, learned, some_prices))
            done += len(some)
            progress("Forecasting jobs", done, len(rows))
    return pd.concat(parts).loc[rows]


def _batches(values: NDArray[_Number]) -> list[NDArray[_Number]]:
    return np.array_split(values, len(values) // _JOBS_AT_ONCE + 1)


def _learn(past: PastJobs, rows: Ints) -> _Learned:
    weights = dict(zip(OUTCOMES, np.array(list(USUAL_WEIGHTS.values())).T, strict=True))
    for outcome, usual in weights.items():
        weights[outcome] = fitted_weights(past.precedents(rows, outcome), past.real_s[outcome][rows], usual)
    return _Learned(weights, LimitChooser.fitted(*_how_they_ran(past, rows, weights["runtime"])))


def _prices(past: PastJobs, rows: Ints, learned: _Learned) -> Floats:
    known = past.known[rows]
    first = max(known.min() - max(MOST_CUT_SHARES), 0)
    ended = past.ended[first : known.max()]
    newly_cut = [
        learned.chooser.newly_cut(*_how_they_ran(past, some, learned.weights["runtime"]))
        for some in _batches(ended)
    ]
    work = past.real_s["runtime"][ended] * past.size[ended]
    prices = learned.chooser.lowest_prices(np.vstack(newly_cut), work, known - first)
    return np.where(known < LEAST_JOBS, np.inf, prices)


def _how_they_ran(past: PastJobs, rows: Ints, weights: Floats) -> tuple[Rungs, Floats, Mask]:
    runs = past.precedents(rows, "runtime")
    return _rungs(past, rows, runs, _votes(runs, weights)), past.real_s["runtime"][rows], past.timed_out[rows]


def fitted_weights(
    precedents: Precedents, real_s: Floats, usual: Floats, firmness: float = _FIRMNESS, steps: int = _STEPS
) -> Floats:
    """Move the votes toward the precedents that came near the truth, by Newton steps on a mixture."""
    likeness = _stacked(precedents)
    pairs = likeness.reshape(-1, len(usual))
    credit = closeness(precedents.seconds, real_s[:, None]) ** 2 + _LEAST_CREDIT
    weights = usual
    for _ in range(steps):
        votes = _shares(likeness @ weights.astype(np.float32), precedents).astype(np.float32)
        earned = votes * credit / np.maximum((votes * credit).sum(1, keepdims=True), 1e-12)
        means = np.einsum("jp,jpl->jl", votes, likeness)
        curvature = (pairs * votes.reshape(-1, 1)).T @ pairs - means.T @ means
        slope = (earned - votes).ravel().astype(np.float32) @ pairs - firmness * (weights - usual)
        weights = weights + np.linalg.solve(curvature + firmness * np.eye(len(usual)), slope)
    return weights


def _forecast(past: PastJobs, rows: Ints, learned: _Learned, prices: Floats) -> pd.DataFrame:
    runs, waits = (past.precedents(rows, outcome) for outcome in OUTCOMES)
    run_votes, wait_votes = _votes(runs, learned.weights["runtime"]), _votes(waits, learned.weights["wait"])
    has_precedent, asked_s = runs.exists.any(1), past.limit_s[rows]
    limit_s, chance_cut = learned.chooser.choose(_rungs(past, rows, runs, run_votes), prices)
    runtime_s, runtime_low_s, runtime_high_s = np.where(
        has_precedent,
        _estimate(runs.seconds, run_votes),
        np.where(np.isfinite(asked_s), asked_s, _UNKNOWN_RUNTIME_S),
    )
    wait_s, wait_low_s, wait_high_s = np.maximum(_estimate(waits.seconds, wait_votes), SHORTEST_S["wait"])
    columns = {
        "runtime_s": np.minimum(runtime_s, limit_s),
        "limit_s": limit_s,
        "wait_s": wait_s,
        "runtime_low_s": np.minimum(runtime_low_s, limit_s),
        "runtime_high_s": runtime_high_s,
        "wait_low_s": wait_low_s,
        "wait_high_s": wait_high_s,
        "chance_cut": chance_cut,
        "chance_timeout": (run_votes * (runs.seconds >= asked_s[:, None])).sum(1),
    }
    return pd.DataFrame(columns, index=rows)


def _rungs(past: PastJobs, rows: Ints, runs: Precedents, votes: Floats) -> Rungs:
    return rungs_for(past.limit_s[rows], past.longest_s[rows], past.size[rows], runs, votes)


def _stacked(precedents: Precedents) -> NDArray[np.float32]:
    return np.stack([precedents.likeness[name] for name in USUAL_WEIGHTS], axis=-1)


def _votes(precedents: Precedents, weights: Floats) -> Floats:
    # Not a matrix product, whose rounding would depend on the other jobs in the batch.
    terms = (weight * precedents.likeness[name] for name, weight in zip(USUAL_WEIGHTS, weights, strict=True))
    return _shares(_SOFTENING * np.asarray(sum(terms)), precedents)


def _shares(scores: NDArray[np.floating], precedents: Precedents) -> Floats:
    """They add up to 1 for each job, or to 0 if it has no precedent."""
    scores = np.where(precedents.exists, scores, -1e9)
    votes = np.exp(scores - scores.max(1, keepdims=True)) * precedents.exists
    return np.asarray(votes / np.maximum(votes.sum(1, keepdims=True), 1))


def _estimate(seconds: Floats, votes: Floats) -> Floats:
    """The value that is expected to come closest, and the ends of a 90% interval that holds it."""
    order = np.argsort(seconds, axis=1, kind="stable")
    seconds, votes = np.take_along_axis(seconds, order, 1), np.take_along_axis(votes, order, 1)
    of_longer = np.cumsum((votes / seconds)[:, ::-1], 1)[:, ::-1] - votes / seconds
    expected_closeness = np.cumsum(votes * seconds, 1) / seconds + seconds * of_longer
    best, below = expected_closeness.argmax(1), np.cumsum(votes, 1)
    low, high = ((below >= share).argmax(1) for share in (_TAIL, 1 - _TAIL))
    places = np.stack([best, np.minimum(low, best), np.maximum(high, best)], axis=1)
    return np.take_along_axis(seconds, places, 1).T
