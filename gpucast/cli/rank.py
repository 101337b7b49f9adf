"""``gpucast rank``."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from gpucast.cli.options import JsonOption, ModelOption, PricesOption, local_predictor
from gpucast.cli.output import (
    errors_as_json,
    print_json,
    print_rows,
    print_table,
    print_warnings,
)
from gpucast.cli.setups import DeadlineOption, TpotOption, TtftOption, setup_cells
from gpucast.cli.workload_files import WorkloadArgument, read_json_or_yaml, workload_value
from gpucast_data.gpus.sheet import gpu_value
from gpucast_data.io.flattening import Row
from gpucast_data.io.formatting import BYTES, cell_text, interval_text, quantity
from gpucast_data.schema.errors import InputError
from gpucast_planner.answers.rankings import OBJECTIVE_FIELDS, Objective, RankedCandidate, Ranking


def rank(
    workload: WorkloadArgument,
    gpus: Annotated[
        list[str] | None,
        typer.Option("--gpu", metavar="NAME|FILE", help="A candidate. Repeat it.  [default: every GPU]"),
    ] = None,
    nodes: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="A list of candidates, or what `kubectl get nodes -o json` prints."
        ),
    ] = None,
    objective: Annotated[
        str, typer.Option("--objective", "--by", metavar="MEASURE", help="runtime, energy or cost.")
    ] = "runtime",
    ttft_ms: TtftOption = None,
    tpot_ms: TpotOption = None,
    deadline_days: DeadlineOption = None,
    prices: PricesOption = None,
    as_json: JsonOption = False,
    model: ModelOption = None,
) -> None:
    """Rank GPUs or nodes for a workload, and drop those that cannot run it.

    An LLM with no tp gets, on each GPU, the setup that carries its whole load for the least cost.
    The exit status is 1 if none can.

    \b
    Examples:
      gpucast rank job.json --gpu h100-sxm --gpu l40s --gpu t4 --objective cost
      kubectl get nodes -o json | gpucast rank job.json --nodes -
    """
    from gpucast_planner.ranking.rank import rank_here

    with errors_as_json(as_json):
        candidates = [{"gpu": gpu_value(gpu)} for gpu in gpus or ()] + (_nodes(nodes) if nodes else [])
        document = {
            "workload": workload_value(workload),
            "candidates": candidates if gpus or nodes else None,
            "objective": objective,
            "prices": prices,
            "slo": {"ttft_ms": ttft_ms, "tpot_ms": tpot_ms, "deadline_days": deadline_days},
        }
        answer = rank_here(document, local_predictor(model))
    if as_json:
        print_json(answer)
    else:
        _show(answer)
    if not answer["ranking"]:
        raise typer.Exit(1)


def _nodes(path: str) -> list[Any]:
    document = read_json_or_yaml(path, "nodes")
    if isinstance(document, list):
        return document
    if not isinstance(document, Mapping) or not document.keys() & {"items", "metadata"}:
        message = "--nodes must hold a list of candidates, or what `kubectl get nodes -o json` prints."
        raise InputError("nodes", message)
    return items if isinstance(items := document.get("items", [document]), list) else []


def _show(answer: Ranking) -> None:
    if answer["ranking"]:
        if setup := answer["ranking"][0]["setup"]:
            print_table([(f"Least {answer['objective']}: {setup['summary']}",), ("",)])
        print_rows([_row(entry, answer["objective"]) for entry in answer["ranking"]])
    if answer["dropped"]:
        print("\nDropped:" if answer["ranking"] else "Dropped:")
        print_table([(entry["name"], entry["reason"]) for entry in answer["dropped"]])
    own = answer["ranking"][0]["warnings"] if answer["ranking"] else ()
    print_warnings((*answer["warnings"], *own))


def _row(entry: RankedCandidate, objective: Objective) -> Row:
    measure = OBJECTIVE_FIELDS[objective]
    chosen = entry[measure]
    return {
        "rank": entry["rank"],
        "name": entry["name"],
        "gpu": None if entry["gpu"] == entry["name"] else entry["gpu"],
        **setup_cells(entry["setup"]),
        measure: chosen and chosen["value"],
        "90% interval": chosen and interval_text(chosen, cell_text),
        **{name: (estimate := entry[name]) and estimate["value"] for name in OBJECTIVE_FIELDS.values()},
        "memory": quantity(entry["memory_bytes"]["value"], BYTES),
        "basis": entry["basis"]["power" if measure == "energy_j" else "runtime"],
        "reason": entry["reason"],
    }
