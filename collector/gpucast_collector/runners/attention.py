"""Attention and latent attention, with the fused kernel that PyTorch chooses."""

from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

from gpucast_collector.failures import Unsupported
from gpucast_collector.runners.base import FLOATS, ReadyKernel, float_type, picks
from gpucast_data.kernels.attention import Attention
from gpucast_data.kernels.mla import Mla


def prepare(kernel: Attention, dtype_name: str, device: torch.device, masked: bool) -> ReadyKernel:
    batch, q_len, kv_len, width = kernel.batch, kernel.q_len, kernel.kv_len, kernel.head_dim
    dtype = float_type(dtype_name, "attention")
    if FLOATS.get(kernel.kv_dtype) != dtype:
        raise Unsupported("PyTorch's attention needs the KV cache in the format of the queries.")
    span = min(kernel.window or kv_len, kv_len)
    if masked:
        from gpucast_collector.runners import masked_attention  # Slow to import.

        return masked_attention.prepare(kernel, dtype, device)
    queries = torch.randn(batch, kernel.heads, q_len, width, dtype=dtype, device=device)
    keys = torch.randn(batch, kernel.kv_heads, span, width, dtype=dtype, device=device)
    return _fused(queries, keys, torch.randn_like(keys), causal=kernel.causal)


def prepare_latent(kernel: Mla, dtype_name: str, device: torch.device) -> ReadyKernel:
    """A whole prompt on expanded heads, or one new token in the latent space."""
    batch, heads, q_len, kv_len = kernel.batch, kernel.heads, kernel.q_len, kernel.kv_len
    if kernel.projections:
        raise Unsupported("The collector measures MLA without its projections. Measure those as GEMMs.")
    normal = partial(torch.randn, dtype=float_type(kernel.kv_dtype, "latent attention"), device=device)
    if kernel.kv_dtype != dtype_name:
        raise Unsupported("PyTorch's attention needs the KV cache in the format of the queries.")
    if q_len == kv_len:
        queries, keys = (normal(batch, heads, q_len, kernel.head_dim + kernel.rope_dim) for _ in range(2))
        return _fused(queries, keys, normal(batch, heads, q_len, kernel.head_dim), causal=True)
    if q_len > 1:
        raise Unsupported("The collector measures MLA on a whole prompt or on one new token.")

    rank = kernel.kv_lora_rank
    width = rank + kernel.rope_dim
    queries, cache = normal(batch, heads, width), normal(batch, kv_len, width)

    def call(queries: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
        return torch.bmm(torch.bmm(queries * width**-0.5, cache.mT).softmax(-1), cache[..., :rank])

    return ReadyKernel(
        inputs=(queries, cache),
        call=call,
        compare=lambda out: (out[-1], _exact(queries[-1], cache[-1], cache[-1, :, :rank], kv_len)),
        kernel_name="bmm+softmax+bmm",
    )


def _fused(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, causal: bool) -> ReadyKernel:
    """The tensors are (batch, heads, tokens, width), and the queries are the last of the tokens."""
    (batch, heads, q_len, _), (_, kv_heads, kv_len, _) = queries.shape, keys.shape
    options: dict[str, Any] = {"is_causal": causal and q_len == kv_len > 1, "enable_gqa": heads != kv_heads}
    backend = SDPBackend(torch._fused_sdp_choice(queries, keys, values, **options))
    # The plain kernel holds every score in memory, which is another workload. The twin may use it.
    if backend == SDPBackend.MATH and queries.is_cuda:
        raise Unsupported("PyTorch has no fused attention for these sizes in this format.")
    name = backend.name.lower()
    if causal and 1 < q_len < kv_len:
        from torch.nn.attention.bias import causal_lower_right  # Slow to import.

        # is_causal would align the queries with the first keys.
        options["attn_mask"], name = causal_lower_right(q_len, kv_len), "causal_lower_right"

    def compare(output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows = picks(q_len, 16, queries.device)
        last_keys = rows + kv_len - q_len if causal else kv_len
        corners = [(0, 0, 0), (batch - 1, heads - 1, kv_heads - 1)]
        expected = [
            _exact(queries[at, head, rows], keys[at, shared], values[at, shared], last_keys)
            for at, head, shared in corners
        ]
        return torch.stack([output[at, head, rows] for at, head, _ in corners]), torch.stack(expected)

    return ReadyKernel(
        inputs=(queries, keys, values),
        call=lambda q, k, v: scaled_dot_product_attention(q, k, v, **options),
        compare=compare,
        kernel_name=f"sdpa:{name}",
    )


def _exact(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, last_keys: torch.Tensor | int
) -> torch.Tensor:
    """One head in 64 bits. Each query sees the keys up to its entry in ``last_keys``."""
    scores = queries.double() @ keys.double().T * queries.shape[-1] ** -0.5
    limits = torch.as_tensor(last_keys, device=keys.device).reshape(-1, 1)
    hidden = torch.arange(len(keys), device=keys.device) > limits
    return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ values.double()
