"""Fused attention, dense or masked: prefill, chunked prefill and decode."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpucast_data.dtypes import Dtype
from gpucast_data.fields import declare, size
from gpucast_data.kernels import masks
from gpucast_data.kernels.base import (
    FLOAT_DTYPES,
    FLOPS_PER_FMA,
    Doubling,
    Hardware,
    Rule,
    Schedule,
    Value,
    Work,
    ceil_div,
    each,
    fill,
    given,
    pick,
)
from gpucast_data.kernels.masks import TILE, causal_pairs
from gpucast_data.kernels.sequences import (
    KV_BYTES,
    MAX_HEADS,
    SOFTMAX_FLOPS,
    TOO_FEW_KEYS,
    Sequential,
    chunk_extent,
    is_decode,
    key_steps,
    kv_dtype_field,
    phase_of,
    sequence_variant,
)
from gpucast_data.schema.notices import Notice

ATTENTION_BACKWARD = 2.5
"""Against the forward pass: flash attention's backward pass has five products for its two."""
_PATTERNS = ("dense", "strided", "neighbourhood", "block_sparse")
# What a key from the paged cache costs a chunk, beside one of its own. Fitted to Frontier's chunks.
_CACHED_KEY_COST = 1.15


def _idle_rows(kernel: Sequential, gpu: Hardware) -> Value:
    """Rows that could have been computed while a chunk's blocks walk the cache, each on an SM of its own."""
    blocks = kernel.batch * kernel.heads * ceil_div(kernel.q_len, TILE)
    issued = _CACHED_KEY_COST * ceil_div(blocks, gpu.sms) * gpu.sms * TILE
    idle = issued - kernel.batch * kernel.heads * kernel.q_len
    return np.where(is_decode(kernel.q_len, kernel.kv_len) | (gpu.splits_keys > 0), 0, idle)


def _only_for(field: str, *patterns: str, needed: bool = False) -> tuple[Rule, ...]:
    def applies(kernel: Any) -> Value:
        return pick(kernel.pattern, {name: name in patterns for name in _PATTERNS})

    def is_given(kernel: Any) -> Value:
        return given(getattr(kernel, field), 0) > 0

    which = " or ".join(patterns)
    unused = Rule(
        field, lambda a: is_given(a) <= applies(a), f"{field} needs pattern {which}, got {{pattern}}."
    )
    missing = Rule(field, lambda a: is_given(a) >= applies(a), f"Pattern {which} needs {field}.")
    return (unused, missing) if needed else (unused,)


