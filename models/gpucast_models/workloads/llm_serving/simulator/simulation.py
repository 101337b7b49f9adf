"""The clock of a whole deployment: it jumps from one arrival, or end of a replica's run, to the next."""

import math
from collections import Counter
from collections.abc import MutableSequence, Sequence
from heapq import heappop, heappush, heapreplace
from typing import NamedTuple

from gpucast_models.workloads.llm_serving.simulator.ledger import Ledger, SchedulingRules, StepCosts
from gpucast_models.workloads.llm_serving.simulator.replica import Replica
from gpucast_models.workloads.llm_serving.simulator.routers import RoundRobin

# Of events at one time, arrivals come first.
_ARRIVAL, _HANDOVER, _RUN = range(3)


class ReplicaPool:
    """Like replicas behind a router."""

    def __init__(
        self,
        rules: SchedulingRules,
        ledger: Ledger,
        costs: StepCosts,
        replicas: int = 1,
        router: type[RoundRobin] = RoundRobin,
        slowdown: float = 1,
    ) -> None:
        self.ledger, self._ranks_each = ledger, rules.ranks
        self.replicas = [Replica(number, rules, ledger, costs, slowdown) for number in range(replicas)]
        self._ranks = [rank for replica in self.replicas for rank in replica.ranks]
        self.router = (router if len(self._ranks) > 1 else RoundRobin)(
            self._ranks, ledger, rules.block_tokens
        )
        self._chosen = 0

    def send(self, request: int, now_s: float) -> int | None:
        """The replica whose ``due_s`` this has changed, if any. The samples of a prompt stay together."""
        if self.ledger.fixed_blocks[request] < 0:
            return None
        if not request % self.ledger.samples:
            self._chosen = self.router.choose(request)
        self.router.count(self._chosen, 1)
        number = self._chosen // self._ranks_each
        return number if self.replicas[number].submit(self._ranks[self._chosen], request, now_s) else None


class Clients(NamedTuple):
    """A closed loop. Each client goes through a conversation's requests, and then takes the next unsent."""

    count_at_start: int
    turns: int
    delay_s: Sequence[float]
    """For each request, from its last step to the client's having the answer."""


class Simulation:
    """With two pools, the first prefills, and hands each request over after its ``transfer_s``.

    With ``clients``, only their first requests' times are read from ``arrival_s``. The rest are filled in.
    """

    def __init__(
        self,
        pools: Sequence[ReplicaPool],
        arrival_s: MutableSequence[float],
        transfer_s: Sequence[float] = (),
        clients: Clients | None = None,
    ) -> None:
        self.pools, self.arrival_s, self._transfer_s, self._clients = pools, arrival_s, transfer_s, clients
        # Each is its time, its kind plus its pool for a run, and its request or replica.
        self._events: list[tuple[float, int, int]] = [(math.inf, _ARRIVAL, 0)]
        self._sent = 0
        self._samples_ended: Counter[int] = Counter()
        if clients:
            self._sent, self._unsent_prompt = len(arrival_s), clients.count_at_start * clients.turns
            for prompt in range(0, self._unsent_prompt, clients.turns):
                self._ask(prompt, arrival_s[prompt * pools[0].ledger.samples])

    def run(self, until_s: float = math.inf) -> None:
        """All that happens before a time."""
        events, arrival_s, first = self._events, self.arrival_s, self.pools[0]
        for request in range(self._sent, len(arrival_s)):
            if (now_s := arrival_s[request]) >= until_s:
                self._sent = request
                break
            if events[0][0] < now_s:
                self._run_events(now_s)
            if (number := first.send(request, now_s)) is not None:
                heappush(events, (first.replicas[number].due_s, _RUN, number))
        else:
            self._sent = len(arrival_s)
        self._run_events(until_s)

    def change_costs(self, costs: StepCosts, now_s: float) -> None:
        """For the last pool, from each replica's next step on. Call ``run(now_s)`` first."""
        for number, replica in enumerate(self.pools[-1].replicas):
            if replica.cut_short(now_s):
                heappush(self._events, (replica.due_s, _RUN + len(self.pools) - 1, number))
            replica.costs = costs

    def energy_j(self, now_s: float) -> float:
        """Above idle. Call ``run(now_s)`` first."""
        return sum(replica.energy_j(now_s) for pool in self.pools for replica in pool.replicas)

    def _run_events(self, until_s: float) -> None:
        events, pools = self._events, self.pools
        while events[0][0] < until_s:
            now_s, kind, number = events[0]
            if kind < _RUN:
                heappop(events)
                if self._clients and pools[kind].ledger.fixed_blocks[number] < 0:
                    self._answer(self._clients, number, now_s)
                elif (changed := pools[kind].send(number, now_s)) is not None:
                    heappush(events, (pools[kind].replicas[changed].due_s, _RUN + kind, changed))
                continue
            pool = pools[kind - _RUN]
            replica = pool.replicas[number]
            if replica.due_s != now_s:  # The run was cut short.
                heappop(events)
                continue
            ended = replica.end_run()
            if replica.due_s < math.inf:
                heapreplace(events, (replica.due_s, kind, number))
            else:
                heappop(events)
            for decoder in ended:
                request = decoder[1]
                pool.router.count(decoder[2].number, -1)
                if pool is not pools[-1]:
                    heappush(events, (now_s + self._transfer_s[request], _HANDOVER, request))
                elif self._clients:
                    self._answer(self._clients, request, now_s)

    def _answer(self, clients: Clients, request: int, now_s: float) -> None:
        samples = self.pools[0].ledger.samples
        prompt = request // samples
        self._samples_ended[prompt] += 1
        if self._samples_ended[prompt] < samples:
            return
        del self._samples_ended[prompt]
        if (prompt := prompt + 1) % clients.turns == 0:
            prompt, self._unsent_prompt = self._unsent_prompt, self._unsent_prompt + clients.turns
        self._ask(prompt, now_s + clients.delay_s[request])

    def _ask(self, prompt: int, at_s: float) -> None:
        samples = self.pools[0].ledger.samples
        for request in range(prompt * samples, min((prompt + 1) * samples, len(self.arrival_s))):
            self.arrival_s[request] = at_s
            heappush(self._events, (at_s, _ARRIVAL, request))
