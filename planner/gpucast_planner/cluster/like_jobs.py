"""For each job, the jobs like it that had ended when it was submitted, and the ways in which they are alike.

Nothing here reads a job that had not ended by then, so no forecast can see the future.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpucast_data.io.periods import DAY_S, HOUR_S
from gpucast_data.readers.cluster.history import hit_limit
from gpucast_models.stats.arrays import Floats, Ints, Mask

Outcome = Literal["runtime", "wait"]
SHORTEST_S: dict[Outcome, float] = {"runtime": 1, "wait": 60}
"""Anything shorter counts as this long."""

LIKE = ("user", "account", "queue", "stem", "gpu", "gpus", "limit_s")
LIKE_JOBS = 32
"""A job's first precedents share all of those columns."""
# The columns that each circle of jobs shares, and how many of its latest are looked at.
_CIRCLES = (
    (LIKE, LIKE_JOBS),
    (("user", "account"), 8),
    (("user", "name"), 6),
    (("user", "limit_s"), 6),
    (("queue", "gpu", "gpus"), 12),
    ((), 8),
)
_COMPARED = ("user", "account", "queue", "name", "stem", "gpu", "gpus", "limit_s")
_PLACES = np.concatenate([np.arange(count) for _, count in _CIRCLES])
_IS_NEAREST = np.arange(len(_PLACES)) < LIKE_JOBS
_Likeness = dict[str, NDArray[np.floating]]


class Precedents(NamedTuple):
    """A row for each job, and a column for each of its precedents."""

    exists: Mask
    seconds: Floats
    """What would happen if the job went as this precedent did."""
    likeness: dict[str, NDArray[np.float32]]


def closeness(one: Floats, other: Floats) -> Floats:
    """The smaller over the larger."""
    return np.asarray(np.minimum(one, other) / np.maximum(one, other))


class Circle:
    """The ended jobs of each group, in the order in which they ended."""

    def __init__(self, groups: Ints, ended: Ints, known: Ints) -> None:
        keys = groups[ended] * len(groups) + np.arange(len(ended))
        order = np.argsort(keys)
        # The -1 at the end stands for a job that does not exist.
        self._jobs = np.append(ended[order], -1)
        self._first, self._after = (
            np.searchsorted(keys[order], groups * len(groups) + place) for place in (0, known)
        )

    def latest(self, rows: Ints, count: int) -> Ints:
        """For each row, the last jobs of its group to end before it was submitted, or -1."""
        places = self._after[rows, None] - 1 - np.arange(count)
        return self._jobs[np.where(places >= self._first[rows, None], places, -1)]


