"""What the tables of served models have in common: their models' names and their engines' settings."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from gpucast_data.engines import PROFILES
from gpucast_data.gpus import resolve_gpu
from gpucast_data.importers.source import Columns, csv_files, gpu_name
from gpucast_data.stores.runs import Run

SHARED_LABS = {
    "inferencemax": "semianalysis",
    "inferencex": "semianalysis",
    "aiconfigurator": "nvidia",
    "tensorrt-llm": "nvidia",
}
"""Each other source has a lab to itself."""
BENCHMARK_ROUNDS = 10
"""The requests that each of InferenceMAX's clients sends. It is assumed where a table does not say."""
_TIMINGS = ("ttft_ms", "tpot_ms", "output_tokens_per_s")
# Most tables do not record an engine's limits, so a run of vLLM has those that its releases of the day had.
_VLLM_SHARE, _VLLM_MOST_STEP_TOKENS = 0.9, 8192
# What SemiAnalysis's launch scripts set and its tables leave out, by "source model gpu engine".
_SCRIPTED: dict[str, dict[str, object]] = {
    r"MiniMax.* h200": {"gpu_memory_utilization": 0.95},
    r"MiniMax.* b[23]00": {"kv_dtype": "fp8"},
    r"inferencex .*gpt-oss.* b200": {"kv_dtype": "fp8"},
    r"inferencex .*gpt-oss.* trtllm": {"max_batched_tokens": 20_000},
    r"DeepSeek.* (g?b[23]00|\S+ trtllm)": {"kv_dtype": "fp8"},
    r"Llama.* mi3": {"kv_dtype": "fp8", "gpu_memory_utilization": 0.94, "max_batched_tokens": 131_072},
}

_GLM_AIR = {
    "model_type": "glm4_moe",
    "hidden_size": 4096,
    "num_hidden_layers": 46,
    "vocab_size": 151552,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "intermediate_size": 10944,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "first_k_dense_replace": 1,
}
_GLM = _GLM_AIR | {
    "hidden_size": 5120,
    "num_hidden_layers": 92,
    "intermediate_size": 12288,
    "n_routed_experts": 160,
    "moe_intermediate_size": 1536,
    "first_k_dense_replace": 3,
}
_QWEN_NEXT = {
    "model_type": "qwen3_next",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "vocab_size": 151936,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
}
# By how a checkpoint's name starts: the built-in model with its shapes, or else those shapes.
_TWINS: dict[str, object] = {
    "Qwen3-235B-A22B-": "Qwen/Qwen3-235B-A22B",
    "Qwen3-30B-A3B-": "Qwen/Qwen3-30B-A3B",
    "Qwen3-14B-": "Qwen/Qwen3-14B",
    "Qwen3-32B-": "Qwen/Qwen3-32B",
    "Qwen3-8B-": "Qwen/Qwen3-8B",
    "Qwen3-Coder-30B-A3B-": "Qwen/Qwen3-30B-A3B",
    "Qwen3-Coder-480B-A35B-": "Qwen/Qwen3-Coder-480B-A35B-Instruct",
    "Qwen3-Coder-Next": _QWEN_NEXT,
    "Qwen3.5-122B-A10B-": "Qwen/Qwen3.5-122B-A10B",
    "Qwen3.6-27B-": "Qwen/Qwen3.5-27B",
    "Qwen3.6-35B-A3B": "Qwen/Qwen3.5-35B-A3B",
    "DeepSeek-R1": "deepseek-ai/DeepSeek-V3",
    "DeepSeek-v3.2": "deepseek-ai/DeepSeek-V3.2",
    "DeepSeek-V2-Lite-": "deepseek-ai/DeepSeek-V2-Lite",
    "GLM-4.5-Air": _GLM_AIR,
    "GLM-4.6": _GLM,
    "Llama-3.1-405B-": "meta-llama/Llama-3.1-405B",
    "Llama-3.1-70B": "meta-llama/Llama-3.1-70B",
    "Llama-3.3-70B-": "meta-llama/Llama-3.1-70B",
    "Llama-4-Maverick-": "meta-llama/Llama-4-Maverick-17B-128E-Instruct",
    "Meta-Llama-3.1-8B-": "meta-llama/Llama-3.1-8B",
    "Qwen2.5-7B-": "Qwen/Qwen2.5-7B-Instruct",
    "CodeLlama-7b-": "meta-llama/Llama-2-7b-hf",
    "gemma-2-9b-": "google/gemma-2-9b",
    "Mixtral-8x7B-": "mistralai/Mixtral-8x7B-v0.1",
    "Kimi-Dev-72B": "Qwen/Qwen2-72B",
}


class SetAside(NamedTuple):
    """Why nothing is learned from a run, ``but`` for some of its readings. It is still scored."""

    why: str
    but: tuple[str, ...] = ()
    is_faulty: bool = False
    """It shows a fault that users will not meet, so it is scored apart and sets no interval."""


class PublicRun(NamedTuple):
    source: str
    run: Run
    rule: str = ""
    """How the row was read otherwise than it stands."""
    set_aside: SetAside | None = None


class LeftOut(NamedTuple):
    """A row that no query can state."""

    source: str
    rule: str


def table_rows(paths: Sequence[Path], folder: str, name: str) -> list[Columns]:
    """The rows of the first such table under ``paths``, without their empty cells."""
    roots = (root for path in paths for root in (path / folder, path) if root.name == folder)
    files = [file for root in roots for file in csv_files(root, name)]
    records = pd.read_csv(files[0]).to_dict("records") if files else []
    return [{str(key): value for key, value in record.items() if pd.notna(value)} for record in records]


def server_query(checkpoint: str, gpu: str, backend: str = "vllm") -> dict[str, object]:
    name, gpu = checkpoint.rpartition("/")[2], gpu_name(gpu)
    model = next((twin for start, twin in _TWINS.items() if name.startswith(start)), checkpoint)
    query = {"op": "llm_inference", "model": model, "gpu": gpu, "backend": backend}
    if backend != "vllm":
        return query
    tokens = min(PROFILES[backend].default_limits(resolve_gpu(gpu)[0]).tokens, _VLLM_MOST_STEP_TOKENS)
    return query | {"gpu_memory_utilization": _VLLM_SHARE, "max_batched_tokens": tokens}


def as_scripted(source: str, query: dict[str, object]) -> dict[str, object]:
    words = f"{source} {query['model']} {query['gpu']} {query['backend']}"
    for pattern, settings in _SCRIPTED.items() if SHARED_LABS.get(source) == "semianalysis" else ():
        if re.search(pattern, words):
            query = query | settings
    return query


def closed_loop(row: Columns, rounds: float = BENCHMARK_ROUNDS) -> dict[str, object]:
    lengths = {name: round(row[name]) for name in ("input_tokens", "output_tokens", "concurrency")}
    return {**lengths, "requests_per_client": rounds}


def timings(row: Mapping[str, float]) -> dict[str, float]:
    return {name: row[name] for name in _TIMINGS if name in row}
