"""Attention under a sparse mask or a sliding window, with FlexAttention, which skips the empty tiles."""

from collections.abc import Callable
from math import ceil

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from gpucast_collector.failures import Unsupported
from gpucast_collector.runners.base import ReadyKernel, picks
from gpucast_data.kernels.attention import Attention
from gpucast_data.kernels.masks import TILE

_Mask = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""From the positions of queries and of keys, both among the keys, to which pairs are kept."""


def prepare(kernel: Attention, dtype: torch.dtype, device: torch.device) -> ReadyKernel:
    batch, q_len, kv_len, width = kernel.batch, kernel.q_len, kernel.kv_len, kernel.head_dim
    allows, cached = _mask(kernel, device), kv_len - q_len
    tiles = create_block_mask(
        lambda _, __, query, key: allows(query + cached, key), None, None, q_len, kv_len, device=str(device)
    )
    # Without a reset, Dynamo gives up after a few shapes, and runs the unfused kernel in silence.
    torch.compiler.reset()
    run = (
        flex_attention
        if device.type == "cpu"
        else torch.compile(flex_attention, fullgraph=True, dynamic=False)
    )
    queries = torch.randn(batch, kernel.heads, q_len, width, dtype=dtype, device=device)
    keys = torch.randn(batch, kernel.kv_heads, kv_len, width, dtype=dtype, device=device)
    values = torch.randn_like(keys)

    def compare(output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows = picks(q_len, 16, device)
        kept = allows(rows[:, None] + cached, torch.arange(kv_len, device=device)[None])
        scores = queries[-1, -1, rows].double() @ keys[-1, -1].double().T * width**-0.5
        # A query that sees no key gives zeros.
        weights = scores.masked_fill(~kept, -torch.inf).softmax(-1).nan_to_num()
        return output[-1, -1, rows], weights @ values[-1, -1].double()

    return ReadyKernel(
        inputs=(queries, keys, values),
        call=lambda q, k, v: run(q, k, v, block_mask=tiles, enable_gqa=kernel.heads != kernel.kv_heads),
        compare=compare,
        kernel_name="flex_attention",
    )


def _mask(kernel: Attention, device: torch.device) -> _Mask:
    causal = kernel.causal
    if kernel.pattern == "block_sparse":
        side = kernel.block or TILE
        blocks = ceil(kernel.kv_len / side)
        kept = torch.rand(blocks, blocks, device=device) < (kernel.density or 1)
        return lambda query, key: kept[query // side, key // side] & ((key <= query) | (not causal))
    if kernel.pattern != "dense":
        return kernel.allows
    if not causal:
        raise Unsupported(
            "The collector measures a window only under a causal mask. Use pattern neighbourhood."
        )
    window = kernel.window or kernel.kv_len
    return lambda query, key: (key <= query) & (query - key < window)
