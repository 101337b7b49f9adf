"""A kernel's steady power: idle, plus busy SMs, plus each FLOP's and byte's energy, up to the limit.

Energies start from data sheets, as watts above idle for each unit of peak rate. Fitted factors scale them.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpucast_data.dtypes import Dtype
from gpucast_data.gpus import Gpu
from gpucast_data.gpus.entries import catalogue
from gpucast_data.kernels import Kernel
from gpucast_data.kernels.base import Value
from gpucast_models.physics.runtime import peak_tflops
from gpucast_models.stats.intervals import UNSCORED, Interval

# A full-power card of each architecture. Its limit says what the chip draws, and a low-power card's does not.
_FULL_POWER = {
    "pascal": "p100-pcie-16gb",
    "volta": "v100-sxm-32gb",
    "turing": "quadro-rtx-6000",
    "ampere": "a100-sxm-80gb",
    "ampere-rtx": "rtx-a6000",
    "ada": "rtx-4090",
    "hopper": "h100-sxm",
    "blackwell": "gb200",
    "blackwell-rtx": "rtx-pro-6000-workstation",
    "cdna1": "mi100",
    "cdna2": "mi210",
    "cdna3": "mi325x",
    "cdna4": "mi355x",
}
# CUDA cores at their peak rate draw this share of what tensor cores do at theirs. This is a judgement.
_CUDA_CORES_SHARE = 0.7
# The share of the range from idle to the limit that any run of kernels draws, as the lowest readings show.
_AWAKE_SHARE = 0.03
# Kernels much shorter than this wait on latency, with most SMs empty.
_HALF_BUSY_MS = 0.1
# The sharpness of the bend into the limit.
_BEND = 6
# An interval is whole up to this share of the range, and narrows from there to this share of its width.
_WHOLE_DOUBT_UP_TO, _DOUBT_AT_LIMIT = 0.5, 0.15


class Factors(NamedTuple):
    """Multiples of the range from idle to the limit. The defaults are where fitting starts."""

    # At the peak rate of arithmetic, at that of DRAM, and for SMs that are busy with anything.
    flop: Value = 1.5
    byte: Value = 0.7
    busy: Value = 0.1


@dataclass(frozen=True, kw_only=True)
class Draw:
    """What one GPU draws for one kind of work, at its top clock."""

    idle_w: Value
    limit_w: Value
    busy_w: Value
    flop_mj: Value
    byte_mj: Value

    def demand(self, flops: Value, moved_bytes: Value, roof_ms: Value, runtime_ms: Value) -> Value:
        """The share of the range from idle to the limit that the work would draw if there were no limit."""
        working_w = (flops * self.flop_mj + moved_bytes * self.byte_mj) / runtime_ms
        # The time beyond the roofline goes to work that is not counted, such as padding or a softmax.
        busy_w = self.busy_w * np.maximum(runtime_ms - roof_ms, 0) / (runtime_ms + _HALF_BUSY_MS)
        return _AWAKE_SHARE + (working_w + busy_w) / (self.limit_w - self.idle_w)

    def power_w(self, demand: Value) -> Value:
        return self.idle_w + (self.limit_w - self.idle_w) * _drawn(demand)

    def scaled(self, factors: Factors) -> "Draw":
        return Draw(
            idle_w=self.idle_w,
            limit_w=self.limit_w,
            busy_w=self.busy_w * factors.busy,
            flop_mj=self.flop_mj * factors.flop,
            byte_mj=self.byte_mj * factors.byte,
        )


def _drawn(demand: Value) -> Value:
    """The share of the range from idle to the limit."""
    return demand / (1 + demand**_BEND) ** (1 / _BEND)


def doubt_at(demand: Value) -> Value:
    """The share of an interval's width that holds at this demand: the limit hides errors in energy."""
    room = np.minimum((1 - _drawn(demand)) / (1 - _WHOLE_DOUBT_UP_TO), 1)
    return _DOUBT_AT_LIMIT + (1 - _DOUBT_AT_LIMIT) * room


def sheet_draw(gpu: Gpu, kind: type[Kernel], dtype: Dtype) -> Draw:
    """With Factors of 1. A card with a lower limit runs at a lower voltage, so its own figures count half."""
    chip = catalogue().get(_FULL_POWER.get(gpu.architecture, ""), gpu)
    if not set(dtype.compute) & set(chip.peak_tflops):
        chip = gpu
    flop_mj, byte_mj = np.sqrt(np.prod([_sheet_energies_mj(one, kind, dtype) for one in (gpu, chip)], axis=0))
    on_cuda_cores = dtype.name == "fp32" or not kind.uses_tensor_cores
    return Draw(
        idle_w=gpu.idle_w,
        limit_w=gpu.limit_w,
        busy_w=gpu.limit_w - gpu.idle_w,
        flop_mj=flop_mj * (_CUDA_CORES_SHARE if on_cuda_cores else 1),
        byte_mj=byte_mj,
    )


def _sheet_energies_mj(gpu: Gpu, kind: type[Kernel], dtype: Dtype) -> tuple[float, float]:
    range_w = gpu.limit_w - gpu.idle_w
    return range_w / (peak_tflops(gpu, kind, dtype) * 1e9), range_w / (gpu.bandwidth_gb_s * 1e6)


@dataclass(frozen=True, kw_only=True)
class PowerModel:
    logs: Mapping[str, tuple[float, float, float]] = field(default_factory=dict)
    """By scope, such as ``format fp8`` or ``architecture hopper``, what it adds to the factors' logs."""
    measured: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By ``gpu_key``, the ops that it has trusted readings of."""
    own_intervals: Mapping[str, Interval] = field(default_factory=dict)
    """By ``gpu_key``, for those ops. Like ``interval``, they hold far below the limit."""
    interval: Interval = UNSCORED

    def factors(self, scopes: Iterable[str]) -> Factors:
        logs = sum((np.array(self.logs[scope]) for scope in scopes if scope in self.logs), np.zeros(3))
        return Factors(*(np.array(Factors()) * np.exp(logs)).tolist())
