"""Attention masks: the pairs that each keeps, and the tiles that a kernel must visit to reach them.

The queries are the last ``q_len`` of ``kv_len`` tokens. A kernel computes a tile whole if any pair in it is
kept, so a fine pattern saves far less time than it saves pairs.
"""

import numpy as np

from gpucast_data.kernels.base import Value, ceil_div

TILE = 128
"""Queries, and keys, in the tile of a fused kernel."""
_SMALLEST_TILE = 64


def causal_pairs(q_len: Value, kv_len: Value, window: Value, stride: Value = 1) -> Value:
    """The pairs whose key is under ``window`` tokens before its query, by a multiple of ``stride``."""

    def up_to(length: Value) -> Value:
        ramp = np.minimum(length, window)
        whole = ramp // stride
        in_ramp = stride * whole * (whole + 1) // 2 + ramp % stride * (whole + 1)
        return in_ramp + (length - ramp) * -(-ramp // stride)

    return up_to(kv_len) - up_to(kv_len - q_len)


def strided_pairs(q_len: Value, kv_len: Value, window: Value, stride: Value, causal: Value) -> Value:
    """A query sees the keys under ``window`` tokens away, and every ``stride``-th beyond them."""

    def behind(length: Value) -> Value:
        far = causal_pairs(q_len, length, length, stride) - causal_pairs(q_len, length, window, stride)
        return causal_pairs(q_len, length, window) + far

    # The keys after a query are those among the queries, mirrored.
    return behind(kv_len) + np.where(causal, 0, behind(q_len) - q_len)


def strided_tiles(q_len: Value, kv_len: Value, window: Value, stride: Value, causal: Value) -> Value:
    """The same mask, a tile at a time. A diagonal that is off the tiles' corners runs through two."""
    step = np.where(stride % TILE == 0, stride / TILE, np.maximum(1, stride / (2 * TILE)))
    reach = ceil_div(window - 1, TILE) + 1
    return strided_pairs(ceil_div(q_len, TILE), ceil_div(kv_len, TILE), reach, step, causal)


def neighbourhood_pairs(q_len: Value, kv_len: Value, window: Value, width: Value) -> Value:
    """A query sees a square of ``window`` by ``window`` keys, on a grid whose rows hold ``width`` tokens."""
    return q_len * np.minimum(window, width) * np.minimum(window, kv_len // width)


def neighbourhood_tiles(q_len: Value, kv_len: Value, window: Value, width: Value) -> Value:
    """With the tokens in the order of the grid's rows, a tile needs a band of them, or a part of each row."""
    across, down = np.minimum(window, width) // 2, np.minimum(window, kv_len // width) // 2
    ragged = (width % TILE > 0) & (TILE % width > 0)
    band = 1 + 2 * ceil_div(down * width + across * (ragged | (width > TILE)), TILE)
    by_row = (2 * down + 1) * (1 + 2 * ceil_div(across, TILE))
    return ceil_div(q_len, TILE) * np.minimum(np.minimum(band, by_row), ceil_div(kv_len, TILE))


def block_tile_share(q_len: Value, density: Value, block: Value) -> Value:
    """The chance that a tile holds any kept block. For small blocks, kernels use their smallest tiles."""
    tile = np.maximum(block, _SMALLEST_TILE)
    return 1 - (1 - density) ** (ceil_div(np.minimum(q_len, tile), block) * ceil_div(tile, block))
