"""Predict an ``llm_inference`` query: schedule its load, cost the steps, and explain the result."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpucast_data.io.periods import HOUR_S
from gpucast_data.llm.footprint import cache_bytes_per_token
from gpucast_data.queries.parsing import Asked
from gpucast_data.schema.answers import ENDS, Estimate, estimate_of, scaled
from gpucast_data.schema.notices import Notice
from gpucast_data.workloads.llm_inference import LlmInference
from gpucast_models.kernels.caveats import setting_warnings
from gpucast_models.kernels.device import common_answer, spread
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.stats.intervals import Interval
from gpucast_models.workloads.llm_serving import explain
from gpucast_models.workloads.llm_serving.answer import (
    LlmInferenceAnswer,
    ServingOverflow,
    ServingSpeed,
    TokenCosts,
)
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.images import image_assumptions, images_of, with_images_as_tokens
from gpucast_models.workloads.llm_serving.loads import engine_of_replica, most_running
from gpucast_models.workloads.llm_serving.overflow import marginal_warning, overflow_of, overflow_warning
from gpucast_models.workloads.llm_serving.schedule import waits_of
from gpucast_models.workloads.llm_serving.serving import ServedLoad, serve
from gpucast_models.workloads.llm_serving.simulated import LoadFigures
from gpucast_models.workloads.llm_serving.tables import Column

# How many more or fewer requests may really share the cache, as their lengths vary. This is a judgement.
_CAPACITY_DOUBT = 1.15


def predict(predictor: KernelPredictor, asked: Asked[LlmInference]) -> LlmInferenceAnswer:
    asked = with_images_as_tokens(asked, local=predictor.local)
    query, gpu = asked.workload, asked.gpu
    deployment = Deployment(predictor, gpu, query)
    served, prefill = serve(deployment, query), deployment.prefill_pool()
    model, memory, usual, screen = deployment.model, deployment.memory, served.usual, served.screen
    trust = deployment.trust(screen.steps, screen.timed.steps)
    extremes = _extremes(served, trust.intervals["tpot_ms"])
    intervals, least = _intervals(served, trust.intervals, extremes), _speed_of_light(served)
    speed = _speed(served, intervals, least)
    least_ms = least.ttft_ms + (usual.output_tokens - 1) * least.tpot_ms
    power_w = _power_w(served, prefill, intervals["power_w"])
    own_overflow = overflow_of(deployment, usual.longest_tokens)
    prefill_overflow = overflow_of(prefill, usual.longest_prompt + 1) if prefill else None
    # The changes that would mend the prefill pool are its own fields, and its warning names them.
    overflow = own_overflow or (prefill_overflow and {**prefill_overflow, "changes": []})
    parts = explain.memory_breakdown(served, fits=own_overflow is None)
    common = common_answer(
        deployment.device,
        op=asked.op,
        dtype=deployment.layout.dtype,
        backend=query.backend,
        runtime_ms=spread(served.runtime_ms, intervals["runtime_ms"], least_ms),
        power_w=power_w,
        memory_bytes=_memory_bytes(deployment, parts),
        flops=_flops(served),
        speed_of_light_ms=least_ms,
        bound=explain.bound_of(screen.steps, screen.timed.steps),
        fits=overflow is None,
        basis=trust.basis,
        warnings=[
            *_start_warnings(deployment, usual.longest_tokens, own_overflow),
            *(_prefill_warnings(served, prefill, prefill_overflow) if prefill else ()),
            *asked.warnings,
            *_load_warnings(served, extremes),
            *trust.warnings,
            *predictor.prices.notices(gpu, query.usd_per_gpu_hour),
        ],
    )
    caches, tokens = query.replicas * query.dp, round(usual.input_tokens) + usual.output_tokens
    return {
        **common,
        "model": model.name or model.model_type,
        "kv_dtype": deployment.layout.cache_dtype,
        "gpus": query.all_gpus,
        **speed,
        **_token_costs(served, prefill, speed["output_tokens_per_s"], intervals["power_w"]),
        "speed_of_light_share": least_ms / served.runtime_ms,
        "parameters": model.parameters,
        "active_parameters": model.active_parameters,
        "kv_bytes_per_token": cache_bytes_per_token(model, deployment.layout.cache_dtype),
        "weights_bytes": max(memory.weights, memory.ffn_weights),
        "kv_cache_tokens": caches * memory.cache_tokens(tokens),
        "max_concurrency": 0
        if overflow
        else caches * memory.max_concurrency(tokens, int(usual.shared_tokens)),
        "running_requests": served.running,
        "cached_share": served.cached_share,
        "preemptions_per_request": served.preemptions,
        "time_breakdown_ms": explain.time_breakdown_ms(served),
        "memory_breakdown": {**parts},
        "images": images_of(prefill or deployment),
        "overflow": overflow,
        "unsupported": deployment.profile.unsupported(gpu),
        "assumptions": [*explain.assumptions(deployment, query), *image_assumptions(prefill or deployment)],
    }


def _extremes(served: ServedLoad, step_interval: Interval) -> list[LoadFigures]:
    """A rate's figures with the fastest and the slowest steps. Near capacity, queues multiply that doubt."""
    if not (served.simulated and served.query.rate_rps):
        return []
    return [served.simulated.run(math.exp(end)) for end in step_interval]


