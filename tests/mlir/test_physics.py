"""Answers that can be checked against a data sheet or a kernel query."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import gpucast
from gpucast_data.schema.errors import InputError


def lowered(function, *shapes, dtypes=("bfloat16",) * 3):
    args = [jax.ShapeDtypeStruct(*pair) for pair in zip(shapes, dtypes, strict=False)]
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def time_ms(answer):
    return answer["runtime_ms"]["value"]


def kernel_ms(**fields):
    return time_ms(gpucast.predict({"gpu": "h100-sxm"} | fields))


@pytest.mark.parametrize(
    ("gpu", "tflops"),
    [
        ("a100-sxm-80gb", 19.5),
        ("h100-sxm", 67),
        ("v100-sxm-16gb", 7.8),
        ("rtx-4090", 1.29),
        ("b300-sxm", 1.2),
    ],
)
def test_fp64_products_run_at_the_data_sheets_rate(cost, dot, gpu, tflops):
    answer = cost(dot(4096, 4096, 4096, "f64"), gpu=gpu)
    assert answer["speed_of_light_ms"] == pytest.approx(2 * 4096**3 / tflops / 1e9, rel=0.02)
    assert 1 <= time_ms(answer) / answer["speed_of_light_ms"] < 1.5
    times = [time_ms(cost(dot(rows, 8192, 8192, "f64"), gpu=gpu)) for rows in (1, 8, 16, 64, 512)]
    assert times == sorted(times)


@pytest.mark.parametrize(("gpu", "is_slow"), [("rtx-4090", True), ("h100-sxm", False)])
def test_fp64_functions_wait_for_the_few_units_of_a_gaming_gpu(cost, gpu, is_slow):
    single, double = (
        time_ms(
            cost(f"func.func @main(%a: {t}) -> {t} {{ %b = math.tanh %a : {t} return %b : {t} }}", gpu=gpu)
        )
        for t in ("tensor<200000000xf32>", "tensor<100000000xf64>")
    )
    assert double > 2 * single if is_slow else double == pytest.approx(single, rel=0.15)


@pytest.mark.parametrize(
    ("function", "cubes"),
    [
        (jnp.linalg.cholesky, 1 / 3),
        (jnp.linalg.inv, 2 / 3 + 2),
        (jnp.linalg.qr, 8 / 3),
        (jnp.linalg.eigh, 14 / 3),
        (jnp.linalg.svd, 14),
        (lambda a: jax.scipy.linalg.solve_triangular(a, a[:, :1024]), 1 / 4),
    ],
)
def test_solvers_take_their_textbook_work(cost, function, cubes):
    answer = cost(lowered(function, (4096, 4096), dtypes=["float32"]))
    assert answer["flops"] == pytest.approx(cubes * 4096**3, rel=0.01)
    assert answer["runtime_ms"]["low"] >= cubes * 4096**3 / 67e9
    assert answer["basis"]["runtime"] == "extrapolated"
    assert not any("unknown" in warning for warning in answer["warnings"])


@pytest.mark.parametrize(("stored", "dtype"), [("int8", "int8_wo"), ("int4", "int4")])
def test_narrow_weights_are_unpacked_inside_the_product(cost, stored, dtype):
    shapes, dtypes = [(8, 8192), (8192, 28672), (28672,)], ["bfloat16", stored, "bfloat16"]
    answer = cost(lowered(lambda x, w, scale: x @ (w.astype(x.dtype) * scale), *shapes, dtypes=dtypes))
    assert time_ms(answer) == pytest.approx(kernel_ms(op="gemm", m=8, n=28672, k=8192, dtype=dtype))
    assert answer["memory_bytes"]["value"] == answer["argument_bytes"] + answer["result_bytes"]


def test_a_depthwise_filters_gradient_costs_as_its_forward_pass(cost):
    def convolve(x, w):
        layouts = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layouts, 256)

    shapes = (64, 56, 56, 256), (3, 3, 1, 256)
    gradient = cost(lowered(lambda x, w, y: jax.vjp(convolve, x, w)[1](y)[1], *shapes, shapes[0]))
    assert time_ms(gradient) == pytest.approx(time_ms(cost(lowered(convolve, *shapes))))


def test_fused_attention_agrees_with_its_kernel(cost):
    text = lowered(lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True), *[(4, 4096, 32, 128)] * 3)
    sizes = {"batch": 4, "q_len": 4096, "kv_len": 4096, "heads": 32, "head_dim": 128}
    alone_ms = kernel_ms(op="attention", causal=True, dtype="bf16", **sizes)
    assert cost(text, fuse_attention=True)["ops"][0]["runtime_ms"] == pytest.approx(alone_ms)


@pytest.mark.parametrize("name", ["power_limit_w", "sm_clock_mhz"])
def test_a_setting_above_the_gpus_is_named(cost, dot, name):
    assert any(name in warning for warning in cost(dot(), **{name: 5000})["warnings"])


def test_hlo_is_told_from_mlir(cost):
    with pytest.raises(InputError, match="HLO, not MLIR"):
        cost("HloModule jit_f, is_scheduled=true")
