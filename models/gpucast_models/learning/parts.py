"""Fit what a bundle learns beside its kernels, on top of their predictions."""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

from gpucast_models.bundle.power import PART as POWER
from gpucast_models.bundle.storage import Bundle, Part
from gpucast_models.compiler_stats.model import PART as COMPILED
from gpucast_models.kernels.other_labs import PART as LABS
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.predictor import Predictor
from gpucast_models.tiles.learned import PART as TILES
from gpucast_models.workloads.registry import MEASURED_WORKLOADS

_Fit = Callable[[Sequence[Path], KernelPredictor], Part | None]


def _imported_when_called(module: str) -> _Fit:
    """Fitting needs the ``train`` extra, which opening a bundle must not."""

    def fit(paths: Sequence[Path], predictor: KernelPredictor) -> Part | None:
        found: Part | None = import_module(f"gpucast_models.{module}").fit(paths, predictor)
        return found

    return fit


_FITS = {
    POWER: _imported_when_called("kernels.fitting.power_part"),
    LABS: _imported_when_called("kernels.fitting.other_labs"),
    TILES: _imported_when_called("tiles.fit"),
    COMPILED: _imported_when_called("compiler_stats.fit"),
} | {part: fit for spec in MEASURED_WORKLOADS.values() for part, fit in spec.parts.items()}
PARTS = tuple(_FITS)
"""Every part that ``gpucast train`` learns."""


def fit_parts(bundle: Bundle, paths: Sequence[Path], names: Sequence[str]) -> tuple[Bundle, list[str]]:
    """The bundle with each named part that has data refitted, and the names of those parts."""
    fits = {part.name: fit for part, fit in _FITS.items()}
    parts: dict[str, Part] = {}
    # The others are fitted on top of the kernels' power and intervals.
    first = [name for name in names if name in (POWER.name, LABS.name)]
    for stage in (first, [name for name in names if name not in first]):
        predictor = Predictor(bundle.with_parts(parts), local=True)
        parts |= {name: part for name in stage if (part := fits[name](paths, predictor))}
    return bundle.with_parts(parts), list(parts)
