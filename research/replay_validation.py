"""The simulator against measured closed-loop runs: ``python -m research.replay_validation DATA [RUNS]``."""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from gpucast_data.importers.serving_runs import load_serving_runs
from gpucast_data.schema.errors import InputError
from gpucast_models.loading import load_predictor
from gpucast_models.predictor import Predictor
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.serving import Screen
from gpucast_models.workloads.llm_serving.simulated import SimulatedLoad
from gpucast_models.workloads.llm_serving.spec import LLM_INFERENCE


def closed_loop_errors(paths: Sequence[Path], predictor: Predictor, runs: int | None = None) -> pd.DataFrame:
    """The relative error of each reading, for a seeded sample of the continuous runs that report a TPOT."""
    measured = [
        one
        for one in load_serving_runs(paths)
        if one.run.query.get("batching") != "static" and "tpot_ms" in one.run.readings
    ]
    rows = []
    for at in sorted(np.random.default_rng(0).permutation(len(measured))[:runs]):
        source, run = measured[at].source, measured[at].run
        try:
            asked = LLM_INFERENCE.parse(run.query)
            query, deployment = asked.workload, Deployment(predictor, asked.gpu, asked.workload, ran=True)
            replayed = vars(SimulatedLoad(deployment, query, Screen.of(deployment, query).timed).run())
        except InputError:
            replayed = dict.fromkeys(run.readings, 0)
        errors = {name: abs(replayed[name] / value - 1) for name, value in run.readings.items() if value}
        rows.append({"source": source} | errors)
    return pd.DataFrame(rows)


if __name__ == "__main__":
    errors = closed_loop_errors([Path(sys.argv[1])], load_predictor(None), *map(int, sys.argv[2:]))
    everything = pd.concat([errors, errors.assign(source="all")])
    print(everything.groupby("source").agg(["count", "median", "mean"]).round(3).to_string())
