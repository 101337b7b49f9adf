"""Answer a question about a traced step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gpucast_data.gpus import Gpu
from gpucast_data.io.formatting import GIB
from gpucast_data.schema.answers import (
    BOUNDS,
    CALIBRATED,
    EXTRAPOLATED,
    MEASURED,
    TRANSFERRED,
    Basis,
    Estimate,
    estimate_of,
)
from gpucast_data.schema.notices import Notice
from gpucast_data.workloads.torch import OP, TorchSettings
from gpucast_models.bundle.family import gpu_key
from gpucast_models.kernels.caveats import setting_warnings
from gpucast_models.kernels.device import common_answer, spread
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.ops.breakdown import longest_first
from gpucast_models.ops.classes import ROUGH, UNKNOWN, ClassedKernel
from gpucast_models.ops.costing import DECIDING_SHARE
from gpucast_models.ops.host import HOST, HOST_INTERVAL, call_interval
from gpucast_models.ops.notices import dtype_notices, fit_notices, unknown_op_notices
from gpucast_models.ops.operations import Product, Stream
from gpucast_models.physics.runtime import speed_of_light
from gpucast_models.stats.intervals import Interval
from gpucast_models.workloads.corrections import LocalCorrections, corrections_of
from gpucast_models.workloads.torch import power_and_memory
from gpucast_models.workloads.torch.answer import ModuleAnswer, PhasedOpRow, StepMemory
from gpucast_models.workloads.torch.costing import Costed, cost
from gpucast_models.workloads.torch.learned import KINDS, LearnedTorch, Plain, ReleasedCorrection, place_of
from gpucast_models.workloads.torch.regimes import regime
from gpucast_models.workloads.torch.timing import Times
from gpucast_models.workloads.torch.trace import PHASES, Trace

_SHAPES_SHOWN = 3
# Time in kinds of kernel that no measured network has may be this many times shorter, or longer.
_UNMEASURED = Interval(-math.log(1.5), math.log(4))
_ALONE = math.log(1.05)
_MEASURED_ALONE = ("matmul", "batched_matmul", "attention", "softmax", "norm", "pointwise")
# No compiled training step was timed, so this doubt is a judgement.
_COMPILED_TRAINING = math.log(1.25)
_NOTABLE_SHARE = 0.1
_NO_FUSED_ATTENTION = ("pascal", "volta", "turing")


def answer_for(
    predictor: KernelPredictor,
    trace: Trace,
    gpu: Gpu,
    settings: TorchSettings,
    notices: Sequence[Notice] = (),
) -> ModuleAnswer:
    learned, costed = LearnedTorch.of(predictor.bundle), cost(predictor, trace, gpu, settings)
    # A correction by 0.1.0 stands until new runs on that GPU are calibrated on.
    key = gpu_key(gpu)
    released: ReleasedCorrection = (
        {} if key in corrections_of(predictor, OP) else learned.calibrated.get(key, {})
    )
    # Its term for that GPU's host goes to the machine that a query is about, which has no name.
    timing = {
        name.replace(f"@{key} {HOST}", f"@ {HOST}"): it for name, it in released.get("timing", {}).items()
    }
    plain = Plain.of(costed, replace(learned, timing={**learned.timing, **timing}))
    own = LocalCorrections(predictor, OP, place_of(costed, plain))
    factors = np.array([own.factor("kernels", kind) for kind in KINDS])
    times = plain.times.scaled(factors[plain.kinds], own.factor("host"))
    compute_ms, memory_ms = costed.roofs_ms
    least_ms = costed.speed_of_light_ms
    basis = _basis(costed, learned)
    runtime_interval = _runtime_interval(costed, plain.times, learned, basis["runtime"])
    basis = {
        "runtime": CALIBRATED if costed.setup in released.get("runtime_intervals", ()) else basis["runtime"],
        "power": basis["power"] if released.get("power") is None else CALIBRATED,
        "memory": basis["memory"] if released.get("memory_bytes") is None else CALIBRATED,
    }
    if trace.warnings or _unmeasured_share(costed, times) > DECIDING_SHARE:
        basis = {**own.basis(basis), "runtime": EXTRAPOLATED}
    else:
        basis, runtime_interval = own.basis(basis), own.interval("runtime_ms", runtime_interval)

    power_w = plain.power_w * own.factor("power_w") * math.exp(released.get("power") or 0)
    power_basis = MEASURED if key in learned.measured["power"] else TRANSFERRED
    power_interval = own.interval("power_w", learned.interval(f"power {power_basis}"))
    memory_bytes = spread(
        plain.memory_bytes
        + GIB * float(own.shifts.get("memory_gib", 0))
        + (released.get("memory_bytes") or 0),
        own.interval("memory_bytes", learned.interval(power_and_memory.memory_regime(trace))),
        least=trace.memory.allocated,
    )
    if times.is_launch_bound:
        bound = "launch"
    else:
        compute_bound = (compute_ms > memory_ms)[costed.op_of]
        bound = "compute" if times.kernels_ms[compute_bound].sum() > times.device_ms / 2 else "memory"
    answer = common_answer(
        costed.device,
        op=OP,
        dtype=costed.dtype,
        backend="torch",
        runtime_ms=spread(times.step_ms, runtime_interval, least=least_ms),
        power_w=spread(power_w, power_interval, gpu.idle_w, power_and_memory.most_power_w(costed)),
        memory_bytes=memory_bytes,
        flops=sum(costed.flops),
        speed_of_light_ms=least_ms,
        bound=bound,
        fits=memory_bytes["high"] <= gpu.memory_bytes,
        basis=basis,
        warnings=[*notices, *_notices(costed, times, basis["runtime"], memory_bytes), *own.notices()],
    )
    features = power_and_memory.activity_features(costed, times)
    busy, active, occupancy = (
        _share(power_and_memory.forest_value(learned.forests[name], features), learned.interval(name))
        for name in power_and_memory.ACTIVITIES
    )
    phases = np.array([op.phase for op in trace.ops])[costed.op_of]
    return {
        **answer,
        "training": trace.step.training,
        "compile": trace.step.compile,
        "parameters": trace.parameters,
        "kernels": round(costed.launches.sum()),
        "device_ms": times.device_ms,
        "host_ms": times.host_ms,
        "wait_ms": times.wait_ms,
        "phases_ms": {phase: float(times.kernels_ms[phases == phase].sum()) for phase in PHASES},
        "memory_breakdown": _memory_breakdown(trace, int(memory_bytes["value"])),
        "gpu_busy": busy,
        "sm_active": active,
        "sm_occupancy": occupancy,
        "ops": _rows(costed, times),
    }


def _basis(costed: Costed, learned: LearnedTorch) -> Basis:
    key, measured, step = gpu_key(costed.gpu), learned.measured, costed.trace.step

    def of(is_measured: bool) -> str:
        return MEASURED if is_measured else TRANSFERRED

    return {
        "runtime": of(costed.setup in measured["runtime"]),
        "power": of(key in measured["power"] and not step.compile),
        "memory": of(key in measured["memory"] and step.training and not step.compile),
    }


def _runtime_interval(costed: Costed, times: Times, learned: LearnedTorch, basis: str) -> Interval:
    share, step = _unmeasured_share(costed, times), costed.trace.step
    held_out = learned.interval(f"{regime(costed, times)} {basis}")
    kernels = Interval(
        *(end + math.log1p(share * math.expm1(far)) for end, far in zip(held_out, _UNMEASURED, strict=True))
    )
    if step.compile and step.training:
        kernels = kernels.widened(_COMPILED_TRAINING)
    longest = int(times.kernels_ms.argmax())
    if times.kernels_ms[longest] > times.device_ms / 2 and costed.kernels[longest].kind in _MEASURED_ALONE:
        # The factors hold for the mix in a network. One kernel may run as it did when measured alone.
        alone = math.log(costed.alone_ms.sum() / times.device_ms)
        kernels = kernels.hull(Interval(alone - _ALONE, alone + _ALONE))
    host = learned.interval(HOST_INTERVAL)
    return call_interval(times.device_ms, times.host_ms, times.wait_ms, kernels, host)


def _memory_breakdown(trace: Trace, total_bytes: int) -> StepMemory:
    memory = trace.memory
    cached = min(memory.reserved, total_bytes) - memory.allocated
    return {
        "weights": memory.weights,
        "gradients": memory.gradients,
        "optimizer": memory.optimizer,
        "activations": memory.allocated - memory.weights - memory.gradients - memory.optimizer,
        "allocator": cached,
        "context_and_workspaces": total_bytes - memory.allocated - cached,
    }


def _share(value: float, interval: Interval) -> Estimate:
    return estimate_of(round(min(max(value + offset, 0), 1), 3) for offset in (0, *interval))


def _rows(costed: Costed, times: Times) -> list[PhasedOpRow]:
    ops = costed.trace.ops
    times_ms = np.bincount(costed.op_of, times.kernels_ms, len(ops)).tolist()
    flops = [0] * len(ops)
    for at, count in zip(costed.op_of, costed.flops, strict=True):
        flops[at] += count
    counts = np.array([op.count for op in ops])
    compute_ms, memory_ms = costed.roofs_ms
    _, bounds = speed_of_light((compute_ms / counts, memory_ms / counts, 0))
    return longest_first(
        PhasedOpRow(
            op=op.label,
            shape=", ".join(it.label for it in (op.inputs or op.outputs)[:_SHAPES_SHOWN]),
            phase=op.phase,
            count=op.count,
            runtime_ms=times_ms[at],
            share=times_ms[at] / times.device_ms,
            flops=flops[at],
            bytes=op.bytes * op.count,
            bound=BOUNDS[bounds[at]],
        )
        for at, op in enumerate(ops)
    )


def _unmeasured_share(costed: Costed, times: Times) -> float:
    """The share of the device time in unknown ops, and in kernels that no measured network has."""
    return float(times.kernels_ms[list(map(_is_unmeasured, costed.kernels))].sum() / times.device_ms)


def _is_unmeasured(kernel: ClassedKernel) -> bool:
    operation = kernel.operation
    return (
        kernel.kind in (UNKNOWN, ROUGH)
        or (isinstance(operation, Product) and operation.dtype == "fp64")
        or (isinstance(operation, Stream) and operation.fp64_instructions > 0)
    )


def _notices(costed: Costed, times: Times, runtime_basis: str, memory_bytes: Estimate) -> Iterator[Notice]:
    gpu, trace, device = costed.gpu, costed.trace, costed.device
    yield from (Notice("trace_assumed", text) for text in trace.warnings)
    owners = zip(costed.op_of, costed.kernels, strict=True)
    yield from unknown_op_notices({trace.ops[at].name for at, kernel in owners if kernel.kind == UNKNOWN})
    if (share := _unmeasured_share(costed, times)) > _NOTABLE_SHARE:
        yield Notice(
            "not_measured",
            f"{share:.0%} of the kernels' time is in kinds of kernel that no measured network has, so the "
            "interval is wider.",
        )
    masked = [bool(kernel.traits.get("masked")) for kernel in costed.kernels]
    if (share := times.kernels_ms[masked].sum() / times.device_ms) > _NOTABLE_SHARE:
        yield Notice(
            "mask_assumed",
            f"{share:.0%} of the kernels' time is attention with a mask, which skips nothing. If it is only "
            "the causal mask that transformers builds while traced, a real run skips half of that.",
        )
    if times.is_launch_bound:
        cures = "or CUDA graphs" if trace.step.compile else "CUDA graphs or torch.compile"
        yield Notice(
            "launch_bound",
            f"Launch-bound: the CPU takes {times.host_ms + times.wait_ms:.3g} ms to launch and wait for "
            f"{costed.launches.sum():,.0f} kernels that run in {times.device_ms:.3g} ms. A faster GPU will "
            f"not help; a larger batch, {cures} will. This is for a cloud machine's CPU: a dedicated one "
            "can take half as long.",
        )
    if trace.step.compile and trace.step.training:
        yield Notice(
            "not_measured",
            "No compiled training step was timed, so the interval is wider. The memory is eager mode's; "
            "compiled code usually needs less.",
        )
    yield from dtype_notices(sorted(costed.product_times_ms), gpu)
    if gpu.architecture in _NO_FUSED_ATTENTION and any(
        kernel.kind == "attention" for kernel in costed.kernels
    ):
        yield Notice(
            "attention_not_fused",
            f"{gpu.name} has no flash attention, so attention may take longer than this.",
        )
    if runtime_basis == TRANSFERRED:
        yield Notice(
            "runtime_transferred",
            f"No whole {costed.dtype} network was timed on {gpu.name}. `gpucast calibrate` adapts to it "
            "from about ten of yours.",
        )
    yield from setting_warnings(gpu, device.power_limit_w, device.sm_clock_mhz)
    yield from fit_notices(memory_bytes["low"], memory_bytes["high"], gpu)
