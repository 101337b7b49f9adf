"""Attention patterns: the formulas against the masks themselves, drawn pair by pair."""

import numpy as np
import pytest

import gpucast
from gpucast_data.dtypes import DTYPES
from gpucast_data.kernels import masks
from gpucast_data.queries.parsing import parse_query

QUERY = {"op": "attention", "gpu": "h100-sxm", "batch": 1, "heads": 1, "head_dim": 128}
LONG = QUERY | {"heads": 32, "q_len": 16384, "kv_len": 16384, "causal": False}


def drawn(**fields):
    kernel = parse_query(QUERY | fields).kernel
    keys = np.arange(kernel.kv_len)
    return kernel, kernel.allows(keys[-kernel.q_len :, None], keys[None, :])


def tiles_in(mask):
    return mask.reshape(len(mask) // 128, 128, -1, 128).any(axis=(1, 3)).sum()


@pytest.mark.parametrize("seed", range(30))
def test_flops_count_each_pair_that_a_mask_keeps(seed):
    draw = np.random.default_rng(seed).integers
    width, height, window = (int(size) for size in draw(1, 14, 3))
    sizes = {"kv_len": width * height, "q_len": int(draw(1, width * height + 1)), "window": window}
    for fields in (
        {"pattern": "strided", "stride": int(draw(1, 20)), "causal": bool(seed % 2)},
        {"pattern": "neighbourhood"},
        {"pattern": "neighbourhood", "grid_width": width},
    ):
        kernel, mask = drawn(**sizes, **fields)
        assert kernel.work(DTYPES["bf16"]).flops == 4 * 128 * mask.sum(), fields


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("stride", "window"), [(64, 64), (128, 128), (512, 512), (1024, 100), (700, 200)])
def test_strided_tiles_are_those_that_hold_a_kept_pair(stride, window, causal):
    _, mask = drawn(q_len=4096, kv_len=4096, pattern="strided", stride=stride, window=window, causal=causal)
    exact = stride % 128 == 0 or stride < 128
    counted = masks.strided_tiles(4096, 4096, window, stride, causal)
    assert counted == pytest.approx(tiles_in(mask), rel=0 if exact else 0.15)


@pytest.mark.parametrize(("width", "window"), [(4096, 255), (64, 7), (64, 13), (32, 17), (256, 7), (512, 3)])
def test_neighbourhood_tiles_are_near_those_that_hold_a_kept_pair(width, window):
    _, mask = drawn(q_len=4096, kv_len=4096, pattern="neighbourhood", window=window, grid_width=width)
    assert masks.neighbourhood_tiles(4096, 4096, window, width) == pytest.approx(tiles_in(mask), rel=0.21)


@pytest.mark.parametrize("block", [16, 32, 64])
def test_small_random_blocks_touch_more_tiles_than_their_density(block):
    blocks = np.random.default_rng(0).random((8192 // block,) * 2) < 0.05
    touched = blocks.reshape(128, 64 // block, 128, -1).any(axis=(1, 3)).mean()
    assert masks.block_tile_share(8192, 0.05, block) == pytest.approx(touched, rel=0.05)


def test_a_mask_saves_only_the_tiles_that_it_skips():
    def speedup(**fields):
        return (
            gpucast.predict(LONG)["runtime_ms"]["value"]
            / gpucast.predict(LONG | fields)["runtime_ms"]["value"]
        )

    assert speedup(pattern="strided", stride=64) == pytest.approx(1, rel=0.02)
    assert speedup(pattern="block_sparse", density=1) == pytest.approx(1, rel=0.02)
    assert 2.8 < speedup(pattern="block_sparse", density=0.25) < 4.4
    assert 8 < speedup(pattern="neighbourhood", grid_width=128, window=7) < 20


def test_a_sparse_answer_is_extrapolated():
    answer = gpucast.predict(LONG | {"pattern": "block-sparse", "density": 0.25})
    assert answer["basis"]["runtime"] == "extrapolated"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"stride": 4}, "stride"),
        ({"pattern": "strided"}, "stride"),
        ({"pattern": "neighbourhood"}, "window"),
        ({"pattern": "neighbourhood", "window": 3, "grid_width": 100}, "grid_width"),
        ({"pattern": "block_sparse"}, "density"),
        ({"pattern": "block_sparse", "density": 0.5, "window": 4}, "window"),
        ({"density": 0.5}, "density"),
    ],
)
def test_a_field_of_another_pattern_or_a_missing_one_is_named(fields, named):
    with pytest.raises(gpucast.InputError) as error:
        gpucast.predict(LONG | fields)
    assert error.value.field == named


def test_a_short_chunk_on_hopper_takes_as_long_as_one_block_needs_to_walk_the_cache():
    def runtime_ms(gpu, heads):
        chunk = QUERY | {"gpu": gpu, "heads": heads, "kv_heads": 1, "q_len": 64, "kv_len": 12_000}
        return gpucast.predict(chunk)["runtime_ms"]["value"]

    assert runtime_ms("h800-sxm", 16) == pytest.approx(0.16, rel=0.25)
    assert runtime_ms("h800-sxm", 128) < 1.4 * runtime_ms("h800-sxm", 16)
    assert runtime_ms("a100-sxm-80gb", 128) > 2.5 * runtime_ms("a100-sxm-80gb", 16)
