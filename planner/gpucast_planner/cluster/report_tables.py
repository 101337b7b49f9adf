"""A cluster's report as people read it, in a terminal or on a page."""

from collections.abc import Iterator
from typing import NamedTuple

from gpucast_data.io.formatting import duration, percent
from gpucast_planner.cluster.report_types import ClusterReport, GpuUse, WasteKind

WASTE_TITLES: dict[WasteKind, str] = {
    "idle": "Allocated but idle",
    "oversized": "Would fit a slice or a cheaper GPU",
    "failures": "Lost to failures",
    "time_limits": "Lost to time limits",
    "interruptions": "Lost to preemption and node failures",
    "fragmentation": "Stranded by fragmentation",
    "down": "Down",
}


class TitledTable(NamedTuple):
    title: str
    headings: tuple[str, ...]
    rows: list[tuple[str, ...]]
    texts: tuple[int, ...] = (0,)
    """The columns that are not numbers."""


def amount(value: float | None, sign: str = "") -> str:
    if value is None:
        return "-"
    return f"{sign}{value:,.{0 if value >= 100 or value == int(value) else 2 if sign or value < 1 else 1}f}"


def headlines(report: ClusterReport) -> list[tuple[str, str]]:
    start, end, down = report["period_start"], report["period_end"], report["down_gpus"]
    facts = {
        "Period": f"{start[:10]} to {end[:10]}" if start and end else "-",
        "GPUs": amount(report["gpus"]) + ("" if down is None else f", {down:,} down"),
        "GPU jobs": amount(report["jobs"])
        + f", with {report['bad_rows']:,} bad rows left out" * bool(report["bad_rows"]),
        "GPU-hours": amount(report["gpu_hours"]),
        "Dollars": amount(report["usd"], "$"),
        "kWh": amount(report["kwh"]),
        "Use a month": amount(report["usd_per_month"], "$"),
        "Waste a month": amount(report["waste_usd_per_month"], "$"),
    }
    return [(name, text) for name, text in facts.items() if text != "-"]


def titled_tables(report: ClusterReport) -> list[TitledTable]:
    """All but the waste, which is told in sentences."""
    return [table for table in _tables(report) if table.rows]


def _tables(report: ClusterReport) -> Iterator[TitledTable]:
    yield TitledTable(
        "Inventory",
        ("GPU", "nodes", "GPUs", "down", "allocated", "a GPU-hour"),
        [
            (
                it["gpu"],
                *map(amount, (it["nodes"], it["gpus"], it["down_gpus"])),
                percent(it["allocated_share"]),
                amount(it["usd_per_gpu_hour"], "$"),
            )
            for it in report["inventory"]
        ],
    )
    yield TitledTable(
        "Nodes that are down",
        ("node", "GPU", "GPUs", "reason"),
        [(it["node"], it["gpu"], amount(it["down_gpus"]), it["reason"]) for it in report["down"]],
        texts=(0, 1, 3),
    )
    yield _use("GPU", report["by_gpu"])
    yield _use("queue", report["by_queue"])
    yield _use("account", report["by_account"])
    yield _use("user", report["by_user"])
    yield _use("week", report["by_week"])
    yield TitledTable(
        "Waits by size",
        ("GPUs", "jobs", "median", "9 in 10 within", "mean", "still waiting"),
        [
            (
                it["gpus"],
                amount(it["jobs"]),
                *("-" if s is None else duration(s) for s in (it["median_s"], it["p90_s"], it["mean_s"])),
                amount(it["still_waiting"]),
            )
            for it in report["waits"]
        ],
    )
    yield TitledTable(
        "Measured by DCGM",
        ("GPU", "GPUs", "busy", "watts each", "kWh"),
        [
            (
                it["gpu"],
                amount(it["gpus"]),
                percent(it["utilisation"]),
                amount(it["power_w"]),
                amount(it["kwh"]),
            )
            for it in report["measured"]
        ],
    )


def _use(noun: str, rows: list[GpuUse]) -> TitledTable:
    return TitledTable(
        f"By {noun}",
        (noun, "jobs", "GPU-hours", "dollars", "kWh"),
        [
            (
                it["name"],
                amount(it["jobs"]),
                amount(it["gpu_hours"]),
                amount(it["usd"], "$"),
                amount(it["kwh"]),
            )
            for it in rows
        ],
    )
