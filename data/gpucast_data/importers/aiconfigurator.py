"""AIConfigurator's kernel tables: ``data/<system>/<family>/<backend>/<version>/<table>_perf.parquet``.

The SGLang GEMM and attention tables of the B300 are copies of the GB300's. Both GPUs keep them.
"""

from collections.abc import Callable
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq

from gpucast_data.dtypes import DTYPE_ALIASES, DTYPES
from gpucast_data.importers.source import Columns, Source, gpu_name, runtimes

_DTYPES = {
    **{name: name for name in DTYPES},
    **DTYPE_ALIASES,
    "sq": "int8",
    "w4a16_mxfp4": "mxfp4",
    "w4a8_mxfp4_mxfp8": "mxfp4_fp8",
    "w4afp8": "int4_fp8",
}
_SKEWS = {"balanced": 0.0, "power_law_1.01": 1.01, "power_law_1.2": 1.2}

# Nemotron 3's experts, as (intermediate, experts, top_k), have two matrices. Only TensorRT-LLM's kernel
# names say so, and it marks exactly these shapes.
_UNGATED_EXPERTS = [(1856, 128, 6), (2688, 512, 22), (5120, 512, 22)]
# These releases were run with three matrices whatever the model: where reading the weights sets the time,
# they take as long per weight as for gated models, and later releases two thirds of that.
_ALWAYS_GATED = [
    *(("vllm", version) for version in ("0.14.0", "0.19.0", "0.19.1", "0.22.0")),
    ("sglang", "0.5.10"),
]

# (n, k) of the products that move DeepSeek-V3's queries into the latent space and its output back.
_MLA_BMM_N = {"mla_gen_pre": 512, "mla_gen_post": 128}
_MLA_BMM_K = {"mla_gen_pre": 128, "mla_gen_post": 512}

# Every run is inside one node: a compute tray of 4 on the Grace systems, a server of 8 elsewhere.
_GPUS_PER_NODE = {"gb200": 4, "gb300": 4}
_COLLECTIVES = {name: name for name in ("all_reduce", "all_gather", "reduce_scatter")} | {
    "alltoall": "all_to_all"
}
_ENGINES = {
    "TRTLLM": ("trtllm", "graph"),
    "vLLM_custom_graph": ("vllm", "graph"),
    "vLLM_custom_eager": ("vllm", "eager"),
    "SGLang_CustomAllReduce_graph": ("sglang", "graph"),
    "SGLang_CustomAllReduce_eager": ("sglang", "eager"),
}


def _translated(column: pd.Series, names: Columns) -> pd.Series:
    """Upstream's labels in our words. An unknown label is an error, since a null would pass for a default."""
    return column.map({label: names[label] for label in column.unique()})


def _gemm(table: pd.DataFrame) -> Columns:
    return {
        "m": table["m"],
        "n": table["n"],
        "k": table["k"],
        "dtype": _translated(table["gemm_dtype"], _DTYPES),
    }


def _mla_bmm(table: pd.DataFrame) -> Columns:
    # Where a GPU has no FP8 kernel for this product, TensorRT-LLM multiplies dequantised weights.
    dequantised = table["kernel_source"] == "trtllm_bmm_out_dequant_bf16"
    return {
        "batch": table["num_heads"],
        "m": table["num_tokens"],
        "n": _translated(table["op_name"], _MLA_BMM_N),
        "k": _translated(table["op_name"], _MLA_BMM_K),
        "dtype": _translated(table["bmm_dtype"], _DTYPES).astype(object).mask(dequantised, "bf16"),
    }


def _sequences(table: pd.DataFrame) -> Columns:
    """``step`` counts the tokens already cached, and ``num_heads`` the heads on this GPU."""
    return {
        "batch": table["batch_size"],
        "q_len": table["isl"],
        "kv_len": table["isl"] + table.get("step", 0),
        "heads": table["num_heads"],
    }


def _attention(table: pd.DataFrame) -> Columns:
    window = table.get("window_size")
    return {
        **_sequences(table),
        "kv_heads": table["num_key_value_heads"],
        "head_dim": table["head_dim"],
        "causal": True,
        "window": None if window is None else window.where(window > 0),
        "dtype": _translated(table["attn_dtype"], _DTYPES),
        "kv_dtype": _translated(table["kv_cache_dtype"], _DTYPES),
    }


def _encoder_attention(table: pd.DataFrame) -> Columns:
    dtype = _translated(table["attn_dtype"], _DTYPES)
    return {
        **_sequences(table),
        "kv_heads": table["num_heads"],
        "head_dim": table["head_dim"],
        "causal": False,
        "dtype": dtype,
        "kv_dtype": dtype,
    }


def _mla(table: pd.DataFrame) -> Columns:
    kv_dtype = _translated(table["kv_cache_dtype"], _DTYPES)
    return {**_sequences(table), "kv_dtype": kv_dtype, "projections": False, "dtype": "bf16"}


