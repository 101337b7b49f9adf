"""``plan fleet`` and ``plan replay``: a fleet that is found or given, and what replaying it shows."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gpucast_data.schema.notices import Notice
from gpucast_planner.answers import plans as answers
from gpucast_planner.export.pools import SPLIT_ASSUMPTION, pools_json
from gpucast_planner.plans.alternatives import alternatives
from gpucast_planner.plans.exporting import export_fleet
from gpucast_planner.plans.given_pools import given_pools
from gpucast_planner.simulation.batching import BATCHING_ASSUMPTION, BatchedOption
from gpucast_planner.simulation.pools import Pool, Replayed, parts_of, replay
from gpucast_planner.simulation.served_model import Workload
from gpucast_planner.simulation.summary import REPLAY_ASSUMPTIONS, latencies, load, timeline
from gpucast_planner.sizing.costs import Accounts, Fleet, provisioned_w, rent
from gpucast_planner.sizing.feasibility import reachable_workload
from gpucast_planner.sizing.fleet_planner import FleetPlanner
from gpucast_planner.sizing.shared_gpus import SHARING_ASSUMPTION
from gpucast_planner.spec.plan import Plan


def plan_fleet(plan: Plan, *, advises: bool = True) -> answers.FleetPlan:
    """Unless it ``advises``, it looks for no alternatives."""
    services = {
        reachable_workload(plan, one, place, holds_out=True, splits=True): one for place, one in plan.services
    }
    planner = FleetPlanner(plan, list(services))
    accounts, (fleet, single) = planner.accounts, planner.best()
    attainment, replays = replayed(plan, fleet.peak, planner.misses)
    mean_w = replays["replay"]["power_w"]["mean"]
    plan.assumptions.append(
        f"The objective is {plan.given.objective}. Pools are sized by replay with steps slowed by their "
        f"headroom, for a confidence of {plan.given.confidence:g}; the replay that is shown has none."
    )
    advice = [
        alternative
        for workload, service in (services.items() if advises else ())
        for alternative in alternatives(plan, service, [it for it in fleet.peak if it.workload is workload])
    ]
    cost = accounts.usd_per_hour if plan.given.objective == "dollars" else planner.cost
    rows = pools_json(plan, fleet.peak, accounts.usd_by_part(fleet))
    export_fleet(plan, fleet, rows)
    return {
        "plan": "fleet",
        **attainment,
        **_rent(accounts, fleet),
        "pools": rows,
        "best_single_type": _single_type(accounts, single) if single else None,
        "saving": 1 - cost(fleet) / cost(single) if single and cost(single) else None,
        "alternatives": sorted(advice, key=lambda one: -one["saving"]),
        "solver_gap": fleet.gap,
        "provisioned_w": provisioned_w(fleet.peak, plan.site),
        "carbon_kg_per_hour": plan.site.carbon_kg(mean_w / 1000, max(fleet.gpus())),
        **replays,
        "routing": list(_routes(fleet.peak)),
        **_day(plan, accounts, fleet),
        **plan.explanation(),
    }


def plan_replay(plan: Plan) -> answers.ReplayPlan:
    pools, accounts = given_pools(plan), Accounts(plan)
    if breach := accounts.breach(Fleet([pools]), "This fleet"):
        plan.warn("over_limit", breach.message)
    attainment, replays = replayed(plan, pools)
    rows = pools_json(plan, pools, accounts.usd_by_part(Fleet([pools])))
    export_fleet(plan, Fleet([pools]), rows)
    return {
        "plan": "replay",
        **attainment,
        **_rent(accounts, Fleet([pools])),
        "pools": rows,
        "provisioned_w": provisioned_w(pools, plan.site),
        **replays,
        **plan.explanation(),
    }


def _rent(accounts: Accounts, fleet: Fleet) -> answers.Rent:
    return rent(max(fleet.gpus()), accounts.usd_per_hour(fleet))


def _slowed_misses(pool: Pool) -> float:
    return replay(pool, headroom=True).misses


def replayed(
    plan: Plan, pools: Sequence[Pool], slowed_misses: Callable[[Pool], float] = _slowed_misses
) -> tuple[answers.Attainment, answers.Replays]:
    """Replay the pools. The attainment opens an answer, and the rest of the results follow its own fields."""
    for pool in pools:
        is_traced = isinstance(pool.option, BatchedOption)
        plan.assumptions += [BATCHING_ASSUMPTION] if is_traced else REPLAY_ASSUMPTIONS
    plan.assumptions += plan.site.assumptions()
    replays = [replay(pool, headroom=False) for pool in pools]
    if any(pool.prefill for pool in pools):
        plan.assumptions.append(SPLIT_ASSUMPTION)
    if any(pool.option.shared_by > 1 for pool in pools):
        plan.assumptions.append(SHARING_ASSUMPTION)
    for one in replays:
        if one.served.overloaded:
            plan.warn(
                "overloaded",
                f"The {one.pool.option.gpu.name} pool gets more traffic than it can serve. Its queue grows "
                "for as long as that lasts, so a longer replay would show worse latencies.",
            )
    if any(one.replicas < one.pool.replicas for one in replays):
        plan.assumptions.append("A large pool was replayed in part, with its share of the traffic.")
    rates_rps = {pool.workload: pool.workload.traffic.rate_rps for pool in pools}
    missed_rps = sum(slowed_misses(pool) * rates_rps[pool.workload] for pool in pools)
    with_headroom = max(1 - missed_rps / sum(rates_rps.values()), 0)
    answer: answers.Replays = {
        "replay": {
            **latencies(replays),
            "slo_attainment_with_headroom": with_headroom,
            **load(replays, plan.site),
        },
        "timeline": timeline(replays, plan.site),
    }
    if len(by_workload := _by_workload(replays)) == 1:
        slo = pools[0].workload.slo
        answer["target"] = {"ttft_ms": slo.ttft_ms, "tpot_ms": slo.tpot_ms, "attainment": slo.attainment}
        if "latency_ms" in answer["replay"]:
            answer["target"]["latency_ms"] = slo.ttft_ms
    else:
        answer["models"] = [{"model": workload.name, **found} for workload, found in by_workload.items()]
    if later := [
        replay(pool, headroom=False, traffic=pool.workload.held_out)
        for pool in pools
        if pool.workload.held_out
    ]:
        answer["held_out_replay"] = {**latencies(later), **load(later, plan.site)}
    lowest = min(latencies(part)["slo_attainment"] for part in (replays, later))
    misses = [*_misses(later, "the held-out part of its trace"), *_misses(replays, "its traffic")]
    if miss := " ".join(misses):
        plan.notices.insert(0, Notice("slo_miss", miss))
        return {"slo_miss": miss, "slo_attainment": lowest}, answer
    return {"slo_attainment": lowest}, answer


def _by_workload(replays: Sequence[Replayed]) -> dict[Workload, answers.ReplayLatencies]:
    workloads = dict.fromkeys(one.pool.workload for one in replays)
    return {each: latencies([one for one in replays if one.pool.workload is each]) for each in workloads}


def _misses(replays: Sequence[Replayed], part: str) -> Iterator[str]:
    for workload, found in _by_workload(replays).items():
        if 1 - (share := found["slo_attainment"]) > workload.slo.allowed_misses:
            share = min(share, workload.slo.attainment - 0.001)  # It must not round up to the target.
            yield (
                f"This fleet misses the SLO of {workload.name} on {part}: {share:.1%} "
                f"of requests meet it, and {100 * workload.slo.attainment:g}% must."
            )


def _single_type(accounts: Accounts, fleet: Fleet) -> answers.SingleType:
    return {"gpu": fleet.peak[0].option.gpu.name, "usd_per_hour": accounts.usd_per_hour(fleet)}


def _routes(pools: Sequence[Pool]) -> Iterator[answers.BucketRoute]:
    for at, pool in enumerate(parts_of(pools)):
        for bucket in np.flatnonzero(pool.bucket_shares * (pool.phase != "prefill") > 0).tolist():
            inputs, outputs = pool.workload.buckets.longest_tokens(bucket)
            yield {
                "pool": at,
                "gpu": pool.option.gpu.name,
                "max_input_tokens": inputs,
                "max_output_tokens": outputs,
                "share_of_bucket": float(pool.bucket_shares[bucket]),
            }


def _day(plan: Plan, accounts: Accounts, fleet: Fleet) -> answers.DayPlan:
    """Empty if the fleet is the same all day, and none of it is reserved."""
    if plan.given.daily_curve is None and not any(accounts.reserved(fleet, name) for name in accounts.prices):
        return {}
    plan.assumptions.append(
        "Replicas and the replay are those of the day's peak. Dollars are the day's mean, with reservations."
    )
    used = [name for name in accounts.prices if any(fleet.gpus(name))]
    return {
        "reservations": [
            {"gpu": name, "reserved_gpus": accounts.reserved(fleet, name), "peak_gpus": max(fleet.gpus(name))}
            for name in used
        ],
        "schedule": [
            {
                "from_hour": 24 * period / len(fleet.periods),
                "level": pool.level,
                "pool": at,
                "gpu": pool.option.gpu.name,
                "replicas": pool.deployed,
            }
            for period, pools in enumerate(fleet.periods)
            for at, pool in enumerate(parts_of(pools))
        ],
    }
