"""The cheapest pools for one workload: one plain pool, unless a mix or a split clearly beats it.

A mix or a split is held against the plain pools of its own types of GPU, never of others. So what can be
chosen among some candidates can be among more, and more candidates never cost more.

Steady traffic must hold under three seeds. A mix has no pool under a tenth of its capacity that the others
could stand in for. HiGHS proposes mixes of up to two types, or more where limits bind.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import combinations

from gpucast_planner.simulation.pools import Pool, parts_of
from gpucast_planner.simulation.served_model import Workload
from gpucast_planner.sizing.costs import Fleet
from gpucast_planner.sizing.mix import solve_mix
from gpucast_planner.sizing.mixed_pools import LEAST_CORRECTION, Mixer
from gpucast_planner.sizing.pool_sizes import Candidate, PoolSizes, doubt_of
from gpucast_planner.sizing.split_pools import split_candidates
from gpucast_planner.spec.plan import Plan

# The formulas can misjudge an option, so the mixes that a lighter load would allow are replayed too.
_LOADS = (0.85, 1)

Beside = Sequence[Pool] | None
"""The pools that share the plan's limits with these, or None to ignore the limits."""


class WorkloadSearch:
    def __init__(self, plan: Plan, workload: Workload, levels: Sequence[float]) -> None:
        self.workload, self.sizes = workload, PoolSizes(plan, workload, levels)
        self.mixer = Mixer(self.sizes)
        self.gap = 0.0
        """The largest of the solver's gaps so far."""

    def best(self, gpus: Collection[str], beside: Beside = None) -> list[Pool] | None:
        if self.workload.splitting.is_required:
            return self.split(gpus, beside)
        plain = self.plain(gpus, math.inf, beside)
        ceiling = self.sizes.cost(plain) if plain else math.inf
        candidates = [
            *self._mixes(gpus, plain, ceiling),
            *split_candidates(
                self.sizes, self.workload.splitting, self.mixer.options(gpus, ceiling), ceiling
            ),
        ]
        worthwhile = [partial(self._worthwhile, beside, one) for one in candidates] if plain else candidates
        return self.sizes.cheapest(self._within(worthwhile, beside), ceiling) or plain

    def plain(self, gpus: Collection[str], ceiling: float, beside: Beside = None) -> list[Pool] | None:
        return self.sizes.cheapest(self._within(self._plain(gpus, ceiling), beside), ceiling)

    def split(self, gpus: Collection[str], beside: Beside = None) -> list[Pool] | None:
        options = self.mixer.options(gpus, math.inf)
        candidates = split_candidates(self.sizes, self.workload.splitting, options, math.inf)
        return self.sizes.cheapest(self._within(candidates, beside), math.inf)

    def _plain(self, gpus: Collection[str], ceiling: float) -> list[Candidate]:
        options = self.sizes.by_promise(self.mixer.options(gpus, ceiling))
        return [partial(self.sizes.plain, option) for option in options]

    def _within(self, candidates: Sequence[Candidate], beside: Beside) -> list[Candidate]:
        def within_limits(candidate: Candidate, ceiling: float, proven: bool) -> list[Pool] | None:
            pools = candidate(ceiling, proven)
            if not pools or beside is None:
                return pools
            fleet = Fleet.scheduled([*beside, *pools], self.sizes.levels)
            return None if self.sizes.accounts.breach(fleet) else pools

        return [partial(within_limits, one) for one in candidates]

    def _worthwhile(
        self, beside: Beside, candidate: Candidate, ceiling: float, proven: bool
    ) -> list[Pool] | None:
        """The candidate's pools, unless a plain pool of their own GPUs comes within their doubt."""
        if not (pools := candidate(ceiling, proven)):
            return None
        gpus = {part.option.gpu.name for part in parts_of(pools)}
        near = self.sizes.cost(pools) / (1 - doubt_of(pools))
        return None if self.sizes.screened(self._within(self._plain(gpus, near), beside), near) else pools

    def _mixes(self, gpus: Collection[str], plain: list[Pool] | None, ceiling: float) -> Iterator[Candidate]:
        """Those of one or two types of GPU, the cheapest first."""
        mixer, sizes, found = self.mixer, self.sizes, dict[tuple[Pool, ...], float]()
        hope = (
            min(_LOADS)
            * LEAST_CORRECTION
            * (max(mixer.correction(plain[0].option.gpu.name), 1) if plain else 1)
        )
        groups = [group for size in (1, 2) for group in combinations(sorted(gpus), size)]
        for group in sizes.plan.counting("Mixing GPU types", groups):
            affordable = mixer.options(group, ceiling)
            if len(affordable) < 2 or len({option.gpu for option in affordable}) < len(group):
                continue
            doubt = doubt_of(plain) if plain and plain[0].option.gpu.name in group else 0
            if hope * mixer.unrounded_cost(affordable) < (1 - doubt) * ceiling:
                found |= {tuple(pools): sizes.cost(pools) for pools in self._solved(group)}
        return (partial(mixer.sized, pools) for pools in sorted(found, key=found.__getitem__))

    def _solved(self, gpus: Collection[str]) -> Iterator[list[Pool]]:
        """The solver's mixes of these types that could beat their plain pools. Replay may shrink them."""
        mixer, sizes = self.mixer, self.sizes
        own = mixer.plain_cost(gpus)
        options = mixer.options(gpus, own)
        for factor in _LOADS:
            demand = mixer.demand(options, factor, own)
            if not demand or not (mix := solve_mix([demand], sizes.accounts.supply(limited=False))):
                return
            pools, self.gap = mixer.pools(options, demand, mix), max(self.gap, mix.gap)
            if (
                len(pools) > 1
                and not mixer.has_sliver(pools)
                and sizes.cost(pools) < (1 - doubt_of(pools) / 2) * own
            ):
                yield pools
