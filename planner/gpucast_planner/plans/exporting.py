"""Hands on the files that deploy a plan."""

from collections.abc import Sequence

from gpucast_data.schema.errors import InputError
from gpucast_planner.answers.plans import PlannedPool
from gpucast_planner.export.deployment import deployment_files
from gpucast_planner.export.kubernetes import obstacle
from gpucast_planner.export.servers import servers_of
from gpucast_planner.simulation.batching import BatchedOption
from gpucast_planner.simulation.pools import Pool, parts_of
from gpucast_planner.sizing.breaking_point import most_growth
from gpucast_planner.sizing.costs import Fleet
from gpucast_planner.spec.plan import Plan


def export_fleet(plan: Plan, fleet: Fleet, rows: Sequence[PlannedPool]) -> None:
    """Only if it was asked for, as it takes more replays."""
    if not plan.export:
        return
    own = [at for at, pool in enumerate(fleet.peak) if not isinstance(pool.option, BatchedOption)]
    if len(own) < len(fleet.peak):
        lack = (
            "A traced model's server is your own, so gpucast cannot write its command, manifests or "
            "benchmark. The plan's pools say how many replicas to run, and how to batch."
        )
        if not own:
            raise InputError("export", f"{lack} Plan it without exporting.", "unsupported")
        plan.warn("not_exported", f"The export has only the LLMs. {lack}")
        fleet = Fleet([[pools[at] for at in own] for pools in fleet.periods])
        rows = [row for row in rows if "batching" not in row]
    pools: Sequence[Pool] = fleet.peak
    growths = [most_growth(plan, [pool]) for pool in plan.counting("Finding where the SLO breaks", pools)]
    # The autoscalers go no lower than the quietest hour needs.
    least = [min(it.deployed for it in day) for day in zip(*map(parts_of, fleet.periods), strict=True)]
    servers = list(servers_of(pools, rows, growths, least))
    for one in servers:
        if reason := obstacle(one):
            plan.warn("not_exported", f"The export has no manifests for {one.name}, as {reason}.")
    plan.export(deployment_files(servers))
