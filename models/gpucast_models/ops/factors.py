"""A classed kernel's time: the smooth maximum of its roofs, each scaled by factors from whole programs.

A factor is the exponential of a weighted sum of terms. A term that starts with @ belongs to one GPU or
architecture. PyTorch's and MLIR's answers use the same weights.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpucast_data.dtypes import DTYPES
from gpucast_data.kernels.gemm import Gemm
from gpucast_models.bundle.family import gpu_key
from gpucast_models.kernels.device import Device
from gpucast_models.ops.classes import IMPLICIT, PRODUCTS, ROUGH, UNKNOWN, ClassedKernel
from gpucast_models.ops.lowering import runnable
from gpucast_models.ops.operations import Convolution, Product, Rowwise, Stream
from gpucast_models.physics.runtime import hardware_of

OVERLAP = 4
"""The p of the p-norm that joins times which overlap."""
# Where fitting starts. An SM finishes a warp's visits in about this many cycles.
_VISITS_PER_SM_CYCLE = 4
_BLOCK_BYTES_PER_CYCLE = 4
_IMPLICIT_PEAK_SHARE = 0.6
# Gathering the rows of an implicit product holds an SM to this rate, however fast its tensor cores are.
_GATHERED_FLOPS_PER_SM_CYCLE = 2048
# No factor makes a kernel shorter than its start and end.
_START_MS = 0.002

Terms = list[tuple[str, float]]


class Roof(NamedTuple):
    """One limit on a run of a kernel."""

    base_ms: float
    terms: Terms


def roofs_of(kernel: ClassedKernel, alone_ms: float, device: Device, common: Terms) -> list[Roof]:
    """``alone_ms`` is what the kernel models give for its operation. Every roof gets the ``common`` terms."""
    gpu, kind = device.gpu, kernel.kind
    key = gpu_key(gpu)
    if kind in (UNKNOWN, ROUGH):
        return [Roof(alone_ms, [(f"@{key}", 1)])]
    cycles_per_ms = 1e3 * gpu.boost_clock_mhz * min((device.sm_clock_mhz or math.inf) / gpu.max_clock_mhz, 1)
    common = [(f"@{key}", 1), *common]
    main = [*common, *_main_terms(kernel, device)]
    if kind in IMPLICIT:
        return [Roof(_implicit_ms(kernel, device, cycles_per_ms), main)]
    roofs = [Roof(alone_ms, main), Roof(_START_MS, [])]
    if kernel.visits:
        issue_ms = kernel.visits / (_VISITS_PER_SM_CYCLE * gpu.sms * cycles_per_ms)
        roofs.append(Roof(issue_ms, [*common, (f"{kind} issue", 1), (f"@{key} issue", 1)]))
    if kernel.serial_bytes:
        serial_ms = kernel.serial_bytes / (_BLOCK_BYTES_PER_CYCLE * cycles_per_ms)
        roofs.append(Roof(serial_ms, [(f"{kind} serial", 1), (f"@{key} serial", 1)]))
    return roofs


def _main_terms(kernel: ClassedKernel, device: Device) -> Iterator[tuple[str, float]]:
    gpu, kind, operation = device.gpu, kernel.kind, kernel.operation
    key = gpu_key(gpu)
    yield kind, 1
    yield from ((f"{kind} {trait}", value) for trait, value in kernel.traits.items() if value)
    if isinstance(operation, Product) and kind != "matvec":
        # Libraries have their own kernels for each architecture and format.
        dtype = runnable(operation.dtype, gpu)
        unit = dtype if dtype in ("fp32", "tf32") else "tensor"
        yield f"{kind} {unit}", 1
        yield f"@{key} {unit} products", kind in PRODUCTS
        yield f"@{key} {unit} {kind}", 1
        if isinstance(operation, Convolution):
            yield f"@{gpu.architecture} {unit} {kind} library", 1
        return
    yield f"@{key} streams", 1
    yield f"@{key} {kind}", 1
    if isinstance(operation, Stream | Rowwise):
        # What the kernel before it wrote is still in L2, if it is small enough.
        yield "in_l2", 1 / (1 + (operation.moved_bytes / (gpu.l2_mib * 2**20)) ** OVERLAP)


def _implicit_ms(kernel: ClassedKernel, device: Device, cycles_per_ms: float) -> float:
    gpu, conv = device.gpu, kernel.operation
    assert isinstance(conv, Convolution)
    dtype = DTYPES[runnable(conv.dtype, gpu)]
    slowed = cycles_per_ms / (1e3 * gpu.boost_clock_mhz)
    peak = _IMPLICIT_PEAK_SHARE * hardware_of(gpu, Gemm, dtype).flops_per_ms * slowed
    gathered = _GATHERED_FLOPS_PER_SM_CYCLE * 4 / dtype.input_bytes * gpu.sms * cycles_per_ms
    return float(_START_MS + kernel.padded_flops * (1 / peak + 1 / gathered))


def kernel_ms(roofs: list[Roof], weights: Mapping[str, float]) -> float:
    scaled = (
        roof.base_ms * math.exp(sum(weights.get(term, 0) * value for term, value in roof.terms))
        for roof in roofs
    )
    return float(sum(time_ms**OVERLAP for time_ms in scaled) ** (1 / OVERLAP))
