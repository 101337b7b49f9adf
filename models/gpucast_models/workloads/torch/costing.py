"""A trace's kernels on one GPU, as the kernel models alone cost them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpucast_data.gpus import Gpu
from gpucast_data.workloads.torch import TorchSettings
from gpucast_models.bundle.family import gpu_key
from gpucast_models.kernels.device import Device
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.ops.classes import PRODUCTS, ClassedKernel
from gpucast_models.ops.costing import cost_operations, product_times_ms
from gpucast_models.ops.lowering import runnable
from gpucast_models.ops.operations import Stream
from gpucast_models.stats.arrays import Floats, Ints, Mask
from gpucast_models.workloads.torch.lowering import kernels_of
from gpucast_models.workloads.torch.trace import Trace

_MATMULS = ("matmul", "batched_matmul")


@dataclass(frozen=True, kw_only=True)
class Costed:
    """A step's kernels. Each array has an entry for each of ``kernels``, summed over all its runs."""

    trace: Trace
    device: Device
    kernels: Sequence[ClassedKernel]
    op_of: Ints
    """The position in the trace of the op that launches it."""
    alone_ms: Floats
    """Its time as measured alone, before the factors that whole networks taught."""
    power_w: Floats
    compute_ms: Floats
    """The least time for its products at the data sheet's rate."""
    runs: Floats
    launches: Floats
    flops: list[int]

    @property
    def gpu(self) -> Gpu:
        return self.device.gpu

    @cached_property
    def is_product(self) -> Mask:
        return np.array([kernel.kind in PRODUCTS for kernel in self.kernels])

    @cached_property
    def product_times_ms(self) -> dict[str, float]:
        return product_times_ms(
            zip((kernel.operation for kernel in self.kernels), self.alone_ms, strict=True)
        )

    @cached_property
    def dtype(self) -> str:
        """That of the products that take the most time, or else of the largest result."""
        times_ms = self.product_times_ms
        largest = max((it for op in self.trace.ops for it in op.outputs), key=lambda it: it.bytes)
        return runnable(max(times_ms, key=times_ms.__getitem__, default=largest.dtype), self.gpu)

    @property
    def setup(self) -> str:
        """The GPU, and the formats that share its libraries' kernels."""
        return f"{gpu_key(self.gpu)} {self.dtype if self.dtype in ('fp32', 'tf32') else 'tensor'}"

    def matmul_share(self, times_ms: Floats) -> float:
        return float(times_ms[[kernel.kind in _MATMULS for kernel in self.kernels]].sum() / times_ms.sum())

    @cached_property
    def speed_of_light_ms(self) -> float:
        return float(np.maximum(*self.roofs_ms).sum())

    @cached_property
    def roofs_ms(self) -> tuple[Floats, Floats]:
        """For each op, the least time that arithmetic and DRAM allow."""
        moved = np.zeros(len(self.trace.ops))
        for kernel, at in zip(self.kernels, self.op_of, strict=True):
            op, own = self.trace.ops[at], kernel.operation
            least: float = op.bytes
            # A gather reads less than its operands hold.
            if isinstance(own, Stream) and kernel.kind in ("rearrange", "pointwise", "reorder", "cast"):
                least = min(least, own.moved_bytes)
            moved[at] = max(moved[at], least * op.count)
        compute_ms = np.bincount(self.op_of, self.compute_ms, len(moved)).astype(float)
        return compute_ms, moved / (self.gpu.bandwidth_gb_s * 1e6)


def cost(predictor: KernelPredictor, trace: Trace, gpu: Gpu, settings: TorchSettings) -> Costed:
    device = Device(
        predictor=predictor, gpu=gpu, power_limit_w=settings.power_limit_w, sm_clock_mhz=settings.sm_clock_mhz
    )
    owned = [
        (at, op.count, kernel) for at, op in enumerate(trace.ops) for kernel in kernels_of(op, settings.tf32)
    ]
    op_of, counts, kernels = zip(*owned, strict=True)
    costs = cost_operations((kernel.operation for kernel in kernels), device)
    once = [costs[kernel.operation] for kernel in kernels]
    runs = [count * kernel.runs for _, count, kernel in owned]
    return Costed(
        trace=trace,
        device=device,
        kernels=kernels,
        op_of=np.array(op_of),
        alone_ms=np.array([it.runtime_ms for it in once]) * np.array(runs, dtype=float),
        power_w=np.array([it.power_w for it in once]),
        compute_ms=np.array([it.compute_ms for it in once]) * np.array(runs, dtype=float),
        runs=np.array(runs, dtype=float),
        launches=np.array(counts, dtype=float) * [kernel.launches for kernel in kernels],
        flops=[round(times) * kernel.flops for times, kernel in zip(runs, kernels, strict=True)],
    )
