"""The time and power of operations on one GPU, and of a whole graph after fusion."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpucast_data.dtypes import DTYPES
from gpucast_data.gpus import Gpu
from gpucast_data.gpus.fp64 import fp64_slowdown
from gpucast_data.kernels.base import Call
from gpucast_data.kernels.gemm import Gemm
from gpucast_data.schema.answers import BASES, BOUNDS, EXTRAPOLATED, Estimate
from gpucast_models.kernels.device import Device
from gpucast_models.ops.classes import ClassedKernel, convolution_kernels, fused_kernel, matmul_kernel
from gpucast_models.ops.factors import kernel_ms, roofs_of
from gpucast_models.ops.fusion import GraphLaunch, fuse, launches_of, unfused_bytes
from gpucast_models.ops.graph import Graph
from gpucast_models.ops.host import launching, waiting
from gpucast_models.ops.lowering import cuda_cores, lower, runnable
from gpucast_models.ops.operations import (
    Convolution,
    Exchange,
    KernelStep,
    Matmul,
    Operation,
    Product,
    Rowwise,
    Solve,
    Stream,
    WrittenKernel,
)
from gpucast_models.ops.part import PART
from gpucast_models.ops.peak_memory import peak_memory
from gpucast_models.physics.estimates import Outputs
from gpucast_models.physics.runtime import hardware_of, speed_of_light
from gpucast_models.stats.intervals import Interval

KINDS = ("product", "memory", "launch", "network", "nest", "unknown")
"""The kinds of launch. Stored corrections name them."""
DECIDING_SHARE = 1 / 3
"""An answer takes a weaker basis when that stands behind this share of its time."""
# An operation with no work still takes a launch.
_SMALLEST = Stream(read_bytes=4, written_bytes=4)
# Above idle, a GPU with few SMs at work still draws this share of a full one's power.
_LEAST_ACTIVITY = 0.2


class TimedCall(NamedTuple):
    call: Call
    each: Outputs
    """The prediction for one of the call's runs."""
    extrapolated: bool
    activity: float
    """The share of its power above idle that is drawn, as some SMs may have no work."""

    @property
    def runtime_ms(self) -> float:
        return float(self.each.runtime_ms * self.call.count)


@dataclass(frozen=True, kw_only=True)
class OperationCost:
    """One run of an operation, as the kernel models cost it."""

    calls: Sequence[TimedCall]
    launches: int
    runtime_ms: float
    power_w: float
    compute_ms: float
    """The least time for its products at the data sheet's rate."""

    def interval(self, name: str) -> Interval:
        """The mean, by time, of its kernels' own intervals of ``runtime_ms`` or ``power_w``."""

        def mean_ratio(end: str) -> float:
            weighted = (getattr(it.each, end) / getattr(it.each, name) * it.runtime_ms for it in self.calls)
            return float(sum(weighted) / self.runtime_ms)

        return Interval(math.log(mean_ratio(f"{name}_low")), math.log(mean_ratio(f"{name}_high")))


def cost_operations(operations: Iterable[Operation], device: Device) -> dict[Operation, OperationCost]:
    """Cost each distinct operation, with one batch of kernel predictions for them all."""
    gpu = device.gpu
    steps = {operation: _steps(operation, gpu) for operation in dict.fromkeys(operations)}
    bounds = (bound for own in steps.values() for step in own for bound in step.bounds)
    lowered = {bound: lower(bound, gpu) or lower(_SMALLEST, gpu) for bound in bounds}
    calls = list({call: None for own in lowered.values() for call in own})
    costs = device.costs(calls)
    rows = map(Outputs._make, zip(*(column.tolist() for column in costs.each), strict=True))
    extrapolated = (costs.bases == BASES.index(EXTRAPOLATED)).tolist()
    predicted = dict(zip(calls, zip(rows, extrapolated, strict=True), strict=True))

    def timed(step: KernelStep, bound: Operation) -> list[TimedCall]:
        activity = max(step.busy, _LEAST_ACTIVITY)
        return [
            TimedCall(call._replace(count=step.launches * call.count), *predicted[call], activity)
            for call in lowered[bound]
        ]

    def cost(operation: Operation) -> OperationCost:
        choices = ([timed(step, bound) for bound in step.bounds] for step in steps[operation])
        made = [call for own in choices for call in max(own, key=_total_ms)]
        above_idle_mj = sum((it.each.power_w - gpu.idle_w) * it.activity * it.runtime_ms for it in made)
        return OperationCost(
            calls=made,
            launches=sum(step.launches for step in steps[operation]),
            runtime_ms=_total_ms(made),
            power_w=gpu.idle_w + above_idle_mj / _total_ms(made),
            compute_ms=_compute_ms(operation, made, gpu),
        )

    return {operation: cost(operation) for operation in steps}


