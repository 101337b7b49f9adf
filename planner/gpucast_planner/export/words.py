"""Layouts and pools in words, for people."""

from collections.abc import Mapping
from typing import Any

from gpucast_data.io.formatting import counted, quantity

_UNSAID = {"tp": 1, "pp": 1, "dp": 1, "cp": 1, "ep": 1, "zero": 0, "micro_batch": 1, "recompute": "none"}
_WORDED = {
    "dtype": "{}",
    "power_limit_w": "capped at {:g} W",
    "speculative_tokens": "drafts {}",
    "global_batch": "global batch {:,}",
}


def layout_words(fields: Mapping[str, Any]) -> str:
    """``tp 4, fp8``: what is not at its usual value."""
    words = [
        f"{name.replace('_', ' ')} {fields[name]}"
        for name, usual in _UNSAID.items()
        if fields.get(name, usual) != usual
    ]
    words += [text.format(fields[name]) for name, text in _WORDED.items() if fields.get(name)]
    words += ["fp8 cache"] * (fields.get("kv_dtype") == "fp8")
    if batching := fields.get("batching"):
        words.append(f"batches of up to {batching['max_batch']:,}")
    words += [f"shared by {fields.get('shared_by')}"] * (fields.get("shared_by", 1) > 1)
    return ", ".join(words)


def replicas_words(pool: Mapping[str, Any]) -> str:
    """``2 replicas of 4 x h100-sxm (tp 4, bf16)``."""
    layout = layout_words(pool)
    each = f"{pool['gpus_per_replica']} x {pool['gpu']}" + f" ({layout})" * bool(layout)
    return f"{counted(pool['replicas'], 'replica')} of {each}"


def watts(power_w: float) -> str:
    return quantity(power_w, ((1, "W"), (1e3, "kW"), (1e6, "MW")))
