"""The cost of many kernel calls together, for workloads that are lowered to kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from gpucast_data.gpus import Gpu
from gpucast_data.kernels.base import Call, Value
from gpucast_data.schema.answers import (
    BASES,
    BOUNDS,
    ENDS,
    EXTRAPOLATED,
    TRANSFERRED,
    Answer,
    Basis,
    Estimate,
    estimate_of,
)
from gpucast_data.schema.notices import Notice, warned
from gpucast_models.kernels.predictor import KernelPredictor, check_cap, encoded_sizes
from gpucast_models.kernels.routing import Route
from gpucast_models.physics.estimates import Outputs, energy_j
from gpucast_models.physics.features import Conditions
from gpucast_models.stats.intervals import Interval

# A workload takes the weakest basis that, with those weaker still, stands behind this share of its time.
_DECIDING_SHARE = 1 / 3


@dataclass(frozen=True, kw_only=True)
class Costs:
    """Each array has a row for each call, then the shape that the calls' sizes and counts broadcast to."""

    each: Outputs
    """The cost of one run of each kernel."""
    counts: NDArray[np.float64]
    bases: NDArray[np.intp]
    """Each runtime's position in BASES."""

    def total(self, name: str) -> Value:
        """The sum over all runs of one of Outputs' fields: ``runtime_ms``, ``energy_j``, ``flops``..."""
        return (getattr(self.each, name) * self.counts).sum(axis=0)

    def share_of_time(self, where: Value) -> float:
        times_ms = self.each.runtime_ms * self.counts
        return float((times_ms * where).sum() / times_ms.sum()) if times_ms.any() else 0.0

    def basis(self) -> str:
        """What the summed runtime rests on."""
        weak = [at for at in range(len(BASES)) if self.share_of_time(self.bases >= at) >= _DECIDING_SHARE]
        return BASES[max(weak)] if weak else TRANSFERRED

    def bound(self) -> str:
        """The limit of the kernels that take the most time."""
        return max(BOUNDS, key=lambda name: self.share_of_time(self.each.bound == BOUNDS.index(name)))


@dataclass(frozen=True, kw_only=True)
class Device:
    """One GPU with its settings. A kernel's power is what it draws when repeated without gaps."""

    predictor: KernelPredictor
    gpu: Gpu
    backend: str | None = None
    power_limit_w: float | None = None
    sm_clock_mhz: float | None = None
    conditions: Conditions = Conditions()  # noqa: RUF009 (frozen)

    def __post_init__(self) -> None:
        check_cap(self.gpu, self.power_limit_w or 0)

    def costs(self, calls: Sequence[Call]) -> Costs:
        """About 20 µs a call, or 5 µs an element of arrays. A cap or clock adds about 1 ms in all."""
        sizes = [encoded_sizes(call.kernel) for call in calls]
        values = [*(call.count for call in calls), *chain.from_iterable(sizes)]
        arrays = values if np.ndarray in map(type, values) else ()
        shape = np.broadcast_shapes(*{value.shape for value in arrays if isinstance(value, np.ndarray)})
        numbers = np.empty((len(calls), *shape, len(Outputs._fields)))
        counts = np.empty((len(calls), *shape))
        bases = np.empty((len(calls), *shape), dtype=np.intp)
        for at, (call, row) in enumerate(zip(calls, sizes, strict=True)):
            counts[at] = call.count
            numbers[at], bases[at] = self._cost(call, row)
        each = Outputs._make(np.moveaxis(numbers, -1, 0))
        if self.power_limit_w or self.sm_clock_mhz:
            each, slowed = self.predictor.throttle(
                each, self.gpu, self.power_limit_w or 0, self.sm_clock_mhz or 0
            )
            bases = np.maximum(bases, slowed * BASES.index(TRANSFERRED))
        bases[each.outside >= 0] = BASES.index(EXTRAPOLATED)
        return Costs(each=each, counts=counts, bases=bases)

    def _cost(self, call: Call, sizes: list[Value]) -> tuple[Value, Value]:
        if np.ndarray not in map(type, sizes):
            route = self._route(call, call.kernel.variant())
            return route.program.one(sizes), BASES.index(route.basis["runtime"])
        *columns, variants = np.broadcast_arrays(*sizes, call.kernel.variant())
        numbers = np.empty((*variants.shape, len(Outputs._fields)))
        bases = np.empty(variants.shape, dtype=np.intp)
        for variant in np.unique(variants):
            route, chosen = self._route(call, variant), variants == variant
            numbers[chosen] = np.transpose(route.program.many(np.stack(columns, axis=-1)[chosen]))
            bases[chosen] = BASES.index(route.basis["runtime"])
        return numbers, bases

    def _route(self, call: Call, variant: Value) -> Route:
        kind = type(call.kernel)
        return self.predictor.router.route(
            kind, self.gpu, call.dtype, self.backend, int(variant), self.conditions
        )


def spread(value: float, interval: Interval, least: float = 0, most: float = np.inf) -> Estimate:
    """An estimate from its value and the logarithms of its interval, kept within physical limits."""
    value = float(min(max(value, least), most))
    low, high = value * math.exp(interval.low), value * math.exp(interval.high)
    return {"value": value, "low": min(max(low, least), value), "high": max(min(high, most), value)}


def common_answer(
    device: Device,
    *,
    op: str,
    dtype: str,
    backend: str | None,
    runtime_ms: Estimate,
    power_w: Estimate,
    memory_bytes: Estimate,
    flops: float,
    speed_of_light_ms: float,
    bound: str,
    fits: bool,
    basis: Basis,
    warnings: Sequence[Notice],
) -> Answer:
    """The fields that every answer has. Power, energy and memory are those of one GPU."""
    energy = energy_j(*([estimate[end] for end in ENDS] for estimate in (runtime_ms, power_w)))
    return {
        "op": op,
        "gpu": device.gpu.name,
        "dtype": dtype,
        "backend": backend,
        "model_version": device.predictor.model_version,
        "runtime_ms": estimate_of(float(runtime_ms[end]) for end in ENDS),
        "power_w": estimate_of(float(power_w[end]) for end in ENDS),
        "energy_j": estimate_of(map(float, energy)),
        "memory_bytes": estimate_of(int(memory_bytes[end]) for end in ENDS),
        "flops": int(flops),
        "speed_of_light_ms": float(speed_of_light_ms),
        "bound": bound,
        "fits": bool(fits),
        "basis": basis.copy(),
        **warned([*warnings, *device.predictor.bundle.notices(op)]),
    }
