"""The smooth, physical part of a prediction. The trees learn only what this leaves over."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields

import numpy as np

from gpucast_data.dtypes import DTYPES, Dtype
from gpucast_data.gpus import Gpu
from gpucast_data.kernels import Kernel
from gpucast_data.kernels.base import Hardware, Schedule, Value, Work
from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.cluster import linked_gpus

LAUNCH_FLOOR_MS = 0.001
"""No kernel starts and ends in less. One whose roofline is below this is bound by its launch."""
_BEST_OVER_USUAL = 1.05
# Refresh and bus turnarounds take the rest.
_BEST_DRAM_SHARE = 0.96
# What NCCL gets of a network adapter's line rate. No public table crosses nodes, so this is a judgement.
_NETWORK_SHARE = 0.85
# Their attention kernels give each SM one tile of queries. Measured on Hopper, and not so on Ampere.
_WARP_SPECIALISED = ("hopper", "blackwell")


@dataclass(frozen=True, kw_only=True)
class Rates:
    """What one library achieves on one GPU. The defaults are where fitting starts."""

    launch_ms: Value = 0.003
    # Shares of the data sheet's rates.
    compute: Value = 0.75
    memory: Value = 0.85
    link: Value = 0.6
    # Multipliers on the side work in a Schedule.
    extra_passes: Value = 0.5
    vector_work: Value = 0.5
    step_ms: Value = 0.0002
    wave_ms: Value = 0.0005
    # The p of the p-norm that joins the roofs: 1 adds them, infinity takes the largest.
    overlap: Value = 2.5
    # What an eager timing includes beside device time.
    host_ms: Value = 0.02

    @classmethod
    def from_logs(cls, logs: Iterable[float]) -> "Rates":
        return cls(**{rate.name: math.exp(log) for rate, log in zip(fields(cls), logs, strict=True)})


@dataclass(frozen=True, kw_only=True)
class Demand:
    """A Schedule's amounts as times at the data sheet's rates."""

    compute_ms: Value
    memory_ms: Value
    link_ms: Value
    network_ms: Value
    extra_ms: Value
    vector_ms: Value
    serial_steps: Value
    waves: Value
    bytes_over_l2: Value


def peak_tflops(gpu: Gpu, kind: type[Kernel], dtype: Dtype) -> float:
    """The peak rate that bounds this kernel, or an InputError if the GPU cannot compute in ``dtype``."""
    native = next((gpu.peak_tflops[name] for name in dtype.compute if name in gpu.peak_tflops), None)
    if native is None and kind.computes:
        raise InputError(
            "dtype",
            f"{gpu.name} cannot compute in {dtype.compute[0]}, which dtype {dtype.name} needs. "
            f"It has {', '.join(gpu.peak_tflops)}.",
            "unsupported",
        )
    return native if native is not None and kind.uses_tensor_cores else _vector_tflops(gpu)


def _vector_tflops(gpu: Gpu) -> float:
    # Spec sheets may list tensor rates alone; those are about sixteen times the CUDA cores'.
    return gpu.peak_tflops.get("fp32") or min(gpu.peak_tflops.values()) / 16


def hardware_of(gpu: Gpu, kind: type[Kernel], dtype: Dtype) -> Hardware:
    peak = peak_tflops(gpu, kind, dtype)
    return Hardware(
        flops_per_ms=peak * 1e9,
        half_flops_per_ms=gpu.peak_tflops.get("bf16", gpu.peak_tflops.get("fp16", peak)) * 1e9,
        vector_flops_per_ms=_vector_tflops(gpu) * 1e9,
        bytes_per_ms=gpu.bandwidth_gb_s * 1e6,
        link_bytes_per_ms=gpu.link_gb_s * 1e6,
        node_gpus=linked_gpus(gpu, None),
        mesh_peers=(gpu.link_domain - 1) * gpu.link_is_mesh,
        sms=gpu.sms,
        l2_bytes=gpu.l2_mib * 2**20,
        splits_keys=gpu.vendor == "nvidia" and gpu.architecture not in _WARP_SPECIALISED,
    )


def is_no_worse(gpu: Gpu, other: Gpu, dtype: str) -> bool:
    """Whether ``gpu`` equals or beats ``other`` in every figure that work in ``dtype`` draws on."""
    formats = ("fp32", "fp16", *DTYPES[dtype].compute)
    return all(gpu.peak_tflops.get(name, 0) >= other.peak_tflops.get(name, 0) for name in formats) and all(
        getattr(gpu, name) >= getattr(other, name)
        for name in ("bandwidth_gb_s", "sms", "link_gb_s", "limit_w")
    )


def roofs_ms(kernel: Kernel, work: Work, gpu: Hardware) -> tuple[Value, Value, Value]:
    """The least time that arithmetic, DRAM and the links each allow, in the order of BOUNDS."""
    return (
        work.flops / work.shortcut / gpu.flops_per_ms,
        work.bytes / gpu.bytes_per_ms,
        kernel.transfer_ms(gpu),
    )


def speed_of_light(roofs: tuple[Value, Value, Value]) -> tuple[Value, Value]:
    """The highest roof, and its position in BOUNDS."""
    compute_ms, memory_ms, link_ms = roofs
    highest = np.maximum(np.maximum(compute_ms, memory_ms), link_ms)
    bound = np.where(highest == compute_ms, 0, np.where(highest == memory_ms, 1, 2))
    return highest, np.where(highest < LAUNCH_FLOOR_MS, 3, bound)


def demand_of(schedule: Schedule, gpu: Hardware) -> Demand:
    return Demand(
        compute_ms=schedule.flops / gpu.flops_per_ms,
        memory_ms=schedule.bytes / gpu.bytes_per_ms,
        link_ms=schedule.link_ms,
        network_ms=schedule.network_ms,
        extra_ms=schedule.extra_bytes / gpu.bytes_per_ms,
        vector_ms=schedule.vector_flops / gpu.vector_flops_per_ms,
        serial_steps=schedule.serial_steps,
        waves=schedule.waves,
        bytes_over_l2=schedule.bytes / gpu.l2_bytes,
    )


def busy_ms(demand: Demand, rates: Rates) -> tuple[Value, Value]:
    """How long the arithmetic units and DRAM are each busy."""
    compute_ms = demand.compute_ms / rates.compute + demand.vector_ms * rates.vector_work
    return compute_ms + demand.waves * rates.wave_ms, demand.memory_ms / rates.memory


def sending_ms(demand: Demand, rates: Rates) -> Value:
    """How long the links are busy. How well a GPU uses those in its node says nothing of the network."""
    return np.maximum(demand.link_ms / rates.link, demand.network_ms / _NETWORK_SHARE)


def expected_ms(demand: Demand, rates: Rates) -> Value:
    """Device time, before the trees."""
    compute_ms, memory_ms = busy_ms(demand, rates)
    roofs = (compute_ms, memory_ms, sending_ms(demand, rates), demand.serial_steps * rates.step_ms)
    joined = sum(roof**rates.overlap for roof in roofs) ** (1 / rates.overlap)
    return rates.launch_ms + joined + demand.extra_ms * rates.extra_passes


def floor_ms(roofs: tuple[Value, Value, Value], rates: Rates, cold: Value) -> Value:
    """The least that we answer. Timing loops keep small weights in L2, but a ``cold`` run reads DRAM."""
    compute_ms, memory_ms, link_ms = roofs
    streamed_ms = memory_ms / np.minimum(np.maximum(rates.memory * _BEST_OVER_USUAL, 0.8), _BEST_DRAM_SHARE)
    least_ms = np.maximum(np.maximum(compute_ms, link_ms), np.where(cold, streamed_ms, memory_ms))
    return least_ms + cold * LAUNCH_FLOOR_MS
