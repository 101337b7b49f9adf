"""Predict a ``job`` query: a traced step, or a watched run carried to another GPU by the two GPUs' rates.

A watched run's busy time is scaled by the geometric mean of three ratios: bandwidth, 16-bit rate and fp32
rate. Its power keeps its share of the range from idle to the limit. It is ``extrapolated`` if speeds differ
over threefold or the vendors differ, or if the run had several GPUs, a neighbour or no utilization.
``dtype``, ``flops``, ``speed_of_light_ms`` and ``bound`` say nothing of it.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import geometric_mean
from typing import Any, Literal

import numpy as np

from gpucast_data.gpus import Gpu, resolve_gpu
from gpucast_data.io.formatting import MIB
from gpucast_data.queries.parsing import Asked
from gpucast_data.schema.answers import (
    ENDS,
    EXTRAPOLATED,
    MEASURED,
    TRANSFERRED,
    Answer,
    Basis,
    Estimate,
    estimate_of,
    scaled,
)
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice, notices_in, warned
from gpucast_data.workloads.job import MAX_TRACED_OPS, OP, Job, WatchedRun
from gpucast_models.kernels.device import Device, common_answer, spread
from gpucast_models.kernels.predictor import KernelPredictor, check_cap
from gpucast_models.stats.intervals import Interval
from gpucast_models.workloads.job.answer import JobAnswer, JobStep
from gpucast_models.workloads.torch.answer import ModuleAnswer
from gpucast_models.workloads.torch.learned import LearnedTorch
from gpucast_models.workloads.torch.trace import Trace
from gpucast_models.workloads.torch.workload import answer_for


def _factors(down: float, up: float) -> Interval:
    return Interval(-math.log(down), math.log(up))


# One run says nothing of how runs vary, so these widths are assumed.
_AGAIN, _AGAIN_IF_SHARED = _factors(1.05, 1.1), _factors(2, 1.1)
_OTHER_HOST, _OTHER_POWER, _OTHER_MEMORY = _factors(1.25, 1.4), _factors(1.6, 1.6), _factors(1.25, 1.1)
_OTHER_KERNELS = 1.25
_OTHER_CONTEXT_BYTES = 512 * MIB
# Past this ratio of speeds, something else than on the watched GPU may hold the job back.
_NEAR = 3
_UNSEEN = Notice(
    "arithmetic_unseen",
    "A watched run shows no arithmetic, so dtype, flops, speed_of_light_ms and bound say nothing of it.",
)


def watched_answer(
    predictor: KernelPredictor, run: WatchedRun, gpu: Gpu, assumed: Sequence[Notice]
) -> Answer:
    try:
        watched, taken_as = resolve_gpu(run.gpu)
    except InputError as error:
        raise error.about("Mend the gpu of the profile's run", "profile") from error
    warnings = [*assumed, *taken_as, *_caveats(run, watched, gpu)]
    busy = 1.0 if run.utilization is None else run.utilization
    power_w = run.power_w or watched.idle_w + 0.6 * busy * (watched.limit_w - watched.idle_w)
    if gpu == watched:
        again = _AGAIN_IF_SHARED if run.shared else _AGAIN
        runtime_ms, memory_bytes = spread(run.runtime_ms, again), spread(run.memory_bytes, again)
        power = spread(power_w, again if run.power_w else _OTHER_POWER, most=max(gpu.limit_w, power_w))
        basis: Basis = {"runtime": MEASURED, "power": MEASURED, "memory": MEASURED}
    else:
        slowdown = kernel_slowdown(watched, gpu)
        runtime_ms = _runtime_ms(run, busy, slowdown)
        # The busy share of the time moves with the kernels' speed.
        load = (power_w - watched.idle_w) / (watched.limit_w - watched.idle_w)
        load *= slowdown["value"] * run.runtime_ms / runtime_ms["value"]
        power = spread(gpu.idle_w + load * (gpu.limit_w - gpu.idle_w), _OTHER_POWER, gpu.idle_w, gpu.limit_w)
        memory_bytes = spread(run.memory_bytes, _OTHER_MEMORY)
        memory_bytes["high"] += _OTHER_CONTEXT_BYTES
        is_near = 1 / _NEAR <= slowdown["value"] <= _NEAR and gpu.vendor == watched.vendor
        trusted = is_near and run.utilization is not None and run.gpus == 1 and not run.shared
        carried = TRANSFERRED if trusted else EXTRAPOLATED
        basis = {"runtime": carried, "power": carried, "memory": TRANSFERRED}
    if not run.power_w:
        basis["power"] = EXTRAPOLATED
    if run.simulated:
        basis["runtime"] = basis["power"] = basis["memory"] = EXTRAPOLATED
    fits = run.memory_bytes <= gpu.memory_bytes
    if not fits:
        text = (
            f"It does not fit in the {gpu.memory_mib:,} MiB of {gpu.name}, unless it only took what was "
            "free, as JAX and vLLM do. Times assume that it fits."
        )
        warnings.append(Notice("does_not_fit", text))
    elif gpu != watched and memory_bytes["high"] > gpu.memory_bytes:
        text = f"It may not fit: the top of the memory interval is above what {gpu.name} has."
        warnings.append(Notice("may_not_fit", text))
    return common_answer(
        Device(predictor=predictor, gpu=gpu),
        op=OP,
        dtype="fp32",
        backend=None,
        runtime_ms=runtime_ms,
        power_w=power,
        memory_bytes=memory_bytes,
        flops=0,
        speed_of_light_ms=0,
        bound="compute" if busy >= 0.5 else "launch",
        fits=fits,
        basis=basis,
        warnings=[*warnings, _UNSEEN],
    )


def kernel_slowdown(watched: Gpu, gpu: Gpu) -> Estimate:
    """How many times as long kernels take on ``gpu``, whether memory, tensor cores or fp32 bound them."""
    ratios = [
        watched.bandwidth_gb_s / gpu.bandwidth_gb_s,
        _fastest_tflops(watched) / _fastest_tflops(gpu),
        watched.peak_tflops["fp32"] / gpu.peak_tflops["fp32"],
    ]
    # Small kernels feel only part of a change in rates.
    ends = [*ratios, *map(math.sqrt, ratios)]
    return {
        "value": geometric_mean(ratios),
        "low": min(ends) / _OTHER_KERNELS,
        "high": max(ends) * _OTHER_KERNELS,
    }


def _fastest_tflops(gpu: Gpu) -> float:
    return max(gpu.peak_tflops.get(dtype, 0) for dtype in ("fp32", "fp16", "bf16"))


def _runtime_ms(run: WatchedRun, busy: float, slowdown: Estimate) -> Estimate:
    """The time in which no kernel ran is the host's, and another GPU does not change it."""
    host = spread(1 - busy, _OTHER_HOST)
    shares = estimate_of(host[end] + busy * slowdown[end] for end in ENDS)
    # Slower kernels may hide behind the host's work.
    shares["low"] = min(shares["low"], max(1 / _OTHER_KERNELS, busy * slowdown["low"]))
    if run.utilization is None:
        shares["low"], shares["high"] = min(shares["low"], 1), max(shares["high"], 1)
    if run.shared:
        shares["low"] *= math.exp(_AGAIN_IF_SHARED.low)
    return scaled(shares, run.runtime_ms)


