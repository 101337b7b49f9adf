"""What a GPU's spec sheet says of a case: whether it can run, roughly how long, and what is too fast."""

from collections.abc import Sequence

from gpucast_collector.cases import Case, TimingSettings
from gpucast_collector.devices import LocalGpu
from gpucast_collector.failures import CaseError, Unsupported
from gpucast_data.dtypes import DTYPES
from gpucast_data.gpus import Gpu
from gpucast_data.io.formatting import gib

# Cards boost past their top rated clock by a few percent at most.
_OVERCLOCK = 1.1
_TWIN_MEMORY_BYTES = 2**30
# About a second on one core. Triton's interpreter is slower by far.
_TWIN_FLOPS = {"torch": 1e10, "triton": 3e8}
# Guesses for --dry-run and the first moments of the progress bar.
_USUAL_SHARE_OF_PEAK = 0.5
_PREPARING_S = {"mlir": 10, "triton": 2, "attention": 0.5}
_USUAL_PREPARING_S, _COMPILING_A_MASK_S = 0.2, 15
_UNTIMED_CALLS = 5
STARTING_S = 10


def memory_bytes(device: LocalGpu) -> int:
    return _TWIN_MEMORY_BYTES if device.on_cpu else device.spec.memory_bytes


def check_before(case: Case, devices: Sequence[LocalGpu]) -> None:
    """Refuse what cannot run, without starting it."""
    if case.op == "mlir":
        return
    device, spec = devices[0], devices[0].spec
    if case.gpus > len(devices):
        raise CaseError("setup", f"It needs {case.gpus} GPUs of one kind; --devices gave {len(devices)}.")
    if case.gpus > int(case.query.get("gpus_per_node") or case.gpus):
        raise Unsupported("The collector measures within one node, so gpus_per_node must be at least gpus.")
    if case.kernel.computes and _peak_tflops(case, spec) is None:
        raise Unsupported(f"{spec.name} has no peak rate for {case.dtype}.")
    work = case.kernel.work(DTYPES[case.dtype])
    needed, held = work.memory_bytes, memory_bytes(device)
    if needed > held:
        raise CaseError("out_of_memory", f"It needs {gib(needed)}, and the GPU has {gib(held)}.")
    if device.on_cpu and work.flops > _TWIN_FLOPS[case.backend]:
        raise Unsupported("It is too large to simulate on the CPU.")


def check_after(case: Case, device: LocalGpu, runtime_ms: float) -> None:
    """A result that beats the peak rate is a fault of the timing, or of the spec sheet."""
    spec = device.spec
    least_ms = _roofs_ms(case, spec)[0] * spec.boost_clock_mhz / spec.max_clock_mhz / _OVERCLOCK
    if runtime_ms <= 0 or runtime_ms < least_ms:
        raise CaseError(
            "too_fast",
            f"{runtime_ms:.4g} ms beats the peak rate of {spec.name}, which allows {least_ms:.4g} ms. "
            "If this is another GPU, name it with --gpu.",
        )


def expected_s(case: Case, spec: Gpu, settings: TimingSettings) -> float:
    """Roughly how long measuring the case takes."""
    call_s = max(_roofs_ms(case, spec)) / _USUAL_SHARE_OF_PEAK / 1e3
    preparing_s = _PREPARING_S.get(case.op) or _PREPARING_S.get(case.backend, _USUAL_PREPARING_S)
    preparing_s += _COMPILING_A_MASK_S * case.is_masked
    timing_s = min(max(settings.min_timing_s, settings.min_samples * call_s), settings.max_timing_s)
    power_s = case.power * (settings.power_warm_up_s + settings.power_window_s)
    return preparing_s + settings.warm_up_s + _UNTIMED_CALLS * call_s + timing_s + power_s


def _peak_tflops(case: Case, spec: Gpu) -> float | None:
    kinds = DTYPES[case.dtype].compute if case.kernel.uses_tensor_cores else ("fp32",)
    # Fused attention multiplies fp32 on the tensor cores, as a few products in TF32.
    if case.op in ("attention", "mla") and case.dtype == "fp32":
        kinds = ("tf32", *kinds)
    return next((spec.peak_tflops[kind] for kind in kinds if kind in spec.peak_tflops), None)


def _roofs_ms(case: Case, spec: Gpu) -> tuple[float, float]:
    """The time of the arithmetic alone and of the memory traffic alone. A graph's are not known here."""
    if case.op == "mlir":
        return 0, 0
    work, peak_tflops = case.kernel.work(DTYPES[case.dtype]), _peak_tflops(case, spec)
    compute_ms = float(work.flops / work.shortcut / peak_tflops / 1e9) if peak_tflops else 0
    return compute_ms, float(work.bytes / spec.bandwidth_gb_s / 1e6)
