"""Small models that take turns on one GPU, each with an equal part of its memory."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

from gpucast_data.schema.errors import InputError
from gpucast_planner.simulation.batching import BatchedOption
from gpucast_planner.simulation.pools import Pool, fewest
from gpucast_planner.simulation.replica_options import Option
from gpucast_planner.simulation.served_model import Workload
from gpucast_planner.sizing.integer_program import IntegerProgram
from gpucast_planner.sizing.pool_sizes import PoolSizes

_MOST_SHARERS = 8

SHARING_ASSUMPTION = (
    "Models that share a GPU each get an equal part of its memory, and are replayed as if all the others "
    "were always busy. Start their servers one after another, each on its own port."
)


class Sharing:
    def __init__(self, sizes: Mapping[Workload, PoolSizes]) -> None:
        self._sizes = sizes
        self._most_sharers = cache(self._sharers)

    def cheapest(self, pools: Sequence[Pool], gpus: Collection[str]) -> list[Pool]:
        """The pools, with those replaced that cost less as parts of a GPU of these types."""
        own = {workload: [it for it in pools if it.workload is workload] for workload in self._sizes}
        costs = {workload: self._sizes[workload].cost(own[workload]) for workload in own}
        program, choices, groups = IntegerProgram(), defaultdict(list), defaultdict(list)
        for workload, sizes in self._sizes.items():
            for option in filter(_can_share, workload.options if not workload.splitting.is_required else ()):
                if option.gpu.name in gpus and sizes.replica_cost(option) < sum(costs.values()):
                    for sharers in range(2, self._most_sharers(workload, option) + 1):
                        taken = program.whole(1)
                        choices[workload].append((self._pool(workload, option, sharers), taken))
                        groups[option.gpu, sharers].append(taken)
        if len(choices) < 2:
            return list(pools)
        for (_, sharers), members in groups.items():
            program.require(program.total(members) == sharers * program.whole())
        changes = []
        for workload, listed in choices.items():
            program.require(program.total(taken for _, taken in listed) <= 1)
            for pool, taken in listed:
                sharers = pool.option.shared_by
                # A GPU is paid for whole, so the cost of a part is that of a full group, divided.
                changes.append(
                    (self._sizes[workload].cost([pool] * sharers) / sharers - 0.999 * costs[workload]) * taken
                )
        program.minimise(program.total(changes))
        for workload, listed in choices.items():
            own[workload] = [pool for pool, taken in listed if program.value(taken) > 0.5] or own[workload]
        return [pool for each in own.values() for pool in each]

    def _sharers(self, workload: Workload, option: Option) -> int:
        """The most servers on a GPU beside which this one holds its SLO. 1 if it needs a GPU to itself."""
        sizes = self._sizes[workload]
        load = sizes.saturated_load(sizes.whole(option))
        most = math.floor(min(len(self._sizes), _MOST_SHARERS, 1 / max(load, 1e-9)))
        too_many = fewest(partial(self._fails, workload, option), most, 2, most)
        return (too_many or most + 1) - 1

    def _fails(self, workload: Workload, option: Option, sharers: int) -> bool:
        try:
            pool = self._pool(workload, option, sharers)
        except InputError:
            return True
        sizes = self._sizes[workload]
        if not (pool.option.has_cache and sizes.can_hold_alone(pool.option)):
            return True
        return sizes.sizer.misses(pool, proven=True) > workload.slo.allowed_misses

    def _pool(self, workload: Workload, option: Option, sharers: int) -> Pool:
        return replace(self._sizes[workload].whole(option), option=option.shared(sharers), replicas=1)


def _can_share(option: Option) -> bool:
    """Only vLLM takes a fixed share of the whole memory, whatever else has started on the GPU."""
    if isinstance(option, BatchedOption):
        return False
    server = option.deployment.server
    return (
        option.gpus == 1
        and server.backend == "vllm"
        and not (server.gpu_memory_utilization or server.power_limit_w or server.sm_clock_mhz)
    )
