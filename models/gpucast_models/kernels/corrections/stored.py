"""A bundle's calibration: what each of its fits is of, how they relate, and their stored form."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gpucast_data.io.json_text import encode_json
from gpucast_data.kernels import KERNELS, Kernel
from gpucast_data.schema.answers import BACKENDS
from gpucast_data.schema.errors import InputError
from gpucast_data.stores.runs import Run
from gpucast_models.bundle.parts import PartSpec
from gpucast_models.bundle.storage import Bundle, Part
from gpucast_models.kernels.corrections.correction import KernelCorrection
from gpucast_models.stats.fading import FadingCorrection
from gpucast_models.stats.intervals import Interval

# What a calibration can be carried over to: another library, another dtype or variant, another kernel.
BACKEND, DTYPE, KERNEL = "backend", "dtype", "kernel"
RELATIONS = (BACKEND, DTYPE, KERNEL)

Shares = Mapping[str, Mapping[str, float]]
"""By the op that takes it, then by relation: how much of a correction helped on left-out GPUs."""


class CalibratedKernel(NamedTuple):
    """Kernels that run the same code, whatever their sizes."""

    op: str
    dtype: str
    variant: int

    @classmethod
    def of(cls, kind: type[Kernel], dtype: str, variant: int) -> "CalibratedKernel":
        # fp16 costs what bf16 does, and links carry bytes, whatever they stand for.
        return cls(kind.op, dtype if kind.computes and dtype != "fp16" else "bf16", variant)

    @property
    def family(self) -> str:
        return KERNELS[self.op].family(self.dtype, self.variant)

    def relation_to(self, source: "CalibratedKernel") -> str | None:
        """None where nothing shows that ``source`` says anything about this."""
        if self == source:
            return BACKEND
        if self._replace(dtype="bf16").family == source._replace(dtype="bf16").family:
            return DTYPE
        return KERNEL if source.op == "gemm" and source.dtype in ("bf16", "fp32") else None


def carried(correction: KernelCorrection, relation: str, share: float, old: Interval) -> KernelCorrection:
    """Only another library's answers get a narrower interval than their ``old`` one."""
    if relation == BACKEND:
        return correction.carried(share, (old.high - old.low) / 2)
    return (correction if relation == DTYPE else correction.trends_only()).carried(share)


PART = PartSpec("calibration", format=3, method=2)
"""In format 1, a run kept its whole query: it has no ``case``, and is reduced when next written. Before
format 3, workloads' corrections lay in their own parts, where they are no longer read."""


@dataclass(frozen=True, kw_only=True)
class KernelFit:
    """One kernel of one library on one GPU."""

    gpu_key: str
    subject: CalibratedKernel
    backend: str
    rows: int
    own: bool
    """Whether the bundle had measurements of this kernel on this GPU."""
    known_backend: bool
    """Whether it had any of this library. If not, the corrections also hold the gap between libraries."""
    extents: Mapping[str, Sequence[float]]
    corrections: Mapping[str, KernelCorrection]
    """``runtime``, and with readings also ``power``."""

    @property
    def key(self) -> tuple[str, CalibratedKernel, str]:
        return self.gpu_key, self.subject, self.backend


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """The measurements are kept, so that later ones add to them and a new model can be fitted to them."""

    fits: Sequence[KernelFit] = ()
    carried_shares: Shares = field(default_factory=dict)
    rows: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    """Of kernels: by op, in the measurement schema."""
    runs: Sequence[Run] = ()
    """Of whole workloads."""
    corrections: Mapping[str, Mapping[str, Mapping[str, FadingCorrection]]] = field(default_factory=dict)
    """Of whole workloads: by op, scope and target."""

    @classmethod
    def of(cls, bundle: Bundle) -> "Calibration":
        return cls.from_part(PART.find(bundle))

    @classmethod
    def from_part(cls, part: Part | None) -> "Calibration":
        if part is None:
            return cls()
        import msgspec

        # The fits of an earlier format are not read: they are made again from the rows.
        stored = part.data if part.data["version"] == PART.format else {**part.data, "fits": ()}
        try:
            return msgspec.convert(stored, cls, dec_hook=lambda _, values: np.array(values, float))
        except msgspec.ValidationError as error:
            raise InputError("model", f"The bundle's calibration is damaged ({error}).") from error

    def stored_in(self, bundle: Bundle) -> Bundle:
        ordered = replace(self, fits=sorted(self.fits, key=lambda fit: fit.key))
        return bundle.with_parts({PART.name: PART.make(json.loads(encode_json(ordered)))})

    def usual_backend(self, gpu_key: str, subject: CalibratedKernel, otherwise: str) -> str:
        """The library that a query means if it names none: a calibrated one, where there is any."""
        calibrated = {fit.backend for fit in self.fits if fit.key[:2] == (gpu_key, subject)}
        return next((name for name in (otherwise, *BACKENDS) if name in calibrated), otherwise)


def uncalibrated(bundle: Bundle) -> Bundle:
    return replace(bundle, parts={name: bundle.parts[name] for name in bundle.parts if name != PART.name})
