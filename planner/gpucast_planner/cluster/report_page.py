"""A cluster's report as one HTML page that needs nothing else."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import style

from gpucast_data.io.formatting import printable
from gpucast_data.io.periods import HOUR_S
from gpucast_planner.cluster.report_tables import WASTE_TITLES, amount, headlines, titled_tables
from gpucast_planner.cluster.report_types import ClusterReport
from gpucast_planner.export.pages import data_uri, new_figure, rendered

_MOST_BARS, _LONGEST_LABEL = 10, 40
# Users' names are not mathematics, and the browser has fonts for every script.
_STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def report_page(report: ClusterReport) -> str:
    with style.context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        plots = list(_plots(report))
    return rendered(
        Path(__file__).with_name("report_page.html"),
        report=report,
        headlines=headlines(report),
        tables=titled_tables(report),
        plots=plots,
        titles=WASTE_TITLES,
        amount=amount,
    )


def _plots(report: ClusterReport) -> Iterator[tuple[str, str]]:
    if shown := [it for it in report["waste"] if it["gpu_hours_per_month"]]:
        names = [WASTE_TITLES[it["kind"]] for it in shown]
        if report["waste_usd_per_month"]:
            yield "Waste", _bars(names, {"dollars a month": [it["usd_per_month"] for it in shown]})
        else:
            yield "Waste", _bars(names, {"GPU-hours a month": [it["gpu_hours_per_month"] for it in shown]})
    if owned := report["inventory"][:_MOST_BARS]:
        series: dict[str, list[float | None]] = {
            "GPUs": [it["gpus"] for it in owned],
            "down": [it["down_gpus"] for it in owned],
        }
        yield "Inventory", _bars([it["gpu"] for it in owned], series)
    if weeks := report["by_week"]:
        figure = new_figure()
        axes, stride = figure.subplots(), 1 + len(weeks) // 6
        axes.bar(range(len(weeks)), [it["gpu_hours"] for it in weeks])
        axes.set_xticks(range(0, len(weeks), stride), [it["name"] for it in weeks[::stride]])
        axes.set(xlabel="week from", ylabel="GPU-hours")
        yield "Use by week", data_uri(figure)
    if used := (report["by_account"] or report["by_user"] or report["by_gpu"])[:_MOST_BARS]:
        yield (
            "The largest users",
            _bars([it["name"] for it in used], {"GPU-hours": [it["gpu_hours"] for it in used]}),
        )
    if waits := [it for it in report["waits"] if it["jobs"]]:
        hours = {
            "hours for 9 jobs in 10": [(it["p90_s"] or 0) / HOUR_S for it in waits],
            "median": [(it["median_s"] or 0) / HOUR_S for it in waits],
        }
        yield "Waits by a job's GPUs", _bars([it["gpus"] for it in waits], hours)


def _bars(names: Sequence[str], series: Mapping[str, Sequence[float | None]]) -> str:
    """A second series is drawn over the first."""
    figure = new_figure()
    axes = figure.subplots()
    for at, (label, values) in enumerate(series.items()):
        bars = axes.barh(range(len(names)), np.nan_to_num(np.array(values, float)), 0.6, label=label)
        if not at:
            axes.bar_label(bars, [amount(value) for value in values], padding=3)
    axes.set_yticks(range(len(names)), [printable(name)[:_LONGEST_LABEL] for name in names])
    axes.margins(x=0.15)
    axes.set(ylim=(max(len(names), 3) - 0.5, -0.5), xlim=(0, None))
    axes.locator_params("x", nbins=5)
    if len(series) > 1:
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
    else:
        axes.set_xlabel(next(iter(series)))
    return data_uri(figure)
