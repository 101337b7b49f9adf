"""``plan split``: prefill and decode in pools of their own, against keeping them together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from gpucast_data.fields import Field, declare
from gpucast_data.schema.errors import InputError
from gpucast_planner.answers.plans import SplitPlan, SplitSide
from gpucast_planner.export.pools import SPLIT_ASSUMPTION, pools_json
from gpucast_planner.plans.exporting import export_fleet
from gpucast_planner.simulation.pools import Pool, replay
from gpucast_planner.simulation.replica_options import Option, Splitting
from gpucast_planner.simulation.served_model import Workload
from gpucast_planner.simulation.summary import REPLAY_ASSUMPTIONS, latencies
from gpucast_planner.sizing.breaking_point import most_growth
from gpucast_planner.sizing.costs import Accounts, Fleet, provisioned_w
from gpucast_planner.sizing.feasibility import reachable_workload
from gpucast_planner.sizing.fleet_planner import FleetPlanner
from gpucast_planner.spec.plan import Plan
from gpucast_planner.spec.sections import declared, nested, number_list

_CAP = Field(type="number", help="", minimum=0.2, maximum=1)


@dataclass(frozen=True, kw_only=True)
class SplitSection:
    power_caps: Any = nested("Caps to try on each pool, as shares of the GPU's limit.", (1,))
    network_gbps: float | None = declare(
        "number", "Gigabits a second between pools, for each GPU.", None, minimum=0.001, maximum=1e6
    )


def plan_split(plan: Plan) -> SplitPlan:
    settings = declared(SplitSection, plan.given.split, "split")
    if plan.given.daily_curve is not None:
        raise InputError("daily_curve", "daily_curve goes only with a fleet plan.")
    workload = reachable_workload(plan, plan.only_service, splits=True)
    apart = _always_split(workload, settings)
    together = FleetPlanner(plan, [replace(workload, splitting=Splitting())]).best()[0].peak
    accounts = Accounts(plan)
    split = FleetPlanner(plan, [apart]).settled(accounts.prices)
    plan.assumptions += [
        *REPLAY_ASSUMPTIONS,
        *plan.site.assumptions(),
        SPLIT_ASSUMPTION,
        "max_rate_rps is the most traffic that holds the SLO with headroom, which evens out whole replicas.",
    ]
    if split is None:
        plan.warn("no_split_fleet", "No split fleet holds the SLO within the limits.")
    fleets = [together, split.peak] if split else [together]
    sides = [_side(plan, pools) for pools in fleets]
    rows = [pools_json(plan, pools, accounts.usd_by_part(Fleet([pools]))) for pools in fleets]
    chosen = int(bool(split and accounts.cost(split) < accounts.cost(Fleet([together]))))
    export_fleet(plan, Fleet([fleets[chosen]]), rows[chosen])
    return {
        "plan": "split",
        "choice": "split" if chosen else "together",
        "throughput_per_dollar_ratio": _ratio(sides, "usd_per_hour"),
        "throughput_per_watt_ratio": _ratio(sides, "provisioned_w"),
        "comparison": sides,
        "pools": [row for side in rows for row in side],
        **plan.explanation(),
    }


def _always_split(workload: Workload, settings: SplitSection) -> Workload:
    """Either pool may have any candidate GPU and any cap, unless serving says what prefills."""
    caps = number_list(settings.power_caps, "split.power_caps", _CAP, 8)

    def capped(options: Sequence[Option]) -> list[Option]:
        return [option.capped(cap) for option in options for cap in caps]

    prefills = workload.splitting.options if workload.splitting.is_required else workload.options
    if settings.network_gbps:
        prefills = [option.with_settings(network_gbps=settings.network_gbps) for option in prefills]
    splitting = Splitting(capped(prefills), is_required=True, across_types=True)
    return replace(workload, options=capped(workload.options), splitting=splitting)


def _ratio(sides: Sequence[SplitSide], name: Literal["usd_per_hour", "provisioned_w"]) -> float | None:
    together, split = sides[0], sides[-1]
    if split is together or not split[name]:
        return None
    return float(split["max_rate_rps"] / together["max_rate_rps"] * together[name] / split[name])


def _side(plan: Plan, pools: Sequence[Pool]) -> SplitSide:
    return {
        "layout": "split" if pools[0].prefill else "together",
        "gpus": sum(pool.gpus for pool in pools),
        "usd_per_hour": Accounts(plan).usd_per_hour(Fleet([list(pools)])),
        "provisioned_w": provisioned_w(pools, plan.site),
        "max_rate_rps": max(most_growth(plan, pools), 1) * pools[0].workload.traffic.rate_rps,
        **latencies([replay(pool, headroom=False) for pool in pools]),
    }
