"""CloudRift's and GPUStack's runs, whose servers are described by the commands that started them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpucast_data.importers.serving_rows import (
    BENCHMARK_ROUNDS,
    LeftOut,
    PublicRun,
    SetAside,
    closed_loop,
    server_query,
    table_rows,
    timings,
)
from gpucast_data.importers.source import Columns
from gpucast_data.stores.runs import Run

_FLAGS = {
    "tp": r"-tp|--tp|--tp[-_]size|--tensor-parallel-size",
    "pp": r"-pp|--pp[-_]size|--pipeline-parallel-size",
    "dp": r"--dp|--dp-size",
    "ep": r"--ep[-_]size",
    "max_batched_tokens": r"--max-num-batched-tokens|--max_num_tokens",
    "gpu_memory_utilization": r"--gpu-memory-utilization|--mem-fraction-static",
}
_ENGINES = {"sglang": "sglang", "trtllm-serve": "trtllm", "vllm serve": "vllm"}
_CHECKPOINT = re.compile(r"(?:serve|--model|--model-path) +(\S+)")
# By a checkpoint's name. Qwen's FP8 has a scale for each block of weights.
_DTYPES = {r"AWQ": "int4", r"^Qwen/.*FP8": "fp8_block", r"FP8": "fp8", r"MXFP4": "mxfp4"}
# ShareGPT's lengths deviate by about as much as their mean.
_SHAREGPT = {"length_cv": 1.0}
_UNEQUAL = SetAside("Its lengths are ShareGPT's, which are very unequal, and only their means are given.")
_SHORT = SetAside("It is so short that a cold start sets its TTFT and throughput.", but=("tpot_ms",))
_UNEVEN = SetAside("Its requests queued though the replicas had room, so its router dealt them unevenly.")
_WITHOUT_GRAPHS = re.compile(r"--enforce-eager|--disable-cuda-graph")


def lab_runs(paths: Sequence[Path]) -> Iterator[PublicRun | LeftOut]:
    yield from map(_cloudrift, table_rows(paths, "serving-labs", "cloudrift.csv"))
    yield from map(_gpustack, table_rows(paths, "serving-labs", "gpustack.csv"))


def _cloudrift(row: Columns) -> PublicRun | LeftOut:
    command = row.get("server_args", "")
    if _WITHOUT_GRAPHS.search(command):
        return LeftOut("cloudrift", "It ran without CUDA graphs.")
    query = _server(row["model"], row["gpu_raw"], row["framework"], f"{command} --tp {row['tp']}")
    query |= {name: int(row[name]) for name in ("replicas", "pp") if name in row}
    query |= {"max_batch": row.get("max_num_seqs"), "kv_dtype": row.get("kv_dtype"), "equal_lengths": True}
    aside = _SHORT if row["requests"] < BENCHMARK_ROUNDS * row["concurrency"] else None
    if min(row.get("replicas", 1), row["concurrency"]) > 1:
        aside = _UNEVEN
    return PublicRun("cloudrift", Run(query | _load(row), timings(row)), set_aside=aside)


def _gpustack(row: Columns) -> PublicRun | LeftOut:
    if not (command := row.get("server_command")):
        return LeftOut("gpustack", "It does not give its server's command.")
    if row["speculative"]:
        return LeftOut("gpustack", "It speculates, and does not say how many drafts were kept.")
    checkpoint = _CHECKPOINT.findall(command)[0]
    if not checkpoint.rpartition("/")[2].lower().startswith(row["page"].split("/")[0].removesuffix("x")):
        return LeftOut("gpustack", "Its command names another model than its page does.")
    backend = next(name for word, name in _ENGINES.items() if word in command)
    query = _server(checkpoint, row["gpu"], backend, command)
    return PublicRun("gpustack", Run(query | _load(row) | _SHAREGPT, timings(row)), set_aside=_UNEQUAL)


def _server(checkpoint: str, gpu: str, backend: str, command: str) -> dict[str, object]:
    found = {name: re.findall(rf"(?:^|\s)(?:{flag})[ =]([\d.]+)", command) for name, flag in _FLAGS.items()}
    given = {name: float(values[0]) for name, values in found.items() if values}
    stage_gpus = given.get("tp", 1)
    # SGLang's tp counts all the GPUs of a stage.
    given["tp"] = stage_gpus / given.get("dp", 1)
    if "--enable-expert-parallel" in command:
        given["ep"] = stage_gpus
    dtype = next((dtype for name, dtype in _DTYPES.items() if re.search(name, checkpoint)), None)
    cache = "fp8" if re.search(r"--kv-cache-dtype[ =]fp8", command) else None
    return server_query(checkpoint, gpu, backend) | given | {"dtype": dtype, "kv_dtype": cache}


def _load(row: Columns) -> dict[str, object]:
    """With no limit on concurrency, all the requests were sent at once."""
    clients = min(row.get("concurrency", row["requests"]), row["requests"])
    return closed_loop({**row, "concurrency": clients}, row["requests"] / clients)
