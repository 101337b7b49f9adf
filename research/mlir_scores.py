"""Score MLIR predictions against KernelBench's compiled timings, whose compiler was Inductor.

Run ``python -m research.mlir_scores DATA EXPORTS``, after ``traces/export_mlir.py`` has filled EXPORTS. Each
program is predicted with factors that were fitted without it. One that is refused counts as wrong.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from gpucast_data.schema.errors import InputError
from gpucast_models.bundle.storage import SHIPPED, load_bundle
from gpucast_models.ops.part import PART
from gpucast_models.predictor import Predictor
from gpucast_models.workloads.torch.fit_timing import timing_weights
from gpucast_models.workloads.torch.runs import COMPILED_PROGRAMS, comparable, timed_runs
from gpucast_models.workloads.torch.timing import StepTimer

_QUERIES = {"host launches": {"host_launches": True}, "kernels alone": {}}
_LONG_CALL_MS = 1


def predictions(predictor: Predictor, runs: pd.DataFrame, exports: Path) -> pd.DataFrame:
    """A row for each run of a program that could be exported, in each dialect and for each query."""
    rows = []
    for program, own in runs.groupby("model"):
        for path in sorted(exports.glob(f"*/{Path(str(program)).with_suffix('.mlir')}")):
            for gpu, timed in own.groupby("gpu"):
                for name, fields in _QUERIES.items():
                    try:
                        query = {"op": "mlir", "gpu": gpu, "text": path.read_text(), **fields}
                        estimate = predictor.predict(query)["runtime_ms"]
                    except InputError:
                        estimate = {"value": 0, "low": 0, "high": 0}
                    found = {"dialect": path.parts[-3], "query": name, "program": program, "gpu": gpu}
                    rows += [{**found, **estimate, "measured": it} for it in timed["runtime_ms"]]
    return pd.DataFrame(rows)


def summary(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.assign(
        error=100 * abs(rows["value"] / rows["measured"] - 1),
        covered=100 * rows["measured"].between(rows["low"], rows["high"]),
    )
    long = rows[rows["measured"] > _LONG_CALL_MS]
    groups = pd.concat([rows.assign(calls="all"), long.assign(calls="over 1 ms")])
    return groups.groupby(["dialect", "query", "calls"]).agg(
        programs=("program", "nunique"),
        runs=("error", "size"),
        median=("error", "median"),
        mean=("error", "mean"),
        coverage=("covered", "mean"),
    )


def main(data: Path, exports: Path) -> None:
    bundle = load_bundle(SHIPPED)
    runs = timed_runs([data], Predictor(bundle))
    assert runs is not None
    fitted, _ = comparable(runs[runs["trace"].notna()].reset_index(drop=True))
    timer, part = StepTimer(list(fitted["costed"]), list(fitted["machine"])), PART.read(bundle)
    found = []
    for fold, scored in runs[runs["source"] == COMPILED_PROGRAMS].groupby("fold"):
        weights = timing_weights(fitted, timer, np.asarray(fitted["fold"] != fold))
        without = bundle.with_parts({PART.name: replace(part, data={**part.data, "timing": weights})})
        found.append(predictions(Predictor(without), scored, exports))
    print(summary(pd.concat(found)).round(1).to_string())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
