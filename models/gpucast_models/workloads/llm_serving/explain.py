"""What an answer says beside its numbers: where time and memory go, and what was assumed."""

from collections.abc import Iterator

import numpy as np

from gpucast_data.kernels.collective import DEFAULT_NETWORK_GBPS
from gpucast_data.workloads.llm_inference import LlmInference
from gpucast_models.stats.arrays import Floats
from gpucast_models.workloads.llm.offload import host_link_gb_s
from gpucast_models.workloads.llm_serving import step_time
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.schedule import Timing
from gpucast_models.workloads.llm_serving.step_time import Steps
from gpucast_models.workloads.llm_serving.tables import PARTS, Column


def time_breakdown_ms(
    deployment: Deployment, steps: Steps, time_ms: Floats, timed: Timing
) -> dict[str, float]:
    """Sums to the request's runtime. Where parts overlap, each is cut in proportion."""
    engine = deployment.engine_at(*steps.sizes.T)
    parts = np.vstack([step_time.parts_ms(steps, engine), steps.handoff_ms, steps.offload_ms])
    busy_ms = np.minimum(
        step_time.device_ms(steps, parts[:PARTS]) * (steps.slowdown * engine.overall), time_ms
    )
    *kernels, handoff, offload = (parts * (busy_ms / parts.sum(axis=0)) @ timed.steps).tolist()
    names = {Column.FEED_FORWARD_COLLECTIVES: "communication", Column.COLLECTIVES: "communication"}
    breakdown = {"communication": handoff, "offload": offload}
    for column, part_ms in zip(Column, kernels, strict=False):
        name = names.get(column, column.name.lower())
        breakdown[name] = breakdown.get(name, 0) + part_ms
    breakdown["host"] = max(float(timed.service_ms) - sum(breakdown.values()), 0)
    breakdown["queue"] = float(timed.runtime_ms - timed.service_ms)
    return dict(sorted(breakdown.items(), key=lambda item: -item[1]))


def bound_of(steps: Steps, counts: Floats) -> str:
    """What holds up the kernels and transfers that take the most time."""
    totals = counts @ steps.kernels
    collectives_ms = totals[Column.COLLECTIVES] + totals[Column.FEED_FORWARD_COLLECTIVES]
    compute_ms = totals[Column.COMPUTE_BOUND_MS]
    times_ms = {
        "compute": compute_ms,
        "memory": totals[:PARTS].sum() - compute_ms - collectives_ms + counts @ steps.offload_ms,
        "network": collectives_ms + counts @ steps.handoff_ms,
    }
    return max(times_ms, key=times_ms.__getitem__)


def memory_breakdown(deployment: Deployment, tokens: int, running: int) -> dict[str, int]:
    """What the fullest GPU needs. The engine would fill the rest of its share with more cache."""
    memory = deployment.memory
    weights = memory.weights
    cache = 0 if deployment.server.offload_cache else running * memory.request_bytes(tokens)
    if memory.ffn_weights > weights + cache:
        weights, cache = memory.ffn_weights, 0
    return {
        "weights": weights,
        "kv_cache": cache,
        "activations": memory.room.activations,
        "runtime": memory.room.runtime,
    }


def assumptions(deployment: Deployment, asked: LlmInference) -> Iterator[str]:
    gpu, memory, node = deployment.gpu, deployment.memory, deployment.layout.gpus_per_node
    if deployment.model.generates:
        yield f"A request has {asked.input_tokens:,} input and {asked.output_tokens:,} output tokens."
    else:
        yield (
            f"A request has {asked.input_tokens:,} input tokens. The model generates nothing, so a request's "
            "one result counts as its one output token."
        )
    if asked.batching == "static":
        yield "The batch starts together, and its first tokens come when all its prompts are prefilled."
        yield "The host's overheads are those measured on static batches, mostly with engines of 2024."
    elif asked.concurrency > 1:
        lengths = "all the same" if asked.equal_lengths else "spread around those given"
        yield (
            f"{asked.concurrency:,} clients start together and send {asked.requests_per_client or 1e9:g} "
            f"requests each, one after another, with lengths {lengths}."
        )
    yield (
        f"{deployment.profile.name} takes {memory.usable / memory.room.total:.0%} of each GPU's memory, runs "
        f"up to {deployment.max_batch:,} requests at once, and prefills up to "
        f"{deployment.max_batched_tokens:,} tokens in a step."
    )
    if deployment.model.experts:
        yield "Tokens reach experts as in benchmarks, mostly with random prompts. Real text can be slower."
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
    if asked.prefix_cache_hit_rate:
        yield "A cached prefix saves its prefill, and still takes room in each request's cache."
    if asked.speculative_tokens:
        drafter = deployment.draft.model.name or "the draft model" if deployment.draft else "one extra layer"
        yield f"Drafts come from {drafter}, and a step yields {deployment.tokens_per_step:.2f} tokens."
    if asked.ffn_gpus:
        yield "Two micro-batches take turns on the attention and the feed-forward GPUs."
