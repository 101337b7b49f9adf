"""Every kind of plan. The CLI, Python and HTTP all come through ``answer_plan``.

Each kind imports its code when it is first planned, which keeps ``gpucast --help`` quick.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gpucast_data.fields import suggestion
from gpucast_data.io.tables import snake_case
from gpucast_data.schema.errors import InputError, shown
from gpucast_planner.answers.plans import (
    FleetPlan,
    MeasuredFleetPlan,
    PowerPlan,
    ReplayPlan,
    SplitPlan,
    SweepPlan,
)
from gpucast_planner.answers.purchases import BuyPlan, ComputePlan
from gpucast_planner.answers.searches import SearchPlan

if TYPE_CHECKING:
    from gpucast_data.schema.progress import Progress
    from gpucast_models.predictor import Predictor
    from gpucast_planner.spec.plan import Document, Export, Plan

AnyPlan = (
    SearchPlan
    | FleetPlan
    | MeasuredFleetPlan
    | ReplayPlan
    | SplitPlan
    | PowerPlan
    | BuyPlan
    | ComputePlan
    | SweepPlan
)


class PlanKind(NamedTuple):
    make: Callable[[Plan], AnyPlan]
    answer_type: object
    summary: str


def _search(plan: Plan) -> SearchPlan:
    from gpucast_planner.plans.search import plan_search

    if plan.given.training is None:
        return plan_search(plan)
    from gpucast_planner.plans.training_search import search_training

    return search_training(plan)


def _fleet(plan: Plan) -> FleetPlan:
    from gpucast_planner.plans.fleet import plan_fleet

    return plan_fleet(plan)


def _replay(plan: Plan) -> ReplayPlan:
    from gpucast_planner.plans.fleet import plan_replay

    return plan_replay(plan)


def _split(plan: Plan) -> SplitPlan:
    from gpucast_planner.plans.split import plan_split

    return plan_split(plan)


def _power(plan: Plan) -> PowerPlan:
    from gpucast_planner.plans.power import plan_power

    return plan_power(plan)


def _buy(plan: Plan) -> BuyPlan:
    from gpucast_planner.plans.buy import plan_buy

    return plan_buy(plan)


def _compute(plan: Plan) -> ComputePlan:
    from gpucast_planner.plans.compute import plan_compute

    return plan_compute(plan)


def _sweep(plan: Plan) -> SweepPlan:
    from gpucast_planner.plans.sweep import plan_sweep

    return plan_sweep(plan)


KINDS = {
    "search": PlanKind(
        _search,
        SearchPlan,
        "Search GPUs, parallelism, precision and batch size, for serving or training.",
    ),
    "fleet": PlanKind(
        _fleet,
        FleetPlan | MeasuredFleetPlan,
        "Find the cheapest mix of GPUs that holds an SLO, and check it by replay.",
    ),
    "replay": PlanKind(_replay, ReplayPlan, "Replay traffic through a fleet that is given."),
    "split": PlanKind(
        _split, SplitPlan, "Compare separate prefill and decode pools with keeping them together."
    ),
    "power": PlanKind(
        _power, PowerPlan, "Give a fleet's draw, and the servers that capping adds within its budget."
    ),
    "buy": PlanKind(_buy, BuyPlan, "Plan the servers to buy or rent in each quarter."),
    "compute": PlanKind(
        _compute, ComputePlan, "Count the GPUs, cost, energy and carbon of a budget of FLOPs."
    ),
    "sweep": PlanKind(_sweep, SweepPlan, "Plan a fleet for each combination of some values."),
}
_OF_FLEETS = ("fleet", "replay", "sweep")
EXPORTING = ("fleet", "replay", "split")


def answer_plan(
    kind: str,
    document: object,
    predictor: Predictor,
    folder: Path = Path(),
    *,
    progress: Progress | None = None,
    ray_address: str | None = None,
    export: Export | None = None,
) -> AnyPlan:
    """The answer as plain data. Files that the plan names are found from ``folder``."""
    from gpucast_planner.spec.plan import Document, Plan

    if kind not in KINDS:
        raise InputError(
            "kind", f"kind must be one of {', '.join(KINDS)}, got {shown(kind)}.{suggestion(kind, KINDS)}"
        )
    if export and (kind not in EXPORTING or (isinstance(document, Mapping) and "gpu_info" in document)):
        raise InputError("export", f"Only a model's {', '.join(EXPORTING)} plans have something to export.")
    if isinstance(document, Mapping) and "gpu_info" in document:
        from gpucast_planner.plans.measured_throughputs import plan_from_throughputs

        if kind != "fleet":
            raise InputError("gpu_info", f"Measured throughputs (gpu_info) make a fleet plan, not {kind}.")
        return _headed(plan_from_throughputs(document), Document())
    plan = Plan(document, predictor, folder, progress, ray_address, export)
    if plan.given.traced is not None and kind not in _OF_FLEETS:
        raise InputError("traced", "Only fleet, replay and sweep plans take a traced model.", "unsupported")
    _check_serving_applies(kind, plan)
    for name in ("spares", "budget_usd_per_month") if kind not in _OF_FLEETS else ():
        if getattr(plan.given, name):
            plan.warn("unused_field", f"{name} was not used: only fleet, replay and sweep take it.")
            plan.given = replace(plan.given, **{name: getattr(Document(), name)})
    return _headed(KINDS[kind].make(plan), plan.given)


def _headed(answer: AnyPlan, given: Document) -> AnyPlan:
    from gpucast_planner.plans.headlines import headline

    answer["headline"] = headline(answer, given)
    return answer


def _check_serving_applies(kind: str, plan: Plan) -> None:
    """One file may hold the parts of several kinds of plan, so only what could mislead is refused."""
    given = plan.given
    serves = {"compute": False, "search": given.training is None, "buy": plan.has_traffic}.get(kind, True)
    if serves or not isinstance(given.serving, Mapping):
        return
    unused = f"applies to traffic, and this {kind} plan is of other work."
    for name in sorted({snake_case(str(key)) for key in given.serving} & {"power_limit_w", "sm_clock_mhz"}):
        if not plan.has_traffic:
            raise InputError(f"serving.{name}", f"serving.{name} {unused} Remove it.")
        plan.warn("unused_field", f"serving.{name} was not used: it {unused}")
    plan.assumptions.append(f"serving {unused}")
