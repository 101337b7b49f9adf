"""A query's load in the simulator: how much of it is replayed, and which requests then count."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from gpucast_data.readers.traces.requests import Requests
from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.llm_inference import LlmInference
from gpucast_data.workloads.prefill_pool import Phase
from gpucast_models.stats.arrays import Floats, Mask
from gpucast_models.workloads.llm_serving.answer import LatencyPercentiles, ServingPercentiles
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.loads import UsualRequest, engine_count, most_running
from gpucast_models.workloads.llm_serving.schedule import Timing
from gpucast_models.workloads.llm_serving.simulator.drawn_traffic import arriving, conversations, ramp_s
from gpucast_models.workloads.llm_serving.simulator.replaying import (
    OVERLOAD,
    ClosedLoop,
    Replay,
    ReplayOutcome,
    Servers,
)
from gpucast_models.workloads.llm_serving.simulator.step_table import StepTable

# In units of a short request's work: what is usually replayed at most, and what never is exceeded.
_USUAL_WORK, _MOST_WORK = 20_000, 400_000
# Requests that count: enough for a mean in a closed loop, and for a 99th percentile in an open one.
_CLOSED_REQUESTS, _OPEN_REQUESTS, _FEWEST_REQUESTS = 800, 4000, 100
# In lifetimes of a request: how long an open loop settles, and how long it is then watched.
_SETTLING_LIVES, _WATCHED_LIVES = 3, 8
# Requests that take under so many times what the closed form expects are not piling up.
_NEAR_SCREEN = 1.5
# Clients beyond so many for each place only lengthen the queue.
_CLIENTS_A_PLACE = 2
# Benchmarks that vary their lengths draw them from 0.8 of the stated ones up to all.
_LENGTH_SPREAD = 0.11
_MOST_WARMING_REQUESTS = 10_000


@dataclass(frozen=True, kw_only=True)
class LoadFigures:
    """Of the whole deployment. Latencies are means, and power is the mean of a GPU."""

    ttft_ms: float
    tpot_ms: float
    """Each request counts once, as in benchmarks."""
    token_ms: float
    """Each token counts once, so that this times the mean output is the mean time of decoding."""
    output_tokens_per_s: float
    power_w: float
    cached_share: float
    percentiles: ServingPercentiles | None = None
    preemptions: float = 0
    """For each request."""
    refused_share: float = 0
    overloaded: bool = False
    replayed_s: float = 0


class SimulatedLoad:
    """``screen`` is what the closed form makes of the load, which says how long to replay it."""

    def __init__(self, deployment: Deployment, query: LlmInference, screen: Timing) -> None:
        self._query, self._screen = query, screen
        self._tables = [StepTable(pool) for pool in (deployment, deployment.prefill_pool()) if pool]
        engine = self._tables[0].engine
        self._usual = usual = UsualRequest.of(engine, query)
        self._places = most_running(engine, query) * engine_count(engine, query) / query.samples
        chunks = (usual.input_tokens - usual.shared_tokens) / self._tables[-1].engine.max_batched_tokens
        self._work_each = query.samples * (1 + chunks / 4 + query.turns / 10)
        ranks = query.replicas * query.dp if query.router != "prefix_aware" else 1
        self._warming = min(3 * (query.system_prompts - 1) * ranks, _MOST_WARMING_REQUESTS)

    def run(self, slowdown: float = 1) -> LoadFigures:
        rate_rps = self._query.rate_rps
        return self._open_loop(rate_rps, slowdown) if rate_rps else self._closed_loop(slowdown)

    def _open_loop(self, rate_rps: float, slowdown: float) -> LoadFigures:
        query, life_s = self._query, float(self._screen.service_ms) / 1000
        # Far past the deployment's capacity, more requests would only join the queue.
        life = min(rate_rps * life_s, self._places)
        settling = _SETTLING_LIVES * life + rate_rps * ramp_s(query) * 1.25
        watched = _WATCHED_LIVES * life + rate_rps * ramp_s(query)
        pools, share = self._part(settling + watched + life, slowdown)
        if (settling + watched + life) * share * self._work_each + self._warming > _MOST_WORK:
            # One server holds so many that a single lifetime shows enough. A full one settles sooner too.
            watched -= (_WATCHED_LIVES - 1) * life
            settling -= life * (life == self._places)
        first = math.ceil(settling * share) + self._warming
        last = first + max(math.ceil(watched * share), self._affordable(_OPEN_REQUESTS))
        count = self._checked(last + math.ceil(life * share))
        requests = arriving(query, query.input_tokens, self._usual.output_tokens, rate_rps * share, count)
        outcome = self._replay(pools, requests)
        start_s, end_s = np.array([first, last]) / (rate_rps * share)
        weights = 1.0 * ((requests.arrival_s >= start_s) & (requests.arrival_s < end_s))
        stretch = outcome.stretch(weights > 0)
        overloaded = stretch > OVERLOAD and not self._only_drifts(outcome, weights > 0, life)
        kept_rps = rate_rps / (stretch if overloaded else 1)
        counted_s = outcome.first_token_s[(weights > 0) & np.isfinite(outcome.finish_s)]
        window_s = np.quantile(counted_s, (0, 1)) if overloaded else np.array([start_s, end_s])
        figures = self._figures(pools, outcome, weights, window_s)
        outputs: float = self._usual.output_tokens
        if figures.refused_share:
            served = float(np.mean(requests.output_tokens, where=np.isfinite(outcome.finish_s)))
            outputs = served * (1 - figures.refused_share)
        rate = float(kept_rps * query.samples * outputs)
        return replace(figures, output_tokens_per_s=rate, overloaded=overloaded, replayed_s=float(end_s))

    def _only_drifts(self, outcome: ReplayOutcome, counted: Mask, expected_requests: float) -> bool:
        """Where prompts slow all ranks' steps, TPOT wanders for minutes, though the load is held."""
        counted = counted & np.isfinite(outcome.finish_s)
        life_ms = 1000 * (outcome.finish_s - outcome.requests.arrival_s)[counted].mean()
        return bool(
            expected_requests < self._places / 2
            and life_ms < _NEAR_SCREEN * self._screen.service_ms
            and replace(outcome, finish_s=outcome.first_token_s).stretch(counted) <= OVERLOAD
        )

    def _closed_loop(self, slowdown: float) -> LoadFigures:
        query, turns = self._query, self._query.turns
        active = min(query.concurrency, math.ceil(_CLIENTS_A_PLACE * self._places))
        # In conversations for each client. The last round keeps the load up, and does not count.
        before, watched = math.ceil(2 / turns), math.ceil(3 / turns)
        pools, share = self._part(active * (before + watched + 1) * turns, slowdown)
        clients = max(round(active * share), 1)
        a_round = clients * turns
        before += self._warming // a_round
        watched = max(watched, math.ceil(self._affordable(_CLOSED_REQUESTS) / a_round))
        rounds, asked_rounds = before + watched + 1, max((query.requests_per_client or math.inf) / turns, 1)
        count = self._checked(round(clients * min(rounds, asked_rounds)) * turns)
        outcome = self._replay(pools, self._conversations(clients, count), ClosedLoop(clients, turns))

        middle, weights = slice(before * a_round, (before + watched) * a_round), np.ones(count)
        arrival_s, is_served = outcome.requests.arrival_s, np.isfinite(outcome.finish_s)
        window_s = np.array([0, outcome.finish_s[is_served].max()])
        latency_s, duration_s = np.where(is_served, outcome.finish_s - arrival_s, 0), window_s[1]
        if asked_rounds > rounds:
            # The rounds that were not replayed are like those in the middle.
            more = (min(asked_rounds, 1e12) - rounds) / watched
            weights[middle] += more
            duration_s += more * latency_s[middle].sum() / clients
            window_s = arrival_s[[middle.start, middle.stop]]
        figures = self._figures(pools, outcome, weights, window_s)
        outputs: float = self._usual.output_tokens
        if figures.refused_share:
            outputs = float(np.average(outcome.requests.output_tokens * is_served, weights=weights))
        # Little's law, with the stated lengths in the place of those that were drawn.
        life_ms = figures.ttft_ms + (outputs - 1) * figures.token_ms
        busy_share = weights @ latency_s / (clients * duration_s)
        rate = 1000 * active * busy_share * query.samples * outputs / life_ms
        further_ms = life_ms * (query.concurrency / active - 1) * (1 - 0.5 / asked_rounds) / busy_share
        return replace(_later(figures, float(further_ms)), output_tokens_per_s=float(rate))

    def _conversations(self, clients: int, count: int) -> Requests:
        query = self._query
        spread = 0 if query.equal_lengths or clients == 1 else _LENGTH_SPREAD
        requests = conversations(
            query, query.input_tokens, self._usual.output_tokens, count // query.turns, spread=spread
        )
        if not (query.requests_per_client or query.equal_lengths):
            # Clients that are out of step from the start reach a steady state sooner.
            life_s = query.turns * self._screen.service_ms / 1000
            requests.arrival_s[: clients * query.turns : query.turns] = np.arange(clients) / clients * life_s
        return requests

    def _part(self, requests: float, slowdown: float) -> tuple[list[Servers], float]:
        """The pools, cut down alike if so many requests are too many, and the share that is left."""
        query = self._query
        whole = [query.replicas, query.prefill.replicas] if query.prefill else [query.replicas]
        fewer, more = min(whole), max(whole)
        ratio = Fraction(fewer, more).limit_denominator(max(32, math.ceil(more / fewer)))
        units = max(int(more / ratio.denominator * _USUAL_WORK / (requests * self._work_each)), 1)
        cut = [units * (ratio.denominator if count == more else ratio.numerator) for count in whole]
        counts = cut if max(cut) < more else whole
        tokens, engine = self._usual.longest_tokens, self._tables[0].engine
        fits = engine.accepts(tokens) and engine.max_concurrency(tokens)
        pools = [Servers(self._tables[0], counts[0], slowdown, not fits)]
        if query.prefill:
            fits = fits and self._tables[1].engine.max_concurrency(self._usual.longest_prompt + 1)
            pools.append(Servers(self._tables[1], counts[1], slowdown, not fits))
        return pools, counts[0] / query.replicas

    def _affordable(self, requests: int) -> int:
        return max(min(requests, int(_USUAL_WORK / self._work_each)), _FEWEST_REQUESTS)

    def _checked(self, requests: int) -> int:
        if requests * self._work_each > _MOST_WORK:
            raise InputError(
                "rate_rps" if self._query.rate_rps else "concurrency",
                f"That load is too large to replay: it takes {requests * self._query.samples:,} requests to "
                "settle. Give less load, fewer turns or samples, or a larger max_batched_tokens.",
                "too_large",
            )
        return requests

    def _replay(
        self, pools: list[Servers], requests: Requests, loop: ClosedLoop | None = None
    ) -> ReplayOutcome:
        delay_ms = None
        if loop:
            # The closed form has learned how long a client's request waits for steps that are under way.
            # The simulator makes half a step of that itself.
            screen = self._screen
            waited_ms = max(float(screen.before_first[0]) - 0.5, 0) * screen.step_ms[0]
            delay_ms = np.full(len(requests), screen.front_end_ms + waited_ms)
        prefill = pools[1] if len(pools) > 1 else None
        replay = Replay(pools[0], requests, prefill=prefill, loop=loop, delay_ms=delay_ms)
        replay.simulation.run()
        return replay.outcome(ReplayOutcome)

    def _figures(
        self, pools: list[Servers], outcome: ReplayOutcome, weights: Floats, window_s: Floats
    ) -> LoadFigures:
        """But for the throughput."""
        is_served = np.isfinite(outcome.finish_s)
        if not (weights * is_served).any():
            raise InputError(
                "length_cv", "With such lengths, no request fits. Lower length_cv.", "does_not_fit"
            )
        requests, kept = outcome.requests, weights[is_served]
        ttft_ms, tpot_ms, later = (
            outcome.ttft_ms[is_served],
            outcome.tpot_ms[is_served],
            requests.output_tokens[is_served] - 1,
        )
        decodes = later.any()
        watts = gpus = 0.0
        phases: tuple[Phase, ...] = ("decode", "prefill")
        for pool, phase in zip(pools, phases, strict=False):
            deployment = pool.steps.deployment
            gpus += pool.replicas * deployment.gpus
            watts += pool.replicas * deployment.gpus * deployment.gpu.idle_w
            watts += np.ptp(outcome.totals_at(window_s, phase)[1]) / max(np.ptp(window_s), 1e-9)
        by_request, by_token = (
            float(np.average(tpot_ms, weights=kept * counts) if decodes else self._screen.tpot_ms)
            for counts in (later > 0, later)
        )
        return LoadFigures(
            ttft_ms=float(np.average(ttft_ms, weights=kept)),
            tpot_ms=by_request,
            token_ms=by_token,
            output_tokens_per_s=math.nan,
            power_w=float(watts / gpus),
            cached_share=float(weights @ outcome.hit_tokens / (weights @ requests.input_tokens)),
            percentiles={
                "ttft_ms": _percentiles(ttft_ms, kept),
                "tpot_ms": _percentiles(tpot_ms, kept * (later > 0)) if decodes else None,
            },
            preemptions=round(float(np.average(outcome.preemptions, weights=weights)), 6),
            refused_share=round(float(np.average(~is_served, weights=weights)), 6),
        )


def _percentiles(values: Floats, weights: Floats) -> LatencyPercentiles:
    p50, p95, p99 = np.percentile(values, (50, 95, 99), weights=weights, method="inverted_cdf").tolist()
    return {"p50": p50, "p95": p95, "p99": p99}


def _later(figures: LoadFigures, wait_ms: float) -> LoadFigures:
    """With a further wait before every first token."""
    found = figures.percentiles
    if found:
        ttft_ms = found["ttft_ms"]
        later: LatencyPercentiles = {
            "p50": ttft_ms["p50"] + wait_ms,
            "p95": ttft_ms["p95"] + wait_ms,
            "p99": ttft_ms["p99"] + wait_ms,
        }
        found = {**found, "ttft_ms": later}
    return replace(figures, ttft_ms=figures.ttft_ms + wait_ms, percentiles=found)
