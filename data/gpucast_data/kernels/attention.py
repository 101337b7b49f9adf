"""Fused attention and DeepSeek's latent attention: prefill, chunked prefill and decode."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpucast_data.dtypes import DTYPE_ALIASES, Dtype
from gpucast_data.fields import declare, size
from gpucast_data.kernels import masks
from gpucast_data.kernels.base import (
    FLOAT_DTYPES,
    FLOPS_PER_FMA,
    Doubling,
    Hardware,
    Kernel,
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
from gpucast_data.schema.notices import Notice

KV_BYTES = {"bf16": 2, "fp16": 2, "fp8": 1, "int8": 1, "fp32": 4}
_MAX_HEADS = 4096
_MOST_DECODE_TOKENS = 8
# Scale, mask, maximum, exponential and sum, for each score.
_SOFTMAX_FLOPS = 16
_WIDEST = 65536
# Added to the variant of latent attention that includes its projections.
_PROJECTED = 16
_PATTERNS = ("dense", "strided", "neighbourhood", "block_sparse")
# What a key from the paged cache costs a chunk, beside one of its own. Fitted to Frontier's chunks.
_CACHED_KEY_COST = 1.15
_TOO_FEW_KEYS = "kv_len counts the new tokens too, so it must be at least q_len ({q_len}), got {kv_len}."

_SEQUENCE_DOUBLINGS = (
    Doubling(("batch",)),
    Doubling(("q_len",), when=lambda a: a.q_len != a.kv_len),
    Doubling(("kv_len",), when=lambda a: a.q_len != a.kv_len),
    # Last, since halvings apply in order and the one above can end in a whole prompt.
    Doubling(("q_len", "kv_len"), when=lambda a: a.q_len == a.kv_len),
)


def _kv_dtype_field() -> Any:
    help = "Format of the KV cache. By default it follows dtype."
    return declare("string", help, None, choices=tuple(KV_BYTES), aliases=DTYPE_ALIASES)


def _key_steps(q_len: Value, span: Value) -> Value:
    """Tiles of keys that one block walks through. With few queries, libraries split the keys among blocks."""
    return np.sqrt(span * np.maximum(np.minimum(q_len, span), TILE)) / TILE


def is_decode(q_len: Value, kv_len: Value) -> Value:
    """Libraries have separate kernels for a new token, or the few that speculative decoding checks."""
    return (q_len <= _MOST_DECODE_TOKENS) & (kv_len >= q_len)


def _sequence_variant(q_len: Value, kv_len: Value, kv_dtype: Value) -> Value:
    return 2 * pick(kv_dtype, KV_BYTES) + is_decode(q_len, kv_len)


def _phase_of(variant: int) -> str:
    return "decode" if variant % 2 else "prefill"


@dataclass(frozen=True, kw_only=True)
class Sequential(Kernel):
    """A kernel over sequences, whose decode kernels give way to prefill kernels as ``q_len`` grows."""

    batch: int = size("Sequences.")
    q_len: int = size("New tokens in each sequence.")
    kv_len: int = size("All keys in each sequence, the new ones too.")
    heads: int = size("Query heads on this GPU.", maximum=_MAX_HEADS)

    doublings = _SEQUENCE_DOUBLINGS

    @classmethod
    def handover(cls, variant: int) -> tuple[int, int]:
        return variant | 1, variant & ~1

    def neighbour(self, less: Value) -> tuple[Kernel, Value]:
        """One new token, which was measured, takes the least. A few take at most the smallest prefill."""
        q_len: Value = np.where(less, 1, _MOST_DECODE_TOKENS + 1)
        other = replace(self, q_len=q_len, kv_len=np.maximum(self.kv_len, q_len))
        return other, self.q_len > 1


def _chunk_extent(q_len: Value, kv_len: Value) -> dict[str, Value]:
    """Above 1 only between the two cases that the trees learned: a whole prompt, and a single new token."""
    chunked = (q_len > 1) & (kv_len != q_len)
    return {"a chunk of queries on a longer cache": np.where(chunked, 2, 1)}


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

    kv_heads: int = size("Key and value heads. By default as many as heads.", None, maximum=_MAX_HEADS)
    head_dim: int = size("Width of a head.", maximum=8192)
    causal: bool = declare("boolean", "Whether a token sees only the tokens up to itself.", True)
    window: int | None = size("Keys that a token sees. Leave it out for full attention.", None)
    kv_dtype: str = _kv_dtype_field()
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
    smoothed = (Doubling(("heads", "kv_heads")), *each("heads", "head_dim"))
    variant_name = "kv_dtype"
    rules = (
        Rule(
            "kv_heads",
            lambda a: a.heads % a.kv_heads == 0,
            "kv_heads must divide heads ({heads}), got {kv_heads}.",
        ),
        Rule("kv_len", lambda a: (a.kv_len >= a.q_len) | (a.causal == 0), _TOO_FEW_KEYS),
        Rule(
            "kv_len",
            lambda a: (a.kv_len >= a.q_len) | a._by_pattern(True, False, False, True),
            _TOO_FEW_KEYS,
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
        return f"{cls.op}-{_phase_of(variant)}"

    def variant(self) -> Value:
        return _sequence_variant(self.q_len, self.kv_len, self.kv_dtype)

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
            vector_flops=_SOFTMAX_FLOPS * scores,
            serial_steps=_key_steps(self.q_len, span) * width,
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
                **_chunk_extent(self.q_len, self.kv_len),
            },
        )


@dataclass(frozen=True, kw_only=True)
class Mla(Sequential):
    """Causal multi-head latent attention. The default sizes are DeepSeek-V3's."""

    kv_dtype: str = _kv_dtype_field()
    projections: bool = declare("boolean", "Include the layer's projections, with weights in dtype.", False)
    kv_lora_rank: int = size("Width of the cached latent.", 512, maximum=_WIDEST)
    rope_dim: int = size("Width of the rotary part of a key.", 64, maximum=_WIDEST)
    head_dim: int = size("Width of a value, and of the rest of a key.", 128, maximum=_WIDEST)
    q_lora_rank: int = size("Width of the query latent, for the projections.", 1536, maximum=_WIDEST)
    hidden: int = size("Width of the model, for the projections.", 7168, maximum=_WIDEST)

    op = "mla"
    site = ("heads", "kv_len")
    smoothed = each("heads")
    variant_name = "kv_dtype and projections"
    rules = (Rule("kv_len", lambda a: a.kv_len >= a.q_len, _TOO_FEW_KEYS),)

    @classmethod
    def implied(cls, values: Mapping[str, Value], dtype: str) -> dict[str, Value]:
        return {"kv_dtype": "bf16"}

    @classmethod
    def family(cls, dtype: str, variant: int) -> str:
        return f"{cls.op}-{_phase_of(variant)}" + (f"-projections-{dtype}" if variant >= _PROJECTED else "")

    def variant(self) -> Value:
        return _sequence_variant(self.q_len, self.kv_len, self.kv_dtype) + _PROJECTED * self.projections

    def _core_fmas(self) -> tuple[Value, Value]:
        """Per head and sequence: attending in the latent space, and expanding the cache to heads first."""
        pairs = causal_pairs(self.q_len, self.kv_len, self.kv_len)
        expansion = (self.kv_len - self.q_len) * self.kv_lora_rank * 2 * self.head_dim
        absorbed = pairs * (2 * self.kv_lora_rank + self.rope_dim)
        return absorbed, pairs * (2 * self.head_dim + self.rope_dim) + expansion

    def _weights(self) -> Value:
        down = self.hidden * (self.q_lora_rank + self.kv_lora_rank + self.rope_dim)
        per_head = self.q_lora_rank * (self.head_dim + self.rope_dim) + self.head_dim * (
            2 * self.kv_lora_rank + self.hidden
        )
        return self.projections * (down + self.heads * per_head)

    def work(self, dtype: Dtype) -> Work:
        tokens = self.batch * self.q_len
        core = self.batch * self.heads * np.minimum(*self._core_fmas())
        cache = self.batch * self.kv_len * (self.kv_lora_rank + self.rope_dim) * pick(self.kv_dtype, KV_BYTES)
        per_token = self.heads * (2 * self.head_dim + self.rope_dim) + self.projections * 2 * self.hidden
        moved = cache + tokens * per_token * dtype.output_bytes + self._weights() * dtype.weight_bytes
        return Work(flops=FLOPS_PER_FMA * (core + tokens * self._weights()), bytes=moved, memory_bytes=moved)

    def schedule(self, dtype: Dtype, gpu: Hardware) -> Schedule:
        tokens = self.batch * self.q_len
        rows = self.q_len * self.heads
        padded_heads = ceil_div(rows, 16) * 16 / self.q_len
        core = self.batch * padded_heads * np.minimum(*self._core_fmas())
        # The attention itself stays in 16 bits, whatever the weights are.
        core_share = gpu.flops_per_ms / gpu.half_flops_per_ms
        weights = self._weights()
        kv_bytes = pick(self.kv_dtype, KV_BYTES)
        return Schedule(
            flops=FLOPS_PER_FMA * (core * core_share + ceil_div(tokens, 64) * 64 * weights),
            bytes=self.work(dtype).bytes,
            extra_bytes=tokens * self.heads * 4 * self.head_dim * dtype.output_bytes
            + weights * dtype.weight_bytes,
            vector_flops=_SOFTMAX_FLOPS * self.batch * rows * self.kv_len / 2,
            serial_steps=_key_steps(self.q_len, self.kv_len),
            waves=self.batch * ceil_div(rows, TILE) / gpu.sms,
            features={
                "batch": self.batch,
                "q_len": self.q_len,
                "kv_len": self.kv_len,
                "heads": self.heads,
                "kv_bytes": kv_bytes,
                "projections": self.projections,
                "tokens": tokens,
                "waves": self.batch * ceil_div(rows, TILE) / gpu.sms,
                "keys_per_sm": self.batch * self.kv_len / gpu.sms,
            },
            extents={
                "batch": self.batch,
                "q_len": self.q_len,
                "kv_len": self.kv_len,
                "heads": self.heads,
                "kv_lora_rank": self.kv_lora_rank,
                "head_dim": self.head_dim,
                "hidden": self.hidden,
                **_chunk_extent(self.q_len, self.kv_len),
            },
        )
