"""Fit what a bundle learns beside its kernels, on top of their predictions."""

from collections.abc import Sequence
from pathlib import Path

from gpucast_models.bundle.power import PART as POWER
from gpucast_models.bundle.storage import Bundle, Part
from gpucast_models.compiler_stats.model import PART as COMPILED
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.predictor import Predictor
from gpucast_models.tiles.learned import PART as TILES
from gpucast_models.workloads.registry import MEASURED_WORKLOADS


def _fit_power(paths: Sequence[Path], predictor: KernelPredictor) -> Part | None:
    from gpucast_models.kernels.fitting.power_part import fit

    return fit(paths, predictor)


def _fit_tiles(paths: Sequence[Path], predictor: KernelPredictor) -> Part | None:
    from gpucast_models.tiles.fit import fit

    return fit(paths, predictor)


def _fit_compiled(paths: Sequence[Path], predictor: KernelPredictor) -> Part | None:
    from gpucast_models.compiler_stats.fit import fit

    return fit(paths, predictor)


_FITS = {POWER: _fit_power, TILES: _fit_tiles, COMPILED: _fit_compiled} | {
    part: fit for spec in MEASURED_WORKLOADS.values() for part, fit in spec.parts.items()
}
PARTS = tuple(_FITS)
"""Every part that ``gpucast train`` learns."""


def fit_parts(bundle: Bundle, paths: Sequence[Path], names: Sequence[str]) -> tuple[Bundle, list[str]]:
    """The bundle with each named part that has data refitted, and the names of those parts."""
    fits = {part.name: fit for part, fit in _FITS.items()}
    parts: dict[str, Part] = {}
    # The others are fitted on top of the kernels' power.
    for stage in (
        [name for name in names if name == POWER.name],
        [name for name in names if name != POWER.name],
    ):
        predictor = Predictor(bundle.with_parts(parts), local=True)
        parts |= {name: part for name in stage if (part := fits[name](paths, predictor))}
    return bundle.with_parts(parts), list(parts)
