"""GEMMs, with weights stored (n, k) as a linear layer has them.

A quantised one takes and gives bf16, so narrowing the activations is timed too. Its scales are fixed.
"""

from collections.abc import Callable
from functools import partial
from math import ceil

import torch

from gpucast_collector.failures import Unsupported
from gpucast_collector.runners.base import (
    Compare,
    ReadyKernel,
    float_type,
    picks,
    require_release,
    sampled_products,
)
from gpucast_data.kernels.gemm import Gemm

_FP8 = torch.float8_e4m3fn
_BLOCK = 128
_MX_BLOCK = 32
# PyTorch refuses so few rows on a GPU, so they are padded, as a tile would pad them anyway.
_INT8_TOO_FEW_ROWS = 16
_INT4_MIDDLE = 8
_INT4_K_TILES = 8


def prepare(kernel: Gemm, dtype_name: str, device: torch.device) -> ReadyKernel:
    batch, m, n, k = kernel.batch, kernel.m, kernel.n, kernel.k
    if dtype_name == "int8_wo":
        raise Unsupported("PyTorch's int8_wo GEMM is a plain loop, whose time says nothing of an engine's.")
    if dtype_name == "fp8_block":
        require_release((2, 9), "A GEMM in fp8_block")
    if dtype_name in _QUANTISED:
        if batch > 1:
            raise Unsupported(f"PyTorch has no batched GEMM in {dtype_name}.")
        return _QUANTISED[dtype_name](m, n, k, device)
    dtype = float_type(dtype_name, "GEMM")
    activations = torch.randn(batch, m, k, dtype=dtype, device=device)
    weights = torch.randn(batch, n, k, dtype=dtype, device=device)
    return ReadyKernel(
        inputs=(activations, weights),
        call=(lambda x, w: torch.bmm(x, w.mT)) if batch > 1 else (lambda x, w: torch.mm(x[0], w[0].T)),
        compare=sampled_products(activations, weights),
        kernel_name="bmm" if batch > 1 else "mm",
    )


def _normal(rows: int, columns: int, device: torch.device) -> torch.Tensor:
    return torch.randn(rows, columns, dtype=torch.bfloat16, device=device)


def _against(activations: torch.Tensor, weights: torch.Tensor, narrow: torch.dtype) -> Compare:
    """Keeps only the rows that it needs, rounded to ``narrow``."""
    rows, columns = picks(len(activations), 32, weights.device), picks(len(weights), 32, weights.device)
    left, right = (some.to(narrow).float().double() for some in (activations[rows], weights[columns]))
    return lambda output: (output[rows][:, columns], left @ right.T)


def _scales(dtype: str, m: int, n: int, k: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Ones, in the shapes and strides by which ``_scaled_mm`` tells its recipes apart."""
    ones = partial(torch.ones, device=device)
    if dtype == "fp8_block":
        depth = ceil(k / _BLOCK)
        # cuBLAS reads the weights' scales in rows that are padded to a multiple of four.
        return ones(depth, m).T, ones(ceil(n / _BLOCK), ceil(depth / 4) * 4)[:, :depth].T
    if dtype == "mxfp8":
        depth = ceil(k / _MX_BLOCK / 4) * 4
        left, right = (ones(ceil(side / _BLOCK) * _BLOCK * depth).to(torch.float8_e8m0fnu) for side in (m, n))
        return left, right
    return ones(()), ones(())


def _fp8(dtype: str, m: int, n: int, k: int, device: torch.device) -> ReadyKernel:
    activations, weights = _normal(m, k, device), _normal(n, k, device)
    scales = _scales(dtype, m, n, k, device)
    return ReadyKernel(
        inputs=(activations, weights.to(_FP8)),
        call=lambda x, w: torch._scaled_mm(x.to(_FP8), w.T, *scales, out_dtype=torch.bfloat16),
        compare=_against(activations, weights, _FP8),
        kernel_name="cast+_scaled_mm",
    )


def _int8(m: int, n: int, k: int, device: torch.device) -> ReadyKernel:
    rows = m if m > _INT8_TOO_FEW_ROWS else 2 * _INT8_TOO_FEW_ROWS
    activations, weights = (_normal(side, k, device).mul_(32).clamp_(-127, 127) for side in (rows, n))
    return ReadyKernel(
        inputs=(activations, weights.to(torch.int8)),
        call=lambda x, w: torch._int_mm(x.to(torch.int8), w.T)[:m].to(torch.bfloat16),
        compare=_against(activations[:m], weights, torch.int8),
        kernel_name="cast+_int_mm+cast",
    )


def _int4_weights(m: int, n: int, k: int, device: torch.device) -> ReadyKernel:
    if k % _BLOCK or n % 16:
        raise Unsupported(f"PyTorch's int4 GEMM needs k to be a multiple of {_BLOCK}, and n of 16.")
    activations = _normal(m, k, device)
    codes = torch.randint(0, 16, (n, k), dtype=torch.uint8, device=device)
    # A weight is (code - 8) * scale + zero, with a scale and a zero for each group of k.
    groups = torch.tensor([1, 0], dtype=torch.bfloat16, device=device).repeat(k // _BLOCK, n, 1)
    if device.type == "cpu":
        packed = torch._convert_weight_to_int4pack_for_cpu(codes.int(), _INT4_K_TILES)
        multiply = torch._weight_int4pack_mm_for_cpu
    else:
        packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], _INT4_K_TILES)
        multiply = torch._weight_int4pack_mm
    return ReadyKernel(
        inputs=(activations, packed, groups),
        call=lambda x, w, scales: multiply(x, w, _BLOCK, scales),
        compare=_against(activations, codes.to(torch.int8) - _INT4_MIDDLE, torch.bfloat16),
        kernel_name="_weight_int4pack_mm",
    )


_QUANTISED: dict[str, Callable[[int, int, int, torch.device], ReadyKernel]] = {
    **{dtype: partial(_fp8, dtype) for dtype in ("fp8", "fp8_block", "mxfp8")},
    "int8": _int8,
    "int4": _int4_weights,
}