@dataclass(frozen=True, kw_only=True)
class Attention(Sequential):
    """Fused attention. Prefill has q_len equal to kv_len, and decode has q_len 1."""

    kv_heads: int = size("Key and value heads. By default as many as heads.", None, maximum=MAX_HEADS)
    head_dim: int = size("Width of a head.", maximum=8192)
    causal: bool = declare("boolean", "Whether a token sees only the tokens up to itself.", True)
    window: int | None = size("Keys that a token sees. Leave it out for full attention.", None)
    kv_dtype: str = kv_dtype_field()
    pattern: str = declare(
        "string", "The mask's shape.", "dense", choices=_PATTERNS, aliases={"neighborhood": "neighbourhood"}
    )
    stride: int | None = size("For strided: beyond the window, a token sees one key in this many.", None)
    grid_width: int | None = size("For neighbourhood: the tokens in a row of an image.", None)
    density: float | None = declare(
        "number", "For block_sparse: the share of blocks that are kept.", None, minimum=1e-6, maximum=1
    )
    block: int | None = size("For block_sparse: the tokens along a block's side. By default 128.", None)

    op = "attention"
    dtypes = (*FLOAT_DTYPES, "fp8")
    site = ("heads", "kv_heads", "head_dim")
    # Searching these too, as the doublings are, takes twelve times as long.
    smoothed = (Doubling(("heads", "kv_heads")), *each("heads", "head_dim"))
    variant_name = "kv_dtype"
    rules = (
        Rule(
            "kv_heads",
            lambda a: a.heads % a.kv_heads == 0,
            "kv_heads must divide heads ({heads}), got {kv_heads}.",
        ),
        Rule("kv_len", lambda a: (a.kv_len >= a.q_len) | (a.causal == 0), TOO_FEW_KEYS),
        Rule(
            "kv_len",
            lambda a: (a.kv_len >= a.q_len) | a._by_pattern(True, False, False, True),
            TOO_FEW_KEYS,
        ),
        Rule(
            "window",
            lambda a: (given(a.window, 0) > 0) >= a._by_pattern(False, False, True, False),
            "Pattern neighbourhood needs window, the keys that a token sees along each side.",
        ),
        Rule(
            "grid_width",
            lambda a: a.kv_len % given(a.grid_width, 1) == 0,
            "grid_width must divide kv_len ({kv_len}), got {grid_width}.",
        ),
        *_only_for("window", "dense", "strided", "neighbourhood"),
        *_only_for("stride", "strided", needed=True),
        *_only_for("grid_width", "neighbourhood"),
        *_only_for("density", "block_sparse", needed=True),
        *_only_for("block", "block_sparse"),
    )

    @classmethod
    def implied(cls, values: Mapping[str, Value], dtype: str) -> dict[str, Value]:
        return {"kv_heads": values["heads"], "kv_dtype": "fp32" if dtype == "tf32" else dtype}

    @classmethod
    def family(cls, dtype: str, variant: int) -> str:
        return f"{cls.op}-{phase_of(variant)}"

    def variant(self) -> Value:
        return sequence_variant(self.q_len, self.kv_len, self.kv_dtype)

    def _by_pattern(self, *values: Value) -> Value:
        return pick(self.pattern, dict(zip(_PATTERNS, values, strict=True)))

    def is_sparse(self) -> Value:
        return self._by_pattern(False, True, True, True)

    def _span(self) -> Value:
        """How far a query's keys reach."""
        return np.where(
            self.is_sparse(), self.kv_len, np.minimum(given(self.window, self.kv_len), self.kv_len)
        )

    def _dense_pairs(self) -> Value:
        span = self._span()
        return np.where(self.causal, causal_pairs(self.q_len, self.kv_len, span), self.q_len * span)

    def _strides(self) -> tuple[Value, Value, Value, Value, Value]:
        stride = given(self.stride, 1)
        return self.q_len, self.kv_len, given(self.window, stride), stride, self.causal

    def _grid(self) -> tuple[Value, Value, Value, Value]:
        return self.q_len, self.kv_len, given(self.window, 1), given(self.grid_width, self.kv_len)

    def _pairs(self) -> Value:
        dense = self._dense_pairs()
        strided, near = masks.strided_pairs(*self._strides()), masks.neighbourhood_pairs(*self._grid())
        return self._by_pattern(dense, strided, near, np.maximum(dense * given(self.density, 1) // 1, 1))

    def _visited_share(self) -> Value:
        """Of the tiles that the dense kernel visits."""
        q_tiles, kv_tiles = ceil_div(self.q_len, TILE), ceil_div(self.kv_len, TILE)
        dense = np.where(self.causal, causal_pairs(q_tiles, kv_tiles, kv_tiles), q_tiles * kv_tiles)
        return self._by_pattern(
            1,
            np.minimum(masks.strided_tiles(*self._strides()) / dense, 1),
            masks.neighbourhood_tiles(*self._grid()) / dense,
            masks.block_tile_share(self.q_len, given(self.density, 1), given(self.block, TILE)),
        )

    def allows(self, query: Value, key: Value) -> Value:
        """A strided or neighbourhood mask itself, on any library's arrays of positions among the keys."""
        if self.pattern == "strided":
            _, _, window, stride, _ = map(int, self._strides())
            kept = (abs(query - key) < window) | ((query - key) % stride == 0)
            return kept & (key <= query) if self.causal else kept
        _, _, window, width = map(int, self._grid())

        def near(centre: Value, other: Value, length: int) -> Value:
            # At an edge the window is moved inwards, so that every token sees as many keys.
            first = (centre - window // 2).clip(0, max(length - window, 0))
            return (other >= first) & (other < first + window)

        return near(query % width, key % width, width) & near(
            query // width, key // width, self.kv_len // width
        )

    def notices(self) -> tuple[Notice, ...]:
        if self.pattern == "dense":
            return ()
        kept, visited = float(self._pairs() / self._dense_pairs()), float(self._visited_share())
        text = (
            f"The mask keeps {100 * kept:.3g}% of dense attention's pairs, in {100 * visited:.3g}% of its "
            f"tiles. A kernel computes those whole, and is at most {1 / visited:.3g} times as fast."
        )
        return (Notice("sparse_speedup", text),)

    def _moved_bytes(self, dtype: Dtype, most_keys: Value) -> Value:
        keys = np.minimum(np.minimum(self.kv_len, self._span() + self.q_len - 1), most_keys)
        per_query = self.heads * (dtype.input_bytes + dtype.output_bytes)
        per_key = 2 * self.kv_heads * pick(self.kv_dtype, KV_BYTES)
        return self.batch * self.head_dim * (self.q_len * per_query + keys * per_key)

    def work(self, dtype: Dtype) -> Work:
        pairs = self._pairs()
        keys = np.where(self.is_sparse(), np.maximum(pairs // self.q_len, self.q_len), self.kv_len)
        return Work(
            flops=2 * FLOPS_PER_FMA * self.batch * self.heads * self.head_dim * pairs,
            bytes=self._moved_bytes(dtype, keys),
            memory_bytes=self._moved_bytes(dtype, self.kv_len),
        )

    def schedule(self, dtype: Dtype, gpu: Hardware) -> Schedule:
        group = self.heads / self.kv_heads
        visited = self._visited_share()
        span = np.maximum(self._span() * np.minimum(visited, 1), np.minimum(self._span(), TILE))
        # The heads that share a key are packed into the rows of one tile.
        rows = self.q_len * group
        padded_rows = ceil_div(rows, 16) * 16
        blocks = self.batch * self.kv_heads * ceil_div(rows, TILE)
        head_blocks = self.batch * self.heads * ceil_div(self.q_len, TILE)
        # Tiles on the edges of the mask are computed whole.
        keys_per_row = (self._dense_pairs() / self.q_len + TILE / 2) * visited
        scores = self.batch * self.kv_heads * padded_rows * keys_per_row
        # A grid smaller than the GPU leaves SMs idle, unless the keys are split among blocks too.
        idle_scores = gpu.sms * np.minimum(padded_rows, TILE) * np.minimum(keys_per_row, 1024) / 2
        cached = np.minimum(np.maximum(self.kv_len - self.q_len, 0) * visited, span)
        idle_scores = np.maximum(idle_scores, _idle_rows(self, gpu) * cached)
        kv_bytes = pick(self.kv_dtype, KV_BYTES)
        tokens = self.batch * self.q_len
        width = self.head_dim / 128
        return Schedule(
            flops=2 * FLOPS_PER_FMA * ceil_div(self.head_dim, 16) * 16 * (scores + idle_scores),
            bytes=self._moved_bytes(dtype, span * ceil_div(self.q_len, TILE) + self.q_len),
            extra_bytes=tokens * self.head_dim * (self.heads + 2 * self.kv_heads) * dtype.output_bytes,
            vector_flops=SOFTMAX_FLOPS * scores,
            serial_steps=key_steps(self.q_len, span) * width,
            waves=np.where(is_decode(self.q_len, self.kv_len), blocks, head_blocks) * width / gpu.sms,
            features={
                "batch": self.batch,
                "q_len": self.q_len,
                "span": span,
                "window_share": span / self.kv_len,
                "windowed": given(self.window, 0) > 0,
                "heads": self.heads,
                "kv_heads": self.kv_heads,
                "group": group,
                "head_dim": self.head_dim,
                "causal": self.causal,
                "kv_bytes": kv_bytes,
                "tokens": tokens,
                "row_fill": fill(self.q_len, TILE),
                "waves": blocks / gpu.sms,
                "wave_fill": fill(blocks, gpu.sms),
                "head_waves": head_blocks / gpu.sms,
                "keys_per_sm": self.batch * self.kv_heads * span / gpu.sms,
            },
            extents={
                "batch": self.batch,
                "q_len": self.q_len,
                "kv_len": self.kv_len,
                "heads": self.heads,
                "head_dim": self.head_dim,
                "window": np.where(self._span() < self.kv_len, 2, 1),
                "a sparse mask": np.where(self.is_sparse(), 16, 1),
                **chunk_extent(self.q_len, self.kv_len),
            },
        )
