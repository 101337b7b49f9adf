"""``plan power``: a fleet's draw, and how many more servers fit its budget if low-priority work is capped."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpucast_data.fields import Field, declare, size
from gpucast_data.schema.errors import InputError
from gpucast_models.workloads.llm_serving.simulator.replaying import Replay, Servers
from gpucast_planner.answers.plans import CappedTrial, PowerPlan, PriorityTails
from gpucast_planner.export.pools import pools_json
from gpucast_planner.plans.fleet import replayed
from gpucast_planner.plans.given_pools import given_pools
from gpucast_planner.simulation.pools import Pool, Replayed
from gpucast_planner.simulation.replay import Served
from gpucast_planner.simulation.summary import PEAK_WINDOW_S, latencies, load, timeline
from gpucast_planner.sizing.costs import Accounts, Fleet, provisioned_w
from gpucast_planner.sizing.feasibility import reachable_workload
from gpucast_planner.sizing.fleet_planner import FleetPlanner
from gpucast_planner.spec.plan import Plan
from gpucast_planner.spec.sections import declared, nested, number_list
from gpucast_planner.spec.site import Site

_SHARE = Field(type="number", help="", minimum=0, maximum=10)
_BRAKE_CLOCK_MHZ = 300
_BRAKE_S = 6
# Caps are lifted this far, as a share of the budget, below the threshold that set them.
_HYSTERESIS = 0.05
_MOST_REPLICA_READINGS = 20_000_000
# What the controller costs to simulate, beside the replicas.
_READING_IN_REPLICAS = 10


@dataclass(frozen=True, kw_only=True)
class Policy:
    extra: Any = nested("The shares of more servers to try.", (0.1, 0.2, 0.3, 0.4, 0.5))
    low_priority_share: float = declare(
        "number", "Of the replicas and the traffic.", 0.5, minimum=0, maximum=1
    )
    first_threshold: float = declare(
        "number", "The share of the budget at which capping starts.", 0.8, minimum=0.1, maximum=1
    )
    first_cap: float = declare(
        "number", "Low priority's share of the power limit from then.", 0.8, minimum=0.2, maximum=1
    )
    second_threshold: float = declare("number", "Where capping tightens.", 0.89, minimum=0.1, maximum=1)
    second_cap: float = declare("number", "Low priority's share from then.", 0.6, minimum=0.2, maximum=1)
    high_priority_cap: float = declare(
        "number", "High priority's share from then.", 0.9, minimum=0.2, maximum=1
    )
    cap_delay_s: int = size("From a reading to its cap taking hold.", 10, minimum=0, maximum=600)
    low_priority_slowdown: float = declare(
        "number", "The most that its p99 TPOT may grow by, as a factor.", 1.5, maximum=100
    )

    def __post_init__(self) -> None:
        if self.first_threshold > self.second_threshold:
            raise InputError("first_threshold", "first_threshold must not be above second_threshold.")


def plan_power(plan: Plan) -> PowerPlan:
    policy = declared(Policy, plan.given.power, "power")
    extras = sorted({0, *number_list(policy.extra, "power.extra", _SHARE, 20)})
    if plan.given.pools is not None:
        pools = given_pools(plan)
        if any(pool.prefill for pool in pools):
            raise InputError("pools", "A power plan takes no separate prefill pool. Leave prefill out.")
    else:
        workload = reachable_workload(plan, plan.only_service, holds_out=True)
        pools = FleetPlanner(plan, [workload]).best()[0].peak
    limits_w = provisioned_w(pools, plan.site)
    budget_w = plan.given.power_budget_w or limits_w
    attainment, replays = replayed(plan, pools)
    replicas, duration_s = sum(pool.replicas for pool in pools), replays["replay"]["duration_s"]
    if (replicas + _READING_IN_REPLICAS) * duration_s / PEAK_WINDOW_S * len(extras) > _MOST_REPLICA_READINGS:
        raise InputError(
            "pools" if replicas > duration_s else "traffic",
            f"{replicas:,} replicas for {duration_s:,.0f} s are too much to replay under caps. Plan one row "
            "of the fleet, or give a shorter trace or a higher rate.",
            "too_large",
        )
    # Shares that round to the same replicas are one trial.
    extras = [*{tuple(_grown(pool, extra) for pool in pools): extra for extra in extras}.values()]
    trials, timelines = [], []
    for extra in plan.counting("Adding servers", extras):
        row = _BreakerRow(pools, extra, policy, plan.site, budget_w)
        trials.append(row.run())
        timelines.append(timeline(row.replays, plan.site))
    uncapped = _BreakerRow(pools, 0, policy, plan.site, math.inf).run()
    for trial in trials:
        trial["acceptable"] = _is_acceptable(trial, uncapped, policy, pools[0].workload.slo.attainment)
    # A size that holds after a smaller one failed does so by chance, and does not count.
    passed = next((at for at, trial in enumerate(trials) if not trial["acceptable"]), len(trials))
    if not passed:
        plan.warn("over_limit", "The fleet as it is does not hold within this budget and policy.")
    elif len(trials) == 1:
        plan.warn(
            "narrow_search", "No share in power.extra adds a whole replica to so small a fleet. Raise them."
        )
    elif passed == len(trials):
        plan.warn("narrow_search", "Every size that was tried holds. Add larger ones to power.extra.")
    plan.assumptions.append(
        f"Traffic grows with the servers. Power is read every {PEAK_WINDOW_S} s, and caps take "
        f"{policy.cap_delay_s} s. Over the budget, a brake holds every GPU at {_BRAKE_CLOCK_MHZ} MHz for "
        f"{_BRAKE_S} s. A size is acceptable if the brake never trips, high priority keeps its SLO "
        f"attainment, and low priority's p99 TPOT grows at most {policy.low_priority_slowdown:g} times. "
        "Power is the mean of each step, so spikes inside one are not seen."
    )
    best = trials[passed - 1] if passed else None
    return {
        "plan": "power",
        **attainment,
        "provisioned_w": limits_w,
        "budget_w": budget_w,
        "typical_w": replays["replay"]["power_w"]["mean"],
        "peak_w": replays["replay"]["power_w"]["peak"],
        "more_servers_share": best["gpus"] / trials[0]["gpus"] - 1 if best else None,
        "more_servers": best["servers"] - trials[0]["servers"] if best else None,
        "oversubscription": trials,
        "pools": pools_json(plan, pools, Accounts(plan).usd_by_part(Fleet([pools]))),
        **replays,
        "timeline": timelines[max(passed - 1, 0)],
        **plan.explanation(),
    }


def _grown(pool: Pool, extra: float) -> int:
    return math.floor(pool.replicas * (1 + extra) + 1e-9)


def _is_acceptable(trial: CappedTrial, uncapped: CappedTrial, policy: Policy, attainment: float) -> bool:
    capped_ms, free_ms = (one["low_priority"]["tpot_p99_ms"] or 0 for one in (trial, uncapped))
    keeps_up = capped_ms <= policy.low_priority_slowdown * (free_ms or math.inf)
    # A fleet that was given may miss its SLO with no cap at all.
    wanted = min(attainment, uncapped["high_priority"]["slo_attainment"] - 0.01)
    return not trial["brakes"] and trial["high_priority"]["slo_attainment"] >= wanted and keeps_up


def _tails(replays: Sequence[Replayed]) -> PriorityTails:
    found = latencies(replays)
    return {
        "slo_attainment": found["slo_attainment"],
        "ttft_p99_ms": found["ttft_ms"]["p99"],
        "tpot_p99_ms": found["tpot_ms"]["p99"],
    }


class _PriorityGroup:
    """A pool's replicas of one priority, with their share of its requests."""

    def __init__(self, pool: Pool, caps: Sequence[float]) -> None:
        self.pool, option = pool, pool.option
        self.offered = pool.workload.traffic.requests(pool.level)
        self.replay = Replay(Servers(option.steps, pool.replicas), pool.own(self.offered))
        self.simulation = self.replay.simulation
        self.states = [*map(option.capped, caps), option.with_settings(sm_clock_mhz=_BRAKE_CLOCK_MHZ)]

    def replayed(self) -> Replayed:
        self.simulation.run()
        return Replayed(self.pool, self.offered, self.replay.outcome(Served))