def _mla_module(table: pd.DataFrame) -> Columns:
    return {**_mla(table), "projections": True, "dtype": _translated(table["gemm_type"], _DTYPES)}


def _mla_decode_module(table: pd.DataFrame) -> Columns:
    # vLLM's collector counts the new token in `step` here. TensorRT-LLM's does not.
    counted = table["framework"].str.lower() == "vllm"
    return {**_mla_module(table), "kv_len": table["step"] + table["isl"].mask(counted, 0)}


def _moe(table: pd.DataFrame) -> Columns:
    experts = pd.MultiIndex.from_frame(table[["inter_size", "num_experts", "topk"]])
    releases = pd.MultiIndex.from_arrays([table["framework"].str.lower(), table["version"]])
    gated = ~experts.isin(_UNGATED_EXPERTS) | releases.isin(_ALWAYS_GATED)
    return {
        "tokens": table["num_tokens"],
        "hidden": table["hidden_size"],
        "intermediate": table["inter_size"],
        "experts": table["num_experts"],
        "top_k": table["topk"],
        "tp": table["moe_tp_size"],
        "ep": table["moe_ep_size"],
        "gated": pd.Series(gated, index=table.index),
        "skew": _translated(table["distribution"], _SKEWS),
        "dtype": _translated(table["moe_dtype"], _DTYPES),
    }


def _collective(table: pd.DataFrame, element_bytes: pd.Series | int) -> Columns:
    """``message_size`` counts the elements of the whole buffer, for every kind."""
    return {
        "kind": _translated(table["op_name"], _COLLECTIVES),
        "bytes": table["message_size"] * element_bytes,
        "gpus": table["num_gpus"],
    }


def _nccl(table: pd.DataFrame) -> Columns:
    return {
        **_collective(table, _translated(table["nccl_dtype"], {"half": 2, "int8": 1}).astype("int64")),
        "dtype": _translated(table["nccl_dtype"], {"half": "bf16", "int8": "int8"}),
        "backend": "torch",
        # nccl-tests queues its iterations back to back and waits once.
        "timing": "events",
    }


def _custom_all_reduce(table: pd.DataFrame) -> Columns:
    # Some sglang folders hold a copy of TensorRT-LLM's table, so the kernel's name decides the engine.
    kernels = table["kernel_source"]
    return {
        **_collective(table, 2),
        "dtype": _translated(table["allreduce_dtype"], {"bfloat16": "bf16", "float16": "bf16"}),
        "backend": _translated(kernels, {name: engine for name, (engine, _) in _ENGINES.items()}),
        "timing": _translated(kernels, {name: timing for name, (_, timing) in _ENGINES.items()}),
    }


_TABLES: dict[str, tuple[str, Callable[[pd.DataFrame], Columns]]] = {
    "gemm_perf": ("gemm", _gemm),
    "mla_bmm_perf": ("gemm", _mla_bmm),
    "context_attention_perf": ("attention", _attention),
    "generation_attention_perf": ("attention", _attention),
    "encoder_attention_perf": ("attention", _encoder_attention),
    "context_mla_perf": ("mla", _mla),
    "generation_mla_perf": ("mla", _mla),
    "mla_context_module_perf": ("mla", _mla_module),
    "mla_generation_module_perf": ("mla", _mla_decode_module),
    "moe_perf": ("moe", _moe),
    "nccl_perf": ("collective", _nccl),
    "custom_allreduce_perf": ("collective", _custom_all_reduce),
}


def _tables(root: Path) -> dict[Path, str]:
    """Upstream files some tables under several versions of one system. Those count once."""
    tables: dict[Path, str] = {}
    kept: dict[tuple[Path, str, int], list[Path]] = {}
    for path in sorted(root.glob("data/*/*/*/*/*_perf.parquet")):
        if path.stem not in _TABLES:
            continue
        alike = kept.setdefault((path.parents[3], path.stem, path.stat().st_size), [])
        if not any(other.read_bytes() == path.read_bytes() for other in alike):
            alike.append(path)
            tables[path] = _TABLES[path.stem][0]
    return tables


def _read(path: Path) -> Columns:
    system, _, backend, version = path.parts[-5:-1]
    table = pq.ParquetFile(path).read().to_pandas(strings_to_categorical=True)
    power = table.get("power")
    return {
        "gpu": gpu_name(system),
        "gpus_per_node": _GPUS_PER_NODE.get(system, 8),
        "backend": backend,
        "runtime_ms": runtimes(table["latency"]),
        "power_w": power,
        "power_limit_w": table.get("power_limit"),
        "timing": "graph",
        "cache": "warm",
        "sustained": power is not None and power > 0,
        "library_version": table.get("version", version),
        "kernel_name": table["kernel_source"],
        **_TABLES[path.stem][1](table),
    }


SOURCE = Source("aiconfigurator", _tables, _read)
