"""Modules of one op, against kernel queries and counts by hand."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import flex_attention

import gpucast
from gpucast_data.schema.errors import InputError

SIDE = 4096


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def cost(function, *shapes, dtype=torch.float32, **more):
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes or [(SIDE, SIDE)]]
    return gpucast.predict_module(Calls(function), inputs, **{"gpu": "h100-sxm"} | more)


@pytest.mark.parametrize(
    ("function", "shape", "query"),
    [
        (lambda x: x @ x, (SIDE, SIDE), {"op": "gemm", "m": SIDE, "n": SIDE, "k": SIDE}),
        (lambda x: x.softmax(-1), (32768, SIDE), {"op": "softmax", "rows": 32768, "cols": SIDE}),
    ],
)
def test_the_interval_of_one_kernel_holds_its_time_alone(function, shape, query):
    alone_ms = gpucast.predict(query | {"gpu": "h100-sxm", "dtype": "bf16"})["runtime_ms"]["value"]
    runtime_ms = cost(function, shape, dtype=torch.bfloat16)["runtime_ms"]
    assert runtime_ms["low"] <= alone_ms <= runtime_ms["high"]


@pytest.mark.parametrize(
    ("function", "dtype", "cubes"),
    [
        (torch.linalg.cholesky, torch.float32, 1 / 3),
        (torch.linalg.inv, torch.float32, 8 / 3),
        (torch.linalg.svd, torch.float32, 14),
        (lambda x: torch.cdist(x, x), torch.float32, 2),
        (lambda x: functional.bilinear(x, x, x.expand(2, -1, -1)), torch.float32, 4),
        (lambda x: x @ x, torch.complex64, 8),
        (lambda x: x @ x, torch.float64, 2),
    ],
)
def test_hidden_arithmetic_bounds_the_time(function, dtype, cubes):
    answer = cost(function, dtype=dtype)
    assert answer["speed_of_light_ms"] == pytest.approx(cubes * SIDE**3 / 66.9e9, rel=0.05)
    assert not any("unknown" in warning for warning in answer["warnings"])


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: functional.layer_norm(x, x.shape[1:]), (4096, 64, 8, 8)),
        (lambda x: x.softmax(1), (64, 2, 512, 512)),
        (lambda x: x.index_add(0, x[0, :8].long(), x[:8]), (SIDE, SIDE)),
    ],
)
def test_these_take_as_long_as_a_few_copies(function, shape):
    assert 1 <= cost(function, shape)["device_ms"] / cost(torch.clone, shape)["device_ms"] < 3.5


def test_a_bag_reads_only_its_rows_of_the_table():
    answer = cost(lambda ids, table: functional.embedding_bag(ids.long(), table), (SIDE, 20), (10**8, 128))
    assert answer["speed_of_light_ms"] == pytest.approx(SIDE * 21 * 128 * 4 / 3.35e9, rel=0.1)


def test_a_router_has_no_unknown_op():
    answer = cost(lambda x: x.topk(2).indices.flatten().sort().values.int().histc(8, 0, 7), (SIDE, 8))
    assert {"topk", "sort", "histc"} <= {op["op"] for op in answer["ops"]}
    assert not any("unknown" in warning for warning in answer["warnings"])


@pytest.mark.parametrize(
    ("function", "products", "warning"),
    [
        (lambda x: flex_attention(x, x, x), 2, "flex_attention"),
        (lambda x: torch.cond(x.sum() > 0, lambda y: y @ y, lambda y: y + 1, (x,)), 1, "true branch"),
        (lambda x: (x @ x).cpu(), 1, "to the CPU"),
        (lambda x: functional.scaled_dot_product_attention(x, x, x, x[0, 0]), 2, "with a mask"),
    ],
)
def test_what_was_assumed_is_said(function, products, warning):
    answer = cost(function, (64, 32, 128, 128), dtype=torch.float16)
    assert answer["flops"] == products * 2 * 64 * 32 * 128**3
    assert any(warning in own for own in answer["warnings"])


def test_what_a_gpu_would_refuse_or_a_trace_cannot_hold_is_named():
    with pytest.raises(InputError, match="both bfloat16 and float32"):
        gpucast.predict_module(nn.Linear(8, 8).bfloat16(), torch.empty(4, 8), gpu="l4")
    with pytest.raises(InputError, match="sparse tensors"):
        gpucast.predict_module(nn.Embedding(9, 8, sparse=True), torch.ones(4).long(), gpu="l4", training=True)


def test_a_matrix_times_a_vector_takes_as_long_as_reading_it():
    answer = cost(torch.matmul, (SIDE, 2**17), (2**17, 1))
    assert 1 <= answer["device_ms"] / (4 * SIDE * 2**17 / 3.35e9) < 1.5


def test_one_short_call_is_its_launch_and_its_wait():
    answer = cost(torch.relu, (8, 8))
    assert answer["bound"] == "launch"
    assert answer["runtime_ms"]["value"] >= answer["host_ms"] + answer["wait_ms"] > 3 * answer["device_ms"]


def test_a_few_long_rows_leave_most_of_the_gpu_idle():
    def norm_ms(rows):
        return cost(lambda x: functional.layer_norm(x, x.shape[1:]), (rows, 2**26 // rows))["device_ms"]

    assert norm_ms(8) > 10 * norm_ms(2**14)


def test_a_transposed_convolution_pays_for_the_channels_that_pad_its_tiles():
    def taken_ms(channels):
        shapes = (16, 64, 32, 64, 64), (64, channels, 3, 3, 3)
        return cost(functional.conv_transpose3d, *shapes)["device_ms"]

    assert taken_ms(64) / 4 < taken_ms(8) < taken_ms(64)
