"""``gpucast cluster backtest`` and ``whatif``."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from gpucast.cli.cluster_options import reads_cluster
from gpucast.cli.options import JsonOption, ModelOption, local_predictor
from gpucast.cli.output import (
    print_json,
    print_rows,
    print_sentences,
    print_table,
    print_warnings,
)
from gpucast.cli.workload_files import workload_value
from gpucast_data.io.flattening import csv_text
from gpucast_data.io.formatting import counted, duration, percent
from gpucast_data.io.outputs import check_output, write_output
from gpucast_data.schema.answers import Estimate
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.schema.progress import Progress
from gpucast_planner.cluster.forecast_answers import Backtest, Fidelity, OutcomeScores, Replayed, Whatif
from gpucast_planner.cluster.forecast_options import BacktestOptions, WhatifOptions

_SIDES: tuple[Literal["real", "replayed"], ...] = ("real", "replayed")
_FIGURES: tuple[Literal["median_s", "mean_s", "p90_s"], ...] = ("median_s", "mean_s", "p90_s")
_PLAN_HEADING = """\
# From gpucast cluster whatif. Give `usd`, the price of one server, for each type that you could buy, and
# check the rents in `prices` of those that are rentable. Then run: gpucast plan buy FILE
"""


@reads_cluster
def backtest(
    cluster: Any,
    options: BacktestOptions,
    inputs: list[Path],
    progress: Progress,
    csv: Annotated[
        Path | None, typer.Option("--csv", metavar="FILE", help="Also write each job's forecast.")
    ] = None,
    as_json: JsonOption = False,
) -> Callable[[], None]:
    """Forecast each job's runtime, safe limit and wait, and score that.

    Each forecast uses only the jobs that had ended when its job was submitted.

    \b
    Example:
      gpucast cluster backtest --jobs examples/made-up-jobs.txt --csv forecasts.csv
    """
    from gpucast_planner.cluster import backtest as backtesting

    if csv:
        check_output(csv, "csv", inputs)
    answer = backtesting.backtest(cluster, replace(options, each_job=options.each_job or bool(csv)), progress)
    if csv:
        write_output(csv, csv_text([dict(row) for row in answer["forecasts"]]).encode(), "csv")
    if not options.each_job:
        answer["forecasts"] = []
    return partial(print_json if as_json else _print_backtest, answer)


@reads_cluster
def whatif(
    cluster: Any,
    options: WhatifOptions,
    progress: Progress,
    profile: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=FILE", help="The job profile of the jobs of that name. Repeat it for several."
        ),
    ] = None,
    plan: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write its demand as a file for plan buy.")
    ] = None,
    as_json: JsonOption = False,
    model: ModelOption = None,
) -> Callable[[], None]:
    """Replay the history with GPUs added or retired, more demand or a power cap.

    It first shows how near a replay of the unchanged cluster comes to the real waits.

    \b
    Example:
      gpucast cluster whatif --jobs examples/made-up-jobs.txt --add '16 h100' --retire v100
    """
    import yaml

    from gpucast_planner.cluster import whatif as replaying

    profiles = dict(options.profiles or {})
    for text in profile or ():
        name, _, file = text.partition("=")
        if not file:
            raise InputError("profile", f"--profile must be like 'train-*=job.json', got {shown(text)}.")
        profiles[name] = workload_value(file)
    if plan and plan.is_file() and plan.stat().st_size:
        raise InputError("plan", f"{plan} exists, and may hold your prices. Name another, or delete it.")
    answer = replaying.whatif(cluster, replace(options, profiles=profiles), local_predictor(model), progress)
    if plan:
        if answer["buy_plan"] is None:
            raise InputError("gpu", "A plan needs the type of every GPU. Give --gpu.", "unknown_gpu")
        write_output(
            plan, (_PLAN_HEADING + yaml.safe_dump(answer["buy_plan"], sort_keys=False)).encode(), "plan"
        )
    return partial(print_json if as_json else _print_whatif, answer)


def _print_backtest(answer: Backtest) -> None:
    print(
        f"{counted(answer['jobs'], 'job')} since {answer['since']}, of which {answer['scored_jobs']:,} ran "
        f"and ended, {answer['timed_out_jobs']:,} of them by timing out.\n"
        "Accuracy is the mean of min(predicted, real) / max(predicted, real)."
    )
    for title, scores in (("runtime", answer["runtime"]), ("wait", answer["wait"])):
        if scores:
            _print_scores(title, scores)
    if limits := answer["limits"]:
        print()
        rows = [
            ("jobs that the safe limits newly cut", limits["newly_cut"]),
            ("  their share of the node-hours used", limits["newly_cut_node_hours"]),
            ("jobs that would time out sooner", limits["timed_out_sooner"]),
            ("node-hours reserved, of those asked for", limits["reserved"]),
            ("node-hours used, of those asked for", limits["used"]),
        ]
        print_table([(name, percent(share)) for name, share in rows], [1])
    if answer["forecasts"]:
        print()
        print_rows([dict(row) for row in answer["forecasts"]])
    print_warnings(answer["warnings"])


def _print_scores(title: str, scores: OutcomeScores) -> None:
    rows = [
        (it["rule"], f"{it['accuracy']:.3f}", percent(it["within_2x"]), duration(it["mean_error_s"]))
        for it in scores["rules"]
    ]
    print()
    print_table([(title, "accuracy", "within 2x", "mean error"), *rows], [1, 2, 3])
    print(f"gpucast's 90% interval held {percent(scores['interval_holds'])} of them.")


def _print_whatif(answer: Whatif) -> None:
    if answer["fidelity"]:
        _print_fidelity(answer["fidelity"], answer["order"])
    else:
        print("The history has no waits, so the replay cannot be checked.")
    before, after = answer["before"], answer["after"]
    rows = [
        (name, was, will_be)
        for (name, was), (_, will_be) in zip(_column(before), _column(after), strict=True)
    ]
    for size in answer["sizes"]:
        waits_s = size["mean_wait_before_s"], size["mean_wait_after_s"]
        was, will_be = ("-" if wait_s is None else duration(wait_s) for wait_s in waits_s)
        rows.append((f"mean wait for {size['gpus']} GPUs", was, will_be))
    was_of, will_be_of = (
        {it["gpu"]: f"{percent(it['utilisation'])} of {it['gpus']:,}" for it in replayed["types"]}
        for replayed in (before, after)
    )
    rows += [
        (f"{gpu or 'GPUs'} allocated", was_of.get(gpu, "-"), will_be_of.get(gpu, "-"))
        for gpu in was_of | will_be_of
    ]
    print()
    print_table([("replayed", "as it is", "changed"), *rows])
    if answer["speeds"]:
        speeds = [
            (
                it["from_gpu"],
                it["to_gpu"],
                f"{it['jobs']:,}",
                _spanned(it["speed"], "{:.2f}".format),
                it["basis"],
            )
            for it in answer["speeds"]
        ]
        print()
        print_table([("from", "to", "jobs", "times as fast", "by"), *speeds], [2])
    demand = answer["demand"]
    trend = f" The history's trend is {_spanned(it, percent)}." if (it := demand["trend_per_quarter"]) else ""
    print()
    hours = f"{demand['gpu_hours_per_quarter']:,.0f} {demand['gpu'] or 'GPU'} hours a quarter"
    print_table(
        [(f"Demand for plan buy is {hours}, growing by {percent(demand['growth_per_quarter'])}.{trend}",)]
    )
    print_sentences("Assumptions", answer["assumptions"])
    print_warnings(answer["warnings"])


def _print_fidelity(fidelity: Fidelity, order: str) -> None:
    print(
        f"Replayed unchanged, in order of {order}, the cluster waits {fidelity['mean_wait_ratio']:.2f} times "
        "as long as it really did, with any wait counted as a minute at least.\n"
        "The replay is within a factor of two for "
        f"{percent(fidelity['within_2x'])} of jobs, and for {percent(fidelity['within_2x_of_waiting'])} of "
        "those that waited over ten minutes.\n"
    )
    rows = [
        (
            size["gpus"],
            f"{size['jobs']:,}",
            *(duration(size[side][figure]) for figure in _FIGURES for side in _SIDES),
        )
        for size in fidelity["sizes"]
    ]
    headings = (f"{side} {figure.removesuffix('_s')}" for figure in _FIGURES for side in _SIDES)
    print_table([("gpus", "jobs", *headings), *rows], range(1, 8))


def _column(replayed: Replayed) -> list[tuple[str, str]]:
    limit_kw = replayed["gpu_limit_kw"]
    return [
        ("GPUs", f"{replayed['gpus']:,}"),
        ("their power limit", "-" if limit_kw is None else f"{limit_kw:,.1f} kW"),
        ("jobs", f"{replayed['jobs']:,}"),
        ("wait plus runtime", _spanned(replayed["mean_turnaround_s"], duration)),
        ("median wait", _spanned(replayed["median_wait_s"], duration)),
        ("p90 wait", _spanned(replayed["p90_wait_s"], duration)),
        ("mean wait", _spanned(replayed["mean_wait_s"], duration)),
    ]


def _spanned(estimate: Estimate, text: Callable[[float], str]) -> str:
    low, high = text(estimate["low"]), text(estimate["high"])
    return text(estimate["value"]) + (f" ({low} to {high})" if low != high else "")
