"""From what the trees learned to an answer's numbers: physical limits and intervals. This is compiled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpucast_data.kernels import Kernel
from gpucast_data.kernels.base import Value
from gpucast_models.physics.features import Setting
from gpucast_models.physics.power import Draw, doubt_at
from gpucast_models.physics.runtime import (
    LAUNCH_FLOOR_MS,
    busy_ms,
    demand_of,
    floor_ms,
    roofs_ms,
    sending_ms,
    speed_of_light,
)
from gpucast_models.stats.intervals import Interval, by_runtime

# How much wider an interval's ends get, as a logarithm, for each doubling outside the measured range.
_WIDENING_PER_DOUBLING = 0.1
_MOST_DOUBLINGS = 10


@dataclass(frozen=True, kw_only=True)
class Context:
    """All the numbers that the compiled code needs beside a kernel's sizes."""

    setting: Setting
    draw: Draw
    short_runtime_interval: Interval
    runtime_interval: Interval
    power_interval: Interval
    # Peak memory is the count times the ratio, plus an offset that has an interval of its own.
    memory_ratio: Value
    memory_offsets_bytes: tuple[Value, Value, Value]
    # The base-2 logarithms of the least and the most that was measured, for each of a Schedule's extents.
    extent_ranges: tuple[tuple[Value, Value], ...]


class Adjustment(NamedTuple):
    """A calibration's factors, each with its interval's squared half-width, or 0 to keep the old one."""

    # Already in the learned runtime.
    runtime_factor: Value
    runtime_doubt: Value
    power_factor: Value
    power_doubt: Value


class Outputs(NamedTuple):
    """One answer's numbers, or a column of each."""

    runtime_ms: Value
    runtime_ms_low: Value
    runtime_ms_high: Value
    power_w: Value
    power_w_low: Value
    power_w_high: Value
    energy_j: Value
    energy_j_low: Value
    energy_j_high: Value
    memory_bytes: Value
    memory_bytes_low: Value
    memory_bytes_high: Value
    flops: Value
    speed_of_light_ms: Value
    bound: Value
    # The position of the extent that is furthest outside its measured range, or -1.
    outside: Value
    # For caps and clocks: the compute roof alone, and the share of the runtime that DRAM or a link is busy.
    compute_roof_ms: Value
    moving_share: Value


def estimate(
    kernel: Kernel,
    context: Context,
    learned_ms: Value,
    moved: Value = 1,
    calibration: Adjustment | None = None,
) -> Outputs:
    """``moved`` is the factor by which other GPUs, or less work, bounded ``learned_ms``."""
    setting = context.setting
    gpu, rates = setting.hardware, setting.rates
    work = kernel.work(setting.dtype)
    schedule = kernel.schedule(setting.dtype, gpu)
    roofs = roofs_ms(kernel, work, gpu)
    least_ms, bound = speed_of_light(roofs)
    doublings, outside = _distance_outside(list(schedule.extents.values()), context.extent_ranges)
    widening = _WIDENING_PER_DOUBLING * np.minimum(doublings, _MOST_DOUBLINGS)

    # A calibration may show that DRAM streams faster than we thought, but never faster than it can.
    best = replace(rates, memory=1.0) if calibration else rates
    runtime_ms = np.maximum(learned_ms, floor_ms(roofs, best, setting.conditions.cold))
    draw = context.draw
    wanted = draw.demand(work.flops / work.shortcut, work.bytes + schedule.extra_bytes, least_ms, runtime_ms)
    power_w = draw.power_w(wanted)
    power_interval = Interval(*(end * doubt_at(wanted) for end in context.power_interval))
    runtime_interval = by_runtime(context.short_runtime_interval, context.runtime_interval, runtime_ms)
    if calibration:
        power_w = _clip(power_w * calibration.power_factor, draw.idle_w, draw.limit_w)
        runtime_interval = _narrowed(runtime_interval, calibration.runtime_doubt)
        power_interval = _narrowed(power_interval, calibration.power_doubt)
    runtime = _spread(runtime_ms, runtime_interval, widening, least_ms, np.inf)
    # Real kernels do break the laws now and then, so the interval still holds what the trees said.
    free_ms = np.maximum(runtime_ms / moved, least_ms)
    runtime = (runtime_ms, np.minimum(runtime[1], free_ms), np.maximum(runtime[2], free_ms))
    power = _spread(power_w, power_interval, widening / 2 * doubt_at(wanted), draw.idle_w, draw.limit_w)
    counted = work.memory_bytes * context.memory_ratio
    memory = [
        np.ceil(np.maximum(work.memory_bytes, counted + offset)) for offset in context.memory_offsets_bytes
    ]

    demand = demand_of(schedule, gpu)
    streaming_ms = busy_ms(demand, rates)[1] + demand.extra_ms * rates.extra_passes
    moving_ms = np.maximum(streaming_ms, sending_ms(demand, rates))
    if calibration:
        moving_ms = moving_ms * calibration.runtime_factor
    estimates = (*runtime, *power, *energy_j(runtime, power), *memory)
    # However fast the trees say that it streams, a kernel's start runs at the core's clock.
    moving_share = _clip(np.minimum(moving_ms, runtime_ms - LAUNCH_FLOOR_MS) / runtime_ms, 0, 1)
    return Outputs._make((*estimates, work.flops, least_ms, bound, outside, roofs[0], moving_share))


def energy_j(runtime_ms: Sequence[Value], power_w: Sequence[Value]) -> tuple[Value, Value, Value]:
    """Power times runtime, from and to (value, low, high). The two errors add as if independent."""
    value = runtime_ms[0] * power_w[0] / 1000
    down, up = (
        np.sqrt(np.log(runtime_ms[end] / runtime_ms[0]) ** 2 + np.log(power_w[end] / power_w[0]) ** 2)
        for end in (1, 2)
    )
    return value, value * np.exp(-down), value * np.exp(up)


def _clip(value: Value, least: Value, most: Value) -> Value:
    return np.minimum(np.maximum(value, least), most)


def _narrowed(old: Interval, doubt: Value) -> Interval:
    half_width = np.sqrt(np.maximum(doubt, 0))
    return Interval(np.where(doubt > 0, -half_width, old.low), np.where(doubt > 0, half_width, old.high))


def _spread(
    value: Value, interval: Interval, widening: Value, least: Value, most: Value
) -> tuple[Value, Value, Value]:
    low, high = value * np.exp(interval.low - widening), value * np.exp(interval.high + widening)
    return value, _clip(low, least, value), _clip(high, value, most)


def _distance_outside(extents: Sequence[Value], ranges: Sequence[tuple[Value, Value]]) -> tuple[Value, Value]:
    """Doublings outside the measured ranges, summed, and the position of the furthest extent."""
    total: Value = 0
    # Starts just above 0, so that rounding does not put a measured end outside its own range.
    furthest: Value = 1e-6
    position: Value = -1
    for index, (extent, (least, most)) in enumerate(zip(extents, ranges, strict=True)):
        size = np.log2(extent)
        distance = np.maximum(np.maximum(least - size, size - most), 0)
        position = np.where(distance > furthest, index, position)
        furthest = np.maximum(furthest, distance)
        total = total + distance
    return total, position
