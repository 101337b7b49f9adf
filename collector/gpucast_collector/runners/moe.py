"""The routed experts of the busiest GPU, as two grouped GEMMs. The routing is drawn beforehand."""

import math

import torch
from torch.nn.functional import silu

from gpucast_collector.failures import Unsupported
from gpucast_collector.runners.base import ReadyKernel, picks, require_release
from gpucast_data.kernels.moe import Moe

_GRID = 1000
# A token goes to an expert at most once, which bounds the heaviest load.
_HEAVIEST_SHARE = 0.8


def routing(tokens: int, experts: int, top_k: int, skew: float) -> torch.Tensor:
    """Each token's experts. Their loads are drawn from a power law with the exponent ``skew``."""
    if not skew:
        return torch.arange(tokens * top_k).view(tokens, top_k) % experts
    loads = torch.logspace(0, math.log10(max(_HEAVIEST_SHARE * tokens, 1)), _GRID, dtype=torch.float64)
    drawn = loads[torch.multinomial(loads ** (1 - skew), experts, replacement=True)]
    return torch.multinomial(drawn.expand(tokens, experts), top_k)


def prepare(kernel: Moe, dtype_name: str, device: torch.device) -> ReadyKernel:
    tokens, hidden, top_k, gated = kernel.tokens, kernel.hidden, kernel.top_k, kernel.gated
    if dtype_name != "bf16":
        raise Unsupported(f"PyTorch has no grouped GEMM in {dtype_name}.")
    require_release((2, 8), "A grouped GEMM")
    local, width = math.ceil(kernel.experts / kernel.ep), math.ceil(kernel.intermediate / kernel.tp)
    chosen = routing(tokens, kernel.experts, top_k, kernel.skew).flatten()
    here = (chosen // local == (chosen // local).bincount().argmax()).nonzero()[:, 0]
    experts, order = (chosen[here] % local).sort()
    rows = (here[order] // top_k).to(device)
    ends = experts.bincount(minlength=local).cumsum(0).to(device, torch.int32)
    padded = torch.cat([rows, rows[:1]])  # The last group must end before the last row.

    def weights(n: int, k: int) -> torch.Tensor:
        return torch.randn(local, n, k, dtype=torch.bfloat16, device=device).mul_(k**-0.5)

    def activated(values: torch.Tensor) -> torch.Tensor:
        return silu(values[..., :width]) * values[..., width:] if gated else silu(values)

    def call(states: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
        inner = activated(torch._grouped_mm(states[padded], up.mT, offs=ends))
        outer = torch._grouped_mm(inner, down.mT, offs=ends)
        return torch.zeros_like(states).index_add_(0, rows, outer[:-1], alpha=1 / top_k)

    states = torch.randn(tokens, hidden, dtype=torch.bfloat16, device=device)
    up, down = weights((1 + gated) * width, hidden), weights(hidden, width)

    def compare(output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        some = rows[picks(len(rows), 2, device)]
        expected = torch.zeros(len(some), hidden, device=device)
        for at, token in enumerate(some):
            for expert in experts[(rows == token).cpu()].tolist():
                expected[at] += down[expert].float() @ activated(up[expert].float() @ states[token].float())
        return output[some], expected / top_k

    return ReadyKernel(inputs=(states, up, down), call=call, compare=compare, kernel_name="_grouped_mm")
