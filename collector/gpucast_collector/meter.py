"""One case's readings: its time, repeated until it is stable, its power, and the state of the GPU."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpucast_collector.cases import TimingSettings
from gpucast_collector.devices import LocalGpu
from gpucast_collector.nvml import Sensors
from gpucast_collector.sensor_window import CLOCKS_SET, POWER_CAP, THROTTLED, Window, either, reason_names
from gpucast_data.stores.measurements import Measurement

_FEWEST_SAMPLES = 3
_MOST_SAMPLES = 1000
_MOST_CALLS = 200
_ROUND_MS = 2
# The standard error of a median, for one sample, over the interquartile range of normal noise.
_MEDIAN_ERROR = 0.93
_LOW_CLOCK, _LOW_SET_CLOCK = 0.75, 0.95
# A board passes its limit for moments, never by this much for seconds.
_MOST_OVER_LIMIT = 1.25


@dataclass(frozen=True, kw_only=True)
class Timer:
    """``run(rounds)`` gives the milliseconds of that many rounds back to back, each of ``calls`` calls.

    ``flush`` empties L2. The rest are the row's columns.
    """

    run: Callable[[int], float]
    calls: int
    timing: str
    cache: str
    flush: Callable[[], object] = lambda: None


def rotation(call_ms: float, touched_bytes: float, l2_bytes: float, most_copies: float) -> tuple[int, int]:
    """Copies of the inputs, and calls in a round, such that no call finds its inputs in a flushed L2."""
    needed = max(math.ceil(2 * l2_bytes / max(touched_bytes, 1)), 1)
    copies = int(max(min(needed, most_copies, _MOST_CALLS), 1))
    wanted = min(_ROUND_MS / max(call_ms, 1e-3), _MOST_CALLS)
    return copies, copies if copies < needed else copies * max(int(wanted // copies), 1)


def loop_ms(timer: Timer, round_ms: float, seconds: float) -> float:
    """The time of one call in a loop without gaps that lasts ``seconds``, or longer if it is launch-bound."""
    remaining_ms, total_ms, total_rounds = seconds * 1e3, 0.0, 0
    while not total_rounds or total_ms < 0.95 * seconds * 1e3:
        rounds = max(math.ceil(remaining_ms / max(round_ms, 1e-3)), 1)
        total_ms += timer.run(rounds)
        total_rounds += rounds
        remaining_ms, round_ms = seconds * 1e3 - total_ms, total_ms / total_rounds
    return total_ms / total_rounds / timer.calls


def stable_timing(timer: Timer, settings: TimingSettings) -> Measurement:
    """The median time of a call, its spread and the number of samples.

    Only the timer's own figures decide when to stop, so the ranks of a collective stop together.
    """
    loop_ms(timer, timer.run(1), settings.warm_up_s)
    rounds_ms: list[float] = []
    while True:
        timer.flush()
        rounds_ms.append(timer.run(1))
        count, spent_s = len(rounds_ms), sum(rounds_ms) / 1e3
        out_of_time = count >= _MOST_SAMPLES or (
            spent_s >= settings.max_timing_s and count >= _FEWEST_SAMPLES
        )
        if out_of_time or (count >= settings.min_samples and spent_s >= settings.min_timing_s):
            low, median, high = map(float, np.percentile(rounds_ms, [25, 50, 75]))
            spread = (high - low) / median if median else 0
            if out_of_time or _MEDIAN_ERROR * spread / math.sqrt(count) <= settings.noise:
                return {"runtime_ms": median / timer.calls, "spread": spread, "samples": count}


class Meter:
    """Make it before the CUDA context, and call ``settle`` once the context exists."""

    def __init__(self, device: LocalGpu, settings: TimingSettings) -> None:
        self._device, self._settings = device, settings
        self._sensors = Sensors.of(device.uuid) if device.uuid else None
        self._has_power = self._sensors is not None and not device.mig
        self._before = self._process_ids()
        self._own_processes = 0
        self._idle_w: float | None = None

    def settle(self) -> None:
        """Learn the idle power, and how NVML lists this process: a container may hide or renumber it."""
        arrived = Counter(self._process_ids()) - Counter(self._before)
        self._own_processes = arrived[os.getpid()] or max(arrived.values(), default=0)
        if self._has_power:
            with Window(self._sensors, power=True) as window:
                time.sleep(self._settings.idle_window_s)
            self._idle_w = window.mean_power()[0]

    def device_memory_bytes(self) -> int | None:
        return self._sensors.used_memory_bytes() if self._sensors else None

    def measure(self, timer: Timer, power: bool) -> Measurement:
        with Window(self._sensors, power=False) as burst:
            readings = stable_timing(timer, self._settings)
        readings |= {"timing": timer.timing, "cache": timer.cache, "idle_power_w": self._idle_w}
        windows = [burst]
        missing: dict[str, str] = {}
        if power and self._has_power:
            # The sensor lags by up to a second, and so does the power cap.
            warm_ms = loop_ms(timer, readings["runtime_ms"] * timer.calls, self._settings.power_warm_up_s)
            with Window(self._sensors, power=True, warm=True) as loop:
                call_ms = loop_ms(timer, warm_ms * timer.calls, self._settings.power_window_s)
            windows.append(loop)
            readings |= {"loop_runtime_ms": call_ms, "utilization": loop.utilization.mean}
            watts, source = loop.mean_power()
            missing |= loop.doubts()
            if watts and watts <= _MOST_OVER_LIMIT * (self._device.power_limit_w or watts):
                readings |= {"power_w": watts, "power_source": source, "energy_j": watts * call_ms / 1e3}
            else:
                missing["power"] = "the sensor reads above the limit" if watts else "the sensor reads 0"
        elif power:
            missing["power"] = "a MIG slice has none of its own" if self._device.mig else "no sensors"
        else:
            missing["power"] = "not asked for"
        missing |= self._sensors.missing if self._sensors else {}
        told = "; ".join(f"{reading}: {cause}" for reading, cause in sorted(missing.items()))
        return readings | self._conditions(windows) | {"missing": told or None}

    def _conditions(self, windows: list[Window]) -> Measurement:
        reasons = either(window.reasons for window in windows)
        counts = [window.processes.peak for window in windows if window.processes.peak is not None]
        # Under MIG, the whole GPU's list holds the other slices' processes.
        shared_list = self._device.mig and not str(self._device.uuid).startswith("MIG-")
        others = max(int(max(counts)) - self._own_processes, 0) if counts and not shared_list else None
        disturbances = ["throttled"] * bool((reasons or 0) & THROTTLED) + ["other_process"] * bool(others)
        clock_mhz, burst_reasons = windows[0].clock_mhz.mean, windows[0].reasons or 0
        # A low clock that neither the cap nor heat explains was locked by an operator.
        share = _LOW_SET_CLOCK if burst_reasons & CLOCKS_SET else _LOW_CLOCK
        top_mhz = windows[0].clock_mhz.peak
        low = top_mhz is not None and top_mhz < share * self._device.spec.boost_clock_mhz
        locked = low and not burst_reasons & (POWER_CAP | THROTTLED)
        return {
            "observed_clock_mhz": clock_mhz,
            "sm_clock_mhz": top_mhz if locked else None,
            "temperature_c": windows[-1].temperature_c.peak,
            "clock_reasons": None if reasons is None else ",".join(reason_names(reasons)) or "none",
            "other_processes": others,
            "disturbance": ",".join(disturbances) or None,
        }

    def _process_ids(self) -> list[int]:
        return (self._sensors.process_ids() if self._sensors else None) or []
