"""The shell scripts of an export: one launches a pool's replica, and one checks it against the plan."""

import json
import shlex
from collections.abc import Mapping, Sequence

from gpucast_planner.export.kubernetes import PORT
from gpucast_planner.export.servers import Servers

_BENCHMARK_S, _LEAST_PROMPTS = 300, 200
# With the seed of an earlier run, every prompt would be in the cache.
_AT_RUN_TIME = f'--seed="$$" --base-url="${{2:-http://127.0.0.1:{PORT}}}"'
_LAYOUT = ("gpu", "tp", "pp", "dp", "ep")
_SETTINGS = (
    "dtype",
    "kv_dtype",
    "max_batched_tokens",
    "speculative_tokens",
    "balanced_experts",
    "power_limit_w",
)


def launch_script(fleet: Sequence[Servers]) -> str:
    commands = {it.name: f'shift; exec {it.row["command"]} "$@"' for it in fleet if it.words}
    return _script("Starts one replica of a pool.", "[MORE FLAGS]", commands)


def benchmark_script(fleet: Sequence[Servers]) -> str:
    commands = {}
    for servers in fleet:
        if servers.words and servers.pool.phase != "prefill":
            reading = [it for it in fleet if it.group == servers.group and it.pool.phase == "prefill"]
            result = f"{servers.group}.json"
            commands[servers.group] = (
                f"{shlex.join(_benchmark(servers, reading, result))} {_AT_RUN_TIME}\n"
                f"    echo 'To learn from it: gpucast calibrate --from {result} --out calibrated'"
            )
    purpose = "Sends one replica its part of the plan's load, or a split pool's gateway all of it."
    return _script(purpose, "[URL]", commands)


def _script(purpose: str, more: str, commands: Mapping[str, str]) -> str:
    cases = "".join(f"{name})\n    {command}\n    ;;\n" for name, command in commands.items())
    usage = f'*)\n    echo "Usage: sh $0 {"|".join(commands)} {more}" >&2\n    exit 2\n    ;;\n'
    return f'#!/bin/sh\n# {purpose}\nset -e\ncase "$1" in\n{cases}{usage}esac\n'


def _benchmark(servers: Servers, reading: Sequence[Servers], result: str) -> list[str]:
    """vLLM's client, which speaks to every engine. Its metadata is what ``calibrate`` needs."""
    pool, slo = servers.pool, servers.pool.workload.slo
    deployment, requests = pool.option.deployment, pool.own(pool.workload.sample)
    rate_rps = pool.level * pool.share * pool.workload.traffic.rate_rps * requests.samples
    rate_rps /= 1 if reading else pool.replicas
    prompt = round(float(requests.input_tokens.mean()))
    hit_rate = deployment.server.prefix_cache_hit_rate or float(requests.reusable_tokens().mean()) / prompt
    shared = min(round(hit_rate * prompt), prompt - 1)
    row: Mapping[str, object] = servers.row
    metadata = {"engine": row["backend"], **{name: row[name] for name in (*_LAYOUT, *_SETTINGS)}}
    metadata |= {"model": deployment.model.served_as}
    metadata |= {"max_batch": pool.option.max_batch, "prefix_cache_hit_rate": round(shared / prompt, 3)}
    for prefill in reading:
        layout: Mapping[str, object] = prefill.row
        names = (*_LAYOUT, "replicas")
        metadata |= {"replicas": row["replicas"], "prefill": json.dumps({it: layout[it] for it in names})}
    limits = [f"{name}:{ms:g}" for name, ms in (("ttft", slo.ttft_ms), ("tpot", slo.tpot_ms)) if ms]
    generating = ["--backend=openai", f"--random-output-len={round(float(requests.output_tokens.mean()))}"]
    generating += ["--ignore-eos", "--metric-percentiles=50,95,99", *["--goodput"] * bool(limits), *limits]
    embedding = ["--backend=openai-embeddings", "--endpoint=/v1/embeddings"]
    return [
        *("vllm", "bench", "serve", f"--model={servers.engine.served_name(deployment.setup)}"),
        *("--dataset-name=random", f"--random-input-len={prompt - shared}", f"--random-prefix-len={shared}"),
        *(generating if deployment.model.generates else embedding),
        f"--request-rate={rate_rps:.4g}",
        f"--num-prompts={max(round(rate_rps * _BENCHMARK_S), _LEAST_PROMPTS)}",
        *("--save-result", f"--result-filename={result}", "--metadata"),
        *(f"{name}={it}" for name, it in metadata.items() if it),
    ]
