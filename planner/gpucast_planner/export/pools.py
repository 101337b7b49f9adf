"""A planned pool as answers list it, with the command that launches its replicas."""

from collections.abc import Iterable

import numpy as np

from gpucast_data.io.formatting import cell_text, counted
from gpucast_data.schema.notices import notices_in
from gpucast_models.workloads.llm_serving.overflow import marginal_warning
from gpucast_planner.answers.plans import PlannedPool
from gpucast_planner.simulation.batching import BatchedOption
from gpucast_planner.simulation.pools import Pool, parts_of
from gpucast_planner.simulation.replay import cache_shares
from gpucast_planner.spec.plan import Plan

SPLIT_ASSUMPTION = (
    "A split pool needs a proxy, such as llm-d's or the engine's own router, that sends each request to "
    "prefill and then to decode. Its TTFT includes moving the cache, with no contention for the network."
)


def pools_json(plan: Plan, pools: Iterable[Pool], usd_per_hour: Iterable[float]) -> list[PlannedPool]:
    """A split pool has a row for each phase. What predictions warn of is added to the plan's warnings."""
    return [_pool_json(plan, *pair) for pair in zip(parts_of(pools), usd_per_hour, strict=True)]


def _pool_json(plan: Plan, pool: Pool, usd_per_hour: float) -> PlannedPool:
    option = pool.option
    basis, router, command = (
        _batcher(plan, pool, option) if isinstance(option, BatchedOption) else _engine(plan, pool)
    )
    plan.cite_price(option.gpu)
    row: PlannedPool = {
        "model": pool.workload.name,
        "phase": pool.phase,
        "gpu": option.gpu.name,
        "replicas": pool.deployed,
        "spares": pool.workload.spares,
        "shared_by": option.shared_by,
        **option.to_json(),  # type: ignore[typeddict-item]
        "router": router,
        "traffic_share": pool.share,
        "usd_per_hour": usd_per_hour,
        "price": option.price.to_json(),
        "headroom": option.headroom,
        "basis": basis,
        "command": command,
    }
    if isinstance(option, BatchedOption):
        row["batching"] = option.batching_json()
    return row


def _engine(plan: Plan, pool: Pool) -> tuple[str, str, str | None]:
    """The basis, the router and the command."""
    option, sample = pool.option, pool.workload.sample
    deployment = option.deployment
    prompt = float(sample.input_tokens.mean())
    trust = deployment.trust(deployment.steps(min(prompt, 128), 16, prompt, prompt), np.ones(1))
    plan.notices += trust.warnings
    lengths = sample.input_tokens + sample.output_tokens
    longest = int(lengths[cache_shares(option, lengths) <= 1].max(initial=1))
    plan.notices += filter(None, [marginal_warning(deployment, longest)])
    command = deployment.command(option.max_batch, longest, pool.phase)
    return trust.basis["runtime"], deployment.server.router, command


def _batcher(plan: Plan, pool: Pool, option: BatchedOption) -> tuple[str, str, None]:
    full, name = option.costs[-1], f"{pool.workload.name} on {option.gpu.name}"
    for stage in full.stages:
        # A short stage that waits for its launches matters little.
        is_kept = {"launch_bound": stage is full.longest}
        plan.notices += [it.about(name) for it in notices_in(stage) if is_kept.get(it.code, True)]
    if option.host_rps < option.gpu_rps:
        plan.warn(
            "host_bound",
            f"{name}: the host's {counted(option.settings.host_cores, 'core')} can prepare "
            f"{cell_text(option.host_rps)} requests a second, and the GPU could run "
            f"{cell_text(option.gpu_rps)}. Give your machine's serving.host_cores, and time its work.",
        )
    return full.longest["basis"]["runtime"], "round_robin", None
