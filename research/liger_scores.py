"""Score PyTorch answers on Liger's forward passes of plain operators: a lab that no fit has seen.

Run ``python -m research.liger_scores DATA``. The operators are those whose table row says all their shapes.
Liger clears L2 before each pass, which also hides the first launches from its timer.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch.nn import functional

import gpucast

_Case = tuple[Callable[..., Any], list[Any]]
_PROVIDERS = ("huggingface", "torch", "torch_compile")
_LONG_CALL_MS = 1


class _Calls(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def _rms_norm(x: Any, weight: Any) -> Any:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _case(name: str, size: dict[str, Any]) -> _Case | None:
    dtype = getattr(torch, size.get("dtype", "torch.float32").removeprefix("torch."))

    def tensor(*names: str, dtype: Any = dtype) -> Any:
        return torch.empty([size[it] for it in names], dtype=dtype, device="meta")

    def gated(x: Any, gate: Any, up: Any, down: Any) -> Any:
        activate = functional.silu if size["hidden_act"] == "silu" else functional.gelu
        return (activate(x @ gate) * (x @ up)) @ down

    def mlp() -> _Case:
        sides = ("hidden_size", "intermediate_size")
        tokens = tensor("bsz" if "bsz" in size else "B", "T", sides[0])
        return gated, [tokens, tensor(*sides), tensor(*sides), tensor(*sides[::-1])]

    def rows() -> Any:
        return tensor("B", "T", "V").flatten(0, 1)

    cases: dict[str, Callable[[], _Case]] = {
        **dict.fromkeys(("geglu", "swiglu", "tiled_geglu", "tiled_swiglu"), mlp),
        "cross_entropy": lambda: (
            functional.cross_entropy,
            [rows(), tensor("B", "T", dtype=torch.int64).flatten()],
        ),
        "fused_linear_cross_entropy": lambda: (
            lambda x, weight, target: functional.cross_entropy(x @ weight, target),
            [tensor("BT", "H"), tensor("H", "V"), tensor("BT", dtype=torch.int64)],
        ),
        "embedding": lambda: (functional.embedding, [tensor("B", "T", dtype=torch.int64), tensor("V", "D")]),
        "group_norm": lambda: (
            lambda x: functional.group_norm(x, size["C"] // size["channels_per_group"]),
            [tensor("M", "C", "H")],
        ),
        "kl_div": lambda: (lambda p, q: functional.kl_div(p, q, reduction="batchmean"), [rows(), rows()]),
        "layer_norm": lambda: (lambda x: functional.layer_norm(x, x.shape[1:]), [tensor("M", "N")]),
        "relu_squared": lambda: (lambda x: x.relu().square(), [tensor("M", "N")]),
        "rms_norm": lambda: (_rms_norm, [tensor("M", "H"), tensor("H")]),
        "softmax": lambda: (lambda x: x.softmax(-1), [tensor("M", "N")]),
        "tvd": lambda: (lambda p, q: ((p - q).abs() / 2).sum() / len(p), [rows(), rows()]),
    }
    return cases[name]() if name in cases else None


def predictions(data: Path, model: gpucast.Model | None = None) -> pd.DataFrame:
    table = pd.read_csv(data / "kernel-labs" / "liger_ops.csv.gz")
    table = table[(table["metric_name"] == "speed") & (table["kernel_operation_mode"] == "forward")]
    found = []
    for row in table[table["kernel_provider"].isin(_PROVIDERS)].to_dict("records"):
        size = json.loads(row["extra_benchmark_config_str"]) | {row["x_name"]: int(row["x_value"])}
        if case := _case(row["kernel_name"], size):
            compiled = row["kernel_provider"] == "torch_compile"
            answer = gpucast.predict_module(
                _Calls(case[0]), case[1], gpu=row["gpu_name"], compile=compiled, model=model
            )
            own = {"operator": row["kernel_name"], "measured": row["y_value_50"]}
            found.append({**own, **answer["runtime_ms"], "device_ms": answer["device_ms"]})
    return pd.DataFrame(found)


def summary(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.assign(
        error=100 * abs(rows["value"] / rows["measured"] - 1),
        kernels=100 * abs(rows["device_ms"] / rows["measured"] - 1),
        covered=100 * rows["measured"].between(rows["low"], rows["high"]),
    )
    long = rows[rows["measured"] > _LONG_CALL_MS]
    groups = pd.concat([rows, rows.assign(operator="all"), long.assign(operator="all over 1 ms")])
    return groups.groupby("operator").agg(
        runs=("error", "size"),
        median=("error", "median"),
        mean=("error", "mean"),
        coverage=("covered", "mean"),
        median_of_device_ms=("kernels", "median"),
    )


if __name__ == "__main__":
    print(summary(predictions(Path(sys.argv[1]))).round(1).to_string())
