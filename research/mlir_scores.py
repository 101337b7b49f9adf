"""Score MLIR predictions against KernelBench's compiled timings, whose compiler was Inductor.

Run ``python -m research.mlir_scores DATA EXPORTS``, after ``traces/export_mlir.py`` has filled EXPORTS. Each
program is predicted with factors that were fitted without it. One that is refused counts as wrong.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gpucast_data.gpus import resolve_gpu
from gpucast_data.queries.parsing import parse_as
from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.mlir import Mlir
from gpucast_models.bundle.storage import SHIPPED, load_bundle
from gpucast_models.ops.costing import cost_graph
from gpucast_models.ops.operations import Convolution
from gpucast_models.ops.part import PART
from gpucast_models.predictor import Predictor
from gpucast_models.stats.intervals import conformal
from gpucast_models.workloads.mlir.analysis import analyse
from gpucast_models.workloads.mlir.workload import answer_for
from gpucast_models.workloads.torch.fit_timing import timing_weights
from gpucast_models.workloads.torch.runs import COMPILED_PROGRAMS, comparable, timed_runs
from gpucast_models.workloads.torch.timing import StepTimer

_LONG_CALL_MS = 1


def predictions(predictor: Predictor, runs: pd.DataFrame, path: Path) -> Iterator[dict[str, Any]]:
    """One program's runs, with and without the host's launches. It is read once, for all the GPUs."""
    asked = parse_as("mlir", Mlir, {"op": "mlir", "gpu": runs["gpu"].iloc[0], "text": path.read_text()})
    try:
        first = analyse(predictor, asked)
    except InputError as error:
        print(path, error, file=sys.stderr)
        first = None
    for name, timed in runs.groupby("gpu"):
        gpu, answers, convolves = resolve_gpu(str(name))[0], {}, False
        if first:
            device = replace(first.device, gpu=gpu)
            analysis = replace(first, device=device, cost=cost_graph(first.traced.graph, device))
            own_ms = ((it.runtime_ms, it.launch.operation) for it in analysis.cost.launches)
            convolves = sum(ms if isinstance(op, Convolution) else -ms for ms, op in own_ms) > 0
        for host in (True, False):
            own = replace(asked, gpu=gpu, workload=replace(asked.workload, host_launches=host))
            refused = dict.fromkeys(("value", "low", "high"), 0.0)
            answers[host] = answer_for(predictor, own, analysis)["runtime_ms"] if first else refused
        for run in timed[["model", "gpu", "lab", "runtime_ms"]].to_dict("records"):
            found = {
                **run,
                "dialect": path.parts[-3],
                "kernels_ms": answers[False]["value"],
                "convolves": convolves,
            }
            yield from ({**found, "host_launches": host, **estimate} for host, estimate in answers.items())


def held_out(data: Path, exports: Path) -> pd.DataFrame:
    bundle = load_bundle(SHIPPED)
    runs = timed_runs([data], Predictor(bundle))
    assert runs is not None
    fitted, _ = comparable(runs[runs["trace"].notna()].reset_index(drop=True))
    timer, part = StepTimer(list(fitted["costed"]), list(fitted["machine"])), PART.read(bundle)
    found: list[dict[str, Any]] = []
    for fold, scored in runs[runs["source"] == COMPILED_PROGRAMS].groupby("fold"):
        weights = timing_weights(fitted, timer, np.asarray(fitted["fold"] != fold))
        without = replace(part, data={**part.data, "timing": weights})
        predictor = Predictor(bundle.with_parts({PART.name: without}))
        for program, own in scored.groupby("model"):
            for path in exports.glob(f"*/{Path(str(program)).with_suffix('.mlir')}"):
                found += predictions(predictor, own, path)
    return pd.DataFrame(found)


def report(rows: pd.DataFrame) -> None:
    rows = rows.assign(
        error=100 * abs(rows["value"] / rows["runtime_ms"] - 1),
        covered=100 * rows["runtime_ms"].between(rows["low"], rows["high"]),
    )
    long = rows[rows["runtime_ms"] > _LONG_CALL_MS]
    groups = pd.concat([rows.assign(calls="all"), long.assign(calls="over 1 ms")])
    table = groups.groupby(["dialect", "host_launches", "calls"]).agg(
        programs=("model", "nunique"),
        runs=("error", "size"),
        median=("error", "median"),
        mean=("error", "mean"),
        coverage=("covered", "mean"),
    )
    print(table.round(1).to_string())
    hosted = rows[rows["host_launches"]]
    print(hosted.groupby("lab")[["error", "covered"]].agg({"error": "median", "covered": "mean"}).round(1))
    busy = hosted[hosted["kernels_ms"] > hosted["value"] * 2 / 3]
    for convolves, own in busy.groupby("convolves"):
        ends = conformal(np.log(own["runtime_ms"] / own["value"]), own["model"])
        print(f"Where {'convolutions' if convolves else 'other kernels'} decide:", np.exp(ends).round(2))


if __name__ == "__main__":
    report(held_out(*map(Path, sys.argv[1:])))
