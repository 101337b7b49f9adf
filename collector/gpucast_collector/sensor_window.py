"""What a GPU's sensors say while some work runs."""

import operator
import threading
import time
from collections.abc import Iterable
from functools import reduce
from typing import Self

from gpucast_collector.nvml import GpuLost, Sensors

CLOCK_REASONS = {
    0x1: "idle",
    0x2: "clocks_set",
    0x4: "power_cap",
    0x8: "hardware_slowdown",
    0x10: "sync_boost",
    0x20: "software_thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
    0x100: "display_clock",
}
CLOCKS_SET, POWER_CAP = 0x2, 0x4
# The power cap is not among these: it is how a GPU runs heavy work.
THROTTLED = 0x8 | 0x20 | 0x40 | 0x80

# The sensors update about every 100 ms, and a counter that is polled much faster can lose energy.
_PERIOD_S = 0.05
# The counter stands if it is within this share of the samples' mean, or there are too few of them to tell.
_AGREEING, _LEAST_SAMPLES = 0.15, 20
# A reading that averages over a second needs this many, unless the work began before the window.
_LEAST_LAGGING_SAMPLES = 300


def reason_names(bits: int) -> list[str]:
    return [name for bit, name in CLOCK_REASONS.items() if bits & bit]


class Gauge:
    """The mean and peak of one reading. Both are None until it has been read."""

    def __init__(self) -> None:
        self._total, self.count = 0.0, 0
        self.peak: float | None = None

    def add(self, value: float | None) -> None:
        if value is not None:
            self._total, self.count = self._total + value, self.count + 1
            self.peak = max(value, self.peak or value)

    @property
    def mean(self) -> float | None:
        return self._total / self.count if self.count else None


class Window:
    """Polls the sensors from a thread for the length of a ``with`` block, in constant memory.

    Without ``sensors`` every reading stays None. ``warm`` says that the same work ran just before.
    """

    def __init__(self, sensors: Sensors | None, *, power: bool, warm: bool = False) -> None:
        self._sensors, self._power, self._warm = sensors, power, warm
        self.clock_mhz, self.temperature_c, self.utilization = Gauge(), Gauge(), Gauge()
        self.memory_bytes, self.processes, self.sampled_w = Gauge(), Gauge(), Gauge()
        self.reasons: int | None = None
        self._sampled_from = "instant"
        self._last_poll: tuple[float, float] | None = None
        self._steps: list[tuple[float, float]] = []  # The counter's first and latest: seconds and joules.
        self.lost: GpuLost | None = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join()
        if self.lost:
            raise self.lost

    def mean_power(self) -> tuple[float | None, str | None]:
        """Watts, and the sensor that gave them."""
        if (counted_w := self._counted_w()) and not self.doubts():
            return counted_w, "energy_counter"
        return (self.sampled_w.mean, self._sampled_from) if self.sampled_w.mean else (None, None)

    def doubts(self) -> dict[str, str]:
        """As ``Sensors.missing``. A counter can lose energy, and a Grace Hopper's includes the CPU's."""
        counted_w, sampled_w = self._counted_w(), self.sampled_w.mean
        least = _LEAST_SAMPLES if self._warm or self._sampled_from == "instant" else _LEAST_LAGGING_SAMPLES
        if not (counted_w and sampled_w) or self.sampled_w.count < least:
            return {}
        if abs(counted_w / sampled_w - 1) <= _AGREEING:
            return {}
        return {"energy": f"its counter gave {counted_w:.0f} W, so the samples' {sampled_w:.0f} W was used"}

    def _counted_w(self) -> float | None:
        """From one step of the counter to another."""
        if len(self._steps) < 2:
            return None
        (start_s, start_j), (end_s, end_j) = self._steps
        return (end_j - start_j) / (end_s - start_s) if end_j > start_j else None

    def _poll(self) -> None:
        try:
            while self._sensors:
                if self._power:
                    self._follow_counter(self._sensors)
                self._read_gauges(self._sensors)
                if self._stop.wait(_PERIOD_S):
                    return
        except GpuLost as error:
            self.lost = error

    def _follow_counter(self, sensors: Sensors) -> None:
        if (joules := sensors.energy_j()) is None:
            return
        now = time.monotonic()
        if self._last_poll and joules != self._last_poll[1]:
            self._steps[1:] = [((self._last_poll[0] + now) / 2, joules)]
        self._last_poll = now, joules

    def _read_gauges(self, sensors: Sensors) -> None:
        self.clock_mhz.add(sensors.sm_clock_mhz())
        self.temperature_c.add(sensors.temperature_c())
        self.reasons = either([self.reasons, sensors.clock_reasons()])
        self.memory_bytes.add(sensors.used_memory_bytes())
        self.processes.add(sensors.process_count())
        if self._power:
            self.utilization.add(sensors.utilization())
            if (watts := sensors.instant_power_w()) is None:
                watts, self._sampled_from = sensors.power_w(), "power_usage"
            self.sampled_w.add(watts)


def either(masks: Iterable[int | None]) -> int | None:
    """The bits set in any mask, or None if none was read."""
    read = [mask for mask in masks if mask is not None]
    return reduce(operator.or_, read) if read else None
