"""What a bundle's calibration does to one route.

Another library, dtype or KV format takes a share of a correction, and after bf16 or fp32 GEMMs so does
another kernel. Each share is the one that helped on left-out GPUs, and 0 where none did. A kernel that the
bundle measured on that GPU takes none. Nor does a serving engine's from PyTorch's, but for an unquantised
GEMM, which every library leaves to cuBLAS.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

from gpucast_data.gpus import Gpu
from gpucast_data.io.formatting import counted
from gpucast_data.schema.answers import CALIBRATED
from gpucast_data.schema.notices import Notice
from gpucast_models.bundle.family import gpu_key
from gpucast_models.kernels.corrections.correction import NO_CORRECTION, KernelCorrection
from gpucast_models.kernels.corrections.stored import (
    BACKEND,
    RELATIONS,
    CalibratedKernel,
    Calibration,
    KernelFit,
    carried,
)
from gpucast_models.kernels.series_choice import Evidence, other_backend

_FEW_ROWS = 5


class _ChangedBasis(TypedDict, total=False):
    runtime: str
    power: str
    memory: str


@dataclass(frozen=True, kw_only=True)
class Applied:
    backend: str
    runtime: KernelCorrection
    power: KernelCorrection = NO_CORRECTION
    basis: _ChangedBasis
    warnings: tuple[Notice, ...] = ()
    """In the place of the evidence's."""
    extents: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The least and the most that the calibration measured."""


def applied(
    calibration: Calibration,
    gpu: Gpu,
    subject: CalibratedKernel,
    asked: str | None,
    evidence_for: Callable[[str | None], Evidence],
) -> tuple[Evidence, Applied | None]:
    """The evidence to start from, and the route's own fit or else a share of another of its GPU's."""
    evidence, key = evidence_for(asked), gpu_key(gpu)
    fits = [fit for fit in calibration.fits if fit.gpu_key == key]
    own = {fit.backend: fit for fit in fits if fit.subject == subject}
    backend = evidence.nearest.backend
    if asked in own:
        backend = str(asked)
    elif asked != backend:
        usual = calibration.usual_backend(key, subject, backend)
        # A query for an engine is not answered by a stand-in for that engine's kernel.
        if not (asked and usual in own and _is_stand_in(own[usual])):
            backend = usual
    if backend in own:
        return evidence_for(backend), _own(own[backend], asked)
    return evidence, _borrowed(calibration, fits, gpu, subject, evidence)


def _borrowed(
    calibration: Calibration,
    fits: Sequence[KernelFit],
    gpu: Gpu,
    subject: CalibratedKernel,
    evidence: Evidence,
) -> Applied | None:
    backend = evidence.nearest.backend
    shares = calibration.carried_shares.get(subject.op, {})
    sources = [
        (relation, fit)
        for fit in fits
        if (relation := subject.relation_to(fit.subject))
        and shares.get(relation)
        and _carries_over(fit, relation, backend, evidence)
    ]
    if not sources:
        return None
    relation, fit = min(
        sources, key=lambda pair: (RELATIONS.index(pair[0]), pair[1].backend != backend, -pair[1].rows)
    )
    share, is_backend = shares[relation], relation == BACKEND
    power = fit.corrections.get("power") if is_backend and _is_cublas(fit.subject) else None
    return Applied(
        backend=backend,
        runtime=carried(
            fit.corrections["runtime"], relation, share, evidence.interval.hull(evidence.short_interval)
        ),
        power=(power or NO_CORRECTION).carried(share),
        basis={"runtime": CALIBRATED} if is_backend else {},
        warnings=(
            *(() if is_backend else evidence.warnings),
            Notice(
                "calibration_carried",
                f"It takes {share:.0%} of the calibration of {fit.subject.dtype} {fit.subject.op} with "
                f"{fit.backend} on {gpu.name}.",
            ),
        ),
    )


def _own(fit: KernelFit, asked: str | None) -> Applied:
    warnings, basis = [], _ChangedBasis(runtime=CALIBRATED)
    if "power" in fit.corrections:
        basis["power"] = CALIBRATED
    if fit.rows < _FEW_ROWS:
        warnings.append(
            Notice("few_rows", f"The calibration rests on only {counted(fit.rows, 'shape')}. Measure ten.")
        )
    if asked not in (None, fit.backend):
        warnings.append(other_backend(str(asked), fit.backend))
    return Applied(
        backend=fit.backend,
        runtime=fit.corrections["runtime"],
        power=fit.corrections.get("power", NO_CORRECTION),
        basis=basis,
        warnings=tuple(warnings),
        extents=fit.extents,
    )


def _carries_over(fit: KernelFit, relation: str, backend: str, evidence: Evidence) -> bool:
    """What carries over is the error of transfer from other GPUs, which a measured kernel does not have."""
    if relation == BACKEND and _is_cublas(fit.subject):
        return True
    if _is_stand_in(fit) and backend != fit.backend:
        return False
    same_code = fit.known_backend or fit.backend == backend or _is_cublas(fit.subject)
    return same_code and not (fit.own or evidence.own)


def _is_stand_in(fit: KernelFit) -> bool:
    """PyTorch's quantised GEMMs, experts and MLA are plain code, where every engine has its own kernels."""
    return fit.backend == "torch" and fit.subject.op in ("gemm", "moe", "mla") and not _is_cublas(fit.subject)


def _is_cublas(subject: CalibratedKernel) -> bool:
    """Libraries leave these to the vendor's own, so one speaks for all."""
    return subject.op == "gemm" and subject.dtype in ("bf16", "tf32", "fp32")
