"""Answer a query of ``op: mlir``."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from gpucast_data.queries.parsing import Asked
from gpucast_data.schema.answers import ENDS, TRANSFERRED, estimate_of
from gpucast_data.schema.notices import Notice
from gpucast_data.workloads.mlir import Mlir
from gpucast_models.compiler_stats.answer import compiled_field
from gpucast_models.kernels.caveats import setting_warnings
from gpucast_models.kernels.device import common_answer
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.ops.breakdown import longest_first
from gpucast_models.ops.costing import KINDS, LaunchCost
from gpucast_models.ops.lowering import runnable
from gpucast_models.ops.notices import dtype_notices, fit_notices
from gpucast_models.workloads.corrections import LocalCorrections
from gpucast_models.workloads.mlir.analysis import Analysis, analyse
from gpucast_models.workloads.mlir.answer import KernelRow, MlirAnswer
from gpucast_models.workloads.mlir.correction import GraphFactors, place_of
from gpucast_models.workloads.mlir.estimates import corrected_ms, host_times_ms, power_of, runtime_of
from gpucast_models.workloads.mlir.nests.gpu_mapping import Nest


def predict(predictor: KernelPredictor, asked: Asked[Mlir]) -> MlirAnswer:
    return answer_for(predictor, asked, analyse(predictor, asked))


def answer_for(predictor: KernelPredictor, asked: Asked[Mlir], analysis: Analysis) -> MlirAnswer:
    gpu = asked.gpu
    traced, cost, launches = analysis.traced, analysis.cost, analysis.cost.launches
    kinds_ms = np.array([sum(it.runtime_ms for it in launches if it.kind == kind) for kind in KINDS])
    own = LocalCorrections(predictor, asked.op, place_of(gpu, kinds_ms))
    correction = GraphFactors.trained(predictor.bundle, gpu).shifted(own.shifts)
    runtime_ms, runtime_basis = runtime_of(
        cost, correction, own, unsure=traced.unsure, host_launches=asked.workload.host_launches
    )
    power_w, power_basis = power_of(launches, correction, own, analysis.device)
    times_ms = [corrected_ms(it, correction) for it in launches]
    host_ms = sum(host_times_ms(cost, own))
    is_launch_bound = host_ms > sum(times_ms)
    notices = [*asked.warnings, *_notices(analysis, has_runs=bool(correction.programs or own.shifts))]
    if asked.workload.host_launches:
        # The GPU idles while it waits for a launch.
        busy = min(sum(times_ms) / runtime_ms["value"], 1)
        power_w = estimate_of(gpu.idle_w + busy * (power_w[end] - gpu.idle_w) for end in ENDS)
    elif is_launch_bound and not own.shifts:
        notices.append(_host_left_out(host_ms))
    by_bound: dict[str, float] = defaultdict(float)
    for launch in launches:
        by_bound[launch.bound] += launch.runtime_ms
    by_dtype = cost.product_times_ms
    answer = common_answer(
        analysis.device,
        op=asked.op,
        dtype=runnable(max(by_dtype, key=by_dtype.__getitem__, default=traced.dtype), gpu),
        backend=asked.workload.backend,
        runtime_ms=runtime_ms,
        power_w=power_w,
        memory_bytes=cost.memory_bytes,
        flops=traced.graph.flops,
        speed_of_light_ms=cost.least_ms,
        bound="launch"
        if is_launch_bound and asked.workload.host_launches
        else max(by_bound, key=by_bound.__getitem__),
        fits=cost.memory_bytes["value"] <= gpu.memory_bytes,
        basis={"runtime": runtime_basis, "power": power_basis, "memory": TRANSFERRED},
        warnings=[*notices, *own.notices()],
    )
    return {
        **answer,
        "entry": traced.entry,
        "matmul_flops": traced.graph.matmul_flops,
        "argument_bytes": traced.argument_bytes,
        "result_bytes": traced.result_bytes,
        "unfused_speed_of_light_ms": cost.unfused_least_ms,
        "kernels": sum(it.count * it.once.launches for it in launches),
        "ops": _rows(launches, times_ms),
        "compiled": compiled_field(predictor.bundle, analysis.program, gpu, traced.entry),
    }


def _host_left_out(host_ms: float) -> Notice:
    return Notice(
        "launch_bound",
        f"The time is the kernels' alone, as in a CUDA graph. A host that launches them one by one and waits "
        f"for the last takes about {host_ms:.3g} ms, which is longer. Set host_launches to count that.",
    )


def _rows(launches: Sequence[LaunchCost], times_ms: Sequence[float]) -> list[KernelRow]:
    total_ms = sum(times_ms)
    rows = longest_first(
        KernelRow(
            op=it.launch.name,
            shape=it.launch.label,
            fused=list(it.launch.fused),
            line=it.launch.line or None,
            count=it.count,
            runtime_ms=time_ms,
            share=time_ms / total_ms,
            flops=it.launch.flops * it.count,
            bytes=round(it.launch.bytes * it.count),
            bound=it.bound,
        )
        for it, time_ms in zip(launches, times_ms, strict=True)
    )
    if len(rows) < len(launches):
        rows[-1].update({"fused": [], "line": None})
    return rows


def _notices(analysis: Analysis, *, has_runs: bool) -> Iterator[Notice]:
    cost, device, gpu = analysis.cost, analysis.device, analysis.device.gpu
    yield from analysis.traced.notices
    dtypes = cost.product_times_ms
    yield from dtype_notices(dtypes, gpu)
    if "fp64" in dtypes:
        yield Notice(
            "not_measured",
            "No fp64 kernel was measured. Those products are costed from the data sheet's fp64 rate.",
        )
    if "tf32" in dtypes and runnable("tf32", gpu) == "tf32":
        yield Notice(
            "tf32_assumed",
            "f32 products or convolutions run as tf32, as in XLA, Triton and cuDNN. See f32_matmul.",
        )
    if any(isinstance(nest := it.launch.operation, Nest) and not nest.is_launched for it in cost.launches):
        yield Notice(
            "nest_as_written",
            "Loop nests are costed as written: outer parallel loops become thread blocks, and inner ones "
            "threads. A compiler that reorders or tiles them can come nearer the speed of light.",
        )
    yield from setting_warnings(gpu, device.power_limit_w, device.sm_clock_mhz)
    if analysis.program.lowered_from == "torch":
        yield Notice("dialect_lowered", "The torch dialect was lowered to linalg first, as IREE does.")
    if not has_runs:
        yield Notice(
            "runtime_transferred",
            f"No whole graph was measured on {gpu.name}, so the time is a sum of kernels, and its interval "
            "is set from programs that Inductor compiled. `gpucast calibrate` corrects both from your runs.",
        )
    if cost.is_extrapolated:
        yield Notice(
            "extrapolated", "Much of the time is in kernels whose sizes lie outside those that were measured."
        )
    yield from fit_notices(cost.memory_bytes["value"], cost.memory_bytes["high"], gpu)
