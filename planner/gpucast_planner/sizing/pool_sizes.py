"""How many replicas one workload's pools take: guessed by the queueing formulas, and settled by replay."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from gpucast_data.workloads.prefill_pool import Phase
from gpucast_models.stats.arrays import Floats
from gpucast_planner.simulation.capacity import Capacity, alone_ms, capacity_of
from gpucast_planner.simulation.pools import Pool, Sizer, fewest_replayable, parts_of, whole_pool
from gpucast_planner.simulation.replica_options import Option, doubt_among
from gpucast_planner.simulation.served_model import Workload
from gpucast_planner.sizing.costs import Accounts, Fleet
from gpucast_planner.spec.plan import Plan
from gpucast_planner.spec.serving import MAX_REPLICAS

_MOST_GROWTH = 64
# So many replicas that their rounding over the day does not show.
_MANY = 10_000

Candidate = Callable[[float, bool], list[Pool] | None]
"""Takes a ceiling, and whether to prove them. Gives pools that hold the SLO for less than that, if it can."""


class PoolSizes:
    def __init__(self, plan: Plan, workload: Workload, levels: Sequence[float]) -> None:
        self.plan, self.workload, self.levels = plan, workload, levels
        self.accounts, self.sizer = Accounts(plan), Sizer(plan.tell_progress)
        self.capacity, self.misses = cache(self._capacity), cache(self._misses)
        self.replica_cost = cache(self._replica_cost)
        self.alone_ms = cache(lambda option: alone_ms(option, workload.sample, option.headroom))

    def cost(self, pools: Sequence[Pool]) -> float:
        """Over the day, by the objective, with every GPU at its power limit."""
        return self.accounts.cost(Fleet.scheduled(pools, self.levels)) if pools else 0

    def whole(self, option: Option, phase: Phase = "both") -> Pool:
        """A pool for all the traffic at the day's peak, of the size that the formulas guess."""
        pool = replace(whole_pool(self.workload, option), level=max(self.levels), phase=phase)
        return replace(pool, replicas=max(math.ceil(self.load(pool)), 1))

    def load(self, pool: Pool) -> float:
        """The replicas that it takes to hold the SLO, by the formulas."""
        return pool.load(self.capacity(pool.option, pool.phase).rate_rps)

    def saturated_load(self, pool: Pool) -> float:
        """The replicas that it takes whatever the latency."""
        return pool.load(self.capacity(pool.option, pool.phase).most_rps)

    def least(self, pool: Pool) -> int:
        """The fewest replicas that keep up. Fewer could pass a replay before their queue showed."""
        return max(math.ceil(self.saturated_load(pool)), fewest_replayable(pool))

    def most(self, pool: Pool, ceiling: float = math.inf) -> int:
        """The most replicas that are tried, and that cost less than ``ceiling``."""
        most = min(_MOST_GROWTH * max(pool.replicas, self.least(pool)), MAX_REPLICAS)
        return math.ceil(min(ceiling / self.replica_cost(pool.option) - 1e-6, most + 1)) - 1

    def can_hold_alone(self, option: Option) -> bool:
        return bool(self.misses(option).sum() <= self.workload.slo.allowed_misses)

    def plain(self, option: Option, ceiling: float, proven: bool, within: float = 0.01) -> list[Pool] | None:
        """A Candidate: one pool of this option."""
        if self.replica_cost(option) >= ceiling or not self.can_hold_alone(option):
            return None
        pool, allowed = self.whole(option), self.workload.slo.allowed_misses
        most = self.most(pool, ceiling)
        # Most candidates fail even with all that the ceiling allows, which one replay shows.
        if math.isfinite(ceiling) and most < 2 * pool.replicas:
            pool = replace(pool, replicas=most)
        sized = self.sizer.sized(pool, allowed, self.least(pool), most, proven=proven, within=within)
        return [sized] if sized else None

    def by_promise(self, options: Iterable[Option], phase: Phase = "both") -> list[Option]:
        """The cheapest by the formulas first. One whose single replica costs more is not looked into."""
        costs, least = {}, math.inf
        for option in sorted(options, key=self.replica_cost):
            costs[option] = self.replica_cost(option)
            if costs[option] < least:
                costs[option] *= self.whole(option, phase).replicas
                can_hold = phase != "both" or self.can_hold_alone(option)
                least = min(least, costs[option]) if can_hold else least
        return sorted(costs, key=costs.__getitem__)

    def cheapest(self, candidates: Sequence[Candidate], ceiling: float) -> list[Pool] | None:
        """All are screened, and the best is proven. If that made it dearer, the others get their turn."""
        if not (screened := self._best(candidates, ceiling, False)):
            return None
        leader, pools = screened
        proven = leader(ceiling, True)
        if proven and self.cost(proven) <= self.cost(pools):
            return proven
        others = [one for one in candidates if one is not leader]
        rival = self._best(others, self.cost(proven) if proven else ceiling, True)
        return rival[1] if rival else proven

    def screened(self, candidates: Sequence[Candidate], ceiling: float) -> list[Pool] | None:
        """The cheapest, with none proven."""
        found = self._best(candidates, ceiling, False)
        return found[1] if found else None

    def _best(
        self, candidates: Iterable[Candidate], ceiling: float, proven: bool
    ) -> tuple[Candidate, list[Pool]] | None:
        best = None
        for candidate in candidates:
            if (pools := candidate(ceiling, proven)) and self.cost(pools) < ceiling:
                best, ceiling = (candidate, pools), self.cost(pools)
        return best

    def _capacity(self, option: Option, phase: Phase) -> Capacity:
        return capacity_of(option, self.workload.buckets, self.workload.slo, option.headroom, phase)

    def _misses(self, option: Option) -> Floats:
        """By bucket, the share of all traffic that would miss the SLO on this option even alone."""
        sample, buckets = self.workload.sample, self.workload.buckets
        late = ~self.workload.slo.met_by(*self.alone_ms(option))
        return np.bincount(self.workload.sample_buckets, late, len(buckets.shares)) / len(sample)

    def _replica_cost(self, option: Option) -> float:
        pool = replace(whole_pool(self.workload, option, _MANY), level=max(self.levels))
        return self.cost([pool]) / _MANY


def doubt_of(pools: Iterable[Pool]) -> float:
    return doubt_among(part.option for part in parts_of(pools))
