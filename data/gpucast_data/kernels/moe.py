"""A mixture-of-experts feed-forward layer."""

from dataclasses import dataclass

import numpy as np

from gpucast_data.dtypes import Dtype
from gpucast_data.fields import declare, size
from gpucast_data.kernels.base import (
    FLOPS_PER_FMA,
    Hardware,
    Kernel,
    Rule,
    Schedule,
    Value,
    Work,
    alignment,
    ceil_div,
    each,
    fill,
)

_MAX_EXPERTS = 65536
_ROW_TILE = 64


@dataclass(frozen=True, kw_only=True)
class Moe(Kernel):
    """The routed experts of one MoE layer, on its busiest GPU, without communication."""

    tokens: int = size("Tokens that enter the layer, over all of its GPUs.")
    hidden: int = size("Width of the model.")
    intermediate: int = size("Width of one expert, before tp splits it.")
    experts: int = size("Experts in the layer.", maximum=_MAX_EXPERTS)
    top_k: int = size("Experts that a token goes to.", maximum=_MAX_EXPERTS)
    tp: int = size("GPUs that split each expert.", 1, maximum=1024)
    ep: int = size("GPUs that split the set of experts.", 1, maximum=_MAX_EXPERTS)
    gated: bool = declare("boolean", "Three matrices an expert (SwiGLU), not two.", True)
    skew: float = declare(
        "number", "Power-law exponent of the experts' load; 0 is an even load.", 1.01, minimum=0, maximum=4
    )

    op = "moe"
    site = ("hidden", "intermediate", "experts", "top_k")
    # Not intermediate: a narrow slice of an expert really can be several times slower than a wide one.
    doublings = each("tokens", "hidden")
    rules = (
        Rule(
            "top_k", lambda e: e.top_k <= e.experts, "top_k must be at most experts ({experts}), got {top_k}."
        ),
        Rule("ep", lambda e: e.ep <= e.experts, "ep must be at most experts ({experts}), got {ep}."),
        Rule(
            "tp",
            lambda e: e.tp <= e.intermediate,
            "tp must be at most intermediate ({intermediate}), got {tp}.",
        ),
    )

    def _expert_weights(self) -> Value:
        return (2 + self.gated) * self.hidden * -(-self.intermediate // self.tp)

    def _even_rows(self) -> Value:
        return -(-self.tokens * self.top_k // self.ep)

    def work(self, dtype: Dtype) -> Work:
        local_experts = ceil_div(self.experts, self.ep)
        rows = self._even_rows()
        expert_bytes = self._expert_weights() * dtype.weight_bytes
        even = np.minimum(local_experts, rows)
        # An uneven load leaves some experts unread, but one token's experts are all different.
        read = np.where(self.skew > 0, np.maximum(even / 3, np.minimum(even, self.top_k / self.ep)), even)
        in_and_out = 2 * self.hidden * dtype.output_bytes
        scratch = rows * (self.hidden + (2 + self.gated) * self.intermediate / self.tp) * dtype.output_bytes
        return Work(
            flops=FLOPS_PER_FMA * rows * self._expert_weights(),
            bytes=read * expert_bytes + np.minimum(self.tokens, rows) * in_and_out,
            memory_bytes=local_experts * expert_bytes + self.tokens * in_and_out + scratch,
        )

    def busiest_rows(self) -> Value:
        """The busiest of ep GPUs is some deviations above the mean: by chance, and by skew."""
        local_experts, mean = ceil_div(self.experts, self.ep), self._even_rows()
        variance = (
            mean * (1 - 1 / self.tokens) + mean * mean * np.log(self.tokens) * self.skew / 4 / local_experts
        )
        busiest = mean + np.minimum(self.skew, 1) * np.sqrt(1.3 * np.log(self.ep) * variance)
        return np.minimum(busiest, self.tokens * np.minimum(local_experts, self.top_k))

    def schedule(self, dtype: Dtype, gpu: Hardware) -> Schedule:
        local_experts = ceil_div(self.experts, self.ep)
        width = self.intermediate / self.tp
        uneven, rows = np.minimum(self.skew, 1), self.busiest_rows()
        even = np.minimum(local_experts, rows)
        scattered = local_experts * (1 - np.exp(-rows / local_experts))
        one_token = np.minimum(even, np.maximum(1, self.top_k / self.ep))
        active = even + uneven * (np.maximum(scattered, one_token) - even)
        weights = self._expert_weights()
        routed = self.tokens * self.top_k
        return Schedule(
            flops=FLOPS_PER_FMA * (rows + active * _ROW_TILE / 2) * weights / fill(width, 64),
            bytes=active * weights * dtype.weight_bytes,
            extra_bytes=rows * (4 * self.hidden + 2 * (2 + self.gated) * width) * dtype.output_bytes,
            # Every GPU routes and combines all tokens, its own or not.
            vector_flops=32 * routed * self.hidden,
            serial_steps=(self.hidden + width) / 256,
            waves=(rows / 128 + active) * ceil_div(self.hidden, 128) / gpu.sms,
            # No hidden, top_k or experts: few models were measured, so trees would use them as names.
            features={
                "tokens": self.tokens,
                "skew": self.skew,
                "gated": self.gated,
                "ep": self.ep,
                "width_alignment": alignment(width, 256),
                "active_experts": active,
                "rows": rows,
                "rows_per_expert": routed / self.experts,
                "up_waves": (rows / 128 + active) * ceil_div(2 * width, 128) / gpu.sms,
                "down_waves": (rows / 128 + active) * ceil_div(self.hidden, 128) / gpu.sms,
            },
            extents={
                "tokens": self.tokens,
                "hidden": self.hidden,
                "intermediate / tp": width,
                "experts / ep": local_experts,
                "top_k": self.top_k,
                "skew": 1 + self.skew,
            },
        )