def _total_ms(calls: Iterable[TimedCall]) -> float:
    return sum(call.runtime_ms for call in calls)


def _steps(operation: Operation, gpu: Gpu) -> list[KernelStep]:
    if isinstance(operation, WrittenKernel):
        return operation.steps(gpu) or [KernelStep([_SMALLEST])]
    return [KernelStep([operation])]


def _compute_ms(operation: Operation, calls: Sequence[TimedCall], gpu: Gpu) -> float:
    if isinstance(operation, WrittenKernel):
        rate = hardware_of(gpu, Gemm, DTYPES[runnable(operation.dtype, gpu)]).flops_per_ms
        products_ms = operation.matmul_flops * fp64_slowdown(operation.dtype, gpu) / rate
        others_ms = (operation.flops - operation.matmul_flops) / cuda_cores(gpu).flops_per_ms
        return float(max(products_ms, others_ms))
    if isinstance(operation, Solve) or (isinstance(operation, Matmul) and operation.dtype == "fp64"):
        return float(operation.flops * fp64_slowdown(operation.dtype, gpu) / cuda_cores(gpu).flops_per_ms)
    return sum(it.each.compute_roof_ms * it.call.count for it in calls if isinstance(operation, Product))


def product_times_ms(timed: Iterable[tuple[Operation, float]]) -> dict[str, float]:
    """Add up the times of the operations that multiply matrices, by the dtype that the program asks for."""
    times_ms: dict[str, float] = defaultdict(float)
    for operation, time_ms in timed:
        if isinstance(operation, Product | Solve) or (
            isinstance(operation, WrittenKernel) and operation.matmul_flops
        ):
            times_ms[operation.dtype] += time_ms
    return times_ms


@dataclass(frozen=True, kw_only=True)
class LaunchCost:
    """A graph's launch. The times are of all its ``count`` runs."""

    launch: GraphLaunch
    count: int
    once: OperationCost
    runtime_ms: float
    least_ms: float
    """The speed of light."""
    bound: str

    @property
    def kind(self) -> str:
        """One of KINDS."""
        operation = self.launch.operation
        if self.launch.guessed:
            return "unknown"
        if isinstance(operation, WrittenKernel):
            return "nest"
        if isinstance(operation, Exchange):
            return "network"
        if self.bound == "launch":
            return "launch"
        return "memory" if isinstance(operation, Stream | Rowwise) else "product"


@dataclass(frozen=True, kw_only=True)
class GraphCost:
    launches: Sequence[LaunchCost]
    memory_bytes: Estimate
    unfused_least_ms: float
    """The speed of light if every op read and wrote DRAM."""
    host_ms: float
    """To launch the kernels one by one, as Inductor's code does. It overlaps with their time."""
    wait_ms: float

    @property
    def least_ms(self) -> float:
        return sum(it.least_ms for it in self.launches)

    @property
    def product_times_ms(self) -> dict[str, float]:
        return product_times_ms((it.launch.operation, it.runtime_ms) for it in self.launches)

    @property
    def is_extrapolated(self) -> bool:
        """Whether much of the time is in kernels whose sizes lie outside those that were measured."""
        far_ms = (
            it.count * own.runtime_ms for it in self.launches for own in it.once.calls if own.extrapolated
        )
        return sum(far_ms) >= DECIDING_SHARE * sum(it.count * it.once.runtime_ms for it in self.launches)


