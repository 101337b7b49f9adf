"""Bind a bundle's evidence to compiled code, once for each kind of kernel, GPU, dtype and backend.

The laws are bounds on a route. A GPU is better if it equals or beats another of its vendor in peak rates,
bandwidth, SMs, link and power limit. An unmeasured GPU is held between the measured ones above and below it.
Of two measured with the same library, the better is held to 5% over the other. A prefill takes at least the
time of one new token on the same cache, and a decode of 2 to 8 at most that of a prefill of 9. A calibration
multiplies the bounded answer.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

from gpucast_data.dtypes import DTYPES
from gpucast_data.gpus import Gpu
from gpucast_data.kernels import Kernel
from gpucast_data.schema.answers import BACKENDS, MEASURED, TRANSFERRED, Basis
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice
from gpucast_models.bundle.family import SHARED, MemoryFit, gpu_key
from gpucast_models.bundle.forest import Forest
from gpucast_models.bundle.power import draw_of, power_model_of
from gpucast_models.bundle.storage import Bundle
from gpucast_models.kernels.corrections.applying import Applied, applied
from gpucast_models.kernels.corrections.stored import CalibratedKernel, Calibration
from gpucast_models.kernels.machine_code.program import BoundProgram, Bounds, Relation, names_of, program_for
from gpucast_models.kernels.machine_code.trees import ForestTable, PackedForest
from gpucast_models.kernels.series_choice import Evidence, find_evidence
from gpucast_models.physics.estimates import Context
from gpucast_models.physics.features import Conditions, Setting
from gpucast_models.physics.power import PowerModel
from gpucast_models.physics.runtime import hardware_of, is_no_worse, peak_tflops

# With no measurement, the interval's top allows for a library's workspace and the allocator's rounding.
_COUNTED_MEMORY = MemoryFit(1.0, (0, 0, 40 * 2**20))
_ROUTES_KEPT = 4096


@dataclass(frozen=True, kw_only=True)
class Route:
    program: BoundProgram
    evidence: Evidence
    basis: Basis
    warnings: tuple[Notice, ...]
    extents: tuple[str, ...]


class _Asked(NamedTuple):
    """A route, but for its GPU."""

    kind: type[Kernel]
    dtype: str
    backend: str | None
    variant: int
    conditions: Conditions


class Router:
    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        # Spec sheets are endless, so routes are bounded. Forests are not: a bundle has only so many.
        self.route = lru_cache(_ROUTES_KEPT)(self._route)
        self._packed = cache(self._pack)
        self._unbounded = lru_cache(_ROUTES_KEPT)(self._bind_unbounded)

    @cached_property
    def _calibration(self) -> Calibration:
        return Calibration.of(self.bundle)

    @cached_property
    def _power(self) -> PowerModel:
        return power_model_of(self.bundle)

    def _route(
        self,
        kind: type[Kernel],
        gpu: Gpu,
        dtype: str,
        backend: str | None,
        variant: int,
        conditions: Conditions = Conditions(),  # noqa: B008 (frozen)
    ) -> Route:
        peak_tflops(gpu, kind, DTYPES[dtype])  # Refuses a dtype that the GPU lacks.
        evidence, adjusted = self._evidence(kind, gpu, dtype, backend, variant)
        asked = _Asked(kind, dtype, backend, variant, conditions)
        program = self._bind(asked, gpu, evidence, adjusted)
        program = program.within(self._bounds(asked, gpu, evidence))
        has_power, nearest = self._has_power(kind, gpu), evidence.nearest
        basis: Basis = {
            "runtime": MEASURED if evidence.exact else TRANSFERRED,
            "power": MEASURED if has_power and evidence.exact else TRANSFERRED,
            "memory": MEASURED if evidence.own and nearest.memory else TRANSFERRED,
        }
        warnings = evidence.warnings
        if adjusted:
            program = program.corrected(adjusted.runtime, adjusted.power)
            basis |= adjusted.basis
            warnings = adjusted.warnings
            evidence = replace(evidence, nearest=replace(nearest, backend=adjusted.backend))
        warnings += tuple(self.bundle.notices(kind.op))
        if gpu.parent:
            warnings += (
                Notice(
                    "mig_power", "A MIG slice has no power sensor: its watts are its share of the board's."
                ),
            )
        elif not has_power and basis["power"] == TRANSFERRED:
            text = (
                f"{gpu.name} has no trusted power readings of this kernel, so its power is from other GPUs'."
            )
            warnings += (Notice("power_transferred", text),)
        return Route(
            program=program, evidence=evidence, basis=basis, warnings=warnings, extents=names_of(kind)[1]
        )

    def _bounds(self, asked: _Asked, gpu: Gpu, evidence: Evidence, by_work: bool = True) -> Bounds:
        """A better GPU is not slower, and more work is not faster. The last bound has the last word."""
        if asked.conditions.release_age:
            return []  # Each GPU was measured with other old releases.
        bounds = list(self._by_other_gpus(asked, gpu, evidence))
        if by_work and (variants := asked.kind.handover(asked.variant)):
            before, after = variants
            neighbours = {before: Relation.LESS_WORK, after: Relation.MORE_WORK}
            for variant in variants if asked.variant == before else [before]:
                other = asked._replace(variant=variant)
                with suppress(InputError):  # The bundle has no model of it.
                    program, its_evidence = self._unbounded(other, gpu)
                    its_bounds = self._bounds(other, gpu, its_evidence, by_work=variant == after)
                    bounds.append((neighbours[variant], program.within(its_bounds)))
        return bounds

    def _by_other_gpus(
        self, asked: _Asked, gpu: Gpu, evidence: Evidence
    ) -> Iterator[tuple[Relation, BoundProgram]]:
        # Another vendor's GPU runs other libraries, which its figures say nothing about.
        others = {one.gpu for one in evidence.family.series if one.gpu.vendor == gpu.vendor} - {gpu}
        worse = self._measured(asked, (other for other in others if is_no_worse(gpu, other, asked.dtype)))
        if evidence.own:
            # It is the better that gives way, so that a slow spike is never passed on.
            for program, its_evidence in worse.values():
                if its_evidence.nearest.backend == evidence.nearest.backend:
                    yield Relation.WORSE_AND_BOTH_MEASURED, program
            return
        better = self._measured(asked, (other for other in others if is_no_worse(other, gpu, asked.dtype)))
        libraries = {one: its_evidence.nearest.backend for one, (_, its_evidence) in better.items()}
        for one, (program, _) in better.items():
            # One that a nearer GPU already bounds adds nothing.
            alike = (other for other in better.keys() - {one} if libraries[other] == libraries[one])
            if not any(is_no_worse(one, other, asked.dtype) for other in alike):
                yield Relation.BETTER_GPU, program
        yield from ((Relation.WORSE_GPU, program) for program, _ in worse.values())

    def _measured(self, asked: _Asked, gpus: Iterable[Gpu]) -> dict[Gpu, tuple[BoundProgram, Evidence]]:
        """Those of ``gpus`` that answer from measurements of their own."""
        found = {}
        for gpu in sorted(gpus, key=gpu_key):
            with suppress(InputError):  # It cannot compute in this dtype.
                found[gpu] = self._unbounded(asked, gpu)
        return {gpu: pair for gpu, pair in found.items() if pair[1].own}

    def _bind_unbounded(self, asked: _Asked, gpu: Gpu) -> tuple[BoundProgram, Evidence]:
        evidence = find_evidence(self.bundle, asked.kind, gpu, asked.dtype, asked.backend, asked.variant)
        return self._bind(asked, gpu, evidence, None), evidence

    def _bind(self, asked: _Asked, gpu: Gpu, evidence: Evidence, adjusted: Applied | None) -> BoundProgram:
        kind, dtype = asked.kind, asked.dtype
        nearest, family = evidence.nearest, evidence.family
        _, extents = names_of(kind)
        power = self._power
        is_read = self._has_power(kind, gpu) and evidence.exact
        memory = nearest.memory if evidence.own else None
        context = Context(
            setting=Setting(
                dtype=DTYPES[dtype],
                hardware=hardware_of(gpu, kind, DTYPES[dtype]),
                rates=evidence.rates,
                conditions=asked.conditions,
                backend_code=BACKENDS.index(nearest.backend),
                measured_input_bytes=DTYPES[evidence.dtype].input_bytes,
            ),
            draw=draw_of(power, gpu, kind, DTYPES[dtype]),
            short_runtime_interval=evidence.short_interval,
            runtime_interval=evidence.interval,
            power_interval=power.own_intervals[gpu_key(gpu)] if is_read else power.interval,
            memory_ratio=(memory or _COUNTED_MEMORY).ratio,
            memory_offsets_bytes=(memory or _COUNTED_MEMORY).offsets_bytes,
            extent_ranges=tuple(_measured_range(evidence, adjusted, name) for name in extents),
        )
        forests = [
            self._packed(kind, family.name, SHARED, 1),
            self._packed(kind, family.name, nearest.forest_name, evidence.own_weight),
        ]
        return program_for(kind).bind(context, ForestTable(forests))

    def _has_power(self, kind: type[Kernel], gpu: Gpu) -> bool:
        return kind.op in self._power.measured.get(gpu_key(gpu), ())

    def _evidence(
        self, kind: type[Kernel], gpu: Gpu, dtype: str, backend: str | None, variant: int
    ) -> tuple[Evidence, Applied | None]:
        def evidence_for(name: str | None) -> Evidence:
            return find_evidence(self.bundle, kind, gpu, dtype, name, variant)

        subject = CalibratedKernel.of(kind, dtype, variant)
        return applied(self._calibration, gpu, subject, backend, evidence_for)

    def _pack(self, kind: type[Kernel], family: str, name: str, weight: float) -> PackedForest:
        forest = self.bundle.families[family].forests[name] if weight else Forest.empty()
        return PackedForest(forest.scaled(weight), names_of(kind)[0])


def _measured_range(evidence: Evidence, adjusted: Applied | None, extent: str) -> tuple[float, float]:
    # A bundle from before an extent was added puts no bounds on it.
    ranges = [series.extents.get(extent, (2.0**-64, 2.0**64)) for series in evidence.donors]
    if adjusted and extent in adjusted.extents:
        ranges.append((adjusted.extents[extent][0], adjusted.extents[extent][1]))
    return math.log2(min(least for least, _ in ranges)), math.log2(max(most for _, most in ranges))
