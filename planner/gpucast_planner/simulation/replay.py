"""Run requests through a pool of like replicas, and hold what came of it against an SLO."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gpucast_data.readers.traces.requests import Requests
from gpucast_data.workloads.prefill_pool import Phase
from gpucast_models.stats.arrays import Floats
from gpucast_models.workloads.llm_serving.simulator.replaying import (
    Replay,
    ReplayOutcome,
    Servers,
    request_bytes,
)
from gpucast_planner.simulation.batching import BatchedOption
from gpucast_planner.simulation.replica_options import Option
from gpucast_planner.spec.slo import Slo

_LOOKS = 24


class Served(ReplayOutcome):
    def meets(self, slo: Slo) -> NDArray[np.bool_]:
        return slo.met_by(self.ttft_ms, self.tpot_ms)

    def known_misses(self, slo: Slo) -> int:
        """Of a run that is not over: the requests that have started too late, or ended too slowly."""
        ttft_limit_ms, tpot_limit_ms = slo.limits_ms
        late = np.isfinite(self.first_token_s) & (self.ttft_ms > ttft_limit_ms)
        return int((late | (np.isfinite(self.finish_s) & (self.tpot_ms > tpot_limit_ms))).sum())


def cache_shares(option: Option, tokens: NDArray[np.int64]) -> Floats:
    """The share of one rank's cache that each request holds. Infinite past the model's context."""
    deployment = option.deployment
    return np.where(
        deployment.accepts(tokens), request_bytes(deployment, tokens) / deployment.memory.cache, np.inf
    )


def serve(
    option: Option,
    replicas: int,
    requests: Requests,
    *,
    slowdown: float = 1,
    phase: Phase = "both",
    prefill: tuple[Option, int, float] | None = None,
    is_lost: Callable[[Served], bool] | None = None,
) -> Served:
    """``prefill`` is the option, replicas and slowdown of a pool that reads the prompts.

    ``is_lost`` is shown the run so far at times, and may end it. What is not served by then is refused.
    """
    if isinstance(option, BatchedOption):
        return _in_batches(option, replicas, requests, slowdown)
    reading = prefill and Servers(prefill[0].steps, *prefill[1:])
    replay = Replay(Servers(option.steps, replicas, slowdown), requests, prefill=reading, phase=phase)
    for until_s in requests.arrival_s[:: len(requests) // _LOOKS + 1][1:].tolist() if is_lost else ():
        replay.simulation.run(until_s)
        if is_lost and is_lost(replay.outcome(Served, is_final=False)):
            return replay.outcome(Served)
    replay.simulation.run()
    return replay.outcome(Served)


def _in_batches(option: BatchedOption, replicas: int, requests: Requests, slowdown: float) -> Served:
    finish_s, histories, none = np.empty(len(requests)), [], np.zeros_like(requests.input_tokens)
    for replica in range(min(replicas, len(requests))):
        finish_s[replica::replicas], history = option.run(requests.arrival_s[replica::replicas], slowdown)
        histories.append(history)
    return Served(
        requests=requests,
        first_token_s=finish_s,
        finish_s=finish_s,
        hit_tokens=none,
        preemptions=none,
        histories=histories,
    )
