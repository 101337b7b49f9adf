"""A graph's runtime and power from those of its launches, with their intervals and basis."""

import math
from collections.abc import Sequence

import numpy as np

from gpucast_data.schema.answers import CALIBRATED, EXTRAPOLATED, TRANSFERRED, Estimate
from gpucast_models.kernels.device import Device, spread
from gpucast_models.ops.costing import DECIDING_SHARE, GraphCost, LaunchCost
from gpucast_models.ops.host import HOST, call_interval, call_ms
from gpucast_models.ops.operations import Convolution
from gpucast_models.stats.intervals import Interval
from gpucast_models.workloads.corrections import LocalCorrections
from gpucast_models.workloads.mlir.correction import GraphFactors

# From programs that Inductor compiled: see research/mlir_scores.py. Those without convolutions reached 1.35,
# and the rest is for a compiler that fuses less.
ASSUMED_RUNTIME = (0.55, 1.8)
_CONVOLUTIONS = (0.55, 2.7)
# These are judgements. A nest or an unknown op may be scheduled in many ways.
_ASSUMED = {"nest": (1 / 2.5, 2.5), "unknown": (1 / 2, 20)}
ASSUMED_POWER = (0.7, 1.3)
_UNSURE_WIDENING = 4
# Inductor launches from Python. The fastest host timed took 0.4 times the usual, and C++ takes less still.
_HOST = Interval(math.log(0.25), math.log(1.7))


def corrected_ms(launch: LaunchCost, correction: GraphFactors) -> float:
    return max(launch.runtime_ms * math.exp(correction.runtime.get(launch.kind, 0)), launch.least_ms)


def runtime_of(
    cost: GraphCost, correction: GraphFactors, own: LocalCorrections, *, unsure: bool, host_launches: bool
) -> tuple[Estimate, str]:
    """The estimate and its basis. The launches' errors are taken to go the same way, so their ends add."""
    value = low = high = 0.0
    for launch in cost.launches:
        kind, time_ms = launch.kind, corrected_ms(launch, correction)
        if kind in correction.runtime_spread and kind != "unknown":
            interval = Interval(-correction.runtime_spread[kind], correction.runtime_spread[kind])
        else:
            usual = _CONVOLUTIONS if isinstance(launch.launch.operation, Convolution) else ASSUMED_RUNTIME
            assumed = Interval(*map(math.log, _ASSUMED.get(kind, usual)))
            interval = assumed if kind == "nest" else assumed.hull(launch.once.interval("runtime_ms"))
        value += time_ms
        low += max(time_ms * math.exp(interval.low), launch.least_ms)
        high += time_ms * math.exp(interval.high)
    widening = _UNSURE_WIDENING if unsure else 1
    low, high = min(max(low / widening, cost.least_ms), value), high * widening
    basis = _runtime_basis(cost, correction, unsure=unsure, calibrated=own.calibrates("runtime"))
    interval = Interval(math.log(low / value), math.log(high / value))
    host_ms, wait_ms = host_times_ms(cost, own)
    launched_ms = float(call_ms(value, host_ms, wait_ms))
    launched = call_interval(value, host_ms, wait_ms, interval, _HOST)
    if host_launches:
        value, interval = launched_ms, launched
    elif not correction.runtime_spread and basis != CALIBRATED:
        # Most runtimes do launch from the host, and whoever timed a graph would see that.
        interval = Interval(interval.low, launched.high + math.log(launched_ms / value))
    if basis != EXTRAPOLATED:
        interval = own.interval("runtime_ms", interval)
    return spread(value, interval, cost.least_ms), basis


def host_times_ms(cost: GraphCost, own: LocalCorrections) -> tuple[float, float]:
    """The launches, and the wait around them."""
    return cost.host_ms * own.factor(HOST), cost.wait_ms * own.factor(HOST)


def power_of(
    launches: Sequence[LaunchCost], correction: GraphFactors, own: LocalCorrections, device: Device
) -> tuple[Estimate, str]:
    """The estimate and its basis. Each launch counts by its time."""
    times_ms, gpu = [launch.runtime_ms for launch in launches], device.gpu
    watts = np.average([launch.once.power_w for launch in launches], weights=times_ms) * math.exp(
        correction.power
    )
    if correction.power_spread is None:
        ends = np.average([launch.once.interval("power_w") for launch in launches], axis=0, weights=times_ms)
        interval, basis = Interval(*ends).hull(Interval(*map(math.log, ASSUMED_POWER))), TRANSFERRED
    else:
        interval, basis = Interval(-correction.power_spread, correction.power_spread), correction.basis
    most_w = gpu.limit_under(device.power_limit_w)
    estimate = spread(float(watts), own.interval("power_w", interval), gpu.idle_w, most_w)
    return estimate, CALIBRATED if own.calibrates("power") else basis


def _runtime_basis(cost: GraphCost, correction: GraphFactors, *, unsure: bool, calibrated: bool) -> str:
    """A graph counts as measured only once graphs with such launches were, whatever its kernels' basis."""
    total_ms = sum(it.runtime_ms for it in cost.launches)

    def decides(kinds: set[str]) -> bool:
        return sum(it.runtime_ms for it in cost.launches if it.kind in kinds) >= DECIDING_SHARE * total_ms

    unmeasured = {it.kind for it in cost.launches} - set(correction.runtime_spread)
    if unsure or decides({"unknown"}):
        return EXTRAPOLATED
    if calibrated:
        return CALIBRATED
    if decides(unmeasured & {"nest"}):
        return EXTRAPOLATED
    if not decides(unmeasured):
        return correction.basis
    return EXTRAPOLATED if cost.is_extrapolated else TRANSFERRED
