"""The rates of a GPU that nobody measured, from the GPUs that were.

They are a mean, weighted by architecture, class of die, vendor, and watts and bandwidth for their size.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple, replace
from enum import Enum, auto

import numpy as np

from gpucast_data.gpus import Gpu
from gpucast_data.kernels import Kernel
from gpucast_models.bundle.family import Series
from gpucast_models.physics.runtime import Rates

# Energy for one operation by process node, against TSMC 4N. Rough figures: only their order matters much.
_NODE_ENERGY = {
    "pascal": 3.0,
    "volta": 2.6,
    "turing": 2.6,
    "ampere-rtx": 1.6,
    "ampere": 1.4,
    "cdna1": 1.4,
    "cdna2": 1.3,
}
# Dies made for graphics have GDDR memory, small shared memories and tensor cores that cost more energy.
_GRAPHICS = frozenset({"turing", "ampere-rtx", "ada", "blackwell-rtx", "battlemage"})
# Power grows with about the 2.5th power of the clock, so the sustained rate grows with this power of watts.
_RATE_EXPONENT = 0.4
_BEST_EFFICIENCY = 0.97
# With this much headroom a GPU holds its clock, and more watts add nothing.
_ENOUGH_FOR_TENSOR_CORES, _ENOUGH_ON_GRAPHICS_DIES, _ENOUGH_FOR_CUDA_CORES = 1.25, 2.6, 8.0


class Unit(Enum):
    """The part of a GPU that a kernel chiefly uses, and so the part in which GPUs must be alike."""

    TENSOR_CORES = auto()
    CUDA_CORES = auto()
    LINKS = auto()

    @classmethod
    def of(cls, kind: type[Kernel], dtype: str = "bf16") -> "Unit":
        if not kind.computes:
            return cls.LINKS
        return cls.TENSOR_CORES if kind.uses_tensor_cores and dtype != "fp32" else cls.CUDA_CORES


def is_relative(gpu: Gpu, other: Gpu, unit: Unit = Unit.TENSOR_CORES) -> bool:
    """GPUs of one architecture run the same compiled kernels. Over PCIe, the card hardly matters."""
    if unit is Unit.LINKS and "pcie" in (gpu.link, other.link):
        return gpu.link == other.link
    return gpu.architecture == other.architecture != "unknown"


def closeness(gpu: Gpu, donor: Gpu, unit: Unit) -> float:
    kinship = (20 if is_relative(gpu, donor, unit) else 1) * (12 if gpu.vendor == donor.vendor else 1)
    if unit is Unit.LINKS:
        same_class = (gpu.link == "pcie") == (donor.link == "pcie")
        return kinship * (20 if same_class else 1) * math.exp(-abs(math.log(gpu.link_gb_s / donor.link_gb_s)))
    same_class = (gpu.architecture in _GRAPHICS) == (donor.architecture in _GRAPHICS)
    on_tensor_cores = unit is Unit.TENSOR_CORES
    watts = math.log(_headroom(gpu, on_tensor_cores) / _headroom(donor, on_tensor_cores))
    balance = math.log((gpu.bandwidth_gb_s / gpu.sms) / (donor.bandwidth_gb_s / donor.sms))
    return kinship * (4 if same_class else 1) * math.exp(-abs(watts) - abs(balance))


def transferred_rates(gpu: Gpu, donors: Sequence[Series], unit: Unit) -> Rates:
    """A geometric mean of the donors' rates, weighted by closeness, with power as a third roof."""
    logs, on_tensor_cores = [], unit is Unit.TENSOR_CORES
    for donor in donors:
        headroom = _useful_headroom(gpu, on_tensor_cores) / _useful_headroom(donor.gpu, on_tensor_cores)
        compute = min(
            donor.rates.compute * headroom**_RATE_EXPONENT, max(donor.rates.compute, _BEST_EFFICIENCY)
        )
        logs.append(np.log(astuple(replace(donor.rates, compute=compute))))
    weights = [closeness(gpu, donor.gpu, unit) for donor in donors]
    return Rates.from_logs(np.average(logs, axis=0, weights=weights))


def _useful_headroom(gpu: Gpu, on_tensor_cores: bool) -> float:
    on_this_die = _ENOUGH_ON_GRAPHICS_DIES if gpu.architecture in _GRAPHICS else _ENOUGH_FOR_TENSOR_CORES
    return min(_headroom(gpu, on_tensor_cores), on_this_die if on_tensor_cores else _ENOUGH_FOR_CUDA_CORES)


def _headroom(gpu: Gpu, on_tensor_cores: bool) -> float:
    """Watts for each peak TFLOP, in units of what a FLOP costs on the GPU's process node."""
    peaks = gpu.peak_tflops
    wanted = ("bf16", "fp16", "fp32") if on_tensor_cores else ("fp32",)
    peak = next((peaks[name] for name in wanted if name in peaks), min(peaks.values()))
    return gpu.limit_w / peak / _NODE_ENERGY.get(gpu.architecture, 1.0)
