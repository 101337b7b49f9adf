"""What a fleet plan did not try and would save. Each is screened on the GPUs that the plan chose."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from gpucast_data.engines import PROFILES
from gpucast_data.llm.architecture import PLAIN_DTYPES
from gpucast_data.schema.errors import InputError
from gpucast_planner.answers.plans import Alternative
from gpucast_planner.simulation.pools import Pool, parts_of
from gpucast_planner.simulation.replica_options import Option, Splitting, serving_of, starting
from gpucast_planner.sizing.pool_sizes import Candidate, PoolSizes, doubt_of
from gpucast_planner.sizing.split_pools import split_candidates
from gpucast_planner.spec.plan import Plan, Service
from gpucast_planner.spec.serving import Settings

_DRAFTING: Settings = {"speculative_tokens": 2, "acceptance_rate": 0.7}
_FINALISTS = 2


def alternatives(plan: Plan, service: Service, pools: Sequence[Pool]) -> list[Alternative]:
    """For one workload's pools: the changes that save more than their doubt, the greatest saving first."""
    workload = pools[0].workload
    sizes = PoolSizes(plan, workload, plan.levels)
    cost, found = sizes.cost(pools), []
    ceiling = (1 - doubt_of(pools)) * cost
    if sum(pool.gpus for pool in pools) == 1:
        return []
    for words, change, candidates in _changes(sizes, service, pools, ceiling):
        if screened := sizes.screened(candidates, ceiling):
            found.append(
                Alternative(
                    model=workload.name,
                    change=words,
                    serving=dict(change),
                    gpus=sum(pool.gpus for pool in screened),
                    saving=1 - sizes.cost(screened) / cost,
                )
            )
    return sorted(found, key=lambda one: -one["saving"])


def _changes(
    sizes: PoolSizes, service: Service, pools: Sequence[Pool], ceiling: float
) -> Iterator[tuple[str, Settings, list[Candidate]]]:
    plan, workload, main = sizes.plan, sizes.workload, max(pools, key=lambda pool: pool.share).option
    serving, prices = serving_of(plan, service), {it.option.gpu: it.option.price for it in parts_of(pools)}
    is_split = any(pool.prefill for pool in pools)

    def candidates(options: list[Option], *, splits: bool) -> list[Candidate]:
        options = [replace(one, confidence=main.confidence) for one in options]
        options = [one for one in options if sizes.replica_cost(one) < ceiling]
        splitting = Splitting([one for one in options if one.can_split and splits])
        plain = [partial(sizes.plain, option) for option in sizes.by_promise(options)[:_FINALISTS]]
        return [*plain, *split_candidates(sizes, splitting, options, ceiling)[:_FINALISTS]]

    for words, change in plan.counting("Trying other settings", [*_settings(main, pools)]):
        if change.keys() & serving.settings[-1].keys():
            continue
        try:
            options = starting(plan, service, prices, [{**one, **change} for one in serving.settings])
        except InputError:
            continue
        options = [one for one in options if not one.deployment.profile.unsupported(one.gpu)]
        yield words, change, candidates(options, splits=is_split)
    if main.deployment.model.generates and not any(one.gpu in prices for one in workload.splitting.options):
        own = [option for option in workload.options if option.gpu in prices]
        words = "separate prefill and decode pools, with a fast network between them"
        yield words, {"prefill": True}, candidates(own, splits=True)


def _settings(main: Option, pools: Sequence[Pool]) -> Iterator[tuple[str, Settings]]:
    deployment, has_fp8 = main.deployment, "fp8" in main.gpu.peak_tflops
    if has_fp8 and deployment.layout.dtype in PLAIN_DTYPES:
        yield "FP8 weights, at some cost in accuracy", {"dtype": "fp8"}
    if not deployment.model.generates:
        return
    if deployment.layout.cache_dtype in PLAIN_DTYPES:
        yield "an FP8 cache, at some cost in accuracy", {"kv_dtype": "fp8"}
    drafter = "its own MTP layers" if deployment.model.drafts_itself else "an EAGLE head"
    yield f"speculation with {drafter}, if 70% of its tokens are accepted", _DRAFTING
    for backend, profile in PROFILES.items():
        if backend != deployment.server.backend:
            yield f"{profile.name} as the engine", {"backend": backend}
    if deployment.server.ep > 1:
        yield "balancing the experts' load", {"balanced_experts": True}
    if pools[0].workload.sample.prefixes:
        yield "a router that knows what is cached", {"router": "prefix_aware"}
