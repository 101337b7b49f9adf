"""A query's load on its deployment: by the closed form where that holds, and else by the simulator."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpucast_data.fields import fields_of
from gpucast_data.kernels.base import Value
from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.llm_inference import LlmInference, TrafficShape
from gpucast_models.workloads.llm_serving.deployment import Deployment, StepCost
from gpucast_models.workloads.llm_serving.loads import (
    UsualRequest,
    engine_count,
    engine_of_replica,
    mean_power_w,
    scheduled,
)
from gpucast_models.workloads.llm_serving.schedule import Timing, timing
from gpucast_models.workloads.llm_serving.simulated import LoadFigures, SimulatedLoad
from gpucast_models.workloads.llm_serving.step_time import Steps

# Between these shares of the requests that the cache holds whole, the answer passes to the simulator's.
_NEARLY_FULL = (0.85, 1.05)
_BLENDED = ("ttft_ms", "tpot_ms", "token_ms", "output_tokens_per_s", "power_w")


@dataclass(frozen=True, kw_only=True)
class Screen:
    """The closed form's steps, their cost and their schedule."""

    steps: Steps
    cost: StepCost
    timed: Timing

    @classmethod
    def of(cls, deployment: Deployment, query: LlmInference, concurrency: Value = None) -> "Screen":
        load, shapes, steps = scheduled(deployment, query, concurrency)
        engine = engine_of_replica(deployment)
        steps, cost = engine.costed(steps)
        timed = timing(load, shapes, cost.time_ms, engine.engine_at(load.mean_context, load.running))
        return cls(steps=steps, cost=cost, timed=timed)


@dataclass(frozen=True, kw_only=True)
class ServedLoad(LoadFigures):
    deployment: Deployment
    query: LlmInference
    usual: UsualRequest
    screen: Screen
    """With as many requests running. It says where the time goes."""
    simulated: SimulatedLoad | None

    @property
    def runtime_ms(self) -> float:
        return self.ttft_ms + (self.usual.output_tokens - 1) * self.token_ms

    @property
    def running(self) -> int:
        """On all the replicas, with each sample as one."""
        load = self.screen.timed.load
        return round(float(load.running * load.engines))


def serve(deployment: Deployment, query: LlmInference) -> ServedLoad:
    engine, screen = engine_of_replica(deployment), Screen.of(deployment, query)
    usual, timed = UsualRequest.of(engine, query), screen.timed
    busy_share, idle_w = timed.load.engines / engine_count(engine, query), engine.gpu.idle_w
    figures = LoadFigures(
        ttft_ms=float(timed.ttft_ms),
        tpot_ms=float(timed.tpot_ms),
        token_ms=float(timed.tpot_ms),
        output_tokens_per_s=float(timed.output_tokens_per_s),
        power_w=float(idle_w + busy_share * (mean_power_w(timed.steps, *screen.cost) - idle_w)),
        cached_share=query.prefix_cache_hit_rate,
    )
    simulated = None
    if not _has_closed_form(query):
        simulated = SimulatedLoad(deployment, query, timed)
        figures = simulated.run()
        if query.rate_rps or query.prefill:
            decoding = figures.output_tokens_per_s * figures.token_ms / 1000 / query.samples
            screen = Screen.of(deployment, query, max(decoding, 1))
    elif weight := _fullness(engine, query, timed):
        try:
            simulated = SimulatedLoad(deployment, query, timed)
            figures = _blended(figures, simulated.run(), weight)
        except InputError as error:
            if error.code != "too_large":
                raise
            simulated = None
    return ServedLoad(
        **vars(figures), deployment=deployment, query=query, usual=usual, screen=screen, simulated=simulated
    )


def _has_closed_form(query: LlmInference) -> bool:
    shape = fields_of(TrafficShape).items()
    is_plain = all(getattr(query, name) == field.default for name, field in shape if name != "turn_gap_s")
    return is_plain and not (query.rate_rps or query.prefill)


def _fullness(engine: Deployment, query: LlmInference, timed: Timing) -> float:
    """From 0 while the cache has room to spare, to 1 where it binds."""
    usual = UsualRequest.of(engine, query)
    held = engine.server.dp * engine.memory.max_concurrency(usual.longest_tokens, int(usual.shared_tokens))
    wanted = min(timed.load.concurrency, engine.max_batch * engine.server.dp)
    if query.batching == "static" or wanted <= 1 or not (held and engine.accepts(usual.longest_tokens)):
        return 0
    return float(np.interp(wanted / held, _NEARLY_FULL, (0, 1)))


def _blended(closed: LoadFigures, simulated: LoadFigures, weight: float) -> LoadFigures:
    if weight == 1:
        return simulated
    means: dict[str, Any] = {
        name: math.pow(getattr(closed, name), 1 - weight) * math.pow(getattr(simulated, name), weight)
        for name in _BLENDED
    }
    return replace(simulated, **means, percentiles=None)
