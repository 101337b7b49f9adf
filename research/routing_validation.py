"""The routers against llm-d's measured runs: ``python -m research.routing_validation DATA``."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from gpucast_data.gpus import resolve_gpu
from gpucast_data.readers.traces.prefixes import Prefixes
from gpucast_data.readers.traces.requests import Requests
from gpucast_data.workloads.llm_inference import LlmServer
from gpucast_models.loading import load_predictor
from gpucast_models.predictor import Predictor
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.simulator.replaying import Replay, ReplayOutcome, Servers
from gpucast_models.workloads.llm_serving.simulator.step_table import StepTable

# For each workload: its replicas, the H100s of each, and the tokens that each one's cache held.
FLEETS = {37: (4, 4, 461_376), 73: (8, 2, 307_328)}
# llm-d's routers that guess what is cached have no counterpart here.
ROUTERS = {
    "precise-scheduling": "prefix_aware",
    "load-scheduling": "least_loaded",
    "random-scheduling": "round_robin",
}
BROKEN_TTFT_S = 5
# A stage starts when the last has ended, with the caches as that left them.
_STAGE_GAP_S = 10_000


def stages(data: Path, predictor: Predictor, seed: int = 0) -> pd.DataFrame:
    """Each measured stage's mean TTFT, beside the replayed one."""
    folder, rows = data / "serving-wide", []
    for workload, (replicas, tp, cache_tokens) in FLEETS.items():
        config = yaml.safe_load((folder / f"workload-{workload}.yaml").read_text())
        requests = _requests(config, np.random.default_rng(seed))
        stage = requests.arrival_s // _STAGE_GAP_S
        for router in ROUTERS.values():
            server = {"model": config["server"]["model_name"], "tp": tp, "router": router}
            steps = StepTable(_deployment(predictor, server, cache_tokens))
            replay = Replay(Servers(steps, replicas), requests)
            replay.simulation.run()
            ttft_s = replay.outcome(ReplayOutcome).ttft_ms / 1000
            # The first stage only warms the caches.
            for at, load in list(enumerate(config["load"]["stages"]))[1:]:
                rows.append((workload, router, load["rate"], ttft_s[stage == at].mean()))
    measured = pd.read_csv(folder / "prefix_routing.csv")
    measured = measured.assign(router=measured["Experiment"].map(ROUTERS), measured=measured["TTFT mean (s)"])
    keys = ["workload", "router", "rate_per_s"]
    return pd.DataFrame(rows, columns=[*keys, "replayed"]).merge(measured[[*keys, "measured"]])


def breakdown_rps(found: pd.DataFrame) -> pd.DataFrame:
    """The rate at which mean TTFT passes BROKEN_TTFT_S, between two stages. Infinite if it never does."""

    def crossing(ttft_s: "pd.Series[float]") -> float:
        return float(np.interp(BROKEN_TTFT_S, ttft_s.cummax(), ttft_s.index, right=np.inf))

    by_rate = found.set_index("rate_per_s")
    return by_rate.groupby(["workload", "router"])[["measured", "replayed"]].agg(crossing)


def _requests(config: dict[str, Any], random: np.random.Generator) -> Requests:
    """As inference-perf sends them: each stage goes round the same shuffled prompts, from the first."""
    shape, times_s, prompts = config["data"]["shared_prefix"], [], []
    groups, system = shape["num_groups"], shape["system_prompt_len"]
    count, tokens = groups * shape["num_prompts_per_group"], system + shape["question_len"]
    order = random.permutation(count)
    for at, load in enumerate(config["load"]["stages"]):
        sent = load["rate"] * load["duration"]
        times_s.append(at * _STAGE_GAP_S + np.sort(random.uniform(0, load["duration"], sent)))
        prompts.append(np.resize(order, sent))
    leaves = groups + np.concatenate(prompts)
    parents = np.append(np.full(groups, -1), np.arange(count) % groups)
    prefixes = Prefixes(leaves, parents, np.where(parents < 0, system, tokens))
    lengths = np.full_like(leaves, tokens), np.full_like(leaves, shape["output_len"])
    return Requests(np.concatenate(times_s), *lengths, prefixes)


def _deployment(predictor: Predictor, server: dict[str, Any], cache_tokens: int) -> Deployment:
    """With the share of memory that gives the cache its measured size."""
    gpu, share = resolve_gpu("h100-sxm")[0], 0.9
    memory = Deployment(predictor, gpu, LlmServer(**server, gpu_memory_utilization=share)).memory
    share += (cache_tokens * memory.token_bytes - memory.cache) / memory.room.total
    return Deployment(predictor, gpu, LlmServer(**server, gpu_memory_utilization=share))


if __name__ == "__main__":
    found = stages(Path(sys.argv[1]), load_predictor(None))
    print(
        found.pivot_table(["measured", "replayed"], ["workload", "rate_per_s"], "router").round(2).to_string()
    )
    print(breakdown_rps(found).round(1).to_string())
    errors = (found["replayed"] / found["measured"] - 1).abs()
    print(errors.groupby(found["router"]).agg(["count", "median", "mean"]).round(3).to_string())
