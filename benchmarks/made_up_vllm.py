"""Writes the made-up vLLM metrics of ``examples/``. Our simulator serves the requests, with slowed steps."""

import gzip
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gpucast_data.gpus import resolve_gpu
from gpucast_data.workloads.llm_inference import LlmServer, TrafficShape
from gpucast_models.loading import load_predictor
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.simulator.drawn_traffic import conversations
from gpucast_models.workloads.llm_serving.simulator.replaying import Replay, Servers
from gpucast_models.workloads.llm_serving.simulator.step_table import StepTable
from gpucast_planner.simulation.replay import Served

MARK = "# Made up by benchmarks/made_up_vllm.py. No real server ran this.\n"
MODEL, START_S, SCRAPE_S, STAGE_S = "meta-llama/Llama-3.1-8B-Instruct", 1_795_424_400, 30, 300
TOKEN_BOUNDS = [*(step * 10**power for power in range(5) for step in (1, 2, 5)), np.inf]
TTFT_BOUNDS = [0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, np.inf]
TPOT_BOUNDS = [0.01, 0.025, 0.05, 0.075, 0.1, 0.2, np.inf]


def deployment_on(gpu: str = "h100-sxm", **settings: Any) -> Deployment:
    server = LlmServer(**{"model": MODEL, "prefix_cache_hit_rate": 0.3} | settings)
    return Deployment(load_predictor(None), resolve_gpu(gpu)[0], server)


def served_requests(
    deployment: Deployment, rates_rps: Sequence[float], slowdown: float, seed: int = 0
) -> pd.DataFrame:
    """One server's, with 1,500 tokens in and 250 out. Each rate lasts for a stage."""
    random = np.random.default_rng(seed)
    stages = [at + np.sort(random.random(round(rps * STAGE_S))) for at, rps in enumerate(rates_rps)]
    arrival_s = STAGE_S * np.concatenate(stages)
    drawn = conversations(TrafficShape(length_cv=0.7), 1500, 250, len(arrival_s), seed=seed)
    replay = Replay(Servers(StepTable(deployment), 1, slowdown), replace(drawn, arrival_s=arrival_s))
    replay.simulation.run()
    served = replay.outcome(Served)
    times = {"arrival_s": arrival_s, "first_s": served.first_token_s, "end_s": served.finish_s}
    tokens = {"inputs": drawn.input_tokens, "outputs": drawn.output_tokens, "hits": served.hit_tokens}
    return pd.DataFrame(times | tokens)


def metrics_text(requests: pd.DataFrame, labels: str, cache_tokens: int | None, name: str = MODEL) -> str:
    """A page for each scrape. ``labels`` are Prometheus's, such as ``instance="a"``."""
    times_s = np.arange(0, requests.arrival_s.max() + SCRAPE_S, SCRAPE_S)
    ttft_s, decode_s = requests.first_s - requests.arrival_s, requests.end_s - requests.first_s

    def total(counted_s: Any, values: Any = 1) -> Any:
        return np.array([((counted_s <= time_s) * values).sum() for time_s in times_s])

    def histogram(stem: str, counted_s: Any, values: Any, bounds: Sequence[float]) -> Iterator[Any]:
        yield f"{stem}_count{{", total(counted_s)
        yield f"{stem}_sum{{", total(counted_s, values)
        for bound in bounds:
            yield (
                f'{stem}_bucket{{le="{bound:.6g}",'.replace("inf", "+Inf"),
                total(counted_s, values <= bound),
            )

    tpot_s = decode_s / np.maximum(requests.outputs - 1, 1)
    series = [
        *histogram("request_prompt_tokens", requests.end_s, requests.inputs, TOKEN_BOUNDS),
        *histogram("request_generation_tokens", requests.end_s, requests.outputs, TOKEN_BOUNDS),
        *histogram("time_to_first_token_seconds", requests.first_s, ttft_s, TTFT_BOUNDS),
        *histogram("request_time_per_output_token_seconds", requests.end_s, tpot_s, TPOT_BOUNDS),
        ("inter_token_latency_seconds_sum{", total(requests.end_s, decode_s)),
        ("generation_tokens_total{", total(requests.first_s) + total(requests.end_s, requests.outputs - 1)),
        ("prefix_cache_queries_total{", total(requests.first_s, requests.inputs)),
        ("prefix_cache_hits_total{", total(requests.first_s, requests.hits)),
        ("num_requests_running{", total(requests.arrival_s) - total(requests.end_s)),
    ]
    if cache_tokens:
        config = f'block_size="16",cache_dtype="auto",num_gpu_blocks="{cache_tokens // 16}",'
        series.append((f"cache_config_info{{{config}", np.ones(len(times_s))))
    return "".join(
        f'vllm:{start}engine="0",model_name="{name}",{labels}}} {values[at]:.9g} {START_S + time_s:.0f}000\n'
        for at, time_s in enumerate(times_s)
        for start, values in series
    )


if __name__ == "__main__":
    made_up = deployment_on()
    pages = (
        metrics_text(
            served_requests(made_up, (1, 3, 6, 4), 1.1, seed),
            f'instance="made-up-{seed}:8000"',
            made_up.memory.cache_tokens(1),
        )
        for seed in range(4)
    )
    path = Path(__file__).parents[1] / "examples" / "made-up-vllm.prom.gz"
    path.write_bytes(gzip.compress((MARK + "".join(pages)).encode(), mtime=0))
