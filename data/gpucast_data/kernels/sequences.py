"""What every kind of attention shares: sequences, a cache, and separate kernels for decode."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpucast_data.dtypes import DTYPE_ALIASES
from gpucast_data.fields import declare, size
from gpucast_data.kernels.base import (
    Doubling,
    Kernel,
    Value,
    pick,
)
from gpucast_data.kernels.masks import TILE

KV_BYTES = {"bf16": 2, "fp16": 2, "fp8": 1, "int8": 1, "fp32": 4}
MAX_HEADS = 4096
_MOST_DECODE_TOKENS = 8
# Scale, mask, maximum, exponential and sum, for each score.
SOFTMAX_FLOPS = 16
TOO_FEW_KEYS = "kv_len counts the new tokens too, so it must be at least q_len ({q_len}), got {kv_len}."

_SEQUENCE_DOUBLINGS = (
    Doubling(("batch",)),
    Doubling(("q_len",), when=lambda a: a.q_len != a.kv_len),
    Doubling(("kv_len",), when=lambda a: a.q_len != a.kv_len),
    # Last, since halvings apply in order and the one above can end in a whole prompt.
    Doubling(("q_len", "kv_len"), when=lambda a: a.q_len == a.kv_len),
)


def kv_dtype_field() -> Any:
    help = "Format of the KV cache. By default it follows dtype."
    return declare("string", help, None, choices=tuple(KV_BYTES), aliases=DTYPE_ALIASES)


def key_steps(q_len: Value, span: Value) -> Value:
    """Tiles of keys that one block walks through. With few queries, libraries split the keys among blocks."""
    return np.sqrt(span * np.maximum(np.minimum(q_len, span), TILE)) / TILE


def is_decode(q_len: Value, kv_len: Value) -> Value:
    """Libraries have separate kernels for a new token, or the few that speculative decoding checks."""
    return (q_len <= _MOST_DECODE_TOKENS) & (kv_len >= q_len)


def sequence_variant(q_len: Value, kv_len: Value, kv_dtype: Value) -> Value:
    return 2 * pick(kv_dtype, KV_BYTES) + is_decode(q_len, kv_len)


def phase_of(variant: int) -> str:
    return "decode" if variant % 2 else "prefill"


@dataclass(frozen=True, kw_only=True)
class Sequential(Kernel):
    """A kernel over sequences, whose decode kernels give way to prefill kernels as ``q_len`` grows."""

    batch: int = size("Sequences.")
    q_len: int = size("New tokens in each sequence.")
    kv_len: int = size("All keys in each sequence, the new ones too.")
    heads: int = size("Query heads on this GPU.", maximum=MAX_HEADS)

    doublings = _SEQUENCE_DOUBLINGS

    @classmethod
    def handover(cls, variant: int) -> tuple[int, int]:
        return variant | 1, variant & ~1

    def neighbour(self, less: Value) -> tuple[Kernel, Value]:
        """One new token, which was measured, takes the least. A few take at most the smallest prefill."""
        q_len: Value = np.where(less, 1, _MOST_DECODE_TOKENS + 1)
        other = replace(self, q_len=q_len, kv_len=np.maximum(self.kv_len, q_len))
        return other, self.q_len > 1


def chunk_extent(q_len: Value, kv_len: Value) -> dict[str, Value]:
    """Above 1 only between the two cases that the trees learned: a whole prompt, and a single new token."""
    chunked = (q_len > 1) & (kv_len != q_len)
    return {"a chunk of queries on a longer cache": np.where(chunked, 2, 1)}
