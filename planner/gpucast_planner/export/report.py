"""A plan's answer as one HTML page that needs nothing else."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from gpucast_data.io.flattening import Row
from gpucast_data.io.formatting import cell_text, counted
from gpucast_data.schema.notices import notices_in
from gpucast_planner.answers.plans import ExplainedPlan
from gpucast_planner.export.pages import data_uri, new_figure, rendered
from gpucast_planner.export.tables import SENTENCES, tables_of


def report_html(answer: ExplainedPlan, front: Sequence[Mapping[str, object]] = ()) -> str:
    """``front`` is that of a search, for a plan that has none of its own."""
    tables = tables_of(answer) | ({"front": [dict(row) for row in front]} if front else {})
    return rendered(
        Path(__file__).with_name("report.html"),
        answer=answer,
        warnings=[
            notice for notice in notices_in(answer) if notice.code != "slo_miss" or "slo_miss" not in answer
        ],
        summary=tables["summary"][0],
        plots=[(title, data_uri(figure)) for title, figure in _plots(tables)],
        pools=[(_named(pool), pool.get("command")) for pool in tables.get("pools", ())],
        # One pool takes every bucket.
        tables={
            name: [{key: cell for key, cell in row.items() if key != "command"} for row in rows]
            for name, rows in tables.items()
            if rows
            and name not in ("summary", "timeline", *SENTENCES)
            and (name != "routing" or len(tables["pools"]) > 1)
        },
    )


def _named(pool: Row) -> str:
    phase = f"{pool['phase']}: " if pool.get("phase", "both") != "both" else ""
    each = f" of {pool['gpus_per_replica']}" * (pool["gpus_per_replica"] > 1)
    return f"{phase}{counted(pool['replicas'], 'replica')}{each} {pool['gpu']}"


def _plots(tables: Mapping[str, Sequence[Row]]) -> Iterator[tuple[str, Figure]]:
    summary = tables["summary"][0]
    if pools := tables.get("pools"):
        figure = new_figure()
        axes = figure.subplots()
        bars = axes.barh(range(len(pools)), [pool["usd_per_hour"] for pool in pools], height=0.6)
        axes.bar_label(bars, [cell_text(pool["usd_per_hour"]) for pool in pools], padding=3)
        axes.set_yticks(range(len(pools)), [_plain(_named(pool)) for pool in pools])
        axes.margins(x=0.15)
        axes.set(xlabel="dollars an hour", ylim=(max(len(pools), 3) - 0.5, -0.5))
        yield "The mix", figure
    if front := tables.get("front"):
        x = "tpot_ms" if "tpot_ms" in front[0] else "step_ms"
        rows = [row | {"kind": f"{row['gpu']}, {row['dtype']}, tp {row['tp']}"} for row in front]
        figure = _lines(rows, x, ["usd_per_million_tokens"], by="kind", style=".", log=True)
        yield "Cost against latency: the Pareto front", figure
    if timeline := tables.get("timeline"):
        limits = {f"{name.upper()} limit": summary.get(f"target_{name}_ms") for name in ("ttft", "tpot")}
        figure = _lines(timeline, "time_s", ["ttft_p95_ms", "tpot_p95_ms"], log=True, limits=limits)
        yield "Latency over time (95th percentiles)", figure
        limit = "budget_w" if "budget_w" in summary else "provisioned_w"
        figure = _lines(timeline, "time_s", ["power_w"], limits={limit: summary.get(limit)})
        yield "Power at the wall over time", figure
    if trials := tables.get("oversubscription"):
        limits = {"budget_w": summary["budget_w"]}
        figure = _lines(trials, "gpus", ["power_w_mean", "power_w_peak"], style="o-", limits=limits)
        yield "Power as servers are added", figure
    if schedule := tables.get("schedule"):
        yield "Replicas through the day", _lines(schedule, "from_hour", ["replicas"], by="pool", style="o-")
    if quarters := tables.get("quarters"):
        yield "Servers by quarter", _lines(quarters, "quarter", ["owned", "rent"], by="gpu", style="o-")


def _lines(
    rows: Sequence[Row],
    x: str,
    ys: Sequence[str],
    *,
    by: str | None = None,
    style: str = "-",
    log: bool = False,
    limits: Mapping[str, float | None] | None = None,
) -> Figure:
    figure = new_figure()
    axes = figure.subplots()
    for group in dict.fromkeys(row[by] if by else "" for row in rows):
        own = [row for row in rows if not by or row[by] == group]
        for y in ys:
            values = [float("nan") if row[y] is None else row[y] for row in own]
            label = _plain(f"{group} {y * (len(ys) > 1)}".strip() or y)
            axes.plot([row[x] for row in own], values, style, label=label)
    for at, (name, level) in enumerate((limits or {}).items()):
        if level:
            axes.axhline(level, color=f"C{at}", linestyle="--", linewidth=1, label=name)
    if log and any(row[y] for row in rows for y in ys):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(bottom=0)
    axes.set(xlabel=x, ylabel=ys[0] if len(ys) == 1 else "")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    return figure


def _plain(text: str) -> str:
    """Matplotlib would read text between dollar signs as mathematics."""
    return text.replace("$", r"\$")
