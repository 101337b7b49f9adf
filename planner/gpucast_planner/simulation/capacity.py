"""What one replica can take, from queueing formulas. This is a first guess; replay has the last word."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpucast_data.readers.traces.requests import Requests
from gpucast_models.stats.arrays import Floats
from gpucast_models.workloads.llm_serving.loads import engine_of_replica
from gpucast_planner.answers.plans import Phase
from gpucast_planner.simulation.batching import BatchedOption
from gpucast_planner.simulation.replay import cache_shares
from gpucast_planner.simulation.replica_options import Option
from gpucast_planner.spec.slo import Slo
from gpucast_planner.spec.traffic import Buckets

_BATCHES = np.geomspace(0.01, 1024, 36)[:, None]
# A batch is Poisson, and latency is checked this many deviations above its mean.
_DEVIATIONS = 1.3


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """For each bucket, if it were the replica's only traffic."""

    rate_rps: Floats
    """Within the SLO. For a bucket that misses it even alone, a comfortable share of ``most_rps``."""
    most_rps: Floats
    """Whatever the latency. 0 where a request does not fit."""


def capacity_of(
    option: Option, buckets: Buckets, slo: Slo, slowdown: float, phase: Phase = "both"
) -> Capacity:
    """Prefixes are taken to be cached and held once, which is the best case."""
    if isinstance(option, BatchedOption):
        rate_rps, most_rps = (np.full(len(buckets.shares), it) for it in option.rates_rps(slo, slowdown))
        return Capacity(rate_rps=rate_rps, most_rps=most_rps)
    deployment, inputs, samples = engine_of_replica(option.deployment), buckets.input_tokens, buckets.samples
    server, reserved = deployment.server, deployment.profile.reserved_output[-1]
    outputs = np.ones_like(inputs) if phase == "prefill" else buckets.output_tokens
    steps = np.maximum((outputs - 1) / deployment.tokens_per_step, 1)
    cached = (
        inputs * server.prefix_cache_hit_rate if server.prefix_cache_hit_rate else buckets.reusable_tokens
    )
    # From here on a request is one sample, which bears its share of the prompt.
    own = np.maximum((inputs - cached) / samples, 1)
    new, cached = own * (phase != "decode"), inputs - own
    room = 1 / np.maximum(cache_shares(option, (own + outputs * (1 + reserved) / 2).astype(np.int64)), 1e-9)
    has_room = cache_shares(option, (inputs + outputs).astype(np.int64)) <= 1
    held = server.dp * has_room * np.clip(np.floor(room), 1, deployment.planned_batch)
    chunk_tokens = deployment.max_batched_tokens * server.pp
    # Of a replica, in prompts, for each request a second of one engine.
    scale = option.deployment.server.dp / server.dp / samples / slowdown

    def costs_ms(batch: Floats, chunk: Floats) -> tuple[Floats, Floats]:
        """A decode step, and what one prompt adds to the steps that carry it."""
        batch = np.clip(batch, 1, deployment.planned_batch * server.dp)
        shared = {"cached_tokens": cached, "reread_tokens": cached * np.maximum(1 - server.dp / batch, 0)}
        decode_ms, mixed_ms = (
            deployment.step(tokens, batch, inputs + outputs / 2, inputs, **shared).time_ms
            for tokens in (0, chunk)
        )
        return decode_ms, (mixed_ms - decode_ms) * new / np.maximum(chunk, 1)

    # By Little's law, a mean batch goes with a rate.
    batches, chunk = _BATCHES * server.dp, np.minimum(new, chunk_tokens)
    decode_ms, prompt_ms = costs_ms(batches, chunk)
    rate_rps = 1000 * batches / (steps * decode_ms + batches * prompt_ms)
    full_ms, full_prompt_ms = costs_ms(held, chunk_tokens * server.dp * np.minimum(new, 1))
    most_rps = scale * 1000 * held / (steps * full_ms * (outputs > 1) + held * full_prompt_ms + 1e-9)

    crowd = batches + _DEVIATIONS * np.sqrt(batches)
    crowded_ms, _ = costs_ms(crowd, 0 * chunk)
    tpot_ms = slowdown * (crowded_ms + crowd * prompt_ms / steps) * (outputs > 1) / deployment.tokens_per_step
    busy = np.clip(rate_rps * prompt_ms / 1000, 1e-9, 0.999)
    # The tail of the wait for a server with fixed service times.
    wait_ms = prompt_ms / (2 * (1 - busy)) * np.maximum(np.log(busy / max(1 - slo.attainment, 1e-3)), 0)
    chunks = np.ceil(new / chunk_tokens)
    ttft_ms = deployment.front_end_ms(inputs) + slowdown * (prompt_ms + (chunks + 1) * decode_ms + wait_ms)
    ttft_limit_ms, tpot_limit_ms = slo.limits_ms
    fits = crowd <= held
    within = fits & (tpot_ms <= tpot_limit_ms) & ((ttft_ms <= ttft_limit_ms) | (phase == "decode"))
    best_rps = scale * (rate_rps * within).max(axis=0)
    return Capacity(rate_rps=np.where(best_rps > 0, best_rps, most_rps / 4), most_rps=most_rps)


def alone_ms(option: Option, requests: Requests, slowdown: float) -> tuple[Floats, Floats]:
    """Each request's TTFT and TPOT on a replica with nothing else to do. Infinite if it does not fit."""
    if isinstance(option, BatchedOption):
        return np.full(len(requests), option.alone_ms(slowdown)), np.zeros(len(requests))
    deployment, inputs, outputs = (
        engine_of_replica(option.deployment),
        requests.input_tokens,
        requests.output_tokens,
    )
    hit_rate = deployment.server.prefix_cache_hit_rate
    lengths = np.geomspace(1, inputs.max() + outputs.max(), 96)
    new = np.maximum(lengths * (1 - hit_rate), 1)
    chunks = np.ceil(new / (deployment.max_batched_tokens * deployment.server.pp))
    prefill_ms = chunks * deployment.step(new / chunks, 0, lengths, lengths).time_ms
    decode_ms = deployment.step(0, requests.samples, lengths).time_ms / deployment.tokens_per_step
    cached = requests.reusable_tokens() * (not hit_rate)
    whole_ms, saved_ms, rest_ms = (
        np.interp(it, lengths, prefill_ms) for it in (inputs, cached, inputs - cached)
    )
    ttft_ms = slowdown * np.maximum(whole_ms - saved_ms, rest_ms) + deployment.front_end_ms(inputs)
    tpot_ms = slowdown * np.interp(inputs + outputs / 2, lengths, decode_ms) * (outputs > 1)
    fits = cache_shares(option, inputs + outputs) <= 1
    return np.where(fits, ttft_ms, np.inf), np.where(fits, tpot_ms, np.inf)


def meets_alone(option: Option, requests: Requests, slo: Slo) -> NDArray[np.bool_]:
    """Which requests would meet the SLO, with headroom, on a replica with nothing else to do."""
    return slo.met_by(*alone_ms(option, requests, option.headroom))
