"""Which rank of which replica gets a request. A router sees loads and prompts, and no output's length."""

from array import array
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from gpucast_models.workloads.llm_serving.simulator.ledger import Ledger
from gpucast_models.workloads.llm_serving.simulator.prefix_cache import stretches_of
from gpucast_models.workloads.llm_serving.simulator.scheduler import RankScheduler

# A wholly cached prompt is worth so many more requests than the least loaded rank has, plus a share of those.
_HIT_REQUESTS, _HIT_LOAD_SHARE = 4, 0.5


class RoundRobin:
    def __init__(self, ranks: Sequence[RankScheduler], ledger: Ledger, block_tokens: int) -> None:
        self._ranks, self._ledger, self._block_tokens = ranks, ledger, block_tokens
        self._turn = -1

    def choose(self, request: int) -> int:
        self._turn = (self._turn + 1) % len(self._ranks)
        return self._turn

    def count(self, rank: int, more_requests: int) -> None:
        """A request was sent to a rank, or has ended there."""


class LeastLoaded(RoundRobin):
    """The rank with the fewest unfinished requests, and of those the one that has had so few the longest."""

    def __init__(self, ranks: Sequence[RankScheduler], ledger: Ledger, block_tokens: int) -> None:
        super().__init__(ranks, ledger, block_tokens)
        self._loads, self._least = [0] * len(ranks), 0
        self._by_load: dict[int, OrderedDict[int, None]] = {0: OrderedDict.fromkeys(range(len(ranks)))}

    def choose(self, request: int) -> int:
        return next(iter(self._by_load[self._least]))

    def count(self, rank: int, more_requests: int) -> None:
        by_load, before = self._by_load, self._loads[rank]
        self._loads[rank] = load = before + more_requests
        if load not in by_load:
            by_load[load] = OrderedDict()
        by_load[load][rank] = None
        del by_load[before][rank]
        if not by_load[before]:
            del by_load[before]
        if load < self._least or self._least not in by_load:
            self._least = load


class PrefixAware(LeastLoaded):
    """Weighs the share of the prompt that a rank's cache really holds against its load.

    It looks at the least loaded rank, and at the last two that were sent each part of the prompt.
    """

    def __init__(self, ranks: Sequence[RankScheduler], ledger: Ledger, block_tokens: int) -> None:
        super().__init__(ranks, ledger, block_tokens)
        self._last = array("i", [-1]) * len(ledger.parents)
        self._before_last = self._last[:]

    def choose(self, request: int) -> int:
        least_loaded = super().choose(request)
        if not (stretches := stretches_of(self._ledger, request, self._block_tokens)):
            return least_loaded
        prompt_blocks = max(self._ledger.input_tokens[request] // self._block_tokens, 1)
        hit_worth = _HIT_REQUESTS + _HIT_LOAD_SHARE * self._least

        def cost(rank: int) -> float:
            found, _ = self._ranks[rank].cache.found(stretches, prompt_blocks)
            return self._loads[rank] - hit_worth * found / prompt_blocks

        earlier = [sent[node] for node, _, _ in stretches for sent in (self._last, self._before_last)]
        chosen = min(dict.fromkeys(rank for rank in (least_loaded, *earlier) if rank >= 0), key=cost)
        for node, _, _ in stretches:
            if self._last[node] != chosen:
                self._before_last[node], self._last[node] = self._last[node], chosen
        return chosen


ROUTERS: Mapping[str, type[RoundRobin]] = {
    "round_robin": RoundRobin,
    "least_loaded": LeastLoaded,
    "prefix_aware": PrefixAware,
}
