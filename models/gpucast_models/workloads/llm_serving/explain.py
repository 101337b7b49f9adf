"""What an answer says beside its numbers: where time and memory go, and what was assumed."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from gpucast_data.io.formatting import cell_text, duration
from gpucast_data.kernels.collective import DEFAULT_NETWORK_GBPS
from gpucast_data.schema.notices import Notice
from gpucast_data.workloads.llm_inference import LlmInference
from gpucast_models.stats.arrays import Floats
from gpucast_models.workloads.llm.offload import host_link_gb_s
from gpucast_models.workloads.llm_serving import step_time
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.loads import engine_of_replica
from gpucast_models.workloads.llm_serving.serving import ServedLoad
from gpucast_models.workloads.llm_serving.simulated import LoadFigures
from gpucast_models.workloads.llm_serving.step_time import Steps
from gpucast_models.workloads.llm_serving.tables import COMMUNICATION, PARTS, Column

_NOTABLE_PREEMPTIONS = 0.01


def time_breakdown_ms(served: ServedLoad) -> dict[str, float]:
    """Sums to the request's runtime. Where parts overlap, each is cut in proportion."""
    deployment, screen = engine_of_replica(served.deployment), served.screen
    steps, time_ms, timed = screen.steps, screen.cost.time_ms, screen.timed
    engine = deployment.engine_at(*steps.sizes.T)
    parts = np.vstack([step_time.parts_ms(steps, engine), steps.handoff_ms, steps.offload_ms])
    busy_ms = np.minimum(
        step_time.device_ms(steps, parts[:PARTS]) * (steps.slowdown * engine.overall), time_ms
    )
    *kernels, handoff, offload = (parts * (busy_ms / parts.sum(axis=0)) @ timed.steps).tolist()
    names = dict.fromkeys(COMMUNICATION, "communication")
    breakdown = {"communication": handoff, "offload": offload}
    for column, part_ms in zip(Column, kernels, strict=False):
        name = names.get(column, column.name.lower())
        breakdown[name] = breakdown.get(name, 0) + part_ms
    breakdown["host"] = max(float(timed.service_ms) - sum(breakdown.values()), 0)
    queue_ms = max(served.ttft_ms - float(timed.ttft_ms - (timed.runtime_ms - timed.service_ms)), 0)
    scale = (served.runtime_ms - queue_ms) / sum(breakdown.values())
    breakdown = {name: scale * part_ms for name, part_ms in breakdown.items()} | {"queue": queue_ms}
    return dict(sorted(breakdown.items(), key=lambda item: -item[1]))


def bound_of(steps: Steps, counts: Floats) -> str:
    """What holds up the kernels and transfers that take the most time."""
    totals = counts @ steps.kernels
    collectives_ms = totals[COMMUNICATION].sum()
    compute_ms = totals[Column.COMPUTE_BOUND_MS]
    times_ms = {
        "compute": compute_ms,
        "memory": totals[:PARTS].sum() - compute_ms - collectives_ms + counts @ steps.offload_ms,
        "network": collectives_ms + counts @ steps.handoff_ms,
    }
    return max(times_ms, key=times_ms.__getitem__)


def memory_breakdown(served: ServedLoad, fits: bool) -> dict[str, int]:
    """What the fullest GPU needs. The engine would fill the rest of its share with more cache."""
    memory, usual, load = served.deployment.memory, served.usual, served.screen.timed.load
    weights, cache = memory.weights, memory.request_bytes(usual.longest_tokens)
    if served.query.offload_cache:
        cache = 0
    elif fits:
        running, tokens = (
            math.ceil(load.running / load.ranks),
            round(usual.input_tokens) + usual.output_tokens,
        )
        cache = min(max(memory.held_bytes(running, tokens, int(usual.shared_tokens)), cache), memory.cache)
    if memory.ffn_weights > weights + cache:
        weights, cache = memory.ffn_weights, 0
    return {
        "weights": weights,
        "kv_cache": cache,
        "activations": memory.room.activations,
        "runtime": memory.room.runtime,
    }


def queue_warnings(served: ServedLoad, extremes: Sequence[LoadFigures]) -> Iterator[Notice]:
    """``extremes`` are the figures at the ends of the steps' interval."""
    query, running, load = served.query, served.running, served.screen.timed.load
    strained = next((one for one in (served, *extremes) if one.overloaded), None)
    kept_rps = strained and strained.output_tokens_per_s / served.usual.output_tokens / query.samples
    if served.overloaded:
        yield Notice(
            "overloaded",
            f"It serves about {cell_text(kept_rps)} of the {query.rate_rps:g} requests a second, so the "
            f"queue keeps growing. The latencies are those of the first {duration(served.replayed_s)}. Add "
            "replicas, or lower the rate.",
        )
    elif strained:
        yield Notice(
            "may_overload",
            f"It may not keep up. With steps at the top of their interval, it serves about "
            f"{cell_text(kept_rps)} of the {query.rate_rps:g} requests a second.",
        )
    elif load.concurrency > load.running and (waiting := query.concurrency * query.samples - running) > 0:
        cause = (
            f"{served.deployment.profile.name} runs {running:,} at once (max_batch)"
            if load.running == served.deployment.max_batch * load.ranks
            else f"the KV cache holds {running:,}"
        )
        text = (
            f"{waiting:,} of the {running + waiting:,} requests queue, as {cause}. TTFT includes that wait."
        )
        yield Notice("requests_queue", text)
    if served.preemptions >= _NOTABLE_PREEMPTIONS:
        yield Notice(
            "requests_preempted",
            f"The KV cache fills, so 100 requests are preempted {100 * served.preemptions:,.0f} times. Each "
            "such request waits and computes its cache again, which TPOT includes.",
        )
    if served.refused_share:
        yield Notice(
            "requests_too_long",
            f"{100 * served.refused_share:.3g}% of the requests are too long for the model's context or the "
            "KV cache, and are refused. The figures are for the rest.",
        )


