"""AMD's tuned GEMMs and fused experts, from which vLLM and SGLang choose their kernels on ROCm."""

from functools import partial
from pathlib import Path

import pandas as pd

from gpucast_data.importers.source import Columns, Source, runtimes, tables_by_header

# The tables name a chip, not a card. The other chips in them are left out, as we cannot confirm their rates.
_CARDS = {"mi300x-or-mi325x": "mi300x", "mi350x-or-mi355x": "mi355x"}
_HEADER = "gpu,gfx,cu_num,"
_FP4 = "float4_e2m1fn_x2"
# By the formats of activations and weights, and how scales are shared.
_EXPERT_DTYPES = {
    ("bfloat16", "bfloat16", "No"): "bf16",
    ("bfloat16", _FP4, "per_1x32"): "mxfp4",
    ("bfloat16", "int4", "per_1x32"): "int4",
    (_FP4, _FP4, "per_1x32"): "mxfp4_fp4",
    ("float8_e4m3fn", _FP4, "per_1x32"): "mxfp4_fp8",
    ("float8_e4m3fn", "float8_e4m3fn", "per_1x128"): "fp8_block",
    ("float8_e4m3fn", "float8_e4m3fn", "per_1x32"): "mxfp8",
    ("float8_e4m3fn", "float8_e4m3fn", "per_Token"): "fp8",
}


def _gemm_dtype(kind: str, weights: object) -> str:
    if not kind.startswith("a8w8"):
        return {"bf16": "bf16", "a4w4_blockscale": "mxfp4_fp4"}[kind]
    return "int8" if weights == "torch.int8" else "fp8_block" if "blockscale" in kind else "fp8"


def _gemms(table: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "dtype": list(map(_gemm_dtype, table["kind"], table["q_dtype_w"])),
            "batch": table["B"].fillna(1),
            "n": table["N"],
            "k": table["K"],
            "m": table["M"],
        }
    )


def _experts(table: pd.DataFrame) -> pd.DataFrame:
    formats = table[["q_dtype_a", "q_dtype_w", "q_type"]].replace(r"^\w+\.|uz$", "", regex=True)
    return pd.DataFrame(
        {
            "dtype": [_EXPERT_DTYPES[key] for key in formats.itertuples(index=False, name=None)],
            "hidden": table["model_dim"],
            "intermediate": table["inter_dim"],
            "experts": table["expert"],
            "top_k": table["topk"],
            "gated": table["use_g1u1"] == 1,
            "tokens": table["token"],
        }
    )


def _read(path: Path) -> Columns:
    table = pd.read_csv(path, low_memory=False)
    table = table[table["gpu"].isin(_CARDS) & (runtimes(table["us"]) > 0)]
    shapes = (_gemms if "kind" in table else _experts)(table).assign(gpu=table["gpu"].map(_CARDS))
    # Shapes repeat between files, and the fastest is the one that is run.
    rows = (
        (runtimes(table["us"]) / 1000).rename("runtime_ms").groupby([shapes[name] for name in shapes]).min()
    )
    best = rows.reset_index()
    # Tuners copy one size's line to larger sizes. The same time to the nanosecond was not measured twice.
    best = best[~best.drop(columns="m" if "m" in best else "tokens").duplicated()]
    return {
        **{name: best[name] for name in best.columns},
        "backend": "vllm",
        "timing": "profiler",
        "cache": "warm",
    }


SOURCE = Source(
    "aiter",
    partial(tables_by_header, expected={"gemm.csv": ("gemm", _HEADER), "moe.csv": ("moe", _HEADER)}),
    _read,
)
