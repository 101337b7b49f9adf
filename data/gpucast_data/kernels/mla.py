"""DeepSeek's latent attention."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gpucast_data.dtypes import Dtype
from gpucast_data.fields import declare, size
from gpucast_data.kernels.base import (
    FLOPS_PER_FMA,
    Hardware,
    Rule,
    Schedule,
    Value,
    Work,
    ceil_div,
    each,
    pick,
)
from gpucast_data.kernels.masks import TILE, causal_pairs
from gpucast_data.kernels.sequences import (
    KV_BYTES,
    SOFTMAX_FLOPS,
    TOO_FEW_KEYS,
    Sequential,
    chunk_extent,
    key_steps,
    kv_dtype_field,
    phase_of,
    sequence_variant,
)

_WIDEST = 65536
# Added to the variant of latent attention that includes its projections.
_PROJECTED = 16


@dataclass(frozen=True, kw_only=True)
class Mla(Sequential):
    """Causal multi-head latent attention. The default sizes are DeepSeek-V3's."""

    kv_dtype: str = kv_dtype_field()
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
    rules = (Rule("kv_len", lambda a: a.kv_len >= a.q_len, TOO_FEW_KEYS),)

    @classmethod
    def implied(cls, values: Mapping[str, Value], dtype: str) -> dict[str, Value]:
        return {"kv_dtype": "bf16"}

    @classmethod
    def family(cls, dtype: str, variant: int) -> str:
        return f"{cls.op}-{phase_of(variant)}" + (f"-projections-{dtype}" if variant >= _PROJECTED else "")

    def variant(self) -> Value:
        return sequence_variant(self.q_len, self.kv_len, self.kv_dtype) + _PROJECTED * self.projections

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
            vector_flops=SOFTMAX_FLOPS * self.batch * rows * self.kv_len / 2,
            serial_steps=key_steps(self.q_len, self.kv_len),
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
                **chunk_extent(self.q_len, self.kv_len),
            },
        )
