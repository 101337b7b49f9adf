"""What a power cap or a locked clock does to a kernel, given how it runs with neither.

Clocks are shares of the GPU's top clock. A lower clock stretches the part of the time that is not spent
waiting for DRAM, and lowers the voltage, so each operation takes less energy.
"""

from dataclasses import dataclass, replace

import numpy as np

from gpucast_data.gpus import Gpu
from gpucast_data.kernels.base import Value
from gpucast_data.schema.answers import BOUNDS
from gpucast_models.physics.estimates import Outputs, energy_j
from gpucast_models.physics.runtime import Rates

_LOWEST_CLOCK = 0.1
_BISECTIONS = 24
# The sharpness of the bend where a rising locked clock meets the power limit.
_BEND = 8
# A GEMM that is not short of power reaches about this share of the peak at its clock.
_UNTHROTTLED_EFFICIENCY = 0.93


@dataclass(frozen=True, kw_only=True)
class ClockModel:
    """Fitted to whole jobs under caps and locked clocks. The defaults are where fitting starts."""

    # Voltage falls with the clock at this slope, down to the knee, and is flat below it.
    voltage_slope: float = 0.8
    voltage_knee: float = 0.6
    # The share of the energy above idle that follows the core's voltage.
    core_share: float = 0.7
    # An interval's ends move out by this share of the logarithm of the change.
    spread: float = 0.5

    def energy_factor(self, clock: Value) -> Value:
        voltage = 1 - self.voltage_slope * (1 - np.maximum(clock, self.voltage_knee))
        return 1 - self.core_share + self.core_share * voltage**2


@dataclass(frozen=True, kw_only=True)
class FreeRun:
    """A kernel or job with no cap and no lock."""

    model: ClockModel
    power_w: Value
    idle_w: Value
    clock: Value
    moving_share: Value

    def slowdown(self, clock: Value) -> Value:
        overlap = Rates.overlap
        moving = self.moving_share**overlap
        return (moving + (1 - moving) * (self.clock / clock) ** overlap) ** (1 / overlap)

    def power_at(self, clock: Value, slowdown: Value) -> Value:
        energy = self.model.energy_factor(clock) / self.model.energy_factor(self.clock)
        return self.idle_w + (self.power_w - self.idle_w) * energy / slowdown

    def under(self, cap_w: Value, locked: Value) -> tuple[Value, Value]:
        """The slowdown and the power at the highest clock that both the cap and the lock allow."""
        allowed = locked * (1 + (self.clock**-_BEND - 1) * locked**_BEND) ** (-1 / _BEND)
        low, high = np.minimum(_LOWEST_CLOCK, allowed), allowed
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            over = self.power_at(middle, self.slowdown(middle)) > cap_w
            low, high = np.where(over, low, middle), np.where(over, middle, high)
        slowdown = self.slowdown(high)
        power_w = self.power_at(high, slowdown)
        # Past the lowest clock a GPU can meet its cap only by pausing.
        pausing = np.maximum((power_w - self.idle_w) / (cap_w - self.idle_w), 1)
        return slowdown * pausing, np.minimum(power_w, cap_w)


def throttled(
    free: Outputs, gpu: Gpu, model: ClockModel, gemm_efficiency: float, cap_w: Value, clock_mhz: Value
) -> Outputs:
    """``free`` under a cap and a clock, each 0 for none. ``gemm_efficiency`` is at the GPU's own limit."""
    cap_w = np.where(cap_w > 0, np.minimum(cap_w, gpu.limit_w), gpu.limit_w)
    clock_mhz = np.where(clock_mhz > 0, np.minimum(clock_mhz, gpu.max_clock_mhz), gpu.max_clock_mhz)
    # A kernel at the power limit has already given up some of its clock.
    at_limit = np.clip(((free.power_w - gpu.idle_w) / (gpu.limit_w - gpu.idle_w) - 0.8) / 0.2, 0, 1)
    limited_clock = min(
        1, gemm_efficiency / _UNTHROTTLED_EFFICIENCY * gpu.boost_clock_mhz / gpu.max_clock_mhz
    )
    run = FreeRun(
        model=model,
        power_w=free.power_w,
        idle_w=gpu.idle_w,
        clock=1 - at_limit * (1 - limited_clock),
        moving_share=free.moving_share,
    )
    slowdown, power_w = run.under(cap_w, clock_mhz / gpu.max_clock_mhz)

    compute_ms = free.compute_roof_ms * np.maximum(1, gpu.boost_clock_mhz / clock_mhz)
    least_ms = np.maximum(free.speed_of_light_ms, compute_ms)
    slowdown = np.maximum(slowdown, least_ms / free.runtime_ms)
    doubt = slowdown**model.spread
    # The kernel may draw as much as the top of its interval, and then a cap slows it more.
    hungry, _ = replace(run, power_w=free.power_w_high).under(cap_w, clock_mhz / gpu.max_clock_mhz)
    top = np.hypot(np.log(free.runtime_ms_high / free.runtime_ms * doubt), np.log(hungry / slowdown))
    runtime = (
        free.runtime_ms * slowdown,
        np.maximum(free.runtime_ms_low * slowdown / doubt, least_ms),
        free.runtime_ms * slowdown * np.exp(top),
    )
    drop = power_w / free.power_w
    power = (
        power_w,
        np.clip(free.power_w_low * drop, gpu.idle_w, power_w),
        np.clip(free.power_w_high * drop ** (1 - min(model.spread, 1)), power_w, cap_w),
    )
    becomes_compute = (least_ms > free.speed_of_light_ms) & (free.bound != BOUNDS.index("launch"))
    changed = dict(zip(Outputs._fields, (*runtime, *power, *energy_j(runtime, power)), strict=False))
    return free._replace(
        **changed, speed_of_light_ms=least_ms, bound=np.where(becomes_compute, 0, free.bound)
    )
