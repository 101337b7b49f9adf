"""``gpucast cluster report``."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpucast.cli.cluster_options import reads_cluster
from gpucast.cli.options import JsonOption, PricesOption
from gpucast.cli.output import print_json, print_sentences, print_table, print_warnings
from gpucast_data.io.outputs import check_output, write_output
from gpucast_data.readers.prices import read_prices, shipped_prices
from gpucast_data.schema.progress import Progress
from gpucast_planner.cluster.report_tables import WASTE_TITLES, amount, headlines, titled_tables
from gpucast_planner.cluster.report_types import ClusterReport

if TYPE_CHECKING:
    from gpucast_data.readers.cluster.reading import Cluster

_MOST_ROWS = 14


@reads_cluster
def report(
    cluster: "Cluster",
    inputs: list[Path],
    progress: Progress,
    prices: PricesOption = None,
    page: Annotated[
        Path | None, typer.Option("--report", metavar="FILE", help="Also write one self-contained HTML page.")
    ] = None,
    as_json: JsonOption = False,
) -> Callable[[], None]:
    """What the cluster has, what it was used for, and what was wasted.

    Give any of the jobs, the nodes and DCGM's metrics. 'gpucast cluster exports' says how to get each.

    \b
    Example:
      gpucast cluster report --jobs examples/made-up-jobs.txt --nodes examples/made-up-nodes.txt
    """
    from gpucast_planner.cluster.report import cluster_report

    progress("Adding up", 0, 1)
    answer = cluster_report(cluster, shipped_prices() if prices is None else read_prices(prices, "--prices"))
    if page:
        from gpucast_planner.cluster.report_page import report_page

        check_output(page, "report", [*inputs, prices])
        write_output(page, report_page(answer).encode(errors="replace"), "report")
    return lambda: print_json(answer) if as_json else _print(answer)


def _print(answer: ClusterReport) -> None:
    print_table(headlines(answer))
    for title, headings, rows, texts in titled_tables(answer):
        shown = rows[-_MOST_ROWS:] if headings[0] == "week" else rows[:_MOST_ROWS]
        print(
            f"\n{title}" + f" ({len(shown)} of {len(rows):,}; --report and --json have all)" * (shown != rows)
        )
        print_table([headings, *shown], set(range(len(headings))) - set(texts))
    for it in answer["waste"]:
        if it["gpu_hours_per_month"]:
            usd = "" if it["usd_per_month"] is None else f"{amount(it['usd_per_month'], '$')} and "
            title = f"{WASTE_TITLES[it['kind']]}: {usd}{amount(it['gpu_hours_per_month'])} GPU-hours a month"
            print_sentences(title, [it["finding"], it["what_to_do"]])
    print_sentences("What the data cannot show", answer["cannot_show"])
    print_sentences("Assumptions", answer["assumptions"])
    print_warnings(answer["warnings"])
