"""The cheapest mix of replicas, as an integer program for HiGHS."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucast_planner.sizing.integer_program import IntegerProgram

_COST_OF_MISSING = 0.01


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One kind of replica for one workload."""

    gpu: str
    gpus: int
    loads: NDArray[np.float64]
    """The replicas that it takes to serve all of each bucket. Infinite where it cannot."""
    misses: NDArray[np.float64] | None = None
    """The share of the workload that misses its SLO if this serves all of each bucket."""
    peak_w: float = 0
    extra_cost: float = 0
    """For each replica, beside the cost of its GPUs."""


@dataclass(frozen=True, kw_only=True)
class MixDemand:
    choices: Sequence[Choice]
    allowed_misses: float = 0
    levels: Sequence[float] = (1,)
    """The load in each equal part of the day."""


@dataclass(frozen=True, kw_only=True)
class Supply:
    cost: Mapping[str, float] = field(default_factory=dict)
    """Of one GPU for an hour, paid while it is in use."""
    reserved_cost: Mapping[str, float] = field(default_factory=dict)
    """The same, paid all day."""
    available: Mapping[str, int] = field(default_factory=dict)
    power_budget_w: float | None = None


@dataclass(frozen=True)
class Mix:
    replicas: list[NDArray[np.int64]]
    """For each demand: a row for each choice, and a column for each part of the day."""
    routing: list[NDArray[np.float64]]
    """For each demand: the share of each bucket (a column) that each choice serves."""
    cost: float
    gap: float


def solve_mix(demands: Sequence[MixDemand], supply: Supply, slices: int | None = None) -> Mix | None:
    """None if no mix is within the limits. With ``slices``, each bucket goes in that many whole parts."""
    program = IntegerProgram()
    periods = len(demands[0].levels)
    replicas = [[[program.whole() for _ in range(periods)] for _ in demand.choices] for demand in demands]
    routes = [_route(program, *pair, slices) for pair in zip(demands, replicas, strict=True)]
    every = [
        pair
        for demand, counts in zip(demands, replicas, strict=True)
        for pair in zip(demand.choices, counts, strict=True)
    ]
    costs = [choice.extra_cost / periods * count for choice, counts in every for count in counts]
    # Misses are allowed, but not for nothing.
    costs += [_COST_OF_MISSING * missed for _, missed in routes]
    for gpu in dict.fromkeys(choice.gpu for choice, _ in every):
        in_use = [
            program.total(choice.gpus * counts[period] for choice, counts in every if choice.gpu == gpu)
            for period in range(periods)
        ]
        costs += _pay_for(program, gpu, in_use, supply)
    for period in range(periods if supply.power_budget_w else 0):
        watts = program.total(choice.peak_w * counts[period] for choice, counts in every)
        program.require(watts <= supply.power_budget_w)
    if not program.minimise(program.total(costs)):
        return None
    routing = [
        _shares(program, demand, own, slices) for demand, (own, _) in zip(demands, routes, strict=True)
    ]
    counted = [np.array([[round(program.value(one)) for one in row] for row in rows]) for rows in replicas]
    return Mix(counted, routing, program.cost, program.gap)


def evenly_routed(demand: MixDemand, replicas: NDArray[np.int64]) -> NDArray[np.float64] | None:
    """The routing that leaves the fullest of these pools the least full. The solver's may leave one idle."""
    program = IntegerProgram()
    fullest = program.real()
    choices = [
        choice if count else replace(choice, loads=np.full_like(choice.loads, np.inf))
        for choice, count in zip(demand.choices, replicas, strict=True)
    ]
    peak = replace(demand, choices=choices, levels=[max(demand.levels)])
    routes, missed = _route(program, peak, [[int(count) * fullest] for count in replicas], None)
    return _shares(program, demand, routes, None) if program.minimise(fullest + missed) else None


def _shares(
    program: IntegerProgram, demand: MixDemand, routes: Mapping[tuple[int, int], Any], slices: int | None
) -> NDArray[np.float64]:
    shares = np.zeros((len(demand.choices), len(demand.choices[0].loads)))
    for place, variable in routes.items():
        shares[place] = round(program.value(variable) / (slices or 1), 6)
    return shares


def _route(
    program: IntegerProgram, demand: MixDemand, replicas: list[list[Any]], slices: int | None
) -> tuple[dict[tuple[int, int], Any], Any]:
    """A variable for each (choice, bucket) that is possible, and the share of requests that they let miss."""
    parts = slices or 1
    loads = np.array([choice.loads for choice in demand.choices])
    variable = program.whole if slices else program.real
    routes = {(int(row), int(bucket)): variable(parts) for row, bucket in np.argwhere(np.isfinite(loads))}
    rows, buckets = range(len(loads)), range(loads.shape[1])
    for bucket in buckets:
        program.require(
            program.total(routes[row, bucket] for row in rows if (row, bucket) in routes) == parts
        )
    misses = []
    for row, choice in enumerate(demand.choices):
        served = [bucket for bucket in buckets if (row, bucket) in routes]
        load = program.total(float(loads[row, at]) / parts * routes[row, at] for at in served)
        share = program.total(routes[row, at] for at in served)
        for level, count in zip(demand.levels, replicas[row], strict=True):
            program.require(level * load <= count)
            # However small its load, a choice that is used needs a replica.
            program.require((level > 0) * share <= parts * len(buckets) * count)
        if choice.misses is not None:
            misses += [float(choice.misses[at]) / parts * routes[row, at] for at in served]
    if misses:
        program.require(program.total(misses) <= demand.allowed_misses)
    return routes, program.total(misses)


def _pay_for(program: IntegerProgram, gpu: str, in_use: list[Any], supply: Supply) -> list[Any]:
    reserved = program.whole(None if gpu in supply.reserved_cost else 0)
    costs = [supply.reserved_cost.get(gpu, 0) * reserved]
    for gpus in in_use:
        on_demand = program.real()
        program.require(gpus <= reserved + on_demand)
        if gpu in supply.available:
            program.require(gpus <= supply.available[gpu])
        costs.append(supply.cost.get(gpu, 0) / len(in_use) * on_demand)
    return costs
