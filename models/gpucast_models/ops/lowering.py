"""From an operation to calls of the kernels that were measured."""

import math
from functools import singledispatch

from gpucast_data.dtypes import DTYPES
from gpucast_data.gpus import Gpu
from gpucast_data.gpus.fp64 import fp64_slowdown
from gpucast_data.kernels.attention import ATTENTION_BACKWARD, Attention
from gpucast_data.kernels.base import FLOPS_PER_FMA, Call, Hardware
from gpucast_data.kernels.collective import Collective
from gpucast_data.kernels.conv import Conv
from gpucast_data.kernels.elementwise import Elementwise
from gpucast_data.kernels.gemm import Gemm
from gpucast_data.kernels.rowwise import Norm, Softmax
from gpucast_models.ops import operations
from gpucast_models.physics.runtime import hardware_of

_FALLBACKS = {"fp64": ("fp32",), "tf32": ("fp32",), "bf16": ("fp32",), "fp16": ("fp32",), "fp32": ()}
_NARROW_FALLBACKS = ("fp8", "bf16", "fp16", "fp32")
# Memory-bound kernels were measured in fp32, so other formats become fp32 kernels of as many bytes.
_STREAM_DTYPE, _STREAM_BYTES = "fp32", 4
# Loads, addresses and stalls take the rest of the cycles.
_ISSUE_SHARE = 0.6
_FEW_COLUMNS, _HALVES = 8, ("bf16", "fp16")


@singledispatch
def lower(operation: operations.Operation, gpu: Gpu) -> list[Call]:
    """The kernel calls that stand for one run of ``operation``. An empty one has none."""
    raise TypeError(f"No rule lowers a {type(operation).__name__}.")


def runnable(dtype: str, gpu: Gpu) -> str:
    """``dtype``, or the nearest wider format that the GPU computes in."""
    for name in (dtype, *_FALLBACKS.get(dtype, _NARROW_FALLBACKS)):
        if name in DTYPES and any(rate in gpu.peak_tflops for rate in DTYPES[name].compute):
            return name
    return "fp32"


def cuda_cores(gpu: Gpu) -> Hardware:
    """The GPU's peak rates for fp32 arithmetic outside matrix products."""
    return hardware_of(gpu, Elementwise, DTYPES[runnable("fp32", gpu)])


@lower.register
def _matmul(op: operations.Matmul, gpu: Gpu) -> list[Call]:
    if not op.flops:
        return []
    dtype = runnable(op.dtype, gpu)
    is_fp64 = op.dtype == "fp64"
    if is_fp64 or op.is_streamed:
        # An fp64 product comes near the peak that bounds it, as a stream does.
        width = DTYPES[dtype].input_bytes * (1 + is_fp64) * op.batch
        read, written = width * op.k * (op.m + op.n), width * op.m * op.n
        slots = op.flops / FLOPS_PER_FMA * (_ISSUE_SHARE * fp64_slowdown(op.dtype, gpu) if is_fp64 else 1)
        return _stream(operations.Stream(read_bytes=read, written_bytes=written, instructions=slots), gpu)
    tile = "x".join(str(min(max(side, 8), 512)) for side in op.tile) if op.tile else None
    # A matrix times a few columns is its own transpose: the few rows that were measured.
    m, n = (op.n, op.m) if op.n <= _FEW_COLUMNS < op.m and op.dtype in _HALVES and not tile else (op.m, op.n)
    return [Call(Gemm(m=m, n=n, k=op.k, batch=op.batch, tile=tile), dtype)]


@lower.register
def _convolution(op: operations.Convolution, gpu: Gpu) -> list[Call]:
    if not op.flops:
        return []
    taps, pixels = math.prod(op.window), math.prod(op.output)
    side = round(math.sqrt(taps))
    if op.groups == 1 and (taps == 1 or side > operations.LARGEST_WINDOW or len(op.window) == 1):
        # Libraries run these as one product. A huge window is that of a filter's gradient.
        product = operations.Matmul(
            m=op.batch * pixels, n=op.out_channels, k=op.in_channels * taps, dtype=op.dtype
        )
        return _matmul(product, gpu)
    if op.is_filter_gradient:
        return _convolution(op.forward(), gpu)
    # The kernel is 2-D with a square filter: take the nearest such, and scale by the work.
    width = op.output[-1] if len(op.output) > 1 else math.isqrt(pixels)
    height, padding = pixels // width, (side - 1) // 2 if side <= operations.LARGEST_WINDOW else 0
    dtype = runnable(op.dtype, gpu)
    kernel = Conv(
        batch=op.batch,
        in_channels=op.in_channels,
        out_channels=op.out_channels,
        height=height * op.stride + side - 1 - 2 * padding,
        width=width * op.stride + side - 1 - 2 * padding,
        kernel_size=side,
        stride=op.stride,
        padding=padding,
        groups=op.groups,
    )
    share = taps * pixels / (side * side * height * width)
    return [Call(kernel, dtype if dtype in Conv.dtypes else "fp16", share * fp64_slowdown(op.dtype, gpu))]


@lower.register
def _attention(op: operations.FusedAttention, gpu: Gpu) -> list[Call]:
    if not op.flops:
        return []
    dtype = runnable(op.dtype if op.dtype in (*Attention.dtypes, "fp64") else "fp16", gpu)
    kernel = Attention(
        batch=op.batch,
        q_len=op.q_len,
        kv_len=op.kv_len,
        heads=op.heads,
        kv_heads=op.kv_heads,
        head_dim=op.head_dim,
        causal=op.causal and op.kv_len >= op.q_len,
        kv_dtype="fp32" if dtype == "tf32" else dtype,
    )
    return [Call(kernel, dtype, (ATTENTION_BACKWARD if op.backward else 1) * fp64_slowdown(op.dtype, gpu))]


@lower.register
def _stream(op: operations.Stream, gpu: Gpu) -> list[Call]:
    """The measured addition, sized to move as many bytes or to last as long as the arithmetic."""
    hardware = cuda_cores(gpu)
    slots = max(op.instructions, op.fp64_instructions * fp64_slowdown("fp64", gpu, matrix_units=False))
    issue_ms = slots * FLOPS_PER_FMA / (_ISSUE_SHARE * hardware.flops_per_ms)
    moved = max(op.moved_bytes, issue_ms * hardware.bytes_per_ms)
    elements = math.ceil(moved / (3 * _STREAM_BYTES))
    return [Call(Elementwise(elements=elements, kind="add", inputs=2), _STREAM_DTYPE)] if elements else []


@lower.register
def _rowwise(op: operations.Rowwise, gpu: Gpu) -> list[Call]:
    if not op.rows * op.cols:
        return []
    rows = math.ceil(op.moved_bytes / (2 * _STREAM_BYTES * op.cols)) or 1
    if op.kind == "softmax":
        return [Call(Softmax(rows=rows, cols=op.cols), _STREAM_DTYPE)]
    return [Call(Norm(rows=rows, cols=op.cols, kind=op.kind), _STREAM_DTYPE)]


@lower.register
def _solve(op: operations.Solve, gpu: Gpu) -> list[Call]:
    return [call._replace(count=call.count * runs) for part, runs in op.parts() for call in lower(part, gpu)]


@lower.register
def _exchange(op: operations.Exchange, gpu: Gpu) -> list[Call]:
    if op.gpus < 2 or not op.bytes:
        return []
    return [Call(Collective(kind=op.kind, bytes=op.bytes, gpus=op.gpus), "bf16")]
