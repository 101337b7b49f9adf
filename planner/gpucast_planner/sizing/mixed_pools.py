"""Several pools that share a workload's traffic: solved from the formulas, and then sized by replay."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from gpucast_models.stats.arrays import Floats
from gpucast_planner.simulation.pools import Pool, bucket_loads, routed
from gpucast_planner.simulation.replica_options import Option
from gpucast_planner.sizing.mix import Choice, Mix, MixDemand, evenly_routed
from gpucast_planner.sizing.pool_sizes import PoolSizes

# The solver may plan for this share of the allowed misses. The rest is for queueing.
_PLANNED_MISSES = 0.6
LEAST_CORRECTION = 0.85
# A pool that adds less than this share of a fleet's capacity is a sliver.
_LEAST_CAPACITY_SHARE = 0.1
# A type of GPU that the formulas make this many times as dear as another is not replayed alone.
_HOPELESS = 1.5
# A mix is sized by replay afterwards, so the correction to its formulas need not be nearer than this.
_ROUGHLY = 0.1


class Mixer:
    """What it finds for some types of GPU does not depend on which others are candidates."""

    def __init__(self, sizes: PoolSizes) -> None:
        self.sizes, self._workload = sizes, sizes.workload
        self._promising = cache(self._most_promising)

    def options(self, gpus: Collection[str], ceiling: float) -> list[Option]:
        listed = (option for option in self._workload.options if option.gpu.name in gpus)
        return [option for option in listed if self.sizes.replica_cost(option) < ceiling]

    def unrounded_cost(self, options: Sequence[Option]) -> float:
        """By the formulas, if replicas came in fractions and each input class took its best option."""
        sizes, allowed = self.sizes, self._workload.slo.allowed_misses
        costs = [
            np.where(
                self._by_input(sizes.misses(it)) > allowed, np.inf, sizes.replica_cost(it) * self._loads(it)
            )
            for it in options
        ]
        return float(np.min(costs, axis=0).sum()) * max(self.sizes.levels)

    def plain_cost(self, gpus: Collection[str]) -> float:
        """Of the cheapest of these types' most promising plain pools."""
        cost = math.inf
        for guess in sorted(
            filter(None, map(self._promising, gpus)), key=lambda pool: self.sizes.cost([pool])
        ):
            if pool := self._reference(guess.option.gpu.name, cost):
                cost = min(cost, self.sizes.cost([pool]))
        return cost

    def correction(self, gpu: str, rival_cost: float = math.inf) -> float:
        """How many times the formulas' load this type of GPU turned out to need."""
        if (pool := self._reference(gpu, rival_cost)) is None or not (load := self.sizes.load(pool)):
            return 1
        # Replay only shows the load to within one replica. Move no further than that needs.
        return max(min(max(load, pool.replicas - 0.8), pool.replicas - 0.1) / load, LEAST_CORRECTION)

    def demand(self, options: Sequence[Option], factor: float, rival_cost: float) -> MixDemand | None:
        """For the solver, with loads times ``factor``. None if too many requests miss on all the options."""
        sizes, allowed = self.sizes, self._workload.slo.allowed_misses
        misses = [self._by_input(sizes.misses(option)) for option in options]
        if not options or (least := float(np.min(misses, axis=0).sum())) > allowed:
            return None
        choices = [
            Choice(
                gpu=option.gpu.name,
                gpus=option.gpus,
                loads=factor * self.correction(option.gpu.name, rival_cost) * self._loads(option),
                misses=own,
                peak_w=option.provisioned_w(sizes.plan.site),
                extra_cost=sizes.accounts.footprint(option),
            )
            for option, own in zip(options, misses, strict=True)
        ]
        planned = least + _PLANNED_MISSES * (allowed - least)
        return MixDemand(choices=choices, allowed_misses=planned, levels=sizes.levels)

    def pools(self, options: Sequence[Option], demand: MixDemand, mix: Mix, at: int = 0) -> list[Pool]:
        """The peak of the solution to ``demand``, which is the mix's at ``at``."""
        levels = self.sizes.levels
        counts = mix.replicas[at][:, int(np.argmax(levels))]
        routing = evenly_routed(demand, counts) if np.count_nonzero(counts) > 1 else None
        solved = routed(
            self._workload, options, mix.routing[at] if routing is None else routing, counts.tolist()
        )
        return [replace(pool, level=max(levels)) for pool in solved]

    def has_sliver(self, pools: Sequence[Pool]) -> bool:
        """Whether a pool adds little, and the others could take its requests."""
        capacities = [pool.replicas / max(self._loads(pool.option).sum(), 1e-9) for pool in pools]
        for pool, capacity in zip(pools, capacities, strict=True):
            others = (other.option for other in pools if other is not pool)
            if capacity < _LEAST_CAPACITY_SHARE * sum(capacities) and any(
                map(self.sizes.can_hold_alone, others)
            ):
                return True
        return False

    def sized(self, pools: Sequence[Pool], ceiling: float, proven: bool) -> list[Pool] | None:
        """A Candidate: the pools, each sized to let no more miss than its part of the allowance."""
        sizes, found = (
            self.sizes,
            [replace(it, replicas=max(it.replicas, self.sizes.least(it))) for it in pools],
        )
        unavoidable = [float(sizes.misses(pool.option) @ pool.bucket_shares) for pool in pools]
        spare = self._workload.slo.allowed_misses - sum(unavoidable)
        # What one pool leaves of its part, the dearer ones may use.
        waiting = sorted(range(len(pools)), key=lambda at: pools[at].option.usd_per_hour)
        for turn, at in enumerate(waiting):
            pool, rest = found[at], sum(pools[later].share for later in waiting[turn:])
            most = sizes.most(pool, ceiling - sizes.cost(found[:at] + found[at + 1 :]))
            allowed = unavoidable[at] + spare * pool.share / rest
            if (sized := sizes.sizer.sized(pool, allowed, sizes.least(pool), most, proven=proven)) is None:
                return None
            found[at] = sized
            spare -= sizes.sizer.misses(sized, proven=proven) - unavoidable[at]
        return found

    def _most_promising(self, gpu: str) -> Pool | None:
        able = filter(self.sizes.can_hold_alone, self.sizes.by_promise(self.options([gpu], math.inf)))
        return next(map(self.sizes.whole, able), None)

    def _reference(self, gpu: str, rival_cost: float) -> Pool | None:
        """The type's most promising plain pool, as screening sizes it."""
        guess = self._promising(gpu)
        if guess is None or self.sizes.cost([guess]) > _HOPELESS * rival_cost:
            return None
        return next(iter(self.sizes.plain(guess.option, math.inf, False, _ROUGHLY) or ()), None)

    def _loads(self, option: Option) -> Floats:
        return self._by_input(bucket_loads(self._workload, self.sizes.capacity(option, "both").rate_rps))

    def _by_input(self, by_bucket: Floats) -> Floats:
        return np.bincount(self._workload.input_classes, by_bucket).astype(np.float64)