def cost_graph(graph: Graph, device: Device) -> GraphCost:
    """Fuse a graph, and cost its launches."""
    runs = graph.runs()
    kernels = {own: fuse(own) for own in runs}
    counts = launches_of(kernels, runs)
    classed = {launch: _classed(launch) for launch in counts}
    parts = (kernel.operation for own in classed.values() for kernel in own)
    costs = cost_operations([*(launch.operation for launch in counts), *parts], device)
    part = PART.find(device.predictor.bundle)
    weights = part.data["timing"] if part else {}

    def time_ms(launch: GraphLaunch) -> float:
        own = [
            it.runs * kernel_ms(roofs_of(it, costs[it.operation].runtime_ms, device, []), weights)
            for it in classed[launch]
        ]
        return sum(own) if own else costs[launch.operation].runtime_ms

    launches = [
        _launch_cost(it, count, costs[it.operation], time_ms(it), device.gpu) for it, count in counts.items()
    ]
    unfused_ms = unfused_bytes(runs) / (device.gpu.bandwidth_gb_s * 1e6)
    unfused_ms += sum(it.least_ms for it in launches if not it.launch.fusion)
    kinds = ((_kind_for_host(it.launch.operation), it.count * it.once.launches) for it in launches)
    return GraphCost(
        host_ms=sum(kernel_ms([it], weights) for it in launching(kinds, compiled=True)),
        wait_ms=sum(kernel_ms([it], weights) for it in waiting(compiled=True)),
        launches=launches,
        memory_bytes=peak_memory(kernels),
        unfused_least_ms=max(unfused_ms, sum(it.least_ms for it in launches)),
    )


def _kind_for_host(operation: Operation) -> str:
    if isinstance(operation, Convolution):
        return "conv"
    return "matmul" if isinstance(operation, Matmul) else "fused"


def _classed(launch: GraphLaunch) -> list[ClassedKernel]:
    """The kernels whose class is costed as in PyTorch. There are none where a kernel model knows best."""
    operation = launch.operation
    if isinstance(operation, Convolution) and operation.flops and operation.dtype != "fp64":
        if operation.is_filter_gradient:
            if operation.groups == 1:
                return []
            operation = operation.forward()
        if operation.dtype not in ("fp32", "tf32"):
            # Compilers keep a whole network in channels-last order for the formats whose kernels need it.
            operation = replace(operation, channels_last=True)
        return convolution_kernels(operation, launch.bytes / 2, launch.bytes / 2)
    if isinstance(operation, Matmul) and operation.dtype == "fp32" and operation.flops:
        # Few GPUs' fp32 products were measured alone.
        return [matmul_kernel(operation)]
    if isinstance(operation, Rowwise) and launch.fusion:
        operation = Stream(read_bytes=launch.bytes / 2, written_bytes=launch.bytes / 2)
    if isinstance(operation, Stream) and launch.fusion:
        if launch.window_loads:
            return [ClassedKernel("pool", operation, visits=launch.window_loads)]
        counts = {name: getattr(launch, name) for name in ("elements", "reductions", "cols")}
        return [fused_kernel(operation, **counts)]
    return []


def _launch_cost(
    launch: GraphLaunch, count: int, once: OperationCost, time_ms: float, gpu: Gpu
) -> LaunchCost:
    # The roofs come from the graph's own counts, since the kernels may stand in for other shapes.
    cores, compute_ms, network_ms = cuda_cores(gpu), once.compute_ms, 0.0
    if isinstance(launch.operation, Stream | Rowwise):
        compute_ms = launch.flops / cores.flops_per_ms
    if isinstance(launch.operation, Exchange):
        network_ms = sum(it.each.speed_of_light_ms * it.call.count for it in once.calls)
    least_ms, bound = speed_of_light((compute_ms, launch.bytes / cores.bytes_per_ms, network_ms))
    return LaunchCost(
        launch=launch,
        count=count,
        once=once,
        runtime_ms=count * max(time_ms, float(least_ms)),
        least_ms=count * float(least_ms),
        bound=BOUNDS[int(bound)],
    )