class PastJobs:
    def __init__(self, jobs: pd.DataFrame) -> None:
        # Runs of one script often differ only in a number.
        stems = jobs.name.cat.categories.astype(str).str.replace(r"\d+", "#", regex=True)
        self._jobs = jobs.assign(stem=pd.factorize(stems)[0][jobs.name.cat.codes])
        self.submit_s, self._end_s = jobs.submit_s.to_numpy(float), jobs.end_s.to_numpy(float)
        self.limit_s = jobs.limit_s.where(jobs.limit_s > 0).fillna(np.inf).to_numpy(float)
        self.size = jobs.gpus.where(jobs.gpus > 0, jobs.nodes).clip(lower=1).to_numpy(float)
        self.timed_out = hit_limit(jobs).to_numpy(bool)
        self._failed = ~self.timed_out & ~jobs.state.isin(("completed", "unknown", "cancelled")).to_numpy()
        self._cancelled = (jobs.state == "cancelled").to_numpy(bool)
        self.real_s: dict[Outcome, Floats] = {
            "runtime": (jobs.end_s - jobs.start_s).clip(lower=SHORTEST_S["runtime"]).to_numpy(float),
            "wait": (jobs.start_s - jobs.submit_s).clip(lower=SHORTEST_S["wait"]).to_numpy(float),
        }
        ran = np.flatnonzero(np.isfinite(self.real_s["runtime"]))
        self.ended: Ints = ran[np.argsort(self._end_s[ran], kind="stable")]
        """The jobs that ran, in the order in which they ended."""
        self.known: Ints = np.searchsorted(self._end_s[self.ended], self.submit_s)
        """How many of those had ended before each job was submitted."""
        self.longest_s: Floats = np.maximum.accumulate(np.append(0, self.real_s["runtime"][self.ended]))[
            self.known
        ]
        """The longest run among them."""
        self._circles = [(self.circle(columns), count) for columns, count in _CIRCLES]
        self._codes = {column: self._groups([column]) for column in _COMPARED}
        everyone = np.arange(len(jobs))
        self._last = {
            whose: circle.latest(everyone, 1)[:, 0]
            for whose, (circle, _) in zip(("like", "own"), self._circles, strict=False)
        }

    def circle(self, columns: Sequence[str]) -> Circle:
        return Circle(self._groups(columns), self.ended, self.known)

    def precedents(self, rows: Ints, outcome: Outcome) -> Precedents:
        others = np.hstack([circle.latest(rows, count) for circle, count in self._circles])
        own, real_s, exists = rows[:, None], self.real_s[outcome], others >= 0
        seconds = real_s[others]
        if outcome == "runtime":
            # A job that timed out would have run on, so one like it is taken to use all of its own limit.
            runs_on = self.timed_out[others] & np.isfinite(self.limit_s[own])
            seconds = np.where(runs_on, self.limit_s[own], np.minimum(seconds, self.limit_s[own]))
        seconds = np.where(exists, seconds, 1)
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            likeness = (
                self._of_request(own, others) | self._of_time(own, others) | self._of_run(own, others, real_s)
            )
        likeness["length"] = np.log(seconds)
        return Precedents(
            exists,
            seconds,
            {
                name: np.where(exists & np.isfinite(values), values, 0).astype(np.float32)
                for name, values in likeness.items()
            },
        )

    def _of_request(self, own: Ints, others: Ints) -> _Likeness:
        return {
            **{
                f"same_{column}": 1.0 * (codes[own] == codes[others]) for column, codes in self._codes.items()
            },
            "limits_apart": np.abs(np.log(self.limit_s[others] / self.limit_s[own])),
            "sizes_apart": np.abs(np.log(self.size[others] / self.size[own])),
            "place": np.log1p(_PLACES),
            "place_among_like": np.log1p(_PLACES) * _IS_NEAREST,
        }

    def _of_time(self, own: Ints, others: Ints) -> _Likeness:
        apart_s = self.submit_s[own] - self.submit_s[others]

        def in_step(period_s: float, within_s: float) -> Floats:
            off_s = np.abs((apart_s + period_s / 2) % period_s - period_s / 2)
            return np.asarray(np.exp(-off_s / within_s) * (apart_s > period_s / 2))

        return {
            "since_submit": np.log1p(apart_s / 60),
            "since_end": np.log1p((self.submit_s[own] - self._end_s[others]) / 60),
            "time_of_day": np.cos(2 * np.pi * apart_s / DAY_S),
            "daily": in_step(DAY_S, 300),
            "hourly": in_step(HOUR_S, 30),
        }

    def _of_run(self, own: Ints, others: Ints, real_s: Floats) -> _Likeness:
        """How the precedent went, and whether the two followed the same kind of job equally soon."""

        def before(rows: Ints, whose: str) -> tuple[Floats, Floats]:
            last = self._last[whose][rows]
            pause_s = self.submit_s[rows] - self._end_s[last] + 10
            return np.where(last >= 0, real_s[last], np.nan), np.where(last >= 0, pause_s, np.nan)

        likeness: _Likeness = {
            "timed_out": 1.0 * self.timed_out[others],
            "timed_out_sooner": 1.0 * (self.timed_out[others] & (self.limit_s[others] < self.limit_s[own])),
            "failed": 1.0 * self._failed[others],
            "cancelled": 1.0 * self._cancelled[others],
            "as_the_last": closeness(real_s[others], before(own, "like")[0]) ** 2,
        }
        for whose in self._last:
            run, pause = map(closeness, before(own, whose), before(others, whose))
            likeness |= {f"same_run_before_{whose}": run, f"same_pause_after_{whose}": pause}
        return likeness

    def _groups(self, columns: Sequence[str]) -> Ints:
        if not columns:
            return np.zeros(len(self._jobs), np.intp)
        return np.asarray(self._jobs.groupby(list(columns), dropna=False, observed=True).ngroup(), np.intp)
