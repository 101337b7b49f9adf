"""Runs with data-parallel attention, and with separate pools for prefill and decode."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpucast_data.importers.serving_rows import (
    LeftOut,
    PublicRun,
    as_scripted,
    closed_loop,
    server_query,
    table_rows,
    timings,
)
from gpucast_data.importers.source import Columns
from gpucast_data.stores.runs import Run

# SemiAnalysis draws each length between 0.8 and 1 times the nominal one.
_MEAN_OF_NOMINAL = 0.9
# How many requests run at once before these runs' queues form shows a 16-bit model, in this share of an H100.
_LLMD_SHARE = 0.95
_NODE_GPUS = 8


def wide_runs(paths: Sequence[Path]) -> Iterator[PublicRun | LeftOut]:
    yield from map(_data_parallel, table_rows(paths, "serving-wide", "dp_attention.csv"))
    yield from map(_split, table_rows(paths, "serving-wide", "disaggregated.csv"))
    yield from map(_llmd, table_rows(paths, "serving-wide", "llmd_disaggregated.csv"))


def _data_parallel(row: Columns) -> PublicRun:
    tp, dp, expert_tp, ep = (row[f"{name}_size"] for name in ("tp", "attention_dp", "moe_tp", "moe_ep"))
    split, rule = {"tp": tp, "dp": dp, "ep": ep}, "Its parallel sizes were multiplied twice."
    if tp == dp:
        split = {"tp": 1, "dp": dp, "ep": dp}
    elif expert_tp == ep:
        split = {"tp": 1, "dp": ep, "ep": ep}
    else:
        rule = ""
    return _silicon_run({**row, "model_path": row["base"]}, split, row["concurrency"], rule)


def _split(row: Columns) -> PublicRun | LeftOut:
    if not {"prefill_num_workers", "decode_num_workers"} <= row.keys():
        return LeftOut("inferencex", "It does not say how many workers shared its load.")

    def pool(phase: str) -> dict[str, int]:
        names = {"replicas": "num_workers", "tp": "tp_size", "dp": "attention_dp_size", "ep": "moe_ep_size"}
        return {ours: max(int(row[f"{phase}_{theirs}"]), 1) for ours, theirs in names.items()}

    decode = pool("decode")
    clients = row.get("concurrency", row["decode_batch_size"] * decode["replicas"] * decode["dp"])
    prefill, rule = pool("prefill"), ""
    if row["backend"] == "sglang" and decode["dp"] > _NODE_GPUS and decode["ep"] == 1:
        # A 32nd of an expert is narrower than a block of its scales. DeepEP sets ep with no flag for it.
        decode["ep"], prefill["ep"] = decode["dp"], prefill["dp"]
        rule = "Its experts were dealt out, though it gives an ep of 1."
    return _silicon_run(row, {**decode, "prefill": prefill}, clients, rule)


def _silicon_run(row: Columns, split: Columns, clients: float, rule: str = "") -> PublicRun:
    """From AIConfigurator's table, where NVIDIA's own runs are the ones of Qwen."""
    model, backend, dtype = row["model_path"], row["backend"], row["gemm_quant_mode"]
    is_nvidias = "Qwen" in model
    scale = 1 if is_nvidias else _MEAN_OF_NOMINAL
    load = {"input_tokens": row["isl"] * scale, "output_tokens": row["osl"] * scale, "concurrency": clients}
    query = server_query(model, row["system"], backend) | dict(split) | closed_loop(load)
    # Upstream calls every 4-bit format nvfp4, gpt-oss's too.
    query |= {"dtype": "mxfp4" if "gpt-oss" in model else dtype, "equal_lengths": is_nvidias}
    source = "aiconfigurator" if is_nvidias else "inferencex"
    readings = {"ttft_ms": row["silicon_ttft_ms"], "tpot_ms": row["silicon_tpot_ms"]}
    return PublicRun(source, Run(as_scripted(source, query), readings), rule)


def _llmd(row: Columns) -> PublicRun:
    query = server_query(row["model"], row["gpu"]) | closed_loop(row)
    query |= {"gpu_memory_utilization": _LLMD_SHARE, "equal_lengths": True}
    if row["architecture"] == "disaggregated":
        query |= {"replicas": row["decode_workers"], "tp": row["decode_tp"]}
        query["prefill"] = {"replicas": row["prefill_workers"], "tp": int(row["prefill_tp"])}
    else:
        query["replicas"], query["tp"] = map(int, re.findall(r"\d+", row["configuration"]))
    rate = row["requests_per_s"] * row["output_tokens"]
    return PublicRun("llm-d", Run(query, timings({**row, "output_tokens_per_s": rate})))
