"""What an answer says about itself: its basis and its warnings."""

from typing import NamedTuple

from gpucast_data.gpus import Gpu
from gpucast_data.kernels.base import Value
from gpucast_data.schema.answers import EXTRAPOLATED, TRANSFERRED, Basis
from gpucast_data.schema.notices import Notice
from gpucast_models.kernels.routing import Route
from gpucast_models.physics.estimates import Outputs

THROTTLED = Notice(
    "throttled", "The effect of the cap or clock is transferred from whole jobs on other GPUs."
)


class Flags(NamedTuple):
    """What calls for a warning: booleans for one answer, or columns of them for many."""

    fits: Value
    slowed: Value
    cap_too_high: Value
    clock_too_high: Value


def flags_of(out: Outputs, gpu: Gpu, slowed: Value, cap_w: Value, clock_mhz: Value) -> Flags:
    fits = out.memory_bytes <= gpu.memory_bytes
    return Flags(fits, slowed, cap_w > gpu.limit_w, clock_mhz > gpu.max_clock_mhz)


def caveats(route: Route, gpu: Gpu, outside: int, flags: Flags) -> tuple[Basis, list[Notice]]:
    """The basis and the warnings of one answer. ``outside`` is as in Outputs."""
    basis, warnings = route.basis.copy(), list(route.warnings)
    if flags.slowed:
        basis["runtime"] = basis["power"] = TRANSFERRED
        warnings.append(THROTTLED)
    if outside >= 0:
        basis["runtime"] = basis["power"] = EXTRAPOLATED
        text = f"Extrapolated in {route.extents[outside]}, so the intervals are wider."
        warnings.append(Notice("extrapolated", text))
    if flags.cap_too_high or flags.clock_too_high:
        warnings += _clamped(gpu, flags.cap_too_high, flags.clock_too_high)
    if not flags.fits:
        warnings.append(does_not_fit(gpu))
    return basis, warnings


def does_not_fit(gpu: Gpu) -> Notice:
    text = f"It does not fit in the {gpu.memory_mib:,} MiB of {gpu.name}. Times assume that it does."
    return Notice("does_not_fit", text)


def setting_warnings(gpu: Gpu, cap_w: float | None, clock_mhz: float | None) -> list[Notice]:
    """What a whole workload says of a cap or clock that the GPU cannot take."""
    return _clamped(gpu, (cap_w or 0) > gpu.limit_w, (clock_mhz or 0) > gpu.max_clock_mhz)


def _clamped(gpu: Gpu, cap: Value, clock: Value) -> list[Notice]:
    texts = []
    if cap:
        texts.append(f"power_limit_w is above the limit of {gpu.name}, so {gpu.limit_w:g} was used.")
    if clock:
        texts.append(f"sm_clock_mhz is above the top clock of {gpu.name}, so {gpu.max_clock_mhz:g} was used.")
    return [Notice("setting_clamped", text) for text in texts]
