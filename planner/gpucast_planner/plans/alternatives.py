"""What a fleet plan did not try and would save. Each is screened on the GPUs that the plan chose."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from gpucast_data.engines import PROFILES
from gpucast_data.llm.architecture import PLAIN_DTYPES
from gpucast_data.schema.errors import InputError
from gpucast_planner.answers.plans import Alternative
from gpucast_planner.simulation.pools import Pool, parts_of
from gpucast_planner.simulation.replica_options import Option, Splitting, serving_of, starting
from gpucast_planner.sizing.costs import Fleet
from gpucast_planner.sizing.pool_sizes import Candidate, PoolSizes, doubt_of
from gpucast_planner.sizing.split_pools import split_candidates
from gpucast_planner.spec.plan import Plan, Service
from gpucast_planner.spec.serving import Settings

_DRAFTING: Settings = {"speculative_tokens": 2, "acceptance_rate": 0.7}
_FINALISTS = 2
_ROUGHLY = 0.04


def alternatives(plan: Plan, service: Service, pools: Sequence[Pool]) -> list[Alternative]:
    """For one workload's pools: the changes that save more than their doubt, the greatest saving first."""
    workload = pools[0].workload
    sizes = PoolSizes(plan, workload, plan.levels)
    cost, found = sizes.cost(pools), []
    ceiling = (1 - doubt_of(pools)) * cost
    if sum(pool.gpus for pool in pools) == 1 or service.traced is not None:
        return []
    for words, change, candidates in _changes(sizes, service, pools, ceiling):
        if screened := sizes.screened(candidates, ceiling):
            found.append(
                Alternative(
                    model=workload.name,
                    change=words,
                    serving=dict(change),
                    gpus=max(Fleet([screened]).gpus()),
                    saving=1 - sizes.cost(screened) / cost,
                )
            )
    return worth_saying(found)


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
        plain = [
            partial(sizes.plain, option, within=_ROUGHLY) for option in sizes.by_promise(options)[:_FINALISTS]
        ]
        return [*plain, *split_candidates(sizes, splitting, options, ceiling)[:_FINALISTS]]

    changes = [*untried_settings(main, serving.settings[-1])]
    if workload.sample.prefixes and "router" not in serving.settings[-1]:
        changes.append(("a router that knows what is cached, such as llm-d's", {"router": "prefix_aware"}))
    for words, change in plan.counting("Trying other settings", changes):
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


def untried_settings(main: Option, given: Settings) -> Iterator[tuple[str, Settings]]:
    """Changes to what ``given`` leaves at its default, each with its words."""
    return ((words, change) for words, change in _settings(main) if not change.keys() & given.keys())


def _settings(main: Option) -> Iterator[tuple[str, Settings]]:
    deployment = main.deployment
    narrows_weights = "fp8" in main.gpu.peak_tflops and deployment.layout.dtype in PLAIN_DTYPES
    if narrows_weights:
        yield "FP8 weights, at some cost in accuracy", {"dtype": "fp8"}
    if not deployment.model.generates:
        return
    if deployment.layout.cache_dtype in PLAIN_DTYPES:
        yield "an FP8 cache, at some cost in accuracy", {"kv_dtype": "fp8"}
        if narrows_weights:
            yield "FP8 weights and cache, at some cost in accuracy", {"dtype": "fp8", "kv_dtype": "fp8"}
    drafter = "its own MTP layers" if deployment.model.drafts_itself else "an EAGLE head"
    yield f"speculation with {drafter}, if 70% of its tokens are accepted", _DRAFTING
    for backend, profile in PROFILES.items():
        if backend != deployment.server.backend:
            yield f"another engine, {profile.name}", {"backend": backend}
    if deployment.server.ep > 1:
        yield "balancing the experts' load, as EPLB does", {"balanced_experts": True}


def worth_saying(found: Iterable[Alternative]) -> list[Alternative]:
    """The greatest saving first. Two changes together must save more than either alone."""
    kept: list[Alternative] = []
    for one in sorted(found, key=lambda one: (-round(one["saving"], 2), len(one["serving"]))):
        if not any(other["serving"].items() < one["serving"].items() for other in kept):
            kept.append(one)
    return kept
