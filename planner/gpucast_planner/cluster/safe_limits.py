"""Choose time limits that reserve little and seldom cut a job short.

A cut has a price in GPU-seconds, and each job gets the limit at which what it reserves plus the expected
price is least. The price is the lowest at which few of the latest jobs would have been newly cut.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from gpucast_models.stats.arrays import Floats, Ints, Mask
from gpucast_planner.cluster.like_jobs import LIKE_JOBS, Precedents

MOST_CUT_SHARES = {3000: 0.018, 300: 0.05}
"""Of this many of the latest jobs. The short span stops a run of cuts, and is looser as cuts cluster."""
MOST_CUT_WORK = 0.1
"""The cut jobs' share of the GPU-time, as a few long jobs may be most of a cluster's work."""
MOST_CHANCE_CUT = 0.2
"""However much a shorter limit would save."""
# The limits on offer, as shares of the one asked for.
_SHARES = np.concatenate([np.linspace(1, 0.75, 6), 2 ** -(np.arange(2, 16) / 3), 2.0 ** -np.arange(6, 13)])
_SHORTEST_S = 300
# A job that names no limit is taken to ask for twice the longest run so far, or a day.
_OF_LONGEST, _LEAST_UNASKED_S = 2, 86_400
# In what an average job uses.
_PRICES = 2 ** np.arange(0, 14, 1 / 3)
_LEAST_VOTE, _STEPS = 0.005, 8


class Rungs(NamedTuple):
    """A row for each job, and a column for each limit on offer. The first is the one asked for."""

    limit_s: Floats
    size: Floats
    signs: Floats
    """What tells whether the job outruns each limit, along a third axis. The first is the vote's log-odds."""


def rungs_for(asked_s: Floats, longest_s: Floats, size: Floats, runs: Precedents, votes: Floats) -> Rungs:
    has_limit = np.isfinite(asked_s)[:, None]
    top_s = np.where(has_limit[:, 0], asked_s, np.maximum(_OF_LONGEST * longest_s, _LEAST_UNASKED_S))[:, None]
    limit_s = np.minimum(np.maximum(np.ceil(top_s * _SHARES / 60) * 60, _SHORTEST_S), top_s)

    def odds_of_longer(votes: Floats, margin: float) -> Floats:
        share = np.stack([(votes * (margin * runs.seconds > it[:, None])).sum(1) for it in limit_s.T], axis=1)
        return np.asarray(np.log((share + _LEAST_VOTE) / (1 + _LEAST_VOTE - share)))

    longer = odds_of_longer(votes, 1)
    # The vote counts for less where like jobs are few, or the last is long ago.
    like_jobs, pause = (
        np.log1p(runs.exists[:, :LIKE_JOBS].sum(1, keepdims=True)),
        runs.likeness["since_end"][:, :1],
    )
    signs = (
        *(longer, like_jobs, like_jobs * longer, pause, pause * longer),
        # Runs vary, so a precedent that came near a limit is a warning too, above all one of the likeliest.
        odds_of_longer(votes, 1.2),
        odds_of_longer(votes**2 / np.maximum((votes**2).sum(1, keepdims=True), 1e-9), 1.05),
        np.log(limit_s / top_s),
        np.log(limit_s / 3600),
        has_limit,
        1,
    )
    return Rungs(limit_s, size[:, None], np.stack(np.broadcast_arrays(*signs), axis=-1))


@dataclass(frozen=True)
class LimitChooser:
    slopes: Floats
    prices: Floats
    """Those to choose from, the lowest first. At the last, no limit is shortened."""

    @classmethod
    def fitted(cls, rungs: Rungs, runtime_s: Floats, timed_out: Mask) -> Self:
        is_shorter = rungs.limit_s < rungs.limit_s[:, :1]
        outran = (runtime_s[:, None] > rungs.limit_s) | timed_out[:, None]
        usual_use = np.mean(runtime_s * rungs.size[:, 0]) if len(runtime_s) else 1
        slopes = _logistic_fit(rungs.signs[is_shorter], outran[is_shorter])
        return cls(slopes, np.append(_PRICES * usual_use, np.inf))

    def newly_cut(self, rungs: Rungs, runtime_s: Floats, timed_out: Mask) -> Mask:
        """Whether each job would have been cut at each price, though its own limit let it end."""
        chances = self._chances(rungs)
        limits_s = np.stack([_cheapest(rungs, chances, price)[0] for price in self.prices], axis=1)
        return (limits_s < np.minimum(runtime_s[:, None], rungs.limit_s[:, :1])) & ~timed_out[:, None]

    def lowest_prices(self, newly_cut: Mask, work: Floats, known: Ints) -> Floats:
        """The price for each job, which may look at the first ``known`` rows of the other two."""
        cuts = np.cumsum(np.pad(newly_cut, ((1, 0), (0, 0))), axis=0, dtype=np.int32)
        # Whole numbers, so that no sum depends on where it began.
        done = np.pad(work.astype(np.int64), (1, 0))[:, None]
        lost, done = np.cumsum(done * np.pad(newly_cut, ((1, 0), (0, 0))), axis=0), np.cumsum(done, axis=0)
        first = np.maximum(known - max(MOST_CUT_SHARES), 0)
        is_safe = lost[known] - lost[first] <= MOST_CUT_WORK * (done[known] - done[first])
        for span, share in MOST_CUT_SHARES.items():
            first = np.maximum(known - span, 0)
            # With this job, and a margin for chance.
            count = cuts[known] - cuts[first] + 1
            is_safe &= count + np.sqrt(count) <= share * (known - first)[:, None]
        is_safe[:, -1] = True
        return np.asarray(self.prices[is_safe.argmax(1)])

    def choose(self, rungs: Rungs, prices: Floats) -> tuple[Floats, Floats]:
        """Each job's limit, and the chance that it ends the job sooner than the one asked for would."""
        return _cheapest(rungs, self._chances(rungs), prices[:, None])

    def _chances(self, rungs: Rungs) -> Floats:
        chances = _logistic((rungs.signs * self.slopes).sum(-1))
        # Whatever was fitted, a limit that most of the precedents outran is not safe.
        chances = np.where(rungs.signs[..., 0] > 0, np.maximum(chances, 0.5), chances)
        return np.where(rungs.limit_s < rungs.limit_s[:, :1], chances, 0.0)


def _cheapest(rungs: Rungs, chances: Floats, price: Floats) -> tuple[Floats, Floats]:
    costs = np.where(chances <= MOST_CHANCE_CUT, rungs.limit_s * rungs.size / price + chances, np.inf)
    best = np.arange(len(costs)), costs.argmin(1)
    return rungs.limit_s[best], chances[best]


def _logistic(odds: Floats) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(odds / 2))


def _logistic_fit(signs: Floats, happened: Mask) -> Floats:
    slopes = np.zeros(signs.shape[1])
    for _ in range(_STEPS):
        chances = _logistic(signs @ slopes)
        curvature = (signs.T * chances * (1 - chances)) @ signs + np.eye(len(slopes))
        slopes += np.linalg.solve(curvature, signs.T @ (happened - chances) - slopes)
    return slopes
