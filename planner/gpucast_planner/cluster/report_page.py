"""A cluster's report as one HTML page that needs nothing else."""

import io
import warnings
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from jinja2 import Environment
from matplotlib import style
from matplotlib.figure import Figure

from gpucast_data.io.formatting import printable
from gpucast_planner.cluster.report_tables import WASTE_TITLES, amount, headlines, titled_tables
from gpucast_planner.cluster.report_types import ClusterReport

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
    template = Path(__file__).with_name("report_page.html").read_text(encoding="utf-8")
    return (
        Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        .from_string(template)
        .render(
            report=report,
            headlines=headlines(report),
            tables=titled_tables(report),
            plots=plots,
            titles=WASTE_TITLES,
            amount=amount,
        )
    )


def _plots(report: ClusterReport) -> Iterator[tuple[str, str]]:
    if shown := [it for it in report["waste"] if it["gpu_hours_per_month"]]:
        names = [WASTE_TITLES[it["kind"]] for it in shown]
        if report["waste_usd_per_month"]:
            yield "Waste", _bars(names, {"dollars a month": [it["usd_per_month"] for it in shown]})
        else:
            yield "Waste", _bars(names, {"GPU-hours a month": [it["gpu_hours_per_month"] for it in shown]})
    if owned := report["inventory"][:_MOST_BARS]:
        series = {"GPUs": [it["gpus"] for it in owned], "down": [it["down_gpus"] for it in owned]}
        yield "Inventory", _bars([it["gpu"] for it in owned], series)
    if weeks := report["by_week"]:
        figure = Figure((6.4, 3.6), layout="constrained")
        axes, stride = figure.subplots(), 1 + len(weeks) // 6
        axes.bar(range(len(weeks)), [it["gpu_hours"] for it in weeks])
        axes.set_xticks(range(0, len(weeks), stride), [it["name"] for it in weeks[::stride]])
        axes.set(xlabel="week from", ylabel="GPU-hours")
        yield "Use by week", _image(figure)
    if used := (report["by_account"] or report["by_user"] or report["by_gpu"])[:_MOST_BARS]:
        yield (
            "The largest users",
            _bars([it["name"] for it in used], {"GPU-hours": [it["gpu_hours"] for it in used]}),
        )
    if waits := [it for it in report["waits"] if it["jobs"]]:
        hours = {
            "hours for 9 jobs in 10": [(it["p90_s"] or 0) / 3600 for it in waits],
            "median": [(it["median_s"] or 0) / 3600 for it in waits],
        }
        yield "Waits by a job's GPUs", _bars([it["gpus"] for it in waits], hours)


def _bars(names: Sequence[str], series: Mapping[str, Sequence[float | None]]) -> str:
    """A second series is drawn over the first."""
    figure = Figure((6.4, 3.6), layout="constrained")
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
    return _image(figure)


def _image(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{b64encode(image.getvalue()).decode()}"
