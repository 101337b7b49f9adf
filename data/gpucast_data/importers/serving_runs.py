"""Public measurements of whole served models, as queries with their readings."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from gpucast_data.importers.serving_labs import lab_runs
from gpucast_data.importers.serving_rows import (
    LeftOut,
    PublicRun,
    SetAside,
    as_scripted,
    closed_loop,
    server_query,
    table_rows,
    timings,
)
from gpucast_data.importers.serving_wide import wide_runs
from gpucast_data.importers.source import Columns
from gpucast_data.io.formatting import GIB
from gpucast_data.stores.runs import Run

# "Thousands of requests queued at once."
_SATURATING_CLIENTS = 4096
# ML.ENERGY gives no input lengths. These are rough means for its text tasks.
_TASK_INPUT_TOKENS = {"gpqa": 256, "lm-arena-chat": 512, "sourcegraph-fim": 2048}
_STEADY_STATE_REQUESTS = 1000
_EARLY_ROCM = SetAside("It ran on a port of 2024, whose steps take 9 ms whatever the tp.", is_faulty=True)
_STALLED = SetAside("Its sweep ran under half as fast as the same model's on another task.", is_faulty=True)
_NAMED_DTYPES = {"w4a16": "int4", "w8a8": "int8", "fp8-dynamic": "fp8"}


def load_serving_runs(paths: Sequence[Path]) -> list[PublicRun]:
    """Latency and throughput."""
    return [row for row in serving_rows(paths) if isinstance(row, PublicRun)]


def serving_rows(paths: Sequence[Path]) -> Iterator[PublicRun | LeftOut]:
    """What becomes of each row of the tables of latency and throughput."""
    yield from map(_nvidia_run, table_rows(paths, "serving", "serving.csv"))
    yield from map(_amd_closed_loop, table_rows(paths, "serving-amd", "inferencemax.csv"))
    yield from map(_amd_batch, table_rows(paths, "serving-amd", "argonne.csv"))
    seen = set()
    for row in chain(lab_runs(paths), wide_runs(paths)):
        if isinstance(row, PublicRun):
            key = (repr(row.run.query), *(f"{value:.5g}" for value in row.run.readings.values()))
            yield LeftOut(row.source, "It repeats another row.") if key in seen else row
            seen.add(key)
        else:
            yield row


def _nvidia_run(row: Columns) -> PublicRun:
    query = server_query(row["model"], row["gpu"], row["framework"])
    query |= {name: row.get(name) for name in ("dtype", "kv_dtype", "tp", "pp", "ep")}
    query |= closed_loop({**row, "concurrency": _SATURATING_CLIENTS} if row["mode"] == "saturated" else row)
    query |= {
        "batching": "static" if row["mode"] == "static_batch" else "continuous",
        "equal_lengths": row["source"] == "aiconfigurator",
    }
    return PublicRun(row["source"], Run(as_scripted(row["source"], query), timings(row)))


def _amd_closed_loop(row: Columns) -> PublicRun:
    query = server_query(row["base"], row["gpu"], row["framework"]) | closed_loop(row)
    # AMD's own 4-bit checkpoints have 4-bit activations too.
    four_bit = "mxfp4_fp4" if row["model"].startswith("amd/") else "mxfp4"
    query |= {"tp": row["tp"], "dtype": four_bit if row["dtype"] == "fp4" else row["dtype"]}
    return PublicRun("inferencemax", Run(as_scripted("inferencemax", query), timings(row)))


def _amd_batch(row: Columns) -> PublicRun:
    length, batch = row["Input Output Length"], row["Batch Size"]
    query = server_query(row["Model"], row["Hardware"]) | {
        "tp": row["Num of Hardware"],
        "batching": "static",
        "concurrency": batch,
        "input_tokens": length,
        "output_tokens": length,
    }
    readings = {"output_tokens_per_s": batch * length / row["Latency"]}
    return PublicRun("llm-inference-bench", Run(query, readings), set_aside=_EARLY_ROCM)


def load_power_runs(paths: Sequence[Path]) -> list[PublicRun]:
    """ML.ENERGY's text tasks, in a steady state. Power is that of one GPU."""
    runs, rows = [], table_rows(paths, "mlenergy", "v3.csv")
    lightest_ms: dict[tuple[object, ...], dict[str, float]] = {}
    for row in sorted(rows, key=lambda row: row["mean_batch"]):
        lightest_ms.setdefault(_server_of(row), {}).setdefault(row["task"], row.get("median_itl_ms", 0))
    for row in rows:
        if row["task"] in _TASK_INPUT_TOKENS:
            ranks = row.get("data_parallel", 1)
            query = server_query(row["model"], row["gpu"]) | {
                "dtype": row["weight_dtype"],
                "tp": row["num_gpus"] // ranks,
                "dp": ranks,
                "ep": row["expert_parallel"],
                "concurrency": round(row["mean_batch"]),
                "max_batch": row.get("max_batch"),
                "input_tokens": _TASK_INPUT_TOKENS[row["task"]],
                "output_tokens": round(row["mean_output_tokens"]),
                "requests_per_client": _STEADY_STATE_REQUESTS,
            }
            by_task = lightest_ms[_server_of(row)]
            stalled = by_task[row["task"]] > 2 * min(by_task.values())
            run = Run(query, {"power_w": row["total_power_w"] / row["num_gpus"]})
            runs.append(PublicRun("mlenergy", run, set_aside=_STALLED if stalled else None))
    return runs


def _server_of(row: Columns) -> tuple[object, ...]:
    shape = server_query(row["model"], row["gpu"])["model"]
    return str(shape), row["gpu"], row["num_gpus"], row["weight_dtype"]


def load_memory_runs(paths: Sequence[Path]) -> list[PublicRun]:
    """vLLM's start-up logs. Each ``_bytes`` reading is of one GPU."""
    runs = []
    for row in table_rows(paths, "llm-d-planner", "vllm_memory.csv"):
        named = (dtype for ending, dtype in _NAMED_DTYPES.items() if row["model"].endswith(ending))
        query = server_query(row["model"], row["gpu"]) | {
            "dtype": next(named, None),
            "kv_dtype": None if row["kv_cache_dtype"] == "auto" else row["kv_cache_dtype"],
            "tp": row["tensor_parallel"],
            "pp": row["pipeline_parallel"],
            "gpu_memory_utilization": row["gpu_memory_utilization"],
            "input_tokens": row["max_model_len"] - 1,
            "output_tokens": 1,
        }
        sizes = ("gpu_total", "weights", "activation", "non_torch")
        readings = {f"{name}_bytes": row[f"{name}_gib"] * GIB for name in sizes}
        readings["reserved_bytes"] = (row["context_gib"] + row["cuda_graph_gib"]) * GIB
        runs.append(
            PublicRun("llm-d-planner", Run(query, readings | {"kv_cache_tokens": row["kv_cache_tokens"]}))
        )
    return runs
