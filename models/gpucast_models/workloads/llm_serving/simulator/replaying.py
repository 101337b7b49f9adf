"""Run requests through a deployment's replicas: from deployments and arrays to the simulator, and back."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpucast_data.readers.traces.prefixes import unshared
from gpucast_data.readers.traces.requests import Requests
from gpucast_data.workloads.prefill_pool import Phase
from gpucast_models.stats.arrays import Floats
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.simulator.ledger import Ledger, SchedulingRules
from gpucast_models.workloads.llm_serving.simulator.routers import ROUTERS
from gpucast_models.workloads.llm_serving.simulator.simulation import Clients, ReplicaPool, Simulation
from gpucast_models.workloads.llm_serving.simulator.step_table import StepTable

OVERLOAD = 1.01
"""The ``stretch`` above which a queue grows for as long as the load lasts."""
_BOUNDLESS_BYTES = 2**60


class Servers(NamedTuple):
    """Like replicas, whose steps take ``slowdown`` times as long as predicted."""

    steps: StepTable
    replicas: int = 1
    slowdown: float = 1
    is_boundless: bool = False
    """As if every request fitted, for the times of one that does not."""


@dataclass(frozen=True, kw_only=True)
class ReplayOutcome:
    """A request that is too long for the model or the cache is refused, and its latencies are infinite.

    With several samples, a request's first token and its end are those of its slowest.
    """

    requests: Requests
    first_token_s: Floats
    finish_s: Floats
    hit_tokens: NDArray[np.int64]
    """Of each prompt, those that were cached."""
    preemptions: NDArray[np.int64]
    histories: Sequence[Floats]
    """For each engine, rows of (clock_s, its share of a replica's busy seconds, energy_j above idle)."""
    prefill_histories: Sequence[Floats] = ()

    @property
    def ttft_ms(self) -> Floats:
        return (self.first_token_s - self.requests.arrival_s) * 1000

    @property
    def tpot_ms(self) -> Floats:
        """0 for a request with one token of output."""
        decoding_s = self.finish_s - np.where(np.isfinite(self.finish_s), self.first_token_s, 0)
        return decoding_s * 1000 / np.maximum(self.requests.output_tokens - 1, 1)

    @property
    def cached_share(self) -> float:
        """Of all the prompts' tokens."""
        return float(self.hit_tokens.sum() / max(self.requests.input_tokens.sum(), 1))

    @property
    def overloaded(self) -> bool:
        """Whether requests end ever later, past the first quarter of them."""
        return self.stretch(np.arange(len(self.requests)) >= len(self.requests) / 4) > OVERLOAD

    def stretch(self, chosen: NDArray[np.bool_]) -> float:
        """How many times as long it takes to serve some requests as they take to arrive."""
        at = np.flatnonzero(chosen & np.isfinite(self.finish_s))
        if len(at) < 3:
            return 1
        # As if all had outputs of one length, so that the chance of a long one does not count.
        ends_s = self.first_token_s[at] + self.tpot_ms[at] / 1000 * (
            self.requests.output_tokens[at].mean() - 1
        )
        third = len(at) // 3
        serving_s, arriving_s = (
            times_s[-third:].mean() - times_s[:third].mean()
            for times_s in (ends_s, self.requests.arrival_s[at])
        )
        return float(serving_s / arriving_s) if arriving_s else 1

    def totals_at(self, times_s: Floats, phase: Phase = "both") -> tuple[Floats, Floats]:
        """A pool's busy seconds and its joules above idle, from the start to each time."""
        histories = self.prefill_histories if phase == "prefill" else self.histories
        busy_s, energy_j = (
            sum((np.interp(times_s, history[:, 0], history[:, at]) for history in histories), 0 * times_s)
            for at in (1, 2)
        )
        return busy_s, energy_j


_Outcome = TypeVar("_Outcome", bound=ReplayOutcome)


class ClosedLoop(NamedTuple):
    """Clients whose requests are laid out conversation by conversation. Only the first have their times."""

    clients: int
    turns: int = 1


class Replay:
    """Call ``simulation.run``, and read the ``outcome`` at any time.

    With ``prefill``, a request's first token comes once its cache has reached ``servers`` and has room there.
    ``delay_ms`` is what a request's latencies have beside steps and queues. By default that is the front
    end's time, and the steps that a busy engine has already scheduled, as it works ahead of its GPU.
    """

    def __init__(
        self,
        servers: Servers,
        requests: Requests,
        *,
        prefill: Servers | None = None,
        phase: Phase = "both",
        loop: ClosedLoop | None = None,
        delay_ms: Floats | None = None,
    ) -> None:
        self._requests, self._servers = requests, [prefill, servers] if prefill else [servers]
        front = self._servers[0].steps.engine
        # A hit rate that is given stands for all that different prompts share.
        each = _sample_by_sample(
            replace(requests, prefixes=None) if front.server.prefix_cache_hit_rate else requests
        )
        self._steps_ahead = self._contention_s = 0.0
        if delay_ms is None:
            # Clients of a closed loop, from which this is learned, just miss a step, and wait for all of it.
            self._steps_ahead = max(float(servers.steps.engine.engine.waited_steps) - 1, 0)
            delay_ms = front.front_end_ms(requests.input_tokens) * (phase != "decode")
            if not loop and phase != "decode":
                self._contention_s = float(front.front_end_ms(1) - front.front_end_ms(1, company=0)) / 1000
        self._delay_s = delay_ms / 1000
        phases: list[Phase] = ["prefill", "decode"] if prefill else [phase]
        pools = [_pool(one, each, its) for one, its in zip(self._servers, phases, strict=True)]
        transfer_s = front.transfer_ms(each.input_tokens, servers.steps.engine) / 1000 if prefill else ()
        clients = loop and Clients(*loop, _column("d", np.repeat(self._delay_s, requests.samples)))
        self.simulation = Simulation(pools, _column("d", each.arrival_s), _column("d", transfer_s), clients)

    def outcome(self, kind: type[_Outcome], *, is_final: bool = True) -> _Outcome:
        """Until it ``is_final`` it has no histories, and what has not ended looks refused."""
        requests, pools = self._requests, self.simulation.pools

        def by_prompt(column: Sequence[float]) -> NDArray[Any]:
            return np.asarray(column).reshape(-1, requests.samples)

        *prefill, last = (
            _histories(pool, servers.steps) if is_final else []
            for pool, servers in zip(pools, self._servers, strict=True)
        )
        arrival_s, ledger = by_prompt(self.simulation.arrival_s)[:, 0], pools[-1].ledger
        met_step_s = by_prompt(ledger.met_step_s)[:, 0]
        # A request that finds its replica idle has the front end to itself.
        delay_s = self._delay_s + np.where(met_step_s, self._steps_ahead * met_step_s, -self._contention_s)
        return kind(
            requests=replace(requests, arrival_s=arrival_s),
            first_token_s=by_prompt(ledger.first_token_s).max(axis=1) + delay_s,
            finish_s=by_prompt(ledger.finish_s).max(axis=1) + delay_s,
            hit_tokens=by_prompt(pools[0].ledger.hit_tokens)[:, 0],
            preemptions=by_prompt(ledger.preemptions).sum(axis=1),
            histories=last,
            prefill_histories=prefill[0] if prefill else (),
        )


def request_bytes(deployment: Deployment, tokens: NDArray[Any]) -> Floats:
    """What requests of so many tokens each hold of a rank's cache, on its fullest GPU."""
    lengths = np.geomspace(tokens.min(initial=1), tokens.max(initial=1), 64).round().astype(int)
    lengths = np.unique(lengths)
    held = [deployment.memory.request_bytes(length) for length in lengths.tolist()]
    return np.asarray(np.interp(tokens, lengths, held))


def _sample_by_sample(requests: Requests) -> Requests:
    if requests.samples == 1:
        return requests
    prefixes = (requests.prefixes or unshared(len(requests))).with_prompts(requests.input_tokens)
    return replace(requests, prefixes=prefixes).take(np.repeat(np.arange(len(requests)), requests.samples))


def _pool(servers: Servers, requests: Requests, phase: Phase) -> ReplicaPool:
    engine, inputs = servers.steps.engine, requests.input_tokens
    server, profile, memory = engine.server, engine.profile, engine.memory
    outputs = np.ones_like(inputs) if phase == "prefill" else requests.output_tokens
    # Blocks are of the layers whose cache still grows in the longest request. The rest, which are windows and
    # recurrent states, are taken whole at the start, at their size half way through the output.
    longest = int((inputs + outputs).max(initial=2))
    last = max(longest // 8, 1)
    token_bytes = max((memory.request_bytes(longest) - memory.request_bytes(longest - last)) / last, 1)
    block_bytes, middle = token_bytes * profile.block_tokens, inputs + outputs / 2
    fixed_blocks = np.maximum((request_bytes(engine, middle) - middle * token_bytes) / block_bytes, 0)
    fits = engine.accepts(inputs + outputs) & (request_bytes(engine, inputs + outputs) <= memory.cache)
    given = np.minimum(inputs * server.prefix_cache_hit_rate, inputs - 1).astype(np.int64)
    prefixes = requests.prefixes or unshared(len(requests))
    if profile.states_at_prompts and fixed_blocks.round().any():
        prefixes = prefixes.without_outputs(inputs)
    rules = SchedulingRules(
        max_batch=engine.planned_batch,
        step_tokens=engine.max_batched_tokens * server.pp,
        cache_blocks=int((_BOUNDLESS_BYTES if servers.is_boundless else memory.cache) / block_bytes),
        block_tokens=profile.block_tokens,
        ranks=server.dp,
        standing_blocks=int(given.sum() / max(len(given), 1) / profile.block_tokens),
        checked_tokens=1 + server.speculative_tokens,
        tokens_per_step=engine.tokens_per_step,
        # Where ranks step together, the others decode while one prefills.
        prefill_first=profile.prefill_first and server.dp == 1,
        reserved_output=profile.reserved_output,
        reread_saving=1 - engine.reread_cost,
        decodes_only=phase == "decode",
    )
    ledger = Ledger(
        input_tokens=_column("i", inputs),
        output_tokens=_column("i", outputs),
        given_tokens=_column("i", given),
        fixed_blocks=_column("q", np.where(fits | servers.is_boundless, fixed_blocks.round(), -1)),
        leaves=_column("i", prefixes.leaves),
        parents=_column("i", prefixes.parents),
        end_tokens=_column("q", prefixes.end_tokens),
        samples=requests.samples,
    )
    engines = min(servers.replicas * _engines_each(servers.steps), max(len(requests), 1))
    return ReplicaPool(rules, ledger, servers.steps, engines, ROUTERS[server.router], servers.slowdown)


def _engines_each(steps: StepTable) -> int:
    return steps.deployment.server.dp // steps.engine.server.dp


def _histories(pool: ReplicaPool, steps: StepTable) -> list[Floats]:
    histories = [np.frombuffer(replica.history).reshape(-1, 3) for replica in pool.replicas]
    each = _engines_each(steps)
    return [history / (1, each, 1) for history in histories] if each > 1 else histories


def _column(kind: str, values: NDArray[Any] | tuple[()]) -> "array[Any]":
    """Plain Python reads these far faster than NumPy's arrays, and they take no more room."""
    return array(kind, np.asarray(values).astype(kind).tobytes())