def _caveats(run: WatchedRun, watched: Gpu, gpu: Gpu) -> Iterator[Notice]:
    if run.simulated:
        yield Notice("simulated", "The readings are simulated.")
    if run.shared:
        yield Notice("gpu_shared", "Another process was on the GPU, and the readings include its work.")
    if not run.power_w:
        yield Notice("no_power_reading", "The run has no power reading, so its power is a guess.")
    if (limit_w := run.power_limit_w or watched.limit_w) < 0.95 * watched.limit_w:
        text = f"The run's power was limited to {limit_w:g} W. It may be faster without that."
        yield Notice("throttled", text)
    if gpu == watched:
        return
    yield Notice(
        "transferred",
        f"The job was watched on {watched.name}, and is scaled by the two GPUs' rates alone. Whether it runs "
        f"on {gpu.name} at all is not known. Watch it there for a sure figure.",
    )
    if run.utilization is None:
        yield Notice(
            "no_utilization", "The run has no utilization, so all of its time was taken as the GPU's."
        )
    if run.gpus > 1:
        text = "Traffic between the job's GPUs is scaled like its kernels, whatever their links."
        yield Notice("links_ignored", text)


# A ranking repeats a trace's own warnings for every node.
_MOST_WARNINGS, _LONGEST_WARNING = 10, 500
_ONLY_STEPS = Notice("steps_only", "Only the steps are counted: not start-up, waits for data or checkpoints.")


def predict(predictor: KernelPredictor, asked: Asked[Job]) -> JobAnswer:
    profile, steps = asked.workload.profile, asked.workload.steps
    if isinstance(profile, WatchedRun):
        run = watched_answer(predictor, profile, asked.gpu, asked.warnings)
        return _repeated(run, steps, "watched", profile.gpus)
    step = _traced_answer(predictor, profile, asked)
    answer = _repeated(_fields_in(Answer, step), steps, "traced", gpus=1)
    answer["step"] = _fields_in(JobStep, step)
    return {**answer, **warned([*notices_in(answer), _ONLY_STEPS])} if steps > 1 else answer


def _fields_in(kind: type, answer: Mapping[str, object]) -> Any:
    return {name: value for name, value in answer.items() if name in kind.__annotations__}


def _repeated(once: Answer, steps: int, profile: Literal["traced", "watched"], gpus: int) -> JobAnswer:
    """Every step errs the same way, so the intervals do not narrow."""
    return {
        **once,  # type: ignore[typeddict-item]  # It has no `step`, which mypy cannot know.
        "op": OP,
        "runtime_ms": scaled(once["runtime_ms"], steps),
        "energy_j": scaled(once["energy_j"], steps),
        "flops": once["flops"] * steps,
        "speed_of_light_ms": once["speed_of_light_ms"] * steps,
        "steps": steps,
        "profile": profile,
        "gpus": gpus,
    }


def _traced_answer(predictor: KernelPredictor, data: Mapping[str, Any], asked: Asked[Job]) -> ModuleAnswer:
    check_cap(asked.gpu, asked.workload.power_limit_w or 0)
    LearnedTorch.of(predictor.bundle)  # A bundle that lacks this part is not the trace's fault.
    try:
        trace = Trace.from_json(data, MAX_TRACED_OPS)
        trace = replace(
            trace, warnings=tuple(it[:_LONGEST_WARNING] for it in trace.warnings[:_MOST_WARNINGS])
        )
        with np.errstate(all="ignore"):
            answer = answer_for(predictor, trace, asked.gpu, asked.workload, asked.warnings)
        json.dumps(answer, allow_nan=False)
    except InputError as error:
        raise InputError("profile", error.message, error.code) from error
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise InputError("profile", "The trace has sizes that no step can have. Save it again.") from error
    return answer
