"""Kernels that three more labs timed: Frontier, InferSim and Apex."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd

from gpucast_data.importers.source import Columns, Source, csv_files, gpu_names, runtimes
from gpucast_data.io.text_files import plain_name

_CARDS = {"a800": "a800-sxm-80gb", "h800": "h800-sxm", "rtx_pro_6000": "rtx-pro-6000-server"}
# Models whose heads are not the hidden size divided by their number.
_HEAD_DIMS = {"qwen3-a3b": 128, "qwen3-30b": 128, "qwen3-next": 256, "phi-tiny-moe": 128, "step": 256}
_APEX_KINDS = {"alltoall": "all_to_all", "sendrecv": "send"}


def _frontier(table: pd.DataFrame) -> Columns:
    # CUDA events around each call include the gaps between its launches.
    kernel_only = table["measurement_type"] == "KERNEL_ONLY"
    return {
        "gpu": table["gpu"].map(_CARDS),
        "dtype": table["profiling_precision"].fillna("FP16").str.lower(),
        "timing": kernel_only.map({True: "profiler", False: "eager"}),
        "cache": "warm",
    }


def _frontier_attention(table: pd.DataFrame) -> Columns:
    """Batches of mixed lengths are left out, as a query has one length."""
    table = table[~table[["is_mixed_batch", "is_true_mixed_batch"]].isin([True]).any(axis=1)]
    prefill, tp = table["is_prefill"], table["num_tensor_parallel_workers"]
    q_len, head_dim = table["prefill_chunk_size"].where(prefill, 1), table["n_embd"] // table["n_q_head"]
    for prefix, width in _HEAD_DIMS.items():
        head_dim = head_dim.mask(table["model"].str.lower().str.startswith(prefix), width)
    columns = _frontier(table)
    return {
        **columns,
        "batch": table["batch_size"],
        "q_len": q_len,
        "kv_len": table["kv_cache_size"] + q_len,
        "heads": table["n_q_head"] // tp,
        "kv_heads": (table["n_kv_head"] // tp).clip(lower=1),
        "head_dim": head_dim,
        "kv_dtype": columns["dtype"],
        "runtime_ms": runtimes(table["attn_prefill_ms"].where(prefill, table["attn_decode_ms"])),
    }


def _frontier_experts(table: pd.DataFrame) -> Columns:
    """One GPU's experts were timed alone, on the rows that the lab routed to them."""
    local = table["num_experts_per_device"]
    top_k = table["router_topk"].clip(upper=local)
    return {
        **_frontier(table),
        "tokens": -(-table["total_routed_tokens"] // top_k),
        "hidden": table["hidden_dim"],
        "intermediate": table["expert_hidden_dim"],
        "experts": local,
        "top_k": top_k,
        "tp": table["num_tensor_parallel_workers"],
        "gated": table["use_gated"],
        "backend": "vllm",
        "runtime_ms": runtimes(table["moe_grouped_gemm_ms"]),
    }


def _infersim(table: pd.DataFrame) -> Columns:
    return {"gpu": gpu_names(table["gpu"]), "runtime_ms": table["latency_us"] / 1000, "cache": "cold"}


def _infersim_gemms(table: pd.DataFrame) -> Columns:
    """DeepGEMM's, which SGLang runs."""
    sizes = {name: table[name] for name in "mnk"}
    return {**_infersim(table), **sizes, "dtype": "fp8_block", "backend": "sglang", "timing": "profiler"}


def _infersim_attention(table: pd.DataFrame) -> Columns:
    """A file is named heads-kv_heads-head_dim. One was saved without its header, and is left out."""
    table = table[table["latency_us"].notna()]
    shape = table["file"].str.extract(r"(?P<heads>\d+)-(?P<kv_heads>\d+)-(?P<head_dim>\d+)").astype(int)
    return {
        **_infersim(table),
        **{name: shape[name] for name in ("heads", "kv_heads", "head_dim")},
        "batch": table["batch_size"].fillna(1),
        "q_len": table["seq_len"].fillna(1),
        "kv_len": table["kv_len"].fillna(table["seq_len"]),
        "dtype": "bf16",
        "kv_dtype": table["kv_dtype"].fillna("bf16"),
        # Its shortest calls all take about 29 us, which is the time to launch them.
        "timing": "eager",
    }


def _apex_collectives(table: pd.DataFrame) -> Columns:
    """Runs across nodes are left out, as their network is not recorded."""
    table = table[(table["num_nodes"] == 1) & (table["size(kb)"] > 0)]
    return {
        "gpu": gpu_names(table["gpu"]),
        "dtype": "bf16",
        "kind": table["op"].replace(_APEX_KINDS),
        "bytes": table["size(kb)"] * 1024,
        "gpus": table["num_gpus_per_node"],
        "backend": "torch",
        "runtime_ms": table["time(us)"] / 1000,
        "timing": "events",
    }


# Not InferSim's grouped products, which leave out the routing and activation that our experts include.
_TABLES: dict[str, tuple[str, Callable[[pd.DataFrame], Columns]]] = {
    "frontier_attention": ("attention", _frontier_attention),
    "frontier_moe": ("moe", _frontier_experts),
    "infersim_gemm": ("gemm", _infersim_gemms),
    "infersim_attention": ("attention", _infersim_attention),
    "apex_collectives": ("collective", _apex_collectives),
}


def _tables(lab: str, root: Path) -> dict[Path, str]:
    return {
        path: op
        for name, (op, _) in _TABLES.items()
        if name.startswith(lab)
        for folder in (root, root / "kernel-labs")
        for path in csv_files(folder, f"{name}.csv")
    }


def _read(path: Path) -> Columns:
    return _TABLES[plain_name(path).stem][1](pd.read_csv(path, low_memory=False))


SOURCES = tuple(Source(lab, partial(_tables, lab), _read) for lab in ("frontier", "infersim", "apex"))
