"""The host's part of a call: it launches kernels while the GPU runs earlier ones, and waits for the last."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from gpucast_data.kernels.base import Value
from gpucast_models.ops.factors import OVERLAP, Roof
from gpucast_models.stats.intervals import Interval

HOST = "host"
HOST_INTERVAL = "runtime host"
# Where fitting starts. Compiled code checks its guards before it launches anything.
_LAUNCH_MS, _WAIT_MS, _GUARDS_MS = 0.012, 0.015, 0.05
# The host's work differs by the library that it calls. The first word found in a kernel's kind names that.
_LIBRARIES = {"matvec": "matmul", "conv_bias": "other"} | {
    name: name for name in ("conv", "matmul", "recurrent", "batch_norm", "attention", "pool", "fused")
}


def launching(launches: Iterable[tuple[str, float]], *, compiled: bool, machine: str = "") -> list[Roof]:
    """Times that add up, from how often each kind of kernel is launched."""
    counts: dict[str, float] = defaultdict(float)
    for kind, count in launches:
        counts[next((name for word, name in _LIBRARIES.items() if word in kind), "other")] += count
    common = [(HOST, 1.0), (f"@{machine} {HOST}", 1.0), ("host compiled", float(compiled))]
    return [Roof(count * _LAUNCH_MS, [*common, (f"host for {name}", 1)]) for name, count in counts.items()]


def waiting(*, compiled: bool, machine: str = "") -> list[Roof]:
    """Times that add up, and that no kernel overlaps."""
    starts_ms = {"wait": _WAIT_MS, "guards": _GUARDS_MS * compiled}
    common = [(HOST, 1.0), (f"@{machine} {HOST}", 1.0)]
    return [Roof(time_ms, [*common, (f"host {name}", 1)]) for name, time_ms in starts_ms.items() if time_ms]


def call_ms(device_ms: Value, host_ms: Value, wait_ms: Value) -> Value:
    return (device_ms**OVERLAP + host_ms**OVERLAP) ** (1 / OVERLAP) + wait_ms


def call_interval(
    device_ms: Value, host_ms: Value, wait_ms: Value, kernels: Interval, host: Interval
) -> Interval:
    """The kernels and the host err apart, so each has an interval of its own."""

    def end(of_kernels: Value, of_host: Value) -> Value:
        slowed = np.exp(of_host)
        moved_ms = call_ms(device_ms * np.exp(of_kernels), host_ms * slowed, wait_ms * slowed)
        return np.log(moved_ms / call_ms(device_ms, host_ms, wait_ms))

    return Interval(*map(end, kernels, host))