def assumptions(deployment: Deployment, asked: LlmInference) -> Iterator[str]:
    gpu, memory, node = deployment.gpu, deployment.memory, deployment.layout.gpus_per_node
    if deployment.model.generates:
        yield f"A request has {asked.input_tokens:,} input and {asked.output_tokens:,} output tokens."
    else:
        yield (
            f"A request has {asked.input_tokens:,} input tokens. The model generates nothing, so a request's "
            "one result counts as its one output token."
        )
    yield from _traffic(asked)
    yield from _pools(deployment, asked)
    yield (
        f"{deployment.profile.name} takes {memory.usable / memory.room.total:.0%} of each GPU's memory, runs "
        f"up to {deployment.max_batch:,} requests at once, and prefills up to "
        f"{deployment.max_batched_tokens:,} tokens in a step."
    )
    if deployment.model.experts:
        evenly = "GPUs get even loads of experts." if asked.balanced_experts else ""
        yield evenly or "Tokens reach experts unevenly, as they do with real text."
    if deployment.gpus > 1:
        yield f"A node has {node} GPUs, on {gpu.link} at {gpu.link_gb_s:g} GB/s each way."
    if deployment.gpus > node:
        yield f"Each GPU has {asked.network_gbps or DEFAULT_NETWORK_GBPS:g} Gb/s to other nodes."
    if asked.offload_weights_gib or asked.offload_cache:
        yield (
            f"Each GPU has {host_link_gb_s(gpu, asked.host_gb_s):g} GB/s to a host with "
            f"{asked.host_memory_gib:g} GiB for it. Transfers do not overlap with kernels."
        )
    if asked.offload_cache:
        yield f"The host attends as fast as it reads: {asked.host_memory_gb_s:g} GB/s for each GPU."
    if asked.prefix_cache_hit_rate or asked.system_prompt_tokens or asked.samples > 1:
        yield (
            "A shared prefix is computed and held once. Each further request that reads it in a step finds "
            f"it in the GPU's L2 cache, at {deployment.reread_cost:.0%} of the cost."
        )
    if asked.speculative_tokens:
        drafter = deployment.draft.model.name or "the draft model" if deployment.draft else "one extra layer"
        yield f"Drafts come from {drafter}, and a step yields {deployment.tokens_per_step:.2f} tokens."
    if asked.ffn_gpus:
        yield "Two micro-batches take turns on the attention and the feed-forward GPUs."


def _traffic(asked: LlmInference) -> Iterator[str]:
    if asked.batching == "static":
        yield "The batch starts together, and its first tokens come when all its prompts are prefilled."
        yield "The host's overheads are those measured on static batches, mostly with engines of 2024."
    elif asked.rate_rps:
        yield f"{asked.rate_rps:g} requests a second arrive at random, in a steady state."
    elif asked.concurrency > 1:
        lengths = "all the same" if asked.equal_lengths else "spread around those given"
        each = asked.requests_per_client
        sending = f"start together and send {each:g} requests each" if each else "keep sending requests"
        yield f"{asked.concurrency:,} clients {sending}, one after another, with lengths {lengths}."
    if asked.length_cv:
        yield f"Lengths are log-normal, and deviate by {asked.length_cv:.0%} of their means."
    if asked.system_prompt_tokens:
        which = f"one of {asked.system_prompts:,} system prompts" if asked.system_prompts > 1 else "the same"
        yield f"The first {asked.system_prompt_tokens:,} tokens of each prompt are {which}."
    if asked.turns > 1:
        apart = f", about {asked.turn_gap_s:g} s apart" * bool(asked.rate_rps)
        yield f"A conversation has {asked.turns} turns{apart}. Each adds an answer and a new message."
    if asked.samples > 1:
        yield f"A request has {asked.samples} outputs, which share its prompt. It ends with the slowest."


def _pools(deployment: Deployment, asked: LlmInference) -> Iterator[str]:
    if asked.replicas * asked.dp > 1:
        yield f"The router is {asked.router}."
    if asked.dp > 1 and deployment.model.experts:
        yield "Each dp group has its own cache and limits. They step together, at the busiest one's pace."
    if prefill := deployment.prefill_pool():
        yield (
            f"A prompt's cache takes {prefill.transfer_ms(asked.input_tokens, deployment):,.0f} ms to reach "
            "the decode pool. TTFT includes that, and any wait for room there. Memory and the breakdowns are "
            "the decode pool's."
        )
