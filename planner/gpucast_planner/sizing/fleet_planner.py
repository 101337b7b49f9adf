"""The cheapest fleet that holds its SLOs: each workload's best pools, or else a mix that fits the limits."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from gpucast_data.schema.errors import InputError
from gpucast_planner.simulation.pools import Pool, parts_of
from gpucast_planner.simulation.served_model import Workload
from gpucast_planner.sizing.costs import Accounts, Fleet
from gpucast_planner.sizing.mix import solve_mix
from gpucast_planner.sizing.pool_sizes import doubt_of
from gpucast_planner.sizing.shared_gpus import Sharing
from gpucast_planner.sizing.workload_search import WorkloadSearch
from gpucast_planner.spec.plan import Plan
from gpucast_planner.spec.serving import MAX_REPLICAS

# The multiples of the expected loads that are solved for, until replay bears a mix out.
_LOADS = (0.85, 1, 1.15, 1.4, 2)


class FleetPlanner:
    def __init__(self, plan: Plan, workloads: Sequence[Workload], scale: float = 1) -> None:
        """``scale`` multiplies the traffic."""
        self.accounts, self._plan = Accounts(plan), plan
        self._levels = [scale * level for level in plan.levels]
        self.searches = {workload: WorkloadSearch(plan, workload, self._levels) for workload in workloads}
        self._sharing = Sharing({workload: search.sizes for workload, search in self.searches.items()})

    def best(self) -> tuple[Fleet, Fleet | None]:
        """The best fleet, and the best of one GPU type if any is within the limits."""
        names = list(self.accounts.prices)
        # Limits that the free choice is within must not change it.
        if (best := self.settled(names, limited=False)) is None:
            raise InputError(
                "slo",
                f"No fleet of up to {MAX_REPLICAS:,} replicas holds the SLO in replay, though requests that "
                "ran alone would. Raise slo.ttft_ms or slo.tpot_ms a little, or lower slo.attainment.",
                "slo_unreachable",
            )
        best = self._through_the_day(self._shared(best, names))
        if breach := self.accounts.breach(best):
            within = self.settled(names)
            best = self._through_the_day(self._shared(within, names)) if within else best
            if self.accounts.breach(best):
                message = f"No fleet within the limits holds the SLO. {breach}"
                raise InputError(breach.field, message, breach.code)
        if len({part.option.gpu for part in parts_of(best.peak)}) == 1:
            return best, best
        single = self._of_one_type(names)
        alone = single and self._through_the_day(single)
        return min((alone or best, best), key=self.accounts.cost), alone

    def settled(self, gpus: Collection[str], *, limited: bool = True) -> Fleet | None:
        """The best fleet of these GPU types. Only its peak is sized by replay."""
        each = self._one_by_one(lambda search, before: search.best(gpus, before if limited else None))
        if (each and not limited) or any(workload.splitting.is_required for workload in self.searches):
            return each
        return self._solved_together(gpus, each, limited=limited) or each

    def plain(
        self, gpus: Collection[str], ceiling: float = math.inf, *, limited: bool = True
    ) -> Fleet | None:
        """The best fleet that gives each workload one plain pool, if that costs less than ``ceiling``."""

        def pools(search: WorkloadSearch, before: list[Pool]) -> list[Pool] | None:
            return search.plain(gpus, ceiling - search.sizes.cost(before), before if limited else None)

        return self._one_by_one(pools)

    def misses(self, pool: Pool) -> float:
        """With headroom, as sizing found."""
        return self.searches[pool.workload].sizes.sizer.on_its_traffic(pool).misses

    def cost(self, fleet: Fleet) -> float:
        """By the plan's objective, with the watts that replay found."""
        gpus_w = {
            part.option: watts / part.replicas
            for pool in fleet.peak
            for part, watts in zip(
                pool.parts, self.searches[pool.workload].sizes.sizer.screened(pool).gpus_w, strict=True
            )
        }
        return self.accounts.cost(fleet, gpus_w)

    def _one_by_one(
        self, pools_of: Callable[[WorkloadSearch, list[Pool]], list[Pool] | None]
    ) -> Fleet | None:
        pools: list[Pool] = []
        for search in self._plan.counting("Sizing each GPU type", self.searches.values()):
            if not (own := pools_of(search, pools)):
                return None
            pools += own
        return Fleet.scheduled(pools, self._levels, max(search.gap for search in self.searches.values()))

    def _of_one_type(self, names: Sequence[str]) -> Fleet | None:
        if any(workload.splitting.is_required for workload in self.searches):
            return None
        best = None
        for gpus in [names] if len(self.searches) == 1 else ([name] for name in names):
            ceiling = self.accounts.cost(best) if best else math.inf
            found = self.plain(gpus, math.inf if self._may_share else ceiling)
            if found and self.accounts.cost(found := self._shared(found, gpus)) < ceiling:
                best = found
        return best

    @property
    def _may_share(self) -> bool:
        return len(self.searches) > 1 and self._plan.given.share_gpus

    def _shared(self, fleet: Fleet, gpus: Collection[str]) -> Fleet:
        """With small models on one GPU, where that saves and breaks no limit that the fleet was within."""
        if not self._may_share:
            return fleet
        shared = Fleet.scheduled(self._sharing.cheapest(fleet.peak, gpus), self._levels, fleet.gap)
        return fleet if self.accounts.breach(shared) and not self.accounts.breach(fleet) else shared

    def _solved_together(self, gpus: Collection[str], rival: Fleet | None, *, limited: bool) -> Fleet | None:
        """A mix for all the workloads at once, if it beats the rival: clearly so, if it has more pools."""
        mixers = [search.mixer for search in self.searches.values()]
        ceiling, best = self.accounts.cost(rival) if rival else math.inf, None
        options = [mixer.options(gpus, ceiling) for mixer in mixers]
        for factor in self._plan.counting("Mixing GPU types", _LOADS):
            demands = [
                one
                for mixer, own in zip(mixers, options, strict=True)
                if (one := mixer.demand(own, factor, ceiling))
            ]
            mix = solve_mix(demands, self.accounts.supply(limited)) if len(demands) == len(mixers) else None
            if mix is None or mix.cost >= ceiling:
                break
            sized = [
                mixer.sized(mixer.pools(options[at], demands[at], mix, at), ceiling, True)
                for at, mixer in enumerate(mixers)
            ]
            if not all(sized):
                continue
            fleet = Fleet.scheduled([pool for pools in sized for pool in pools or ()], self._levels, mix.gap)
            cost, is_wider = self.accounts.cost(fleet), rival and len(fleet.peak) > len(rival.peak)
            is_clear = not (rival and is_wider) or cost < (1 - doubt_of(fleet.peak)) * self.accounts.cost(
                rival
            )
            if cost < ceiling and is_clear and not (limited and self.accounts.breach(fleet)):
                best, ceiling = fleet, cost
        return best

    def _through_the_day(self, fleet: Fleet) -> Fleet:
        """The fleet with every part of the day sized by replay. None has more replicas than the peak."""
        periods = [
            [self._resized(pool, peak, fleet.peak) for pool, peak in zip(pools, fleet.peak, strict=True)]
            for pools in self._plan.counting("Sizing the day", fleet.periods)
        ]
        return Fleet(periods, fleet.gap)

    def _resized(self, pool: Pool, peak: Pool, peaks: Sequence[Pool]) -> Pool:
        if pool == peak or not pool.level or pool.option.shared_by > 1:
            return pool
        sizes = self.searches[pool.workload].sizes
        # It may let as many miss as at the peak, and its part of what the workload's pools leave there.
        missed = {one: sizes.sizer.misses(one, proven=True) for one in peaks if one.workload is pool.workload}
        allowed = missed[peak] + pool.share * (pool.workload.slo.allowed_misses - sum(missed.values()))
        found = sizes.sizer.sized(pool, allowed, sizes.least(pool.parts[-1]), peak.replicas, proven=True)
        return found or replace(peak, level=pool.level)
