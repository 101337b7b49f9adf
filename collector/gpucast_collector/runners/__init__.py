"""Runners make a kernel ready to run with PyTorch or Triton. Only the worker process imports them."""

import torch

from gpucast_collector.cases import Case
from gpucast_collector.failures import Unsupported
from gpucast_collector.runners import (
    attention,
    collective,
    conv,
    elementwise,
    gemm,
    moe,
    rowwise,
    triton_gemm,
)
from gpucast_collector.runners.base import ReadyKernel
from gpucast_data.kernels.attention import Attention
from gpucast_data.kernels.collective import Collective
from gpucast_data.kernels.conv import Conv
from gpucast_data.kernels.elementwise import Elementwise
from gpucast_data.kernels.gemm import Gemm
from gpucast_data.kernels.mla import Mla
from gpucast_data.kernels.moe import Moe
from gpucast_data.kernels.rowwise import Norm, Softmax


def prepare(case: Case, device: torch.device) -> ReadyKernel:
    """Raises Unsupported for what the library cannot run."""
    match kernel := case.kernel:
        case Gemm() if case.backend == "triton":
            return triton_gemm.prepare(kernel, case.dtype, device, **case.options)
        case Gemm():
            return gemm.prepare(kernel, case.dtype, device)
        case Attention():
            return attention.prepare(kernel, case.dtype, device, case.is_masked)
        case Mla():
            return attention.prepare_latent(kernel, case.dtype, device)
        case Moe():
            return moe.prepare(kernel, case.dtype, device)
        case Conv():
            return conv.prepare(kernel, case.dtype, device)
        case Softmax() | Norm():
            return rowwise.prepare(kernel, case.dtype, device)
        case Elementwise():
            return elementwise.prepare(kernel, case.dtype, device)
        case Collective():
            return collective.prepare(kernel, case.dtype, device)
    raise Unsupported(f"The collector has no runner for {case.op}.")
