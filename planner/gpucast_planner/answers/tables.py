"""What ``gpucast.plan`` gives for each kind of plan: a DataFrame for each table of its answer."""

from typing import TYPE_CHECKING, NotRequired, TypedDict

if TYPE_CHECKING:
    from pandas import DataFrame


class PlanTables(TypedDict):
    """``summary`` has one row, of all in the answer that is no list."""

    summary: "DataFrame"
    headline: "DataFrame"
    assumptions: "DataFrame"
    warnings: "DataFrame"
    notices: "DataFrame"


class SearchTables(PlanTables):
    front: "DataFrame"
    alternatives: "DataFrame"


class ReplayTables(PlanTables):
    pools: "DataFrame"
    timeline: "DataFrame"


class FleetTables(PlanTables):
    """A file of measured throughputs gives none of the optional tables."""

    pools: "DataFrame"
    timeline: NotRequired["DataFrame"]
    alternatives: NotRequired["DataFrame"]
    routing: NotRequired["DataFrame"]
    models: NotRequired["DataFrame"]
    reservations: NotRequired["DataFrame"]
    schedule: NotRequired["DataFrame"]


class SplitTables(PlanTables):
    comparison: "DataFrame"
    pools: "DataFrame"


class PowerTables(ReplayTables):
    oversubscription: "DataFrame"


class BuyTables(PlanTables):
    quarters: "DataFrame"
    spending: "DataFrame"
    sensitivity: "DataFrame"
    break_even: "DataFrame"


class ComputeTables(PlanTables):
    scenarios: "DataFrame"


class SweepTables(PlanTables):
    cases: "DataFrame"