def _intervals(
    served: ServedLoad, learned: Mapping[str, Interval], extremes: Sequence[LoadFigures]
) -> dict[str, Interval]:
    if not extremes:
        rate = learned["output_tokens_per_s"]
        ttft = _with_queue_doubt(learned["ttft_ms"], served)
        return {**learned, "ttft_ms": ttft, "runtime_ms": Interval(-rate.high, -rate.low)}

    def reaching(figure: Callable[[LoadFigures], float], least: Interval) -> Interval:
        logs = [math.log(figure(one) / figure(served)) for one in extremes]
        return Interval(min(least.low, *logs), max(least.high, *logs))

    later = served.usual.output_tokens - 1
    return {
        "ttft_ms": reaching(lambda one: one.ttft_ms, learned["ttft_ms"]),
        "tpot_ms": reaching(lambda one: one.tpot_ms, learned["tpot_ms"]),
        "runtime_ms": reaching(lambda one: one.ttft_ms + later * one.token_ms, learned["tpot_ms"]),
        "output_tokens_per_s": reaching(lambda one: one.output_tokens_per_s, Interval(0, 0)),
        "power_w": reaching(lambda one: one.power_w, learned["power_w"]),
    }


def _with_queue_doubt(interval: Interval, served: ServedLoad) -> Interval:
    """Near the cache's capacity, a little less room makes a long queue."""
    engine, timed = engine_of_replica(served.deployment), served.screen.timed
    load, most = timed.load, engine.max_batch * engine.server.dp
    held = most_running(engine, served.query)
    if held == most or load.concurrency <= held / _CAPACITY_DOUBT:
        return interval
    ends = []
    for room in (held * _CAPACITY_DOUBT, held / _CAPACITY_DOUBT):
        running = min(load.concurrency, max(room, 1), most)
        ends.append(math.log(replace(timed, waits=waits_of(load, running)).ttft_ms / timed.ttft_ms))
    return Interval(-math.hypot(interval.low, ends[0]), math.hypot(interval.high, ends[1]))


class _Fastest(NamedTuple):
    ttft_ms: float
    tpot_ms: float
    output_tokens_per_s: float


def _speed_of_light(served: ServedLoad) -> _Fastest:
    """The closed form with each kernel at the data sheet's rates, and faster by what the simulator found."""
    timed = served.screen.timed
    least = timed.with_step_times(served.screen.steps.least_ms)
    return _Fastest(
        float(least.ttft_ms * min(served.ttft_ms / timed.ttft_ms, 1)),
        float(least.tpot_ms * min(served.tpot_ms, served.token_ms, timed.tpot_ms) / timed.tpot_ms),
        float(least.output_tokens_per_s * max(served.output_tokens_per_s / timed.output_tokens_per_s, 1)),
    )


