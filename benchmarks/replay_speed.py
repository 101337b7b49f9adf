"""Replay's speed beside AISimulate's, and how it grows with the trace. Times are of the CPU."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpucast_data.gpus import resolve_gpu
from gpucast_data.readers.traces.reading import read_trace
from gpucast_data.workloads.llm_inference import LlmServer
from gpucast_models.loading import load_predictor
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.simulator.replaying import Replay, ReplayOutcome, Servers
from gpucast_models.workloads.llm_serving.simulator.step_table import StepTable
from gpucast_planner.spec.traffic import TraceTraffic

MODEL, REPLICAS, BLOCK_TOKENS, LONGEST = "Qwen/Qwen3-32B-FP8", 4, 512, 32_768
# The peer's time for so few requests is taken as that of its start, and left out.
FEW = 50


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="Azure's one-hour conversation trace, or Mooncake's")
    parser.add_argument("--peer", required=True, help="the program aisimulate, version 0.13")
    parser.add_argument("--most", type=int, default=1_000_000, help="the requests of the longest replay")
    options = parser.parse_args()
    steps = StepTable(Deployment(load_predictor(None), resolve_gpu("h200-sxm")[0], LlmServer(model=MODEL)))
    recorded = read_trace(options.trace).requests
    recorded = recorded.take(recorded.input_tokens + recorded.output_tokens <= LONGEST)
    with tempfile.TemporaryDirectory() as folder:
        few, whole = (Path(folder, name) for name in ("few.jsonl", "whole.jsonl"))
        lines = [*mooncake_lines(recorded)]
        few.write_text("".join(lines[:FEW]))
        whole.write_text("".join(lines))
        peer_rps = (len(lines) - FEW) / (peer_s(options.peer, whole) - peer_s(options.peer, few))
        read_trace(few)
        start_s = time.process_time()
        replay_s(steps, REPLICAS, read_trace(whole).requests)
        own_rps = len(lines) / (time.process_time() - start_s)
    print(f"read and replayed, requests a second: {own_rps:,.0f}, and AISimulate {peer_rps:,.0f}")
    each_us = {}
    for count in (options.most // 10, options.most):
        scale = count / len(recorded)
        copy, request = np.divmod(np.arange(count), len(recorded))
        arrival_s = recorded.arrival_s[request] + copy * recorded.arrival_s[-1]
        for way, replicas, requests in (
            ("longer", REPLICAS, replace(recorded.take(request), arrival_s=arrival_s)),
            ("denser", round(REPLICAS * scale), TraceTraffic(recorded).requests(scale)),
        ):
            took_us = 1e6 * replay_s(steps, replicas, requests) / len(requests)
            each_us.setdefault(way, []).append(took_us)
            print(f"{len(requests):,} requests on {replicas} replicas: {took_us:.1f} µs each")
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    targets = {
        f"{own_rps / peer_rps:.1f} times as fast (20)": own_rps >= 20 * peer_rps,
        **{
            f"linear in a {way} trace, within a half": big <= 1.5 * small
            for way, (small, big) in each_us.items()
        },
        f"{peak_mb:.0f} MB (under 1 GB)": peak_mb < 1000,
    }
    for target, met in targets.items():
        print(f"{target}: {'met' if met else 'MISSED'}")
    sys.exit(not all(targets.values()))


def mooncake_lines(requests):
    """Both sides read this form. A block's id is its place, and its node or else its request."""
    prefixes, ids = requests.prefixes, {}
    columns = (requests.arrival_s, requests.input_tokens, requests.output_tokens)
    for number, (at_s, inputs, outputs) in enumerate(zip(*(it.tolist() for it in columns), strict=True)):
        owners, node = (
            np.full(-(-inputs // BLOCK_TOKENS), ~number),
            prefixes.leaves[number] if prefixes else -1,
        )
        while node >= 0:
            owners[: -(-prefixes.end_tokens[node] // BLOCK_TOKENS)], node = node, prefixes.parents[node]
        hash_ids = [ids.setdefault(block, len(ids)) for block in enumerate(owners.tolist())]
        lengths = {"input_length": inputs, "output_length": outputs}
        yield json.dumps({"timestamp": round(1000 * at_s), **lengths, "hash_ids": hash_ids}) + "\n"


def peer_s(program, trace):
    workers = {"aggregated": {"parallelism": {"replicas": REPLICAS}}}
    config = {
        "traffic": {"source": {"type": "trace", "paths": [str(trace)]}, "load": {"type": "trace_timestamps"}},
        "engine": {
            "mode": "aggregated",
            "model": MODEL,
            "hardware": "h200_sxm",
            "backend": "vllm",
            "workers": workers,
        },
    }
    (path := trace.with_suffix(".yaml")).write_text(json.dumps(config))
    before = os.times()
    command = [program, "predict", "--config", path, "--output-dir", trace.with_suffix("")]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def replay_s(steps, replicas, requests):
    start_s = time.process_time()
    replay = Replay(Servers(steps, replicas), requests)
    replay.simulation.run()
    outcome = replay.outcome(ReplayOutcome)
    np.percentile([outcome.ttft_ms, outcome.tpot_ms], (50, 95, 99), axis=1)
    return time.process_time() - start_s


if __name__ == "__main__":
    main()
