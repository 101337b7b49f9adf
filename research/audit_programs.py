"""Write the audit's StableHLO: whole networks, and the operators that no kernel query can describe.

python -m research.audit_programs

A case is known by its text, so rows that were measured before a change no longer count as the audit's.
"""

import gzip
import json
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gpucast_collector.sweeps import audit

Tree = Any
"""Nested lists and tuples of arrays, or of their shapes."""
F32, F16, BF16, I32 = "float32", "float16", "bfloat16", "int32"


def tensor(*shape: int, dtype: str = F32) -> Tree:
    return jax.ShapeDtypeStruct(shape, dtype)


def dense_layers(*widths: int) -> Tree:
    return [(tensor(before, after), tensor(after)) for before, after in pairwise(widths)]


def mlp(layers: Tree, x: Array) -> Tree:
    for weight, bias in layers[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def train_step(layers: Tree, momenta: Tree, x: Array, labels: Array) -> Tree:
    def loss(layers: Tree) -> Array:
        return -jnp.take_along_axis(jax.nn.log_softmax(mlp(layers, x)), labels[:, None], 1).mean()

    momenta = jax.tree.map(lambda old, new: 0.9 * old + new, momenta, jax.grad(loss)(layers))
    return jax.tree.map(lambda weight, step: weight - 0.01 * step, layers, momenta), momenta


def convnet(filters: Tree, head: Array, x: Array) -> Array:
    for stride, weight in zip((2, 1, 2), filters, strict=True):
        layouts = ("NHWC", "HWIO", "NHWC")
        x = jax.nn.relu(lax.conv_general_dilated(x, weight, (stride, stride), "SAME", None, None, layouts))
        if len(weight) > 3:
            x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
    return x.mean((1, 2)) @ head


def lstm(weight: Array, bias: Array, steps: Array) -> Tree:
    def step(state: Tree, x: Array) -> Tree:
        keep, add, new, show = jnp.split(jnp.concatenate([x, state[0]], -1) @ weight + bias, 4, -1)
        cell = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(add) * jnp.tanh(new)
        hidden = jax.nn.sigmoid(show) * jnp.tanh(cell)
        return (hidden, cell), hidden

    return lax.scan(step, (jnp.zeros((steps.shape[1], len(bias) // 4)),) * 2, steps)[1]


def block_weights(width: int, dtype: str) -> Tree:
    shapes = [(width,), (width, 3 * width), (width, width), (width,), (width, 4 * width), (4 * width, width)]
    return [tensor(*shape, dtype=dtype) for shape in shapes]


def block(weights: Tree, x: Array) -> Tree:
    first_gain, into, out, second_gain, up, down = weights
    projected = (jax.nn.standardize(x) * first_gain) @ into
    q, k, v = (part.reshape(*x.shape[:2], -1, 64) for part in jnp.split(projected, 3, -1))
    scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), jnp.einsum("bqhw,bkhw->bhqk", q, k) / 8, -1e4)
    x += jnp.einsum("bhqk,bkhw->bqhw", jax.nn.softmax(scores), v).reshape(x.shape) @ out
    return x + jax.nn.gelu((jax.nn.standardize(x) * second_gain) @ up) @ down


def block_gradient(weights: Tree, x: Array) -> Tree:
    return jax.grad(lambda weights: (block(weights, x).astype(F32) ** 2).mean())(weights)


def gpt(embedding: Array, blocks: Tree, tokens: Array) -> Array:
    x = embedding[tokens]
    for weights in blocks:
        x = block(weights, x)
    return jax.nn.standardize(x) @ embedding.T


def router(gate: Array, up: Array, down: Array, experts: Array, x: Array) -> Array:
    x += (jax.nn.silu(x @ gate) * (x @ up)) @ down
    return jnp.sort(jax.nn.softmax(x @ experts))[:, -2:]


def conv(
    inputs: tuple[int, ...],
    out_channels: int,
    side: int,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
    transposed: bool = False,
) -> Tree:
    """As PyTorch's layers are by default: fp32, with channels first."""
    rank = len(inputs) - 2
    options: dict[str, Any] = {
        "window_strides": (1 if transposed else stride,) * rank,
        "padding": [(side - 1,) * 2] * rank if transposed else "VALID",
        "lhs_dilation": (stride if transposed else 1,) * rank,
        "rhs_dilation": (dilation,) * rank,
        "feature_group_count": groups,
    }
    filters = tensor(out_channels, inputs[1] // groups, *(side,) * rank)
    return partial(lax.conv_general_dilated, **options), tensor(*inputs), filters


GPT2 = tensor(50257, 768), [block_weights(768, F32)] * 12
WIDE = dense_layers(1024, 4096, 4096, 1000)
FILTERS = [tensor(7, 7, 3, 64), tensor(3, 3, 64, 64), tensor(3, 3, 64, 128)]
GRAPHS: dict[str, Tree] = {
    "mlp": (mlp, dense_layers(784, 1024, 1024, 10), tensor(256, 784)),
    "wide_mlp": (mlp, WIDE, tensor(8192, 1024)),
    "train_step": (train_step, WIDE, WIDE, tensor(512, 1024), tensor(512, dtype=I32)),
    "convnet": (convnet, FILTERS, tensor(128, 1000), tensor(32, 224, 224, 3)),
    "lstm": (lstm, tensor(768, 2048), tensor(2048), tensor(100, 64, 256)),
    "transformer_block": (block, block_weights(1024, F16), tensor(8, 512, 1024, dtype=F16)),
    "block_gradient": (block_gradient, block_weights(1024, BF16), tensor(4, 512, 1024, dtype=BF16)),
    "gpt2_small": (gpt, *GPT2, tensor(1, 512, dtype=I32)),
    "router": (router, *[tensor(512, 1536)] * 2, tensor(1536, 512), tensor(512, 16), tensor(128, 512)),
}
CUBE = tensor(64, 1024, 1024)
OPERATORS: dict[str, Tree] = {
    "conv_1d": conv((32, 64, 16384), 128, 3),
    "conv_1d_dilated": conv((32, 64, 32768), 128, 3, stride=3, dilation=4),
    "conv_1d_transposed": conv((16, 64, 8192), 64, 5, stride=2, transposed=True),
    "conv_2d_dilated": conv((8, 32, 256, 256), 64, 3, dilation=2),
    "conv_2d_depthwise": conv((16, 64, 256, 256), 64, 3, groups=64),
    "conv_2d_transposed": conv((8, 64, 192, 192), 64, 3, transposed=True),
    "conv_2d_transposed_strided": conv((8, 64, 128, 128), 32, 4, stride=2, transposed=True),
    "conv_3d": conv((4, 32, 48, 48, 48), 32, 3),
    "conv_3d_three_channels": conv((8, 3, 64, 64, 64), 64, 3),
    "conv_3d_transposed": conv((4, 32, 24, 32, 32), 16, 3, stride=2, transposed=True),
    "sum_of_rows": (partial(jnp.sum, axis=2), CUBE),
    "sum_of_columns": (partial(jnp.sum, axis=1), CUBE),
    "sum_of_all": (jnp.sum, CUBE),
    "argmax_of_columns": (partial(jnp.argmax, axis=1), CUBE),
    "variance_of_channels": (partial(jnp.var, axis=(0, 2)), CUBE),
    "matrix_by_vector": (jnp.matmul, tensor(2048, 32768), tensor(32768)),
}


def case(name: str, function: Callable[..., Tree], *arguments: Tree) -> dict[str, str]:
    lowered = jax.jit(lambda *given: function(*given)).trace(*arguments).lower(lowering_platforms=("cuda",))
    return {"op": "mlir", "entry": name, "text": lowered.as_text().replace("@main", f"@{name}")}


def main() -> None:
    for part, programs in {"graphs": GRAPHS, "operators": OPERATORS}.items():
        cases = [case(name, *program) for name, program in programs.items()]
        sweep = json.dumps({"version": 1, "power": part == "graphs", "cases": cases})
        path = Path(audit.__file__).with_name(f"{part}.stablehlo.json.gz")
        path.write_bytes(gzip.compress(sweep.encode(), mtime=0))


if __name__ == "__main__":
    main()
