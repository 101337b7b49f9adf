"""Kernels as engines run them, where that differs from how they were measured alone."""

import math
from collections.abc import Sequence

import numpy as np

from gpucast_data.dtypes import DTYPES, Dtype
from gpucast_data.gpus import Gpu
from gpucast_data.kernels import Kernel
from gpucast_data.kernels.base import Call
from gpucast_data.kernels.collective import Collective
from gpucast_data.kernels.gemm import Gemm
from gpucast_data.kernels.moe import Moe
from gpucast_data.schema.answers import BASES, BOUNDS, CALIBRATED
from gpucast_models.kernels.device import Costs, Device
from gpucast_models.physics.runtime import hardware_of
from gpucast_models.workloads.llm.precision import runs_as

# An engine picks among several libraries for experts, and on AMD for matrices too, and the one that was
# measured is often not its pick. So this share of their time is that of a usual good kernel.
_USUAL_EXPERTS_SHARE, _USUAL_AMD_MATRICES_SHARE = 0.6, 0.8
# Such a kernel's shares of the data sheet's bandwidth and arithmetic, and its launches in ms.
_USUAL_EXPERTS, _USUAL_MATRIX = (0.8, 0.6, 0.012), (0.88, 0.7, 0.003)
# No table of collectives crosses nodes. This is about the least that NCCL takes over InfiniBand.
_ACROSS_NODES_MS = 0.03


def engine_costs(device: Device, kernels: Sequence[Kernel], dtype: str) -> Costs:
    gpu, stored = device.gpu, DTYPES[dtype]
    costs = device.costs([Call(kernel, dtype) for kernel in kernels])
    time_ms = costs.each.runtime_ms
    shares = {Moe: _USUAL_EXPERTS_SHARE, Gemm: _USUAL_AMD_MATRICES_SHARE * (gpu.vendor == "amd")}
    uncalibrated = np.flatnonzero(costs.bases != BASES.index(CALIBRATED)).tolist()
    for at in uncalibrated:
        if share := shares.get(type(kernels[at])):
            time_ms[at] += share * (_usual_ms(kernels[at], stored, gpu) - time_ms[at])
        elif type(kernel := kernels[at]) is Collective and kernel.gpus > (kernel.gpus_per_node or math.inf):
            time_ms[at] = max(time_ms[at], _ACROSS_NODES_MS)
    is_unpacked = stored.weight_bytes < stored.input_bytes == 2
    if matrices := [at for at in uncalibrated if is_unpacked and type(kernels[at]) is Gemm]:
        # Unpacked weights take the same arithmetic as 16-bit ones, so where that binds they gain nothing.
        plain = engine_costs(device, [kernels[at] for at in matrices], runs_as("fp16", gpu)).each
        least_ms = plain.runtime_ms * (plain.bound == BOUNDS.index("compute"))
        time_ms[matrices] = np.maximum(time_ms[matrices], least_ms)
    return costs


def _usual_ms(kernel: Kernel, dtype: Dtype, gpu: Gpu) -> float:
    hardware = hardware_of(gpu, type(kernel), dtype)
    if type(kernel) is Moe:
        plan, (memory, compute, launch_ms) = kernel.schedule(dtype, hardware), _USUAL_EXPERTS
        moved, flops = plan.bytes + plan.extra_bytes, plan.flops
    else:
        work, (memory, compute, launch_ms) = kernel.work(dtype), _USUAL_MATRIX
        moved, flops = work.bytes, work.flops
    return launch_ms + math.hypot(
        moved / hardware.bytes_per_ms / memory, flops / hardware.flops_per_ms / compute
    )
