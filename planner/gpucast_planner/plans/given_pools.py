"""A plan's ``pools``: a fleet that is given, and not searched for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpucast_data.fields import fields_of
from gpucast_data.io.tables import snake_case
from gpucast_data.schema.errors import InputError
from gpucast_planner.simulation.capacity import capacity_of
from gpucast_planner.simulation.pools import Pool, PrefillReplicas, bucket_loads, routed, whole_pool
from gpucast_planner.simulation.replica_options import Option, options_for, serving_of, splitting_for
from gpucast_planner.simulation.served_model import Workload, read_workload
from gpucast_planner.simulation.traced_model import batched_options, traced_workload
from gpucast_planner.spec.plan import MAX_GPU_TYPES, Plan
from gpucast_planner.spec.sections import listed, mapping, missing, searched
from gpucast_planner.spec.serving import AS_GIVEN, SERVING_FIELDS
from gpucast_planner.spec.traced import Batching

_POOL_FIELDS = SERVING_FIELDS | {"gpu": replace(AS_GIVEN, help="A candidate's name.", required=True)}
_BATCHED_FIELDS = fields_of(Batching) | {name: _POOL_FIELDS[name] for name in ("gpu", "replicas")}

_GivenPool = tuple[Option, int, PrefillReplicas | None]


def given_pools(plan: Plan) -> list[Pool]:
    """The pools that the plan lists, at the day's peak. They share the traffic by what they can take."""
    if plan.given.pools is None:
        raise missing("pools", "a list like [{gpu: h100-sxm, replicas: 4, tp: 2}]")
    places = {f"pools.{at}": it for at, it in enumerate(listed(plan.given.pools, "pools", MAX_GPU_TYPES))}
    is_traced = plan.only_service.traced is not None
    fields = _BATCHED_FIELDS if is_traced else _POOL_FIELDS
    given = [_pool(plan, searched(it, place, fields, (), 1)[0], place) for place, it in places.items()]
    options, replicas, prefills = zip(*given, strict=True)
    workload = (traced_workload if is_traced else read_workload)(
        plan, plan.only_service, options=list(options)
    )
    routing = np.array([_capacities(workload, *pool) for pool in given])
    if plan.given.daily_curve is not None:
        plan.assumptions.append("The traffic is that of the day's peak.")
    prefill_of = dict(zip(options, prefills, strict=True))
    return [
        replace(pool, level=max(plan.levels), prefill=prefill_of[pool.option])
        for pool in routed(workload, options, routing, replicas)
    ]


def _capacities(
    workload: Workload, option: Option, replicas: int, prefill: PrefillReplicas | None
) -> list[float]:
    """For each input class, in proportion to the rate at which the pool could serve it."""
    pool = replace(whole_pool(workload, option, replicas), prefill=prefill)
    classes, each = workload.input_classes, []
    for part in pool.parts:
        rates_rps = capacity_of(part.option, workload.buckets, workload.slo, 1, part.phase).rate_rps
        loads = np.bincount(classes, bucket_loads(workload, rates_rps))
        taken = np.bincount(classes, workload.buckets.shares * (rates_rps > 0))
        each.append(part.replicas * taken / np.maximum(loads, 1e-30))
    return list(np.min(each, axis=0) + 1e-9)


def _pool(plan: Plan, settings: Mapping[str, object], place: str) -> _GivenPool:
    """With the fewest GPUs that the model fits on, unless the settings give the split."""
    service = plan.only_service
    shared = {} if service.serving is None else mapping(service.serving, "serving", 100, least=0)
    own = {name: value for name, value in settings.items() if name != "gpu"}
    replicas: Any = own.pop("replicas", None) if service.traced is not None else None
    service = replace(service, serving={snake_case(key): value for key, value in shared.items()} | own)
    prices = plan.candidate(settings["gpu"], f"{place}.gpu")
    if service.traced is not None:
        return batched_options(plan, service, prices)[0], _surviving(plan, replicas, place), None
    try:
        serving = serving_of(plan, service)
        if serving.searches_depth:
            raise missing(f"{place}.speculative_tokens", "it goes with acceptance_rate")
        option = options_for(plan, service, prices)[0]
        if not serving.prefill:
            return option, _surviving(plan, serving.replicas, place), None
        splitting = splitting_for(plan, service, [option])
    except InputError as error:
        if error.field == "serving" or (error.field.startswith("serving.prefill") and "prefill" in own):
            raise error.about(place, error.field.replace("serving", place, 1)) from error
        raise
    reading = next(one for one in splitting.options if splitting.pairs(one, option))
    prefill = PrefillReplicas(reading, _surviving(plan, serving.prefill.replicas, f"{place}.prefill"))
    return option, _surviving(plan, serving.replicas, place), prefill


def _surviving(plan: Plan, replicas: int | None, place: str) -> int:
    """A given pool is replayed as it would be with its spares lost."""
    if (left := (replicas or 1) - plan.given.spares) < 1:
        raise InputError(
            "spares", f"{place} has no replica left without {plan.given.spares} spares. Give fewer."
        )
    return left