def _speed(served: ServedLoad, intervals: Mapping[str, Interval], least: _Fastest) -> ServingSpeed:
    usual = served.usual
    tpot_ms = spread(served.tpot_ms, intervals["tpot_ms"], least.tpot_ms)
    rate = spread(
        served.output_tokens_per_s, intervals["output_tokens_per_s"], most=least.output_tokens_per_s
    )
    return {
        "ttft_ms": spread(served.ttft_ms, intervals["ttft_ms"], least.ttft_ms),
        "tpot_ms": tpot_ms if served.deployment.model.generates else None,
        "input_tokens_per_s": scaled(rate, usual.input_tokens / usual.output_tokens / served.query.samples),
        "output_tokens_per_s": rate,
        "percentiles": served.percentiles,
        "overloaded": served.overloaded,
    }


def _power_w(served: ServedLoad, prefill: Deployment | None, interval: Interval) -> Estimate:
    pools = [served.deployment, prefill] if prefill else [served.deployment]
    most_w = max(pool.gpu.limit_under(pool.server.power_limit_w) for pool in pools)
    return spread(served.power_w, interval, min(pool.gpu.idle_w for pool in pools), most_w)


def _token_costs(
    served: ServedLoad, prefill: Deployment | None, rate: Estimate, power: Interval
) -> TokenCosts:
    deployment, query, prices = served.deployment, served.query, served.deployment.predictor.prices
    price = prices.of(deployment.gpu, query.usd_per_gpu_hour)
    usd_per_hour = price.usd_per_gpu_hour * query.replicas * deployment.gpus if price else None
    if prefill and query.prefill and usd_per_hour is not None:
        other = prices.of(prefill.gpu, prefill.server.usd_per_gpu_hour)
        usd_per_hour = usd_per_hour + other.usd_per_gpu_hour * query.prefill.gpus if other else None
    seconds = Interval(math.log(rate["value"] / rate["high"]), math.log(rate["value"] / rate["low"]))
    joules = served.power_w * query.all_gpus / rate["value"]
    usd = None if usd_per_hour is None else spread(1e6 * usd_per_hour / HOUR_S / rate["value"], seconds)
    return {
        "joules_per_token": spread(joules, seconds.widened(max(map(abs, power)))),
        "usd_per_million_tokens": usd,
        "price": price.to_json() if price and usd else None,
    }


def _memory_bytes(deployment: Deployment, parts: Mapping[str, int]) -> Estimate:
    """Weights and cache are counted exactly, so only the rest has an interval."""
    overhead = spread(parts["activations"] + parts["runtime"], deployment.learned.intervals["overhead_bytes"])
    return estimate_of(parts["weights"] + parts["kv_cache"] + round(overhead[end]) for end in ENDS)


def _flops(served: ServedLoad) -> float:
    """Every request that runs passes through the same steps, so this is one GPU's work for all of them."""
    steps, timed = served.screen.steps, served.screen.timed
    return float(
        (timed.steps * steps.gpu_share)
        @ steps.kernels[:, Column.FLOPS]
        * served.runtime_ms
        / timed.service_ms
    )


def _start_warnings(
    deployment: Deployment, tokens: int, overflow: ServingOverflow | None
) -> Iterator[Notice]:
    """Why the server would not, or might not, start."""
    if overflow:
        yield overflow_warning(deployment, overflow)
    elif marginal := marginal_warning(deployment, tokens):
        yield marginal
    if reason := deployment.profile.unsupported(deployment.gpu):
        yield Notice("unsupported", f"{reason} The figures are for an earlier release that does.")


def _prefill_warnings(
    served: ServedLoad, prefill: Deployment, overflow: ServingOverflow | None
) -> Iterator[Notice]:
    found = [*_start_warnings(prefill, served.usual.longest_prompt + 1, overflow)]
    if served.query.prefill and prefill.gpu != served.deployment.gpu:
        found += served.query.prefill.warnings
        found += prefill.predictor.prices.notices(prefill.gpu, prefill.server.usd_per_gpu_hour)
    return (Notice(notice.code, f"For the prefill pool: {notice}") for notice in found)


def _load_warnings(served: ServedLoad, extremes: Sequence[LoadFigures]) -> Iterator[Notice]:
    deployment, query = served.deployment, served.query
    yield from deployment.warnings
    if reason := deployment.lacking_states():
        text = f"{reason} Its default is {deployment.max_batch:,}, so give it {deployment.planned_batch}."
        yield Notice("max_batch_too_high", text)
    yield from explain.queue_warnings(served, extremes)
    yield from setting_warnings(deployment.gpu, query.power_limit_w, query.sm_clock_mhz)
