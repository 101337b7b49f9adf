"""The simulator against measured closed-loop runs: ``python -m research.replay_validation DATA``."""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from gpucast_data.importers.serving_runs import load_serving_runs
from gpucast_data.readers.traces.requests import Requests
from gpucast_data.schema.errors import InputError
from gpucast_models.loading import load_predictor
from gpucast_models.predictor import Predictor
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.simulator.replaying import (
    ClosedLoop,
    Replay,
    ReplayOutcome,
    Servers,
)
from gpucast_models.workloads.llm_serving.simulator.step_table import StepTable
from gpucast_models.workloads.llm_serving.spec import LLM_INFERENCE

# Benchmarks that vary their lengths draw them from this share of the stated ones up to all.
_SHORTEST_SHARE = 0.8


def closed_loop(deployment: Deployment, clients: int, requests: Requests) -> ReplayOutcome:
    replay = Replay(Servers(StepTable(deployment)), requests, loop=ClosedLoop(clients))
    replay.simulation.run()
    return replay.outcome(ReplayOutcome)


def closed_loop_errors(paths: Sequence[Path], predictor: Predictor, runs: int | None = None) -> pd.DataFrame:
    """The relative error of each reading, for a seeded sample of the continuous runs that report a TPOT."""
    measured = [
        one
        for one in load_serving_runs(paths)
        if one.run.query["batching"] == "continuous" and "tpot_ms" in one.run.readings
    ]
    random = np.random.default_rng(0)
    rows = []
    for at in sorted(random.permutation(len(measured))[:runs]):
        source, run = measured[at]
        try:
            asked = LLM_INFERENCE.parse(run.query)
            query, deployment = asked.workload, Deployment(predictor, asked.gpu, asked.workload, ran=True)
        except InputError:
            continue
        if not deployment.max_concurrency(query.input_tokens + query.output_tokens):
            continue
        count = round(query.concurrency * (query.requests_per_client or 10))
        spread = 0 if query.equal_lengths else (1 - _SHORTEST_SHARE) / 2
        inputs, outputs = (
            np.ceil(tokens * random.uniform(1 - spread, 1 + spread, count)).astype(int)
            for tokens in (query.input_tokens, query.output_tokens)
        )
        served = closed_loop(deployment, query.concurrency, Requests(np.zeros(count), inputs, outputs))
        replayed = {
            "ttft_ms": served.ttft_ms.mean(),
            "tpot_ms": served.tpot_ms.mean(),
            "output_tokens_per_s": outputs.sum() / served.finish_s.max(),
        }
        rows.append(
            {"source": source}
            | {name: abs(replayed[name] / value - 1) for name, value in run.readings.items() if value}
        )
    return pd.DataFrame(rows)


if __name__ == "__main__":
    errors = closed_loop_errors([Path(sys.argv[1])], load_predictor(None))
    everything = pd.concat([errors, errors.assign(source="all")])
    print(everything.groupby("source").agg(["count", "median", "mean"]).round(3).to_string())