class _BreakerRow:
    """Servers behind one breaker, with the controller that caps them."""

    def __init__(
        self, pools: Sequence[Pool], extra: float, policy: Policy, site: Site, budget_w: float
    ) -> None:
        self._policy, self._site, self._budget_w = policy, site, budget_w
        self._low: list[_PriorityGroup] = []
        self._high: list[_PriorityGroup] = []
        self.replays: list[Replayed] = []
        for pool in pools:
            replicas = _grown(pool, extra)
            low = math.floor(replicas * policy.low_priority_share)
            grown = replace(pool, level=pool.level * replicas / pool.replicas)
            cuts = [[start, start + (end - start) * low / replicas, end] for start, end in pool.ranges]
            sides = zip(
                (self._low, self._high),
                (low, replicas - low),
                ((1, policy.first_cap, policy.second_cap), (1, 1, policy.high_priority_cap)),
                strict=True,
            )
            for side, (groups, count, caps) in enumerate(sides):
                if count:
                    ranges = tuple((cut[side], cut[side + 1]) for cut in cuts)
                    groups.append(_PriorityGroup(replace(grown, replicas=count, ranges=ranges), caps))

    def run(self) -> CappedTrial:
        """It is not ``acceptable`` until it has been compared with a run under no cap."""
        groups, policy = [*self._low, *self._high], self._policy
        pools = [group.pool for group in groups]
        idle_w = sum(
            self._site.wall_w(it.option.gpu, it.gpus * it.option.gpu.idle_w, it.gpus) for it in pools
        )
        times_s = np.arange(0, min(group.offered.arrival_s[-1] for group in groups), PEAK_WINDOW_S)
        ordered = deque([0] * (policy.cap_delay_s // PEAK_WINDOW_S))
        level = state = brakes = capped = 0
        energy_j = braked_until_s = 0.0
        for now_s in times_s[1:].tolist():
            for group in groups:
                group.simulation.run(now_s)
            before_j, energy_j = energy_j, sum(group.simulation.energy_j(now_s) for group in groups)
            share = (idle_w + self._site.pue * (energy_j - before_j) / PEAK_WINDOW_S) / self._budget_w
            if share > 1 and now_s >= braked_until_s:
                brakes, braked_until_s = brakes + 1, now_s + _BRAKE_S
            thresholds = (policy.first_threshold, policy.second_threshold)
            level = sum(
                share > threshold - _HYSTERESIS * (level > at) for at, threshold in enumerate(thresholds)
            )
            ordered.append(level)
            due = ordered.popleft()
            wanted = -1 if now_s < braked_until_s else due
            capped += wanted != 0
            if wanted != state:
                state = wanted
                for group in groups:
                    group.simulation.change_costs(group.states[state].steps, now_s)
        low, high = ([group.replayed() for group in side] for side in (self._low, self._high))
        self.replays = [*low, *high]
        return {
            "gpus": sum(pool.gpus for pool in pools),
            "servers": sum(pool.gpus / pool.option.deployment.layout.gpus_per_node for pool in pools),
            "power_w": load(self.replays, self._site)["power_w"],
            "capped_share_of_time": capped / max(len(times_s) - 1, 1),
            "brakes": brakes,
            "brakes_per_hour": brakes * 3600 / max(float(times_s[-1]), PEAK_WINDOW_S),
            "low_priority": _tails(low),
            "high_priority": _tails(high),
            "acceptable": False,
        }
