"""Answer queries about single kernels from a bundle. Whole workloads are predicted on top of this."""

import dataclasses
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from gpucast_data.dtypes import DTYPES
from gpucast_data.fields import fields_of
from gpucast_data.gpus import Gpu
from gpucast_data.kernels import KERNELS, Kernel
from gpucast_data.kernels.base import Value
from gpucast_data.queries.parsing import KERNEL_OPS, Query, parse_query
from gpucast_data.schema.answers import BOUNDS, Answer
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import warned
from gpucast_models.bundle.storage import Bundle
from gpucast_models.kernels.caveats import caveats, flags_of
from gpucast_models.kernels.routing import Router
from gpucast_models.kernels.series_choice import find_evidence
from gpucast_models.physics.estimates import Outputs
from gpucast_models.physics.throttle import throttled

if TYPE_CHECKING:
    from gpucast_data.readers.prices import Prices

EXACT_IN_A_DOUBLE = 2**53
_RESULTS_KEPT = 256

_Function = TypeVar("_Function", bound=Callable[..., object])


class KernelPredictor:
    """Safe to share between threads. Only a ``local`` one lets a query name a path or reach a model hub."""

    ops = KERNEL_OPS
    """What its queries may ask about."""

    def __init__(self, bundle: Bundle, *, local: bool = False, prices: "Prices | None" = None) -> None:
        self.bundle = bundle
        self.local = local
        self._prices = prices
        self.model_version = bundle.version
        self.router = Router(bundle)
        self._caches: dict[object, Any] = {}

    def cached(self, function: _Function) -> _Function:
        """``function`` with a cache that is freed with this predictor, as one in a module would not be."""
        if function not in self._caches:
            self._caches[function] = lru_cache(_RESULTS_KEPT)(function)
        return self._caches[function]  # type: ignore[no-any-return]

    @property
    def prices(self) -> "Prices":
        from gpucast_data.readers.prices import shipped_prices

        return self._prices or shipped_prices()

    def predict(self, query: object) -> Answer:
        """The answer to one query. Raises InputError for a bad one."""
        return self.kernel_answer(parse_query(query))

    def kernel_answer(self, asked: Query) -> Answer:
        kernel, gpu = asked.kernel, asked.gpu
        kind = type(kernel)
        route = self.router.route(kind, gpu, asked.dtype, asked.backend, kernel.variant())
        out = route.program.one(encoded_sizes(kernel))
        cap_w, clock_mhz = asked.power_limit_w or 0, asked.sm_clock_mhz or 0
        slowed = False
        if cap_w or clock_mhz:
            check_cap(gpu, cap_w)
            out, slowed = self.throttle(out, gpu, cap_w, clock_mhz)
            out = Outputs._make(map(float, out))
        flags = flags_of(out, gpu, slowed, cap_w, clock_mhz)
        basis, warnings = caveats(route, gpu, int(out.outside), flags)
        return {
            "op": kind.op,
            "gpu": gpu.name,
            "dtype": asked.dtype,
            "backend": route.evidence.nearest.backend,
            "model_version": self.model_version,
            "runtime_ms": {"value": out.runtime_ms, "low": out.runtime_ms_low, "high": out.runtime_ms_high},
            "power_w": {"value": out.power_w, "low": out.power_w_low, "high": out.power_w_high},
            "energy_j": {"value": out.energy_j, "low": out.energy_j_low, "high": out.energy_j_high},
            "memory_bytes": {
                "value": int(out.memory_bytes),
                "low": int(out.memory_bytes_low),
                "high": int(out.memory_bytes_high),
            },
            "flops": int(out.flops) if out.flops < EXACT_IN_A_DOUBLE else exact_flops(kernel, asked.dtype),
            "speed_of_light_ms": out.speed_of_light_ms,
            "bound": BOUNDS[int(out.bound)],
            "fits": flags.fits,
            "basis": basis,
            **warned((*asked.warnings, *warnings, *kernel.notices())),
        }

    def throttle(self, free: Outputs, gpu: Gpu, cap_w: Value, clock_mhz: Value) -> tuple[Outputs, Value]:
        """``free`` under caps and clocks (0 for none), and where they slowed it."""
        dtype = "bf16" if {"bf16", "fp16"} & set(gpu.peak_tflops) else "fp32"
        efficiency = find_evidence(self.bundle, KERNELS["gemm"], gpu, dtype, None, 0).rates.compute
        limited = throttled(free, gpu, self.bundle.clock_model, efficiency, cap_w, clock_mhz)
        asked = (cap_w > 0) | (clock_mhz > 0)
        out = Outputs._make(np.where(asked, new, old) for new, old in zip(limited, free, strict=True))
        return out, out.runtime_ms > free.runtime_ms * 1.001


def encoded_sizes(kernel: Kernel) -> list[Value]:
    """Its fields as the numbers that formulas see. Most are whole numbers already, which saves a call."""
    return [
        value if type(value := getattr(kernel, name)) is int else spec.encode(value)
        for name, spec in fields_of(type(kernel)).items()
    ]


def check_cap(gpu: Gpu, cap_w: float) -> None:
    if 0 < cap_w <= gpu.idle_w:
        raise InputError(
            "power_limit_w",
            f"power_limit_w must be above {gpu.name}'s {gpu.idle_w:g} W when idle, got {cap_w:g}.",
        )


def exact_flops(kernel: Kernel, dtype: str) -> int:
    """The count in Python's integers, which neither round nor overflow."""
    sizes: Any = kernel
    unbounded = {
        name: np.array([value], dtype=object) for name, value in vars(kernel).items() if type(value) is int
    }
    return int(np.ravel(dataclasses.replace(sizes, **unbounded).work(DTYPES[dtype]).flops)[0])
