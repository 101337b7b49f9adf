"""The latency of one more request on a pod whose load is known, as a gateway asks for it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucast_data.workloads.llm_inference import MAX_TOKENS, LlmInference
from gpucast_models.stats.arrays import Floats
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.loads import engine_of_replica, load_of
from gpucast_models.workloads.llm_serving.schedule import Load, Shapes, shapes_of, timing

ROLES = ("", "prefill", "decode")
"""A pod that does both, one that only reads prompts, and one that gets them read elsewhere."""
_PREFILL, _DECODE = 1, 2


@dataclass(frozen=True, kw_only=True)
class Arrivals:
    """Each array has one entry for each request and the pod that it would go to."""

    input_tokens: Floats
    generated_tokens: Floats
    cached_share: Floats
    role: NDArray[np.intp]
    running: Floats
    """Without those that wait."""
    waiting: Floats
    cache_used_share: Floats
    prompt_tokens_in_flight: Floats
    """Of other requests, without what the pod has cached."""


class Latencies(NamedTuple):
    """Means, each as parts that add up: a row for each part, and a column for each request."""

    ttft_ms: Floats
    """The front end and steps under way, its own prompt, the prompts ahead, and the wait for a place."""
    tpot_ms: Floats
    """Decoding, and others' prompts that interrupt it."""


def latencies(deployment: Deployment, usual: LlmInference, arrivals: Arrivals) -> Latencies:
    """``usual`` gives the other requests' lengths. The deployment's own prefix_cache_hit_rate must be 0."""
    if not len(arrivals.role):
        return Latencies(np.empty((4, 0)), np.empty((2, 0)))
    own = _on_a_rank(engine_of_replica(deployment), usual, arrivals)
    if not (pool := deployment.prefill_pool()):
        return own
    as_prefill = replace(arrivals, role=np.full_like(arrivals.role, _PREFILL))
    prefilled = _on_a_rank(engine_of_replica(pool), usual, as_prefill).ttft_ms
    # A decode pod reads no prompts. It waits for the other pool to read this one, and to send its cache.
    handed_over = own.ttft_ms.copy()
    handed_over[1], handed_over[2] = prefilled[1] + pool.transfer_ms(arrivals.input_tokens, deployment), 0
    return own._replace(ttft_ms=np.choose(arrivals.role, [own.ttft_ms, prefilled, handed_over]))


def _on_a_rank(deployment: Deployment, usual: LlmInference, arrivals: Arrivals) -> Latencies:
    """Each data-parallel rank is an endpoint with its own counts. The others are taken to be as busy."""
    ranks = deployment.server.dp
    prefills_only = arrivals.role == _PREFILL
    length = np.maximum(arrivals.input_tokens, 1)
    capacity = deployment.memory.cache_tokens(usual.input_tokens + usual.output_tokens)
    others = np.minimum(np.where(prefills_only, 0, arrivals.running), deployment.max_batch)
    held = np.minimum(
        arrivals.cache_used_share * capacity, others * (deployment.model.max_positions or MAX_TOKENS)
    )
    load = _steady_load(deployment, usual, ranks * others + 1)
    own_load = replace(
        load, input_tokens=length, new_tokens=np.maximum(length * (1 - arrivals.cached_share), 1)
    )

    prefill_tokens, decode_batch, _ = shapes_of(load)
    prefill_tokens[2] = shapes_of(own_load).prefill_tokens[2]
    prefill_tokens[3] = load.chunk_tokens * load.stages * ranks
    # The pod says how many run, which need not be what a steady flow of usual requests would give.
    decode_batch[:2], decode_batch[2:] = load.running, load.running - 1
    own_context = length + np.maximum(arrivals.generated_tokens, usual.output_tokens / 2)
    shapes = Shapes(prefill_tokens, decode_batch, (held + own_context) / (others + 1))
    # A new token attends to the cached ones too, as it would on average in a prompt that much longer.
    prompts = np.full_like(prefill_tokens, usual.input_tokens * (1 + usual.prefix_cache_hit_rate))
    prompts[2] = length * (1 + arrivals.cached_share)
    step_ms = deployment.step(*shapes, prompts).time_ms
    engine = deployment.engine_at(own_load.mean_context, load.running)
    steady, own = (timing(one, shapes, step_ms, engine) for one in (load, own_load))

    decode_ms = step_ms[0] / deployment.tokens_per_step
    interrupted_ms = np.where(arrivals.role == _DECODE, 0, np.maximum(steady.tpot_ms - decode_ms, 0))
    ahead_tokens = (arrivals.waiting + prefills_only * arrivals.running) * load.new_tokens
    # Only on a prefill pod does a gateway stop counting a prompt once it is read.
    counted = prefills_only & (arrivals.prompt_tokens_in_flight > 0)
    ahead_tokens = np.where(counted, arrivals.prompt_tokens_in_flight, ahead_tokens)
    ahead_steps = steady.before_first[3] + ranks * ahead_tokens / prefill_tokens[3]

    wanted = held + arrivals.waiting * load.new_tokens + own_load.new_tokens
    must_end = np.maximum(
        (wanted - capacity) / (usual.input_tokens + usual.output_tokens),
        others + arrivals.waiting + 1 - deployment.max_batch,
    )
    between_ends_ms = (others > 0) * usual.output_tokens * decode_ms / np.maximum(others, 1)
    ttft_parts = [
        own.front_end_ms + own.before_first[0] * step_ms[0],
        own.before_first[2] * step_ms[2],
        ahead_steps * step_ms[3],
        np.maximum(must_end, 0) * between_ends_ms,
    ]
    return Latencies(np.array(ttft_parts), np.array([decode_ms, interrupted_ms]))


def _steady_load(deployment: Deployment, usual: LlmInference, running: Floats) -> Load:
    load = load_of(deployment, usual, concurrency=running, running=running)
    switches = dict.fromkeys(("static", "equal_lengths", "prefill_first", "decodes_only"), False)
    return replace(load, requests_per_client=np.inf, stages=deployment.server.pp, **switches)
